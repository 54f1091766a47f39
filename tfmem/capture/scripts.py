"""What a capture of a user's script holds beside the memory. Part of the file format."""

from typing import Literal

from tfmem.structs import Struct, field
from tfmem.units import KIB, format_size

SAMPLES_FILE = "samples.jsonl"  # a capture with no figures yet, then a Sample on each line
SLIGHT = KIB  # of growth in an iteration, which is a few scalars
HARMLESS = 0.02  # of the pool, for growth that may or may not be noticed
_NEARLY_FULL = 0.9  # of a pool, whose gaps may keep the rest from use

Ending = Literal["finished", "steps", "error", "interrupted", "killed"]


class Sample(Struct, frozen=True, array_like=True):
    """After a step. A figure for the card is of the fullest one."""

    step: int
    training: bool
    live_bytes: int
    peak_bytes: int
    host_bytes: int
    traced: bool  # the profiler's own buffers are then in host_bytes


class Leak(Struct, frozen=True):
    where: Literal["device", "host"]
    bytes_per_step: int
    piling_up: str | None = None


class Growth(Struct, frozen=True):
    """Live memory that rose steadily through a loop on the simulated card."""

    where: str
    unit: str  # what an iteration is called
    bytes_each: int
    at: int  # the iteration at which it was last measured
    of: int | None  # None if the loop has no known end
    peak_bytes: int  # at that iteration
    piling_up: str | None = None
    carried_bytes: int = 0  # the most that the iterations which were skipped would have added
    unheld_bytes: int = 0  # of those, that were not taken on the card and so are not in the peak

    def __str__(self) -> str:
        size = format_size(self.bytes_each)
        return f"memory grows by {size} at each {self.unit} of the loop at {self.where}"

    @property
    def is_slight(self) -> bool:
        """Whether all of it so far is under 1% of the peak, so that it explains no failure."""
        return max(self.bytes_each * self.at, self.carried_bytes) < self.peak_bytes / 100

    def has_filled(self, room: int) -> bool:
        """Whether it is what brought the script to the end of this pool."""
        reach = self.peak_bytes + self.unheld_bytes + 2 * self.bytes_each
        return not self.is_slight and reach > room * _NEARLY_FULL

    def peak_at(self, iteration: int) -> int:
        return self.peak_bytes + self.bytes_each * (iteration - self.at)

    def fills(self, room: int) -> str:
        """When it would fill a pool, in words."""
        last = self.at + max(room - self.peak_bytes, 0) // self.bytes_each + 1
        count = f"{min(last, self.of):,} of {self.of:,}" if self.of else f"{last:,}"
        return f"{self.unit} {count}"


class Garbage(Struct, frozen=True):
    """What a loop on the simulated card left there for Python's collector."""

    where: str
    bytes_each: int
    most_waiting: int  # iterations, which is assumed

    def __str__(self) -> str:
        return (
            f"the loop at {self.where} leaves {format_size(self.bytes_each)} at a time on the "
            "card, until Python's garbage collector runs"
        )

    @property
    def most_bytes(self) -> int:
        return self.bytes_each * self.most_waiting


class BigInput(Struct, frozen=True):
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    line: str


PhaseKind = Literal["fit", "validation", "evaluate", "predict", "training", "inference", "other"]
EagerSwitch = Literal[
    "run_eagerly", "run_functions_eagerly", "disable_jit", "no_function", "no_jit"
]


class ScriptPhase(Struct, kw_only=True):
    """A call of Keras's, a loop of the script's own, or as "other" all that lies between them."""

    kind: PhaseKind
    where: str | None = None
    steps: int = 0
    peak_bytes: int = 0  # of the fullest card
    shortened: bool = False
    batches_seen: int | None = None  # if their shapes can vary, and some were not looked at
    live_bytes_before: int | None = None  # as a call of Keras's began
    host_bytes_before: int | None = None
    output_bytes: int = 0  # that predict held on the card
    eager: bool = False  # whether it called a Keras 3 model outside any tf.function
    keeps_graph: bool = False  # on PyTorch, whether its calls recorded what a backward pass needs
    eager_by: EagerSwitch | None = None  # what kept its steps from being compiled
    compiled_shapes: int = 0  # of its batches, where XLA compiles its step
    host_bytes_a_compilation: int | None = None
    batch_sizes: set[int] = field(default_factory=set)  # of what it first trained on, in a plan

    @property
    def name(self) -> str:
        noun = f"the {self.kind} steps" if self.kind in ("training", "inference") else self.kind
        return f"{noun} at {self.where}" if self.where else "other code"


