"""Where values that the simulated card never computed have been used."""

from collections import Counter
from itertools import islice

from tfmem.worker.stack import Caller, users_frames

_MOST_KEPT, _ITERATIONS_BEFORE_FALSE = 200, 64
MOST_FILLED = 2**22  # elements: a larger array, such as a weight, may as well read as zeros
_PRINTING = ("__format__", "__str__", "__repr__")
_questions = Counter[str]()  # how often each line of Python has branched on an uncomputed flag

steering: dict[str, None] = {}  # one has decided a shape or a branch
reads: dict[str, None] = {}  # Python has taken one, in the user's code or a library's
lines: set[tuple[str, int]] = set()  # of the user's, under which anything has taken one


def stand_in(shape: tuple[int, ...]) -> float:
    """What each element of an uncomputed tensor of floats reads as.

    A scalar is not quite 0, so that a script can divide by a loss or take its logarithm. The rows
    of an array add up to 1, so that it can sample from them.
    """
    return 1 / max(shape[-1], 1) if shape else 1e-12


def note(where: str, record: dict[str, None] = steering) -> None:
    if len(record) < _MOST_KEPT:
        record[where] = None


def note_line() -> None:
    for frame in islice(users_frames(), 1):
        lines.add((frame.f_code.co_filename, frame.f_lineno))


def note_read(caller: Caller, is_count: bool, is_flag: bool) -> bool | None:
    """Python has taken one. For a flag, returns an answer that lets a loop both run and end."""
    is_used = is_count and caller.through not in _PRINTING
    if not (is_used or caller.through in ("__bool__", "__index__")):
        note(str(caller), reads)
        return None
    note(f"{caller} (Python)")
    _questions[str(caller)] += 1
    is_question = is_flag or caller.through == "__bool__"
    return _questions[str(caller)] % _ITERATIONS_BEFORE_FALSE > 0 if is_question else None
