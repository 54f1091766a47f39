"""Filling in what a shortened call of Keras's returns, as scripts rely on its size."""

from typing import Any

from tfmem.worker.events import Batches


def pad_predictions(source: Batches, picked: list[Any], skipped: int, result: Any) -> Any:
    import numpy as np  # only now, as a script may set variables that it reads on import

    elements = [sum(count for count, _ in source.sizes(batch)[:1]) for batch in picked]

    def padded(output: Any) -> Any:
        rows = len(output) * elements[0] * skipped // sum(elements)
        return np.concatenate([output, np.zeros((rows, *output.shape[1:]), output.dtype)])

    return source.map_arrays(padded, result)


def pad_history(history: Any, epochs: range) -> None:
    """Gives each skipped epoch an entry, as scripts plot the history and go on from its end."""
    for values in history.history.values():
        values += values[-1:] * (len(epochs) - len(history.epoch))
    history.epoch[:] = epochs


def drop_validations(history: Any, wanted: set[int]) -> None:
    """Leaves entries for only as many validations as the script had asked for."""
    for name in [each for each in history.history if each.startswith("val_")]:
        del history.history[name][len(wanted.intersection(history.epoch)) :]
