"""The workloads of `selfcheck --backend=jax`, which need no TensorFlow. Usage: samples NAME"""

import sys
from typing import Any

import jax
import keras
import numpy as np
from keras import layers

_VOCABULARY, _WIDTH, _HEADS, _LENGTH, _BLOCKS = 8000, 512, 8, 256, 4


def _fit(model: Any, samples: Any, labels: Any, batch: int) -> None:
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(samples, labels, batch, verbose=0)


def transformer() -> None:
    tokens = keras.Input([_LENGTH], dtype="int32")
    x = layers.Embedding(_VOCABULARY, _WIDTH)(tokens)
    for _ in range(_BLOCKS):
        x = layers.LayerNormalization()(
            x + layers.MultiHeadAttention(_HEADS, _WIDTH // _HEADS)(x, x)
        )
        x = x + layers.Dense(_WIDTH)(layers.Dense(4 * _WIDTH, "gelu")(x))
    ids = np.ones((48, _LENGTH), "int32")
    _fit(keras.Model(tokens, layers.Dense(_VOCABULARY)(x)), ids, ids, 16)


def conv_net() -> None:
    model = keras.Sequential([keras.Input([96, 96, 3])])
    for filters in (32, 64, 128):
        model.add(layers.Conv2D(filters, 3, padding="same", activation="relu"))
        model.add(layers.MaxPooling2D())
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(10))
    _fit(model, np.ones((192, 96, 96, 3), "float32"), np.ones(192), 64)


def generation() -> None:
    """Greedy decoding in one compiled loop, which carries a KV cache."""
    batch, jnp = 32, jax.numpy
    table, projections = jnp.ones((_VOCABULARY, _WIDTH)), jnp.ones((_BLOCKS, 3, _WIDTH, _WIDTH))

    def decode(table: Any, projections: Any) -> Any:
        def step(position: Any, state: Any) -> Any:
            x, cache = table[state[0]], state[1]
            for block in range(_BLOCKS):
                query, key, value = x @ projections[block]
                cache = cache.at[block, :, :, position].set(jnp.stack([key, value]))
                scores = jax.nn.softmax(jnp.einsum("bd,btd->bt", query, cache[block, 0]))
                x = x + jnp.einsum("bt,btd->bd", scores, cache[block, 1])
            return jnp.argmax(x @ table.T, -1), cache

        empty = jnp.zeros((_BLOCKS, 2, batch, _LENGTH, _WIDTH))
        return jax.lax.fori_loop(0, _LENGTH, step, (jnp.zeros(batch, "int32"), empty))[0]

    jax.jit(decode)(table, projections).block_until_ready()


if __name__ == "__main__":
    {"transformer": transformer, "conv_net": conv_net, "generation": generation}[sys.argv[1]]()
