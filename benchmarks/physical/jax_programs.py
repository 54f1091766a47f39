"""Usage: python jax_programs.py NAME. Runs one program in plain JAX, or in Flax and Optax."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np


def noise(*shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(0).random(shape, "float32"), dtype)


def flax_transformer(recompute=False):
    import optax
    from flax import linen

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            x += linen.MultiHeadDotProductAttention(12)(linen.LayerNorm()(x))
            return x + linen.Dense(768)(linen.gelu(linen.Dense(3072)(linen.LayerNorm()(x))))

    blocks = [(linen.remat(Block) if recompute else Block)() for _ in range(6)]
    model = linen.Sequential([linen.Embed(16000, 768), *blocks, linen.Dense(16000)])
    tokens, optimizer = jnp.ones((16, 512), "int32"), optax.adamw(1e-4)
    weights = jax.jit(model.init)(jax.random.key(0), tokens)
    state = optimizer.init(weights)

    def loss(weights, tokens):
        logits = model.apply(weights, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights, state, tokens):
        updates, state = optimizer.update(jax.grad(loss)(weights, tokens), state, weights)
        return optax.apply_updates(weights, updates), state

    for _ in range(3):
        weights, state = jax.block_until_ready(step(weights, state, tokens))
    return weights


def scanned_layers():
    def loss(kernels, x):
        return jax.lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), x, kernels)[0].sum()

    return jax.jit(jax.grad(loss))(noise(24, 2048, 2048), noise(4096, 2048))


def gradients_of_each_example():
    def loss(kernels, x):
        return functools.reduce(lambda x, kernel: jnp.tanh(x @ kernel), kernels, x).sum()

    def clipped(kernels, x):
        each = jax.vmap(jax.grad(loss), (None, 0))(kernels, x)
        norm = jnp.sqrt(sum((part**2).sum((1, 2)) for part in each))
        return [(part / norm[:, None, None]).mean(0) for part in each]

    return jax.jit(clipped)([noise(1024, 1024) for _ in range(4)], noise(128, 16, 1024))


def op_by_op():
    def loss(kernels, x):
        return functools.reduce(lambda x, kernel: jax.nn.gelu(x @ kernel), kernels, x).mean()

    return jax.grad(loss)([noise(2048, 2048) for _ in range(6)], noise(8192, 2048))


def closed_over_table():
    table = np.random.default_rng(0).random((131072, 1024), "float32")
    return jax.jit(lambda rows: jnp.asarray(table)[rows].sum())(np.arange(8))


def nearest_neighbours():
    nearest = jax.jit(lambda queries, keys: jax.lax.top_k(queries @ keys.T, 100))
    return nearest(noise(1024, 256), noise(200_000, 256))


PROGRAMS = {
    "flax": flax_transformer,
    "flax_remat": lambda: flax_transformer(recompute=True),
    "scan": scanned_layers,
    "per_example": gradients_of_each_example,
    "op_by_op": op_by_op,
    "constant": closed_over_table,
    "top_k": nearest_neighbours,
    "sort": lambda: jax.jit(jnp.argsort)(noise(100_000_000)),
    "fft": lambda: jax.jit(lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) ** 2))(noise(64, 1024, 1024)),
    "fft_prime": lambda: jax.jit(jnp.fft.fft)(noise(256, 100_003)),
    "cholesky": lambda: jax.jit(lambda x: jnp.linalg.cholesky(x @ x.T))(noise(8192, 8192)),
    "solve": lambda: jax.jit(jnp.linalg.solve)(noise(8192, 8192), noise(8192, 64)),
    "qr": lambda: jax.jit(jnp.linalg.qr)(noise(16384, 4096)),
    "eigh": lambda: jax.jit(jnp.linalg.eigh)(noise(6144, 6144)),
    "svd": lambda: jax.jit(lambda x: jnp.linalg.svd(x, full_matrices=False))(noise(8192, 2048)),
}

if __name__ == "__main__":
    jax.block_until_ready(PROGRAMS[sys.argv[1]]())
