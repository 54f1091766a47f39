"""From an incident's figures to its cause, with the reasoning in a sentence."""

import contextlib
import math
import re
from typing import Literal, NamedTuple

from tfmem.device.cards import CATALOGUE, find_card
from tfmem.errors import UsageError
from tfmem.logs.context import Card
from tfmem.logs.incidents import Incident, Scan
from tfmem.logs.lines import Line
from tfmem.logs.lookalikes import LOOKALIKES
from tfmem.logs.shapes import splits_a_data_set
from tfmem.units import GIB, MIB, format_share, format_size

Cause = Literal[
    "pool_full",
    "tensor_too_large",
    "fragmentation",
    "input_copied_to_device",
    "card_taken",
    "no_room_for_libraries",
    "host_memory",
    "configured_too_late",
    "harmless_warning",
    "out_of_memory",
    "none",
]
TOO_MUCH: tuple[Cause, ...] = ("pool_full", "tensor_too_large", "out_of_memory")

_BEYOND_ANY_CARD = 300 * GIB
_LARGEST_CONTEXT = 1536 * MIB
_LARGEST_RESERVE = 1536 * MIB  # that TensorFlow leaves free on a card of under 8 GiB
_ROOM_FOR_LIBRARIES = 2 * GIB
_SAYS_LITTLE = {"rnn", "algorithms", "trials", "exhausted"}
_FRAGMENTS = 0.03  # of a pool: with less than this idle, it is as good as full
_NO_LINE = Line("", 0, "")
_SMALL_CARD = re.compile(r"\bGT ?\d|\bMX ?\d|\d0MX?\b|Quadro [KP][1-6]\d\d\b|GTX [67][56]0|Tegra")
_ON_HOST = re.compile(r"cpu|host", re.IGNORECASE)


class Verdict(NamedTuple):
    cause: Cause
    text: str
    lines: tuple[Line, ...] = ()  # evidence from outside the incident


def judge(scan: Scan, incident: Incident | None) -> Verdict:
    if other := lookalike(scan, incident):
        text = f"{LOOKALIKES[other].cause} That is not about memory."
        return Verdict("none", text, (scan.context.marks[other],))
    if incident is None:
        return Verdict("none", "This log says nothing of running out of memory.")
    kinds = incident.kinds
    if "too_late" in kinds:
        return Verdict(
            "configured_too_late",
            "The program changed its device settings after TensorFlow had fixed them, which it "
            "does at the first tensor or model. No memory ran out.",
        )
    if on_host := _on_host(incident):
        return Verdict("host_memory", on_host)
    if kinds == {"scratch"}:
        return Verdict(
            "harmless_warning",
            "Nothing failed. The allocator was short of optional scratch space, so a step may "
            "be slower, and the results are the same.",
        )
    if kinds == {"shrunk"}:
        return Verdict(
            "harmless_warning",
            "Nothing has failed in this log, but XLA could not make a step as small as it wanted "
            "to. If the step ran, it is near the limit; if the log stops here, it may not fit.",
        )
    if "torch" in kinds:
        return _judge_torch(incident)
    card = scan.context.cards.get(incident.worker, Card())
    if taken := _card_taken(scan, incident, card):
        return taken
    if "libraries" in kinds or (kinds & {"rnn", "algorithms", "trials"} and kinds <= _SAYS_LITTLE):
        return _judge_library(scan, incident)
    if "marian" in kinds and scan.context.workspace:
        return Verdict(
            "out_of_memory",
            f"The card ran out with Marian's workspace at {format_size(scan.context.workspace)}. "
            "The workspace is not the total: parameters, gradients, optimizer state and the "
            "context come on top.",
            (scan.context.marks["workspace"],),
        )
    if incident["space"] or (incident["free"] is not None and "xla" in kinds):
        return _judge_tpu(incident)
    return _judge_pool(scan, incident, card)