class Spot(Struct, frozen=True, kw_only=True):
    """A statement before which a remedy's line would go."""

    file: str
    line: int
    indent: str = ""
    name: str = ""  # the script's own for the model, or that of its Keras


class Training(Struct, kw_only=True):
    """How a script trains, as far as that decides which remedies are open to it."""

    first_layer: Spot | None = None  # if it is made in float32
    fits: list[Spot] = field(default_factory=list)
    functions: list[Spot] = field(default_factory=list)  # of its own loops' steps
    models: list[Spot] = field(default_factory=list)  # that those loops train
    modules: list[Spot] = field(default_factory=list)  # the same, of PyTorch's that have blocks
    in_float32: list[Spot] = field(default_factory=list)  # PyTorch's models, outside autocast
    optimizers: list[Spot] = field(default_factory=list)  # where it makes PyTorch's Adam
    arguments: list[Spot] = field(default_factory=list)  # where it sets transformers' Trainer up
    open_to_trainer: list[str] = field(default_factory=list)  # the remedies that those lack
    samples: int | None = None  # in the largest data set whose batch was varied
    rebatched: list[str] = field(default_factory=list)  # where it batches what it batches again

    @property
    def may_be_mixed(self) -> bool:
        is_trainers = "mixed_precision" in self.open_to_trainer
        return bool(self.first_layer or self.in_float32 or is_trainers)

    @property
    def may_recompute(self) -> bool:
        return bool(self.fits or self.models or self.modules or "recompute" in self.open_to_trainer)

    @property
    def may_be_lighter(self) -> bool:
        return bool(self.fits or self.optimizers or "lighter_optimizer" in self.open_to_trainer)

    @property
    def may_accumulate(self) -> bool:
        return bool(self.fits or self.arguments)


class Release(Struct, frozen=True):
    """Where a script tried to give memory back, and what was live afterwards."""

    where: str
    live_bytes: int


class Checkpoints(Struct, frozen=True):
    """Of a step that uses gradient checkpointing."""

    where: str
    segments: int
    layers_inside: int
    layers_outside: int


class LargestCall(Struct, frozen=True):
    """Of a model, outside training."""

    where: str
    batch: int


class Padding(Struct, frozen=True):
    length: int  # that the samples are padded to
    longest: int  # of those that were seen
    usual: int  # the length that 95% of them are within
    share: float  # of all their positions


class IdleCopy(Struct, frozen=True):
    """A model that was still there, and never used again, when one like it was made."""

    first: str
    second: str
    bytes: int  # of the first one's weights and optimizer


class HostCopy(Struct, frozen=True):
    """What a callback of Keras's makes of the weights on the host."""

    kind: Literal["histograms", "best_weights"]
    where: str
    bytes: int


class Undonated(Struct, frozen=True):
    """A jitted step that is given its last results, and returns new ones beside them."""

    function: str
    where: str  # it is called
    arguments: tuple[int, ...]
    bytes: int  # on one card


class KeptGraph(Struct, frozen=True):
    """A variable that gathers tensors of PyTorch's with their autograd graphs."""

    name: str
    where: str


class Clues(Struct, kw_only=True):
    """To the cause of a peak. After an OOM, they are of the run with no bound on the pool."""

    training_batch: int | None = None  # of a script that makes its own batches
    largest_call: LargestCall | None = None
    padding: Padding | None = None
    idle_copy: IdleCopy | None = None
    host_copy: HostCopy | None = None
    undonated: Undonated | None = None
    kept_graph: KeptGraph | None = None


