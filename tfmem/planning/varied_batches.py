"""Checking that a script's trials really trained on batches of different sizes."""

from tfmem.capture.scripts import ScriptFacts, ScriptPhase
from tfmem.errors import UsageError
from tfmem.job.source import Script

_SAME_PEAK = 0.02
_BATCH_IN_FLIGHT = 0.5  # of a small model's peak, which holds one batch more in some runs
_LEFT_OVER = 0.1  # of another phase's growth, which can stay live during training


class VariedBatches:
    def __init__(self, script: Script, title: str, cards: int) -> None:
        self._script, self._title = script, title
        self._parts = cards * script.changes.gradient_accumulation  # that a batch is divided into
        self._trials: dict[int, ScriptFacts] = {}

    def note(self, batch: int, facts: ScriptFacts) -> None:
        """Refuses as soon as two trials that are well apart have trained on the same batches."""
        self._trials[batch] = facts
        unvaried = self.unvaried()
        if not unvaried or len(unvaried) < len(_training(facts)):
            return
        if self._script.takes_batch and self._has_an_effect():
            return  # as the user may mean it for another phase, such as `predict`
        advice = (
            "Have the script use the argument at {batch} as the size of its training batches."
            if self._script.takes_batch
            else "tfmem can vary only the `batch_size` of `fit` on arrays, `tf.data`'s `batch` and "
            "a DataLoader's `batch_size`. "
            "Have the script take the size as an argument, and write {batch} there."
        )
        raise UsageError(
            f"The batch of {unvaried[0]} was the same when tfmem tried {min(self._trials):,} as "
            f"when it tried {max(self._trials):,}, so {self._title} has no largest batch to find. "
            f"{advice}"
        )

    def unvaried(self) -> list[str]:
        """The names of the training phases that are known not to follow the batch."""
        return self._alike() if self._are_apart() else []

    def batch_to_settle_it(self) -> int | None:
        """One more to try, if the trials so far are too close together to tell."""
        if self._are_apart() or not self._alike():
            return None
        least = min(self._trials)
        return least // 2 if least >= 2 * self._parts else 2 * max(least, self._parts)

    def _are_apart(self) -> bool:
        return max(self._trials) >= 2 * max(min(self._trials), self._parts)

    def _has_an_effect(self) -> bool:
        small, large = self._trials[min(self._trials)], self._trials[max(self._trials)]
        before = {each.name: each.peak_bytes for each in small.phases}
        return any(
            each.peak_bytes > before.get(each.name, 0) * (1 + _SAME_PEAK) for each in large.phases
        )

    def _alike(self) -> list[str]:
        """Those with the same shapes and the same memory in the smallest trial and the largest.

        Shapes alone do not tell: a step may draw its batch from an iterator, and what a script
        does with the argument at {batch} need not change the first axis.
        """
        small, large = self._trials[min(self._trials)], self._trials[max(self._trials)]
        before, growth = _training(small), _peak(large) - _peak(small)
        has_grown = growth > _SAME_PEAK * _peak(small)
        return [
            name
            for name, phase in _training(large).items()
            if (old := before.get(name))
            and phase.batch_sizes == old.batch_sizes
            and (phase.batch_sizes or has_grown)
            and large.training.samples not in phase.batch_sizes  # the data is the limit
            and phase.peak_bytes - old.peak_bytes <= max(_wandering(old), _LEFT_OVER * growth)
        ]


def _wandering(phase: ScriptPhase) -> float:
    """The growth that is put down to chance, which is more where the shapes say so too."""
    return (_BATCH_IN_FLIGHT if phase.batch_sizes else _SAME_PEAK) * phase.peak_bytes


def _training(facts: ScriptFacts) -> dict[str, ScriptPhase]:
    return {each.name: each for each in facts.phases if each.kind in ("fit", "training")}


def _peak(facts: ScriptFacts) -> int:
    return max((each.peak_bytes for each in facts.phases), default=0)
