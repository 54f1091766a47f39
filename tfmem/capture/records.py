"""What a capture holds. Sizes are in bytes, and None where they are unknown.

These records are the file format. A field may be added if it has a default; anything else
needs a new FORMAT and a migration in store.py.
"""

import re
from typing import Literal

from tfmem.capture.scripts import ScriptFacts
from tfmem.capture.workload import FRAMEWORKS, Workload
from tfmem.structs import Struct, field

FORMAT = 1

Category = Literal[
    "weights", "optimizer", "gradients", "activations", "temporaries", "inputs", "unattributed"
]
CATEGORIES: tuple[Category, ...] = (
    "weights",
    "optimizer",
    "gradients",
    "activations",
    "temporaries",
    "inputs",
    "unattributed",
)
Block = Literal[
    "embeddings", "attention", "feed-forward", "convolution", "recurrent", "head", "other"
]
DeviceKind = Literal["gpu", "simulated", "cpu"]
Outcome = Literal["ok", "out_of_memory", "failed"]

BEFORE_THE_TRACE = "(allocated before the trace began)"  # stands as the op of what has no event
NOT_TRACED = "(not traced)"


class Frame(Struct, frozen=True, array_like=True):
    """A line of the user's own code."""

    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]  # outermost first


class Tensor(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Live at the peak: one tensor, or `count` that are alike."""

    category: Category
    op: str  # the op that allocated it, or a variable's name
    bytes: int  # of all `count`, as the allocator counts them
    requested_bytes: int
    count: int = 1
    layer: str = ""  # a path; "use 3" in it marks a shared layer's third call
    block: Block = "other"
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    stack: Stack = ()  # that made it
    shards: int = 1  # that a weight or a slot is cut into, of which this is one


class Timeline(Struct, frozen=True, kw_only=True):
    """Live memory against the count of allocator events. Simulated time would mean nothing."""

    events: list[int]
    live: dict[Category, list[int]]
    pool: list[int] | None
    peak_event: int
    inside_xla: "Timeline | None" = None  # the buffers of the program that runs at the peak


class Phase(Struct, frozen=True, kw_only=True):
    name: str
    live_bytes: int  # at its end
    peak_bytes: int | None
    first_event: int | None = None
    completed: bool = True


class PeakRange(Struct, frozen=True, kw_only=True):
    """Where a physical card's own count of the peak should land, first step included."""

    low: int
    high: int | None
    trials: int | None = None  # the most that is live while algorithms are being tried
    most_needed: int | None = None  # under XLA: what must fit if the hungriest algorithms win
    why_unknown: str | None = None
    cudnn_version: str | None = None
    largest_convolution: int | None = None  # the bytes of its result, of those that XLA compiled


class Device(Struct, frozen=True, kw_only=True):
    kind: DeviceKind
    name: str
    label: str  # TensorFlow's name for it, such as "GPU:0"
    peak_bytes: int
    total_bytes: int | None = None
    capability: tuple[int, int] | None = None
    process_bytes: int | None = None
    process_read_from: Literal["process", "card"] | None = None
    others_bytes: int | None = None  # held by other processes when this one started
    pool_bytes: int | None = None
    limit_bytes: int | None = None  # the allocator's ceiling, and so the greedy pool
    fragmentation: float | None = None  # at the peak: idle pool outside its largest gap
    swaps_to_host: bool = False
    phases: list[Phase] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    timeline: Timeline | None = None
    layer_classes: dict[str, str] = field(default_factory=dict)  # of Keras 3's layers, by path
    peak_range: PeakRange | None = None
    steady_peak_bytes: int | None = None  # of the steps that compile and tune nothing
    lifetime_peak_bytes: int | None = None  # of a trace from elsewhere, since its process began
    most_held: dict[str, int] = field(default_factory=dict)  # in generation, by kind of tensor
    constant_bytes: int | None = None  # of XLA's, outside the pool; known on a simulated card
    refused_constants: bool = False  # some of those found no room
    pinned_pool_bytes: int | None = None  # the most of PyTorch's pool in segments with a live block
    reach_bytes: int | None = None  # of a simulated BFC pool: all but its end that was never used
    context_margin: int = 0  # of its limit, that the largest context on record would take away
    ranks: int = 1  # of a job on PyTorch, whose cards are all given the figures of rank 0
    needed: "Device | None" = None  # after an OOM: the same run, with no bound on the pool

    @property
    def context_bytes(self) -> int | None:
        if self.process_bytes is None or self.pool_bytes is None:
            return None
        beside = self.process_bytes - self.pool_bytes
        return beside if beside > 0 else None

    @property
    def greedy_pool_bytes(self) -> int | None:
        return None if self.kind == "cpu" else self.limit_bytes

    @property
    def peak(self) -> dict[Category, int]:
        parts = dict.fromkeys(CATEGORIES, 0)
        for tensor in self.tensors:
            parts[tensor.category] += tensor.bytes
        return parts

    @property
    def slack_bytes(self) -> int:
        """What the allocator handed out at the peak beyond what was asked for."""
        return sum(tensor.bytes - tensor.requested_bytes for tensor in self.tensors)

    @property
    def requested_bytes(self) -> int:
        """The peak less the slack, which is what can be compared between allocators."""
        return self.peak_bytes - self.slack_bytes

    def phase(self, name: str) -> Phase | None:
        return next((phase for phase in self.phases if phase.name == name), None)


class Failure(Struct, frozen=True, kw_only=True):
    """Why the workload did not fit."""

    phase: str
    message: str  # TensorFlow's own words
    op: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    requested_bytes: int | None = None
    in_use_bytes: int | None = None


class FailedHook(Struct, frozen=True):
    """A part of tfmem that raised an error while it watched, and was turned off."""

    name: str
    error: str


class SharedLayer(Struct, frozen=True, kw_only=True):
    path: str
    uses: int
    weight_bytes: int


class ModelFacts(Struct, frozen=True, kw_only=True):
    parameters: int | None = None
    weight_bytes: int | None = None
    trainable_bytes: int | None = None  # and so of the gradients
    optimizer_bytes: int | None = None
    average_bytes: int | None = None  # the part of the optimizer's that is a weight average
    vocab_size: int | None = None
    hidden_size: int | None = None
    embedding_size: int | None = None
    head_size: int | None = None
    takes_sequences: bool = True
    has_decoder: bool = False
    shared_layers: list[SharedLayer] = field(default_factory=list)
    compiled_with: dict[str, str | bool] = field(default_factory=dict)  # a workload's settings
    trainable_parameters: int | None = None
    positions: int | None = None  # the longest context that it was made for
    kv_cache_bytes: int | None = None  # of one copy, as generation passed it on
    kv_cache_shapes: list[tuple[int, ...]] = field(default_factory=list)

    @property
    def frozen_bytes(self) -> int | None:
        if self.weight_bytes is None or self.trainable_bytes is None:
            return None
        return self.weight_bytes - self.trainable_bytes


class Capture(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    title: str
    created: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    workload: Workload | None = None  # of `diagnose`
    script: ScriptFacts | None = None  # of `run`
    model: ModelFacts = field(default_factory=ModelFacts)
    memory_policy: str | None = None
    grows_by_default: bool = False  # TF_FORCE_GPU_ALLOW_GROWTH was true, as on Colab
    memory_limit_bytes: int | None = None
    compiled: str | None = None  # what XLA compiled, in words
    outcome: Outcome = "ok"
    failure: Failure | None = None
    devices: list[Device] = field(default_factory=list)
    invented_ops: list[str] = field(default_factory=list)  # steered by values never computed
    workspace_assumed: bool = False  # cuDNN's
    other_workspaces: list[str] = field(default_factory=list)  # libraries whose size was assumed
    guessed_workspace: int = 0  # the largest of cuFFT, cuSOLVER and cuSPARSE
    sources: dict[str, str] = field(default_factory=dict)  # of the files in the tensors' stacks
    cached: bool = False
    backend: str = "tensorflow"
    step_compiled: bool = False  # by XLA, and not only the optimizer's update
    failed_hooks: list[FailedHook] = field(default_factory=list)
    asked_card: str | None = None  # that could not be simulated, so that the CPU was used
    python: str | None = None  # of the environment that it was measured in, if not tfmem's own

    @property
    def is_foreign(self) -> bool:
        """Whether it is of a trace that tfmem did not record."""
        return self.workload is None and self.script is None

    def lines_of(self, file: str) -> list[str]:
        return re.split(r"\r\n|\r|\n", self.sources.get(file, "").rstrip())

    @property
    def framework(self) -> str:
        return FRAMEWORKS.get(self.backend, self.backend)

    @property
    def mode(self) -> str | None:
        if self.script is None:
            return self.workload.mode if self.workload else None
        inferred = any(device.phase("inference") for device in self.devices)
        attempted = self.script.steps or any(device.phase("training") for device in self.devices)
        return "train" if attempted else "infer" if inferred else "load"
