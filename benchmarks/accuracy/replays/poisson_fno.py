"""A Fourier neural operator in plain JAX, on 64 x 64 grids: poisson_fno.py SAMPLES."""

import os
import sys

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = ".6"

import jax
import jax.numpy as jnp
import numpy as np

SIDE, WIDTH, MODES, BATCH = 64, 32, 16, 32
samples, rng, key = int(sys.argv[1]), np.random.default_rng(0), jax.random.PRNGKey(0)


def fields(n):
    return [jnp.asarray(rng.random((n, SIDE, SIDE, *last), "float32")) for last in ((3,), ())]


def normal(*shape):
    return jax.random.normal(key, shape) * 0.01


def forward(net, grids):
    x = jnp.einsum("nhwi,ic->nchw", grids, net["lift"])
    for depth, layer in enumerate(net["layers"], 1):
        spectrum = jnp.fft.rfft2(x)
        kept = jnp.zeros_like(spectrum)
        corners = slice(MODES), slice(-MODES, None)
        for rows, (real, imaginary) in zip(corners, layer["corners"], strict=True):
            mixed = jnp.einsum(
                "nihw,ichw->nchw", spectrum[:, :, rows, :MODES], real + 1j * imaginary
            )
            kept = kept.at[:, :, rows, :MODES].set(mixed)
        local = jnp.einsum("nihw,ic->nchw", x, layer["kernel"]) + layer["bias"][:, None, None]
        x = jnp.fft.irfft2(kept, (SIDE, SIDE)) + local
        if depth < len(net["layers"]):
            x = jax.nn.gelu(x)
    x = jax.nn.gelu(jnp.einsum("nhwi,ic->nhwc", x.transpose(0, 2, 3, 1), net["wide"]) + net["bias"])
    return jnp.einsum("nhwi,ic->nhwc", x, net["out"])[..., 0]


@jax.jit
def step(net, adam, x, y):
    """One step of Adam, with no argument donated."""
    loss, slopes = jax.value_and_grad(lambda net: jnp.mean((forward(net, x) - y) ** 2))(net)
    count = adam[0] + 1
    means = jax.tree.map(lambda g, m: 0.1 * g + 0.9 * m, slopes, adam[1])
    squares = jax.tree.map(lambda g, v: 0.001 * g**2 + 0.999 * v, slopes, adam[2])

    def moved(weight, m, v):
        return weight - 1e-3 * (m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8))

    return jax.tree.map(moved, net, means, squares), (count, means, squares), loss


@jax.jit
def score(net):
    """The relative error on the test set, which is compiled in as a constant."""
    wrong = forward(net, test_x) * 0.5 + 0.01 - test_y
    errors = jnp.sqrt(jnp.sum(wrong**2, (1, 2))) / (jnp.sqrt(jnp.sum(test_y**2, (1, 2))) + 1e-12)
    return errors.mean(), errors.std()


train_x, train_y = fields(samples)
test_x, test_y = fields(100)
net = {
    "lift": normal(3, WIDTH),
    "layers": [
        {
            "corners": [[normal(WIDTH, WIDTH, MODES, MODES) for _ in range(2)] for _ in range(2)],
            "kernel": normal(WIDTH, WIDTH),
            "bias": jnp.zeros(WIDTH),
        }
        for _ in range(4)
    ],
    "wide": normal(WIDTH, 128),
    "out": normal(128, 1),
    "bias": jnp.zeros(128),
}
assert sum(leaf.size for leaf in jax.tree.leaves(net)) == 4_202_976
adam = jnp.zeros((), "int32"), *(jax.tree.map(jnp.zeros_like, net) for _ in range(2))
for _ in range(2):
    for rows in rng.permutation(samples).reshape(-1, BATCH)[:8]:
        net, adam, _ = step(net, adam, train_x[rows], train_y[rows])
    float(score(net)[0])
jax.jit(forward)(net, test_x[:1]).block_until_ready()
print("READ run", jax.devices()[0].memory_stats()["peak_bytes_in_use"])
