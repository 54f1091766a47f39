"""Ops of JAX's from each CUDA library, and those that have kernels of their own."""

import jax
import jax.numpy as jnp
from jax.experimental import sparse
from jax.lax import linalg

small, large, many = jnp.ones((24, 24)), jnp.ones((1100, 1100)), jnp.ones((8, 24, 24))
row, algorithms = large[0], linalg.SvdAlgorithm

OPS = [
    *(
        lambda name=name, x=x: getattr(jnp.linalg, name)(x)
        for name in ("inv", "qr", "svd", "eigh", "cholesky")
        for x in (large, many)
    ),
    lambda: jnp.linalg.eigh(small),
    lambda: linalg.eig(
        small, compute_left_eigenvectors=False, implementation=linalg.EigImplementation.CUSOLVER
    ),
    lambda: linalg.svd(small, algorithm=algorithms.JACOBI),
    lambda: linalg.svd(small, algorithm=algorithms.POLAR),
    lambda: linalg.tridiagonal(small),
    lambda: linalg.tridiagonal_solve(row, row, row, large),
    lambda: linalg.symmetric_product(small, small),
    lambda: linalg.cholesky_update(small, small[0]),
    lambda: jnp.fft.irfft2(jnp.fft.rfft2(large)),
    lambda: jnp.argsort(large.ravel()),
    lambda: jax.lax.top_k(large, 8),
    lambda: jnp.cumsum(large.ravel()),
    lambda: sparse.coo_fromdense(small, nse=600) @ small,
    lambda: sparse.csr_todense(sparse.csr_fromdense(small, nse=600)),
]
for op in OPS:
    jax.block_until_ready(jax.jit(op)())