def lookalike(scan: Scan, incident: Incident | None) -> str | None:
    """The name of what else the log shows, if that accounts for the failure."""
    kinds = incident.kinds if incident and not incident.is_warning else set()
    is_vague_death = incident is not None and kinds == {"killed"} and not _names_memory(incident)
    of_cuda = kinds <= {"libraries", *_SAYS_LITTLE} and kinds != {"exhausted"}
    for name, each in LOOKALIKES.items():
        explains = of_cuda or is_vague_death if each.of_cuda else kinds <= {"exhausted"}
        # A missing library is also a warning of every start without a card.
        is_fatal = kinds or "dynamic library" not in scan.context.marks.get(name, _NO_LINE).text
        if name in scan.context.marks and explains and is_fatal:
            return name
    return None


def _names_memory(incident: Incident) -> bool:
    return bool(re.search(r"oom|memory|\bram\b", incident.evidence["killed"].text, re.IGNORECASE))


def _judge_library(scan: Scan, incident: Incident) -> Verdict:
    marks, kinds = scan.context.marks, incident.kinds
    free, total = scan.context.idle or (0, 0)
    if free > _ROOM_FOR_LIBRARIES:
        text = (
            f"cuDNN or cuBLAS failed with {format_size(free)} of the card's {format_size(total)} "
            "free. That is not about memory: most likely their versions do not match."
        )
        return Verdict("none", text, (marks["idle"],))
    if "libraries" not in kinds and (scratch := scan.before(incident, "scratch")):
        text = "The pool was too full for cuDNN's workspace, whichever algorithm it tried."
        return Verdict("out_of_memory", text, (scratch.evidence["scratch"],))
    if "trials" in kinds and "libraries" not in kinds:
        return Verdict(
            "no_room_for_libraries",
            "Every kernel that XLA tried while autotuning failed, most likely because the pool or "
            "the card had no room for its trial. A build that lacks this card fails alike.",
        )
    if "rnn" in kinds and "libraries" not in kinds and "cudnn error" not in marks:
        return Verdict(
            "out_of_memory",
            "cuDNN's recurrent kernel failed, most likely for want of room for the states that it "
            "keeps of every time step. This log does not show how full the pool was.",
        )
    return Verdict(
        "no_room_for_libraries",
        "A GPU library, such as cuDNN or cuBLAS, could not start or run. They need memory outside "
        "the pool, and a greedy pool or another process most likely left too little. "
        "The model's size is not the cause.",
        (marks["idle"],) if "idle" in marks else (),
    )


def _judge_tpu(incident: Incident) -> Verdict:
    request, limit, free = incident["requested"], incident["limit"], incident["free"]
    asked, space = format_size(request), incident["space"]
    if space not in (None, "hbm"):
        text = (
            f"One kernel does not fit the TPU's {space}, its small on-chip memory. That depends on "
            "the kernel's block sizes, and not on the size of the model."
        )
        return Verdict("out_of_memory", text)
    if request and limit:
        text = f"The compiled step needs {asked} at once, and a TPU core has {format_size(limit)}."
        return Verdict("pool_full", text)
    if request and free is not None:
        if free > request:
            text = f"{format_size(free)} was free, enough for {asked}, but not in one piece."
            return Verdict("fragmentation", text)
        return Verdict("pool_full", f"{asked} was asked for, with only {format_size(free)} free.")
    return _cannot_tell(request)


def _on_host(incident: Incident) -> str | None:
    kinds, size = incident.kinds, incident.request
    asked = f" at a request for {format_size(size)}" if size else ""
    if "shared" in kinds:
        return (
            "The host's shared memory, /dev/shm, ran out, through which workers hand over their "
            "batches. A container has only 64 MiB by default. The card was not the cause."
        )
    if "killed" in kinds:
        if not _names_memory(incident):
            return (
                "The process died or was killed, most likely for using too much RAM. A full "
                "card raises an error instead. `dmesg` or the scheduler's record would confirm it."
            )
        return "The process was killed for using too much RAM. The card was not the cause."
    if "host_warning" in kinds:
        return (
            f"One tensor of {format_size(size)} took a large share of the host's RAM. This is "
            "only a warning and is not about the card, but it often comes before a kill."
        )
    if "host" in kinds or _ON_HOST.search(incident["allocator"] or incident["device"] or ""):
        said = " ".join(line.text for line in incident.evidence.values())
        pinned = re.search("pinned|on host|host_bfc", said)
        memory = "Pinned host memory" if pinned else "RAM"
        return f"{memory} ran out{asked}. The card was not the cause."
    return None


