"""What a log shows of the program that failed, which is what advice has to fit."""

import re
from typing import Literal, NamedTuple

from tfmem.logs.already_done import BATCH_OF_ONE, HALF_TENSOR
from tfmem.logs.context import Card, Context
from tfmem.logs.incidents import Incident, Scan
from tfmem.logs.progress import Progress, progress_of
from tfmem.logs.shapes import Guess, guess_from_rnn, guess_from_shape, is_a_table
from tfmem.units import GIB

Stage = Literal[
    "optimizer", "loading", "generate", "predict", "validation", "evaluate", "fit", "training",
    "eager",
]  # fmt: skip

_TRACEBACK_LINES = 300
USUAL_POOL = 14 * GIB  # where a log gives none, to choose how much smaller a batch to try
_PLATFORMS = ("TPU", "Metal", "DirectML", "ROCm")
_LOADS = {"load_model", "load_weights", "from_preset", "from_pretrained", "add_weight"}
_INITIALIZES = {"build", "uniform", "normal", "truncated_normal"}
_NOT_A_LAYER = re.compile(
    r"(?:gradient_tape|gradients|moments|batchnorm|einsum|dropout|while|body|cond|then|else|self"
    r"|convolution|stateless_\w+|random_\w+|_.*|[A-Z].*)(?:_\d+)?"
)


class FailedProgram(NamedTuple):
    framework: str | None = None
    keras: Literal["keras 3", "tf-keras"] | None = None
    platform: str | None = None  # where that is not NVIDIA's
    stage: Stage | None = None
    layer: str | None = None
    op: str = ""
    dtype: str | None = None
    tensor: Guess = Guess("unknown")
    batch_size: int | None = None
    stated_batch: int | None = None  # in the log's code, unless it is all of the failing tensor
    excess: float | None = None  # how many times the room the step takes at the least
    state_too_large: bool = False  # the weights and the optimizer's state, with no batch at all
    marks: frozenset[str] = frozenset()
    script: str | None = None
    card: str | None = None
    limit: int | None = None
    progress: Progress = Progress()


def failed_program_of(scan: Scan, incident: Incident, limit: int | None) -> FailedProgram:
    context, op = scan.context, incident["op"] or ""
    marks, stage = context.marks, _stage(incident, context)
    shrunk = scan.before(incident, "shrunk")
    arguments = incident["arguments"] or 0
    mostly_state = arguments > 0.8 * (incident["program"] or limit or float("inf"))
    if incident["rnn"]:
        tensor = guess_from_rnn(incident["rnn"])
    else:
        among = "optimizer" if mostly_state else stage
        pools = (incident.request or 0) / limit if limit else 0
        tensor = guess_from_shape(incident["shape"], op, among, context.batch_size, pools)
    batch_size = tensor.batch or context.batch_size
    rows = incident["shape"][0] if incident["shape"] else None
    shown = {
        HALF_TENSOR: incident["dtype"] in ("float16", "bfloat16"),
        BATCH_OF_ONE: batch_size == 1,
    }
    progress = progress_of(found for line, found in context.progress if line <= incident.first)
    is_in_a_step = stage in ("fit", "training", "eager", None)
    return FailedProgram(
        framework=_framework(incident, context),
        keras="keras 3" if "keras 3" in marks else "tf-keras" if "tf-keras" in marks else None,
        platform=next((name for name in _PLATFORMS if name in marks), None),
        stage=stage,
        layer=_layer(op) or context.layer,
        op=op,
        dtype=incident["dtype"],
        tensor=tensor,
        batch_size=batch_size,
        stated_batch=None if context.batch_size == rows else context.batch_size,
        excess=_excess(incident, limit),
        state_too_large=mostly_state
        or bool(shrunk and (shrunk["negative"] or shrunk["arguments"])),
        marks=frozenset(
            [*marks, *filter(shown.get, shown), *incident.kinds & {"shared", "trials"}]
        ),
        script=context.script,
        card=context.cards.get(incident.worker, Card()).name,
        limit=limit,
        progress=progress if is_in_a_step else progress._replace(reached=None),
    )


def _stage(incident: Incident, context: Context) -> Stage | None:
    near = range(incident.first - _TRACEBACK_LINES, incident.last + _TRACEBACK_LINES)
    calls, op = {call for line, call in context.calls if line in near}, incident["op"] or ""
    calls = calls or {call for line, call in context.calls if line > incident.last}
    initializes = calls & _INITIALIZES and "dropout" not in f"{op}{context.layer}".lower()
    trains = bool(calls & {"fit", "train"})
    tests = bool(calls & {"evaluate", "test"})
    updates = {"add_variable_from_reference", "create_slot", "apply_gradients"}
    # A filtered traceback hides the optimizer's frames. Its slots are all that fit fills eagerly.
    is_slot = trains and op in ("Fill", "ZerosLike", "AssignVariableOp")
    # A program with no working memory is one op, and on such a table it converts a weight.
    converts = incident["working"] == 0 and is_a_table(incident["shape"])
    stages: dict[Stage, object] = {
        "optimizer": calls & updates or is_slot or re.search(r"(?i)(^|/)(adamw?|rmsprop)\b", op),
        "loading": calls & _LOADS or (initializes and "/" not in op) or converts,
        "generate": "generate" in calls,
        "predict": "predict" in calls,
        "validation": trains and tests,
        "evaluate": tests,
        "fit": trains,
        "training": re.search("gradient|Grad|Backprop", op),
        "eager": re.fullmatch(r"[A-Z]\w+", op) and not re.search("Call|Xla|_Eager", op),
    }
    return next((stage for stage, holds in stages.items() if holds), None)


def _layer(op: str) -> str | None:
    return next((p for p in op.split("/")[-2::-1] if p and not _NOT_A_LAYER.fullmatch(p)), None)


def _excess(incident: Incident, limit: int | None) -> float | None:
    if not incident.request:
        return None
    limit = limit or USUAL_POOL
    if "xla" in incident.kinds:  # the request is the whole step's
        return incident.request / max(limit - (incident["in_use"] or 0), limit / 8)
    return 3 * incident.request / limit  # an op's input, its output and a gradient


def _framework(incident: Incident, context: Context) -> str | None:
    said = " ".join(line.text for line in incident.evidence.values())
    if "marian" in incident.kinds or "marian" in context.marks:
        return "marian"
    is_torch = "torch" in incident.kinds or re.search(
        r"torch|THC|CUDA [Ee]rror:|CUDA out of|cuDNN error|DataLoader|CPUAllocator|WARNING: ran out"
        r"|MPS backend|video memory|\(shm\)",
        said,
    )
    if is_torch and "start" not in incident.kinds:
        return "fairseq" if context.skips or "fairseq" in context.marks else "pytorch"
    is_named = context.cards or context.marks.keys() & {"keras 3", "tf-keras", "shuffle"}
    is_bare_xla = "pjrt" in context.marks and not is_named and "exhausted" not in incident.kinds
    if "jax" in context.marks or "XlaRuntimeError" in said or is_bare_xla:
        return "jax"
    anonymous = (
        incident.kinds <= {"killed", "host", "shared"} or "[METAL]" in said
    ) and not re.search("tensorflow|on host|pinned", said)
    return None if anonymous and not is_named else "tensorflow"
