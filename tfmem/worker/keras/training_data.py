"""Seeing the first batch that `fit` trains on, so that `plan` can tell whether it varied it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from tfmem.keras_arguments import KERAS_BATCH_SIZE, first_array, leading_sizes


def with_first_batch_noted(
    given: dict[str, Any], note: Callable[[set[int]], None]
) -> dict[str, Any]:
    """Returns the arguments of `fit`, and tells `note` the leading sizes of a batch of its data."""
    data = given.get("x")
    if inspect.isgenerator(data):  # which can be read only once
        return given | {"x": _noting(data, note)}
    with contextlib.suppress(Exception):  # if the script's data fails, it will do so for Keras too
        if first_array(data) is not None:
            note({int(given.get("batch_size") or KERAS_BATCH_SIZE)})
        elif hasattr(data, "on_epoch_end"):
            note(leading_sizes(data[0]))  # type: ignore[index]
        elif not isinstance(data, Iterator) and "distribute" not in type(data).__module__:
            note(leading_sizes(next(iter(data))))  # type: ignore[arg-type]
    return given


def _noting(batches: Iterator[Any], note: Callable[[set[int]], None]) -> Iterator[Any]:
    for number, batch in enumerate(batches):
        if not number:
            note(leading_sizes(batch))
        yield batch
