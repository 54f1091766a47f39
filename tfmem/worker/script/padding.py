"""How much of a script's sequences is padding, going by the batches that pass on the host."""

import sys
from collections import defaultdict
from typing import Any

from tfmem.capture.scripts import Padding
from tfmem.keras_arguments import flatten

_LEAST_LENGTH, _MOST_LOOKS, _MOST_VALUES = 64, 32, 2**24
_DENSE = 0.9  # the least share of a sample that differs from the padding, unlike a one-hot row's
_NEARLY_ALL = 0.95


class PaddingMeter:
    def __init__(self) -> None:
        self._used = defaultdict[int, list[int]](list)  # each sample's length, by the padded one
        self._looks = 0

    def look_at(self, batch: Any) -> None:
        """Takes a batch or a whole array. Of inputs with their labels, only the inputs count."""
        if self._looks >= _MOST_LOOKS:
            return
        while isinstance(batch, tuple | list) and batch:
            batch = next((each for each in batch if _has_arrays(each)), None)
        if arrays := list(filter(_is_on_host, flatten(batch))):
            self._looks += 1
            found = dict[int, list[int]]()  # of one array of each length, as a mask tells the same
            for array in map(sys.modules["numpy"].asarray, arrays):
                is_long = array.ndim in (2, 3) and array.shape[1] >= _LEAST_LENGTH
                if is_long and array.size and array.dtype.kind in "biuf":
                    some = array[:: -(-array.size // _MOST_VALUES)]
                    found[array.shape[1]] = found.get(array.shape[1]) or _used_lengths(some)
            for length, used in found.items():
                self._used[length] += used

    def found(self) -> Padding | None:
        """That of the longest input which is padded."""
        length = max((n for n, used in self._used.items() if used), default=0)
        if not length:
            return None
        used = sorted(self._used[length])
        share = 1 - sum(used) / (length * len(used))
        return Padding(length, used[-1], used[int(len(used) * _NEARLY_ALL)], share)


padding = PaddingMeter()  # of this process


def _has_arrays(part: Any) -> bool:
    return any(len(each.shape) for each in flatten(part) if _is_on_host(each))


def _is_on_host(array: Any) -> bool:
    return type(array).__name__ == "ndarray" or (
        type(array).__name__ == "EagerTensor"
        and "CPU" in array.backing_device
        and array.dtype.is_numeric
    )


def _used_lengths(array: Any) -> list[int]:
    """The length of each sample without the run of one value at its start or its end."""
    numpy, length = sys.modules["numpy"], array.shape[1]
    steps, found = array.reshape(len(array), length, -1), list[int]()
    for rows in (steps[:, ::-1], steps):
        values, counts = numpy.unique(rows[:, 0, 0], return_counts=True)
        is_real = (rows != values[counts.argmax()]).any(axis=2)
        is_real = is_real[is_real.any(axis=1)]  # a row of one value is made up, and tells nothing
        used = length - is_real.argmax(axis=1)
        if used.size and is_real.sum() >= _DENSE * used.sum():
            found = min(found or used.tolist(), used.tolist(), key=sum)
    return found
