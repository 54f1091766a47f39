"""Calling back after each eager op. TensorFlow keeps such callbacks for each thread apart."""

import threading
from collections.abc import Callable
from typing import Any

from tensorflow.python.framework import op_callbacks

from tfmem.worker.error_boundary import Call, guarded
from tfmem.worker.patches import patch


def on_own_thread() -> bool:
    """False on one of TensorFlow's, as when tf.data runs a generator."""
    return not isinstance(threading.current_thread(), threading._DummyThread)


def after_each_op(callback: Callable[..., None], name: str) -> None:
    """Adds a callback in this thread, and in any other as that first uses the runtime."""
    safe, thread = guarded(callback, name), threading.local()

    def add() -> None:
        thread.has_it = True
        if on_own_thread():
            op_callbacks.add_op_callback(safe)

    def on_use(call: Call) -> Any:
        if not hasattr(thread, "has_it"):
            add()
        return call()

    add()
    patch("start_tensorflow", on_use)
