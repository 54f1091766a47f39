"""tfmem.OomGuard: a training step that survives the occasional batch which does not fit."""

from collections.abc import Callable, Sequence
from typing import Any

from tfmem.device.size_errors import outcome_of
from tfmem.errors import TfmemError, UsageError, require_choice
from tfmem.live.batch_parts import cut, require_splittable, row_counts
from tfmem.live.counts import TensorFlowCount, counted_devices
from tfmem.live.optimizer_slots import add_slots, state_of
from tfmem.logs.skips import judge_skips
from tfmem.units import MIB

_LEAST_SKIPS_TO_STOP = 5  # so that one early skip is not taken for a high share
_MOST_IN_A_ROW = 10


class TooManySkipsError(TfmemError, RuntimeError):
    """Batches are being skipped too often for the training to be trusted."""


class OomGuard:
    """Takes training steps, and splits or skips a batch that runs out of memory.

    Gradients are worked out before any weight is touched, so a batch that is skipped leaves the
    weights, their moving averages and the optimizer exactly as they were.

    Args:
        loss_fn: Gives the mean over a batch's samples of their losses. It is traced with
            tf.function. A batch is any nest of dense, sparse and ragged tensors with a row for
            each sample; None and scalars go to every part unchanged.
        model: Anything with `trainable_variables`.
        optimizer: Of Keras 3 or tf-keras, with or without loss scaling.
        on_oom: "split" halves the batch, again if need be, and accumulates the gradients; it
            skips only if one sample does not fit. "skip" skips at once.
        max_skip_share: Once more than this share of the batches has been skipped, and at least
            five, or ten in a row, `step` raises TooManySkipsError.

    Attributes:
        batches: How many `step` has been given.
        skipped: How many of those were dropped.
        split: How many were trained on in parts.
    """

    def __init__(
        self,
        loss_fn: Callable[[Any], Any],
        model: Any,
        optimizer: Any,
        *,
        on_oom: str = "split",
        max_skip_share: float = 0.05,
    ) -> None:
        import tensorflow as tf

        require_choice("on_oom", on_oom, ("split", "skip"))
        if not 0 <= max_skip_share <= 1:
            raise UsageError(f"max_skip_share must be from 0 to 1, not {max_skip_share}.")
        if tf.distribute.has_strategy():
            raise UsageError("OomGuard is for one device: an error in one replica aborts them all.")
        self.batches = self.skipped = self.split = self._in_a_row = 0
        self._loss_fn, self._model, self._optimizer = loss_fn, model, optimizer
        self._splits, self._max_skip_share = on_oom == "split", max_skip_share
        self._trained: list[int] | None = None

    def _follow_the_model(self) -> None:
        """Traces afresh whenever layers have been frozen or unfrozen."""
        import tensorflow as tf

        trained = list(map(id, self._model.trainable_variables))
        if trained != self._trained:
            add_slots(self._optimizer, self._model)
            self._trained = trained
            self._differentiate = tf.function(self._gradients, reduce_retracing=True)
            self._apply = tf.function(self._update, reduce_retracing=True)
            self._proven_level = -1  # the most that was live before an update that then fitted

    def step(self, batch: Any) -> Any:
        """Trains on a batch. Returns its loss, or None if it was skipped.

        Raises:
            UsageError: The batch is empty, or has to be split and has a part that is not one row
                for each sample. Nothing has then been changed.
        """
        size, parts = max(row_counts(batch), default=1), 1
        if not size:
            raise UsageError("The batch has no samples, so it has no mean loss. Leave it out.")
        self._follow_the_model()
        self.batches += 1
        state = [(each, _copy(each)) for each in getattr(self._model, "non_trainable_variables", [])
                 if _changes_in_forward_pass(each)]  # fmt: skip
        while (found := self._try(batch, size, parts)) is None:
            _restore(state)
            if not self._splits or parts >= size:
                return self._skip()
            if parts == 1:
                require_splittable(batch, self._loss_fn)
            parts = min(size, parts * 2)
        if not self._try_update(found[1]):
            _restore(state)
            return self._skip()
        self.split += parts > 1
        self._in_a_row = 0
        return found[0]

    def summary(self) -> str:
        """The counts, and whether the skips are rare enough to ignore."""
        split = f" {self.split:,} did not fit whole, and were split." if self.split else ""
        return judge_skips(self.skipped, self.batches) + split

    def _skip(self) -> None:
        self.skipped += 1
        self._in_a_row += 1
        too_many = (
            self.skipped >= _LEAST_SKIPS_TO_STOP
            and self.skipped > self._max_skip_share * self.batches
        )
        if too_many or (self._in_a_row >= _MOST_IN_A_ROW and self._max_skip_share < 1):
            raise TooManySkipsError(
                f"{self.skipped:,} of {self.batches:,} batches did not fit, which is too many to "
                "skip. Lower the batch size, or find a token budget with `tfmem plan --buckets`."
            )

    def _gradients(self, batch: Any, share: Any) -> tuple[Any, list[Any]]:
        import tensorflow as tf

        optimizer = self._optimizer
        scale = getattr(optimizer, "get_scaled_loss", getattr(optimizer, "scale_loss", tf.identity))
        with tf.GradientTape() as tape:
            loss = tf.cast(tf.reduce_mean(self._loss_fn(batch)), tf.float32) * share
            scaled = scale(loss)
        gradients = tape.gradient(scaled, self._model.trainable_variables)
        return loss, getattr(optimizer, "get_unscaled_gradients", list)(gradients)

    def _try(self, batch: Any, size: int, parts: int) -> tuple[Any, list[Any]] | None:
        import tensorflow as tf

        total, sums, rows = 0.0, None, -(-size // parts)
        try:
            for start in range(0, size, rows):
                part = cut(batch, start, rows) if parts > 1 else batch
                loss, gradients = self._differentiate(
                    part, tf.constant(min(rows, size - start) / size)
                )
                total, sums = (
                    total + loss,
                    gradients if sums is None else list(map(_add, sums, gradients)),
                )
        except tf.errors.OpError as error:
            if outcome_of(error) is None:
                raise
            return None
        return total, sums or []

    def _update(self, gradients: list[Any]) -> None:
        pairs = zip(gradients, self._model.trainable_variables, strict=True)
        # When a compiled update finds no room, XLA frees the very variables it was to change.
        inner = getattr(self._optimizer, "inner_optimizer", self._optimizer)
        compiles = getattr(inner, "jit_compile", False)
        if compiles:
            inner.jit_compile = False
        try:
            self._optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])
        finally:
            if compiles:
                inner.jit_compile = True

    def _try_update(self, gradients: list[Any]) -> bool:
        """Applies an update, and rolls it back if it does not fit. It needs the same room each
        time, so a copy is kept on the host only when more is live than at any update before."""
        import tensorflow as tf

        try:
            self._apply.get_concrete_function(gradients)  # which builds the optimizer at first
        except tf.errors.ResourceExhaustedError as error:
            raise TfmemError(
                "The optimizer's own state does not fit, which no batch size will change. Use a "
                "lighter optimizer, or train fewer layers."
            ) from error
        memory = map(tf.config.experimental.get_memory_info, counted_devices(TensorFlowCount)[:1])
        level = sum(each["current"] for each in memory)
        saved = None
        if level > self._proven_level:
            inner = getattr(self._optimizer, "inner_optimizer", self._optimizer)
            saved = [
                (each, _copy(each)) for each in (*self._model.trainable_variables, *state_of(inner))
            ]
        try:
            self._apply(gradients)
        except tf.errors.OpError as error:
            if outcome_of(error) is None:
                raise
            if saved is None:
                raise TfmemError(
                    "The optimizer's update ran out of memory part of the way through, though it "
                    "has fitted before. Restore the last checkpoint, and lower the batch size."
                ) from error
        else:
            self._proven_level = max(self._proven_level, level + (MIB if saved else 0))
            return True
        gradients.clear()  # which makes the room to restore in
        _restore(saved)
        return False


def _changes_in_forward_pass(variable: Any) -> bool:
    """Whether it is as small as a moving statistic or a random state, unlike a frozen weight."""
    return sum(axis > 2 for axis in variable.shape) <= 1


def _copy(variable: Any) -> Any:
    return variable.numpy()


def _restore(saved: Sequence[tuple[Any, Any]]) -> None:
    for variable, value in saved:
        variable.assign(value)


def _add(total: Any, gradient: Any) -> Any:
    import tensorflow as tf

    return None if total is None else tf.convert_to_tensor(total) + tf.convert_to_tensor(gradient)
