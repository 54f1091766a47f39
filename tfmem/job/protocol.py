"""What a worker is asked and what it answers. A capture keeps both, so only add fields."""

from typing import Literal

from tfmem.capture.records import DeviceKind, FailedHook, ModelFacts, Outcome, Stack
from tfmem.capture.scripts import ScriptFacts
from tfmem.capture.workload import Workload
from tfmem.job.source import Source
from tfmem.job.target import Target
from tfmem.structs import Struct, field

PHASE_MARK = "tfmem:"  # opens the name of the trace event that ends a phase
SITE_MARK = "tfmem@"  # and of one that follows an eager op, with the number of its Site
SITE_SCOPE = "tfmem_site_"  # with that number, a scope in the names of JAX's ops
SNAPSHOT_NOTES = "tfmem"  # the key of a worker's notes in a snapshot of PyTorch's
EVERY_CARD = "GPU:*"
LOG_SETTINGS = {
    "TF_CPP_MIN_LOG_LEVEL": "0",
    "TF_CPP_VMODULE": "bfc_allocator=1",  # only this log line tells the pool's size
}
JAX_POOL_VARIABLES = (
    *("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION"),
    *("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_ALLOCATOR"),
)

Role = Literal["forward", "backward", "gradient", "update"]


class Job(Struct, frozen=True, kw_only=True, tag=True):
    workload: Workload
    source: Source
    target: Target
    kind: DeviceKind = "cpu"  # set when a worker is started
    purpose: Literal["diagnosis", "trials", "script", "open"] = "diagnosis"
    unbounded: bool = False  # a simulated card keeps its size, but refuses no allocation
    quiet: bool = False  # a script's output goes to the log
    is_trial: bool = False  # of a plan, which checks what batches a script trains on
    forks: bool = False  # the worker only loads TensorFlow, and runs each later job in a fork


class Size(Struct, frozen=True, tag=True):
    """Asks for a trial."""

    batch: int
    length: int
    may_be_invalid: bool = False  # some models refuse very short sequences


class Doing(Struct, tag=True):
    text: str


class Opened(Struct, tag=True):
    warning: str | None = None


class Forked(Struct, tag=True):
    pid: int


class Ended(Struct, tag=True):
    """A fork has exited, as has all that it started."""

    status: int


class Site(Struct, frozen=True, array_like=True):
    """Where something was made."""

    stack: Stack
    layer: str = ""


class Variable(Struct, frozen=True):
    name: str
    category: Literal["weights", "optimizer", "inputs"]
    shape: tuple[int, ...]  # this and its bytes are of one shard
    dtype: str
    bytes: int
    device: str  # such as "GPU:0", or EVERY_CARD
    site: int | None = None
    shards: int = 1
    is_argument: bool = False  # of a jitted step, and so made at some time before it

    def is_on(self, label: str) -> bool:
        return self.device in (label, EVERY_CARD)


class OpNote(Struct, frozen=True, array_like=True):
    """What the graph says of an op, which the trace does not."""

    role: Role
    layer: str
    shape: tuple[int, ...] | None
    dtype: str | None
    site: int | None = None


class PhaseReading(Struct):
    name: str
    completed: bool
    live_bytes: list[int]  # on each device, at its end
    peak_bytes: list[int]  # by the allocator's own count, since the process began
    variables: list[Variable]  # made during it
    ops: dict[str, OpNote]  # traced during it
    script_phase: int | None = None  # which it lay in, where only the trace has that one's peak


class Refused(Struct, frozen=True):
    """A request that PyTorch's allocator could not meet."""

    requested_bytes: int
    in_use_bytes: int


class DeviceReading(Struct):
    label: str
    name: str
    peak_bytes: int
    total_bytes: int | None = None
    capability: tuple[int, int] | None = None
    process_bytes: int | None = None
    process_read_from: Literal["process", "card"] | None = None
    others_bytes: int | None = None
    pool_bytes: int | None = None  # JAX tells these two. TensorFlow's are in its log and trace
    limit_bytes: int | None = None
    constant_bytes: int | None = None
    refused_constants: bool = False
    refusals: int = 0  # PyTorch tells these two. The other frameworks' are in their log
    refused: Refused | None = None
    context_margin: int = 0
    ranks: int = 1


class Origins(Struct):
    sites: list[Site] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    # Keras 3 names neither its ops nor its variables by the path of their layer.
    keras_3_classes: dict[str, str] = field(default_factory=dict)  # by a layer's path
    keras_3_layers: dict[str, str] = field(default_factory=dict)  # by a variable's name


class Convolution(Struct, kw_only=True):
    """One that cuDNN was given on the simulated card: forward, or either of its gradients."""

    device: str
    compiled: bool  # by XLA
    result_elements: int
    result_bytes: int
    most_live_bytes: int  # beside it, in any step
    workspaces: list[int] = field(default_factory=list)  # of its engines; empty if unknown


class Engines(Struct, kw_only=True):
    convolutions: list[Convolution] = field(default_factory=list)
    cudnn_version: str | None = None  # that was asked
    why_unknown: str | None = None
    recurrent_workspace: int = 0  # the largest of an LSTM or a GRU


class Measurement(Struct, kw_only=True, tag=True):
    versions: dict[str, str]
    devices: list[DeviceReading]
    phases: list[PhaseReading]
    model: ModelFacts
    layer_classes: dict[str, str]
    memory_policy: str
    memory_limit_bytes: int | None = None
    compiled: str | None = None
    step_compiled: bool = False  # and not only the optimizer's update
    calls_compiled: bool = False  # some of a script's calls of its model, such as `predict`
    outcome: Outcome = "ok"
    error: str | None = None
    failed_in: str | None = None  # a phase's name, if not the last one's
    invented_ops: list[str] = field(default_factory=list)
    assumed_workspaces: list[str] = field(default_factory=list)
    guessed_workspace: int = 0  # the largest of cuFFT, cuSOLVER and cuSPARSE
    script: ScriptFacts | None = None
    origins: Origins = field(default_factory=Origins)
    engines: Engines = field(default_factory=Engines)
    loads_plainly: bool = False  # a script could be run with TensorFlow already imported
    backend: str = "tensorflow"
    failed_hooks: list[FailedHook] = field(default_factory=list)


class Unmeasured(Struct, tag=True):
    """A script ended, and its framework had run no op that could be measured."""

    script: ScriptFacts
    reason: str | None = None  # if not that it ran none
    failed_hooks: list[FailedHook] = field(default_factory=list)


class Notes(Struct):
    """What a capture's notes.json holds. With the trace and the log, it gives the capture."""

    job: Job
    measured: Measurement


class Tried(Struct, tag=True):
    """What came of a trial of a model."""

    outcome: Outcome
    peaks: list[int] = field(default_factory=list)  # on each device
    seconds: float | None = None
    error: str | None = None
    invented_ops: list[str] = field(default_factory=list)
    largest_convolution: int = 0  # the bytes of its result, of those that XLA compiled
    failed_hooks: list[FailedHook] = field(default_factory=list)
    guessed_workspace: int = 0
    pool_bytes: int | None = None  # on PyTorch, the most that it reserved


class Refusal(Struct, tag=True):
    """The worker could not do the job. The reason decides what its parent does next."""

    reason: Literal["usage", "error", "no_device", "crash", "bug"]
    message: str


Request = Job | Size
Reply = Doing | Opened | Forked | Ended | Measurement | Unmeasured | Tried | Refusal