class ScriptError(Struct, frozen=True):
    """The error that ended a script, and the innermost line of the user's behind it."""

    text: str
    where: str | None = None
    code: str | None = None

    def __str__(self) -> str:
        return f"`{self.text}`" + (f" at {self.where}" if self.where else "")


class ScriptFacts(Struct, kw_only=True, omit_defaults=True):
    command: list[str]
    is_module: bool = False
    flags: list[str] = field(default_factory=list)  # of tfmem's, that changed what it does
    ending: Ending = "killed"
    exit_status: int | None = None
    steps: int = 0
    worker: str | None = None  # its place in a cluster
    own_settings: list[str] = field(default_factory=list)  # of the script's, that were respected
    leaks: list[Leak] = field(default_factory=list)
    traces: dict[str, int] = field(default_factory=dict)  # of functions traced again and again
    big_inputs: list[BigInput] = field(default_factory=list)
    invented_reads: list[str] = field(default_factory=list)
    held_back: list[str] = field(default_factory=list)
    held_back_count: int = 0
    samples: list[Sample] = field(default_factory=list)
    cause: str | None = None  # of running out of memory, as `explain` names it
    cause_text: str | None = None
    user_line: str | None = None
    phases: list[ScriptPhase] = field(default_factory=list)
    needed_phases: list[ScriptPhase] = field(default_factory=list)  # with no bound on the pool
    needed_is_whole: bool = True  # whether that run was complete
    batch_size: int | None = None  # of its first fit or data set
    training: Training = field(default_factory=Training)
    models_held_by: str | None = None  # a variable of the script's
    growth_dropped_at: str | None = None
    release: Release | None = None
    checkpoints: Checkpoints | None = None
    steps_asked: int | None = None  # by --steps
    not_reached: list[str] = field(default_factory=list)  # parts of the script, in words
    unmeasured_processes: int = 0  # children that used a card
    failed_allocations: int = 0  # that the script caught
    skipped_lines: list[str] = field(default_factory=list)  # of a notebook, that would install
    allocator: str | None = None  # that it asked for in place of BFC
    tensorflow_has_card: bool = False  # beside JAX
    tensorflow_is_greedy: bool = False  # beside JAX, though the simulated run had it grow
    unconfined: bool = False  # the file shield had no Landlock behind it
    own_growth: bool | None = None  # if one of its own settings turns memory growth on or off
    caches_data: bool = False  # with tf.data
    calls_at_once: int = 1  # of Keras's, in as many threads
    error: ScriptError | None = None
    # Of loops whose data turned out to end where a jump had taken it, by place.
    lengths: dict[str, int] = field(default_factory=dict)
    lost_steps: int | None = None  # to the failures that it caught, where that was followed
    lost_of_run: tuple[int, int] = (0, 0)  # the iterations that lost their step, and all that ran
    growth: Growth | None = None
    carries_growth: bool = False  # to a shortened loop's end, which the first releases did not
    garbage: Garbage | None = None
    freed_early_bytes: int = 0  # by Python's collector, which a real run may hold at its peak
    forced_branches: list[str] = field(default_factory=list)  # whose conditions rest on results
    clues: Clues = field(default_factory=Clues)

    def note_batch(self, size: int, samples: int) -> None:
        """Of a data set whose batch can be varied. `samples` is not positive if it is unknown."""
        first, training = self.batch_size is None, self.training
        self.batch_size = size if first else max(size, self.batch_size or 0)
        known = samples > 0 and (first or training.samples is not None)
        training.samples = max(samples, training.samples or 0) if known else None

    @property
    def telling_phases(self) -> list[ScriptPhase]:
        """After an OOM, those that it would have had."""
        return self.needed_phases or self.phases

    @property
    def peaks_eagerly(self) -> bool:
        """Whether the steps that took the most were left uncompiled."""
        stepping = (each for each in self.phases if each.kind != "other")
        highest = max(stepping, key=lambda each: each.peak_bytes, default=None)
        return bool(highest and highest.eager_by)

    @property
    def complete(self) -> bool:
        """Whether every loop was reached and the script ran to its end."""
        return self.ending == "finished" and not self.not_reached
