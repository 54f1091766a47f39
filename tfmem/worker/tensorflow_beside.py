"""What TensorFlow holds of the card where it only reads the data for another framework."""

import os
import sys

from tfmem.worker.events import SLIGHT_BYTES


def has_tensorflow_started() -> bool:
    context = sys.modules.get("tensorflow.python.eager.context")
    return bool(context and getattr(context.context_safe(), "_initialized", False))


def tensorflow_has_card() -> bool:
    """Under another backend Keras turns its memory growth on, and it may then hold very little."""
    if not has_tensorflow_started():
        return False
    config = sys.modules["tensorflow"].config
    if not (cards := config.get_visible_devices("GPU")):
        return False
    grows = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
    grows = grows or config.experimental.get_memory_growth(cards[0])
    return not grows or bool(config.experimental.get_memory_info("GPU:0")["peak"] > SLIGHT_BYTES)