def _card_taken(scan: Scan, incident: Incident, card: Card) -> Verdict | None:
    total, free, pool = (card.sizes.get(name) for name in ("total", "free", "pool"))
    if total and free is not None and free < total / 2:
        text = (
            f"Something else holds the card: only {format_size(free)} of {format_size(total)} "
            "was free when TensorFlow started."
        )
        return Verdict("card_taken", text, (card.lines["total"], card.lines["free"]))
    if "start" in incident.kinds:
        text = "Something else holds the card: there was no room even to open a CUDA context."
        return Verdict("card_taken", text)
    size = _size_of_card(card.name or "")
    is_limit = pool is not None and pool > 0 and (pool // MIB % 64 == 0 or pool // MIB % 100 == 0)
    if pool is not None and not is_limit and pool < _least_idle_pool(total or size, card.name):
        of = f" on a card of {format_size(size)}" if size else ""
        text = (
            f"Something else holds the card: TensorFlow got a pool of only {format_size(pool)}"
            f"{of}. (A memory limit that you set would look the same.)"
        )
        return Verdict("card_taken", text, (card.lines["pool"],))
    limit, in_use, whole = incident["limit"], incident["in_use"], incident["total"]
    if whole and in_use is not None and (incident.request or 0) <= whole:
        others = whole - incident["free"] - max(in_use, limit or 0)
        if others > max(_LARGEST_CONTEXT, whole / 4):
            text = (
                f"Something else holds the card: {format_size(others)} of {format_size(whole)} was "
                "neither free nor this program's."
            )
            return Verdict("card_taken", text)
    refusal = scan.before(incident, "driver")
    if refusal is None or "libraries" in incident.kinds:
        return None
    if (refusal["requested"] or 0) > (total or size or _BEYOND_ANY_CARD):
        return None  # an idle card would have refused it too
    if refusal is incident:
        text = (
            "The driver refused memory that TensorFlow had counted on, so something else "
            "probably holds part of the card. TensorFlow then asks for less, and may have gone on."
        )
        return Verdict("card_taken", text)
    if limit and in_use is not None and in_use + (incident["requested"] or 0) < limit * 0.75:
        text = (
            f"Something else holds the card: the driver refused memory with only "
            f"{format_size(in_use)} in use, of the {format_size(limit)} free at start-up."
        )
        return Verdict("card_taken", text, (refusal.evidence["driver"],))
    return None


def _least_idle_pool(size: int | None, name: str | None) -> float:
    """The pool below which a card cannot have been idle. A small one loses most to its reserve."""
    if size:
        return min(
            size * 0.4, size - _LARGEST_CONTEXT - (_LARGEST_RESERVE if size > 2 * GIB else 0)
        )
    return 0 if _SMALL_CARD.search(name or "") else 600 * MIB


def catalogue_name(name: str) -> str | None:
    """What --card calls the card that TensorFlow calls this."""
    letters = re.sub(r"[\s-]", "", name.lower())
    for card in sorted(CATALOGUE, key=len, reverse=True):
        model, _, size = card.rpartition("-") if card.endswith("gb") else (card, "", "")
        model = model.replace("-", "")
        if (model in letters and size in letters) if size else letters.endswith(model):
            return card
    return None


def _size_of_card(name: str) -> int | None:
    if name.startswith("Simulated "):
        with contextlib.suppress(UsageError):
            return find_card(name.removeprefix("Simulated ")).total_bytes
    if re.search("laptop|mobile|MIG", name, re.IGNORECASE):
        return None
    if stated := re.search(r"(\d{1,3}) ?GB", name, re.IGNORECASE):
        return int(stated[1]) * GIB
    known = catalogue_name(name)
    return CATALOGUE[known].total_bytes if known else None


def _judge_pool(scan: Scan, incident: Incident, card: Card) -> Verdict:
    request, in_use = incident.request, incident["in_use"]
    shrunk = scan.before(incident, "shrunk") if "xla" in incident.kinds else None
    stated = incident["limit"] or incident["total"]
    limit = stated or card.sizes.get("pool")
    lines = (card.lines["pool"],) if limit and not stated else ()
    asked, pool = format_size(request), f"a pool of {format_size(limit)}"
    is_copy = "copy" in incident.kinds or incident["op"] == "_EagerConst"
    is_copy |= splits_a_data_set(incident["shape"], incident["op"])
    if is_copy and not (request and limit and request < min(limit / 20, 256 * MIB)):
        what = f"An array of {asked}" if request else "An array"
        text = f"{what} did not fit as it was copied to the card. " + (
            "It has as many rows as the log's batch size, so it looks like one very large batch."
            if incident["shape"] and incident["shape"][0] == scan.context.batch_size
            else "Usually that is a whole data set, which Keras and tf.data turn into one tensor, "
            "so a smaller batch will not help."
        )
        return Verdict("input_copied_to_device", text, lines)
    if request and request > (limit or _BEYOND_ANY_CARD):
        whole = f"the whole pool of {format_size(limit)}" if limit else "any card"
        text = f"One request, for {asked}, is larger than {whole}."
        if "xla" in incident.kinds:
            text += " XLA asks for all of a step's intermediate tensors as one."
        return Verdict("tensor_too_large", text, lines)
    if limit and (incident["program"] or 0) > limit:
        text = f"The compiled step needs {format_size(incident['program'])} at once, in {pool}."
        return Verdict("pool_full", text, lines)
    if limit and in_use is not None and in_use <= limit:
        free = limit - in_use if incident["free"] is None else incident["free"]
        least = request or math.prod(incident["shape"] or [0])  # a byte an element, at least
        if least > free or (not request and free < limit * _FRAGMENTS):
            more = f"the {asked} that was asked for" if request else "the request"
            text = (
                f"The pool is full: {format_size(in_use)} of {format_size(limit)} was live, "
                f"which leaves {format_size(free)}, too little for {more}."
            )
            return Verdict("pool_full", text, lines)
        if request:
            text = (
                f"{format_size(free)} of {pool} ({format_share(free, limit)}) was free, enough "
                f"for the {asked} asked for, but not in one piece."
            )
            return Verdict("fragmentation", text, lines)
    if shrunk:
        smallest = shrunk["program"] and f"below {format_size(shrunk['program'])}"
        text = f"The compiled step does not fit: XLA could not bring it {smallest or 'down'}."
        return Verdict("pool_full", text, (*lines, shrunk.evidence["shrunk"]))
    return _cannot_tell(request, lines)


def _cannot_tell(request: int | None, lines: tuple[Line, ...] = ()) -> Verdict:
    asked = f" at a request for {format_size(request)}" if request else ""
    text = f"The card ran out{asked}. This log does not show what held it, so it cannot tell why."
    return Verdict("out_of_memory", text, lines)


def _judge_torch(incident: Incident) -> Verdict:
    request, total, in_use, free = (incident[n] for n in ("requested", "limit", "in_use", "free"))
    asked = format_size(request)
    if request and request > (total or _BEYOND_ANY_CARD):
        return Verdict("tensor_too_large", f"One request, for {asked}, is larger than the card.")
    idle = incident["cached"]
    if incident["reserved"] is not None and in_use is not None:
        idle = max(0, incident["reserved"] - in_use)
    if None in (request, total, in_use, free, idle):
        return _cannot_tell(request)
    others = total - free - in_use - idle
    if others > max(_LARGEST_CONTEXT, total / 4):
        text = (
            f"Something else holds the card: PyTorch had {format_size(in_use + idle)} of "
            f"{format_size(total)}, and {format_size(others)} was neither its own nor free."
        )
        return Verdict("card_taken", text)
    if free > request + 64 * MIB:
        text = (
            f"{format_size(free)} was free, yet {asked} was refused. The log cannot tell why: a "
            "cap on the process, or on Windows a full page file, would do it."
        )
        return Verdict("out_of_memory", text)
    if idle + free >= request and idle > total * _FRAGMENTS:
        text = (
            f"PyTorch had {format_size(idle)} reserved but idle, enough with what was free for "
            f"the {asked} asked for, but not in one piece."
        )
        return Verdict("fragmentation", text)
    text = (
        f"The card is full: PyTorch had {format_size(in_use)} of {format_size(total)} live, and "
        f"asked for {asked} more."
    )
    return Verdict("pool_full", text)
