"""Which backend a model of Keras 3's is on."""

from typing import Any

import keras

from tfmem.errors import UsageError


def is_on_jax(model: Any) -> bool:
    return isinstance(model, keras.layers.Layer) and keras.backend.backend() == "jax"


def require_a_known_backend(model: Any, remedy: str) -> None:
    name = keras.backend.backend()
    if isinstance(model, keras.layers.Layer) and name not in ("tensorflow", "jax"):
        raise UsageError(f"tfmem's {remedy} is for TensorFlow and JAX, and Keras is on {name}.")
