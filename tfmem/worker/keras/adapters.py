"""The data adapters of either Keras: what their batches are like, and stand-ins for them."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from typing import Any

import wrapt

from tfmem.worker.events import Batches
from tfmem.worker.script.batches import Picks, figures_of

_OF_ARRAYS = ("ArrayDataAdapter", "TensorLikeDataAdapter", "GenericArrayLikeDataAdapter")


class Served(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Either Keras's data adapter, giving other batches. It keeps the real data alive."""

    def __init__(
        self, adapter: Any, source: Batches, batches: Callable[[], Iterator[Any]], count: int | None
    ) -> None:
        super().__init__(adapter)
        self._self_source, self._self_count = source, count
        self._self_methods = source.serving(batches)

    def __getattr__(self, name: str) -> Any:
        return self._self_methods.get(name) or getattr(self.__wrapped__, name)

    def get_size(self) -> int | None:
        return self._self_count

    num_batches = property(get_size)


class Picked(Served):
    def should_recreate_iterator(self) -> bool:
        return True

    def on_epoch_end(self) -> None:
        pass

    on_epoch_begin = on_epoch_end


def is_cut_from_arrays(adapter: Any, source: Batches) -> bool:
    """If so, only its last batch can differ from the rest."""
    return type(adapter).__name__ in _OF_ARRAYS and not source.can_vary


def last_size(adapter: Any) -> int | None:
    size = adapter.partial_batch_size
    return size() if callable(size) else size  # type: ignore[no-any-return]


def has_grown(adapter: Any, source: Batches, picks: Picks) -> bool:
    """Whether a pipeline that was looked through now starts with a larger batch than any then."""
    if source.can_vary is False or "Generator" in type(adapter).__name__ or not picks.first:
        return False
    largest = max(figures_of(source.sizes(each)) for each in [*picks.first, *picks.special])
    with closing(one_epoch(adapter, source)) as batches, suppress(Exception):
        return figures_of(source.sizes(next(batches))) > largest
    return True  # so that its error is met again, and passed on


def refill(picked: list[Any], pick: Callable[[], Picks]) -> None:
    if (picks := pick()).first:
        picked[:] = picks.arranged(len(picked))[-len(picked) :]


def one_epoch(adapter: Any, source: Batches) -> Generator[Any, None, None]:
    getattr(adapter, "on_epoch_begin", lambda: None)()  # which starts a PyDataset's workers
    try:
        yield from source
    finally:
        adapter.on_epoch_end()
