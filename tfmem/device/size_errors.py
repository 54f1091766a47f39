"""Telling an error that comes of a workload's size from any other."""

import re

from tfmem.capture.records import Outcome
from tfmem.units import format_size

# A copy to the card reports a failed allocation in these words, as an internal error.
_NO_ROOM = re.compile(r"Dst tensor is not initialized|OOM when allocating|Out of memory")
_OF_PYTORCH = re.compile(r"CUDA (?:error: )?out of memory|32-?[bB]it ?[iI]ndex")
_OF_THE_HOST = re.compile(
    r"by allocator (?:cpu|mklcpu|\w+_host\w*)\b|No space left|Too many open files|quota exceeded"
)
_PAST_A_BOUND = re.compile(
    r"int32 bounds|int32 max|32-?bit|int32 indexing|too large|too many elements|overflow",
    re.IGNORECASE,
)


def is_op_error(error: BaseException | None) -> bool:
    """Whether it is a tf.errors.OpError, told without importing TensorFlow."""
    return any(kind.__name__ == "OpError" for kind in type(error).__mro__)


def message_of(error: BaseException | None) -> str:
    """The words of an error from a framework's runtime, or none for any other."""
    if is_op_error(error):
        return str(getattr(error, "message", ""))
    is_status = isinstance(error, RuntimeError | ValueError)
    words = str(error) if is_status else ""
    return words if words.startswith("RESOURCE_EXHAUSTED") or _OF_PYTORCH.search(words) else ""


def outcome_of(error: BaseException | None) -> Outcome | None:
    """How a workload that raised this did not fit, or None if size was not the cause."""
    message = message_of(error)
    is_exhausted = message.startswith("RESOURCE_EXHAUSTED") and not is_op_error(error)
    is_exhausted |= type(error).__name__ in ("ResourceExhaustedError", "OutOfMemoryError")
    if is_exhausted or _NO_ROOM.search(message):
        return "out_of_memory"
    return "failed" if _PAST_A_BOUND.search(message) else None


def outcome_on_card(error: BaseException | None) -> Outcome | None:
    """As `outcome_of`, but None where it was the host that ran out, of memory, disk or files."""
    of_the_host = _OF_THE_HOST.search(message_of(error))
    return None if of_the_host else outcome_of(error)


def is_xlas_refusal(message: str | None) -> bool:
    """Whether it was XLA that found no room, which asks for all of a step's memory at once."""
    return "Out of memory while" in (message or "")


def host_limit() -> str:
    """A sentence, with a leading space, on a limit that this process has on its memory, if any."""
    import psutil

    for name, flag in (("RLIMIT_AS", "-v"), ("RLIMIT_DATA", "-d")):
        limit = hasattr(psutil, name) and psutil.Process().rlimit(getattr(psutil, name))[0]
        if limit and limit != psutil.RLIM_INFINITY:
            return (
                f" The host limits each process to {format_size(limit)}, which may be the cause "
                f"and is no limit of the card's: lift it with `ulimit {flag} unlimited`."
            )
    return ""
