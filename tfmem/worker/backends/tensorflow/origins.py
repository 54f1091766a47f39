"""Where ops come from on TensorFlow, whose AutoGraph rewrites the user's code."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.util import tf_stack

from tfmem.capture.records import Frame, Stack
from tfmem.job.protocol import SITE_MARK
from tfmem.units import KIB
from tfmem.worker.backends.tensorflow.op_callbacks import after_each_op
from tfmem.worker.backends.tensorflow.tensor_marks import elements_of
from tfmem.worker.error_boundary import Call
from tfmem.worker.keras.origins import OriginTracker, python_stack
from tfmem.worker.patches import patch
from tfmem.worker.stack import is_users_file

_LEAST_ELEMENTS = KIB  # of an eager result that is worth a walk of the stack
REPLAY_SCOPE = "recomputed"


def stack_of(traceback: Iterable[Any]) -> Stack:
    """The user's part of one of TensorFlow's tracebacks, in which AutoGraph's code is mapped."""
    own = (each for each in traceback if is_users_file(each.filename))
    return tuple(Frame(each.filename, each.lineno or 0, each.name) for each in own)


def stack_now() -> Stack:
    return stack_of(tf_stack.extract_stack()) if tf.inside_function() else python_stack()


class TensorFlowOrigins(OriginTracker):
    def _stack(self) -> Stack:
        return stack_now()

    def _replays(self) -> bool:
        return REPLAY_SCOPE in tf.get_current_name_scope().split("/")

    def _infers_shapes(self) -> bool:
        return tf.inside_function() and "scratch_graph" in tf.compat.v1.get_default_graph().name

    def mark_eager_ops(self) -> None:
        """Follows each sizeable eager op with a trace event that tells where it was run."""
        after_each_op(self._after_op, "eager_op")
        patch("make_tensor", self._on_conversion)

    def _after_op(
        self,
        kind: Any,
        inputs: Any,
        attrs: Any,
        outputs: Any,
        op_name: Any = None,
        graph: Any = None,
    ) -> None:
        if self.active and graph is None and (kind[:2] in ("__", b"__") or _is_sizeable(outputs)):
            self._mark()

    def _on_conversion(self, call: Call) -> Any:
        tensor = call()
        if self.active and _is_sizeable([tensor]):
            self._mark()
        return tensor

    def _mark(self) -> None:
        with tf.profiler.experimental.Trace(f"{SITE_MARK}{self.here()}"):
            pass


def _is_sizeable(tensors: Any) -> bool:
    return any(
        hasattr(each, "_num_elements") and elements_of(each) >= _LEAST_ELEMENTS
        for each in tensors or ()
    )
