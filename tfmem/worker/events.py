"""What passes between a script's monitor and a backend, which only reports and obeys."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from tfmem.capture.scripts import ScriptFacts, ScriptPhase, Spot
from tfmem.units import MIB
from tfmem.worker.session import Backend

SETUP = "setup"  # names a stretch of the trace that is no part of a step
SLIGHT_BYTES = 32 * MIB  # a framework that only reads data beside another holds less of the card
BIG_INPUT_BYTES = 32 * MIB  # of a data set that is worth keeping off the card
_MANY_TRACES = 5  # as in TensorFlow's own warning


def often_traced(traces: Counter[tuple[str, object]]) -> dict[str, int]:
    """Takes the count of each function's traces, by its name and its code."""
    return {name: count for (name, _), count in traces.most_common(5) if count >= _MANY_TRACES}


class Batches(Protocol):
    """A data set as its backend sees it. Iterating over it reads the script's own pipeline."""

    data_set: Any
    is_on_host: bool  # so that its batches can be looked at without touching the card
    can_vary: bool | None  # in more than their count of samples; None if it declares no shapes
    is_fixed: bool  # all its batches are declared to have one shape

    def __iter__(self) -> Iterator[Any]: ...
    @property
    def count(self) -> float | None:
        """How many batches it has, which may be infinite, or None if that is unknown."""

    def sizes(self, batch: Any) -> list[tuple[int, int]]: ...
    def map_arrays(self, function: Callable[[Any], Any], nest: Any) -> Any:
        """Applies a function, on the host, to each array of a batch or of a model's outputs."""

    def serving(self, batches: Callable[[], Iterator[Any]]) -> dict[str, Any]:
        """The methods, by name, with which a data adapter of Keras's gives other batches."""


class Predictions(Protocol):
    """Stands in for the outputs of the batches that a shortened `predict` skips."""

    are_joined: bool  # with the others, so that the result has its whole size

    def release(self) -> None: ...


class Compilation(NamedTuple):
    words: str | None
    step: bool = False
    calls: bool = False  # some calls of a model, such as `predict`, if not its training step
    models: Sequence[Any] = ()  # that were called, other than Keras's


class Events(Protocol):
    """What a backend tells the monitor."""

    facts: ScriptFacts  # in which it may note what it sees
    stretch: str  # the name of the part of the trace that is under way

    training_steps: int

    def note_spot(self, spots: list[Spot], model: Any) -> None:
        """Adds the line that is running, or for a model that of its loop, as a remedy's place."""

    @property
    def phase(self) -> ScriptPhase: ...
    def end_stretch(self, then: str) -> None: ...
    def stepped(self, training: bool) -> None: ...
    def trains_on(self, inputs: Any) -> None:
        """These are given to a part of a training step, in a loop of the script's own."""

    def given(self, inputs: Any) -> None:
        """These are given to a step of any kind."""

    def updated(self, optimizer: int) -> None:
        """The optimizer with this identity has been applied."""

    def skipped_updates(self, optimizer: int) -> int:
        """How many more times it would have been, in the iterations that were left out."""

    def step_failed(self, error: Exception) -> None: ...
    def found_new_work(self) -> None:
        """A variable was made or a program compiled, so what follows is worth tracing."""

    def paused_between_ops(self) -> None:
        """Many ops have run, and none is running now."""

    def own_profile_began(self) -> None: ...
    def own_profile_ended(self) -> None: ...
    def pass_began(self, iterator: Any, batches: Batches) -> None: ...


class Watcher(Protocol):
    """What the monitor asks of a backend. It is made with the `Events` to tell, and the job."""

    backend: Backend
    sees_every_step: bool  # and not only those of Keras's calls
    work_in_a_part: int  # of the trace, beyond which that takes too much of the host's memory

    def work_done(self) -> int:
        """A count that rises whenever the framework does anything."""

    def is_tracing(self) -> bool:
        """Whether the script's code is being traced into a graph, and not run."""

    def sizes(self, batch: Any) -> list[tuple[int, int]]:
        """Of each array in a batch, its elements and those of its longest row."""

    def number_of(self, scalar: Any) -> float | None:
        """The value of a tensor or a variable, or None if the card has not computed it."""

    def hold(self, size: int) -> object:
        """An array of this many bytes on the card."""

    def batches_of(self, adapter: Any) -> Batches | None:
        """Those of a data adapter of Keras's, or None if it fails, as it then will for Keras."""

    def hold_predictions(self, outputs: Any, batches: int) -> Predictions:
        """Takes the room of this many more batches with outputs like these."""

    def unraised_error(self) -> BaseException | None:
        """Waits for the device, and returns any failure that the script has not been told of."""

    def finish(self) -> Compilation:
        """Adds to the facts what only the end of the script can tell."""
