"""Each of JAX's ways to use several cards, and each collective that XLA emits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

cards = jax.devices()
mesh = Mesh(np.array(cards).reshape(2, -1), ("rows", "columns"))
x = jax.device_put(np.ones((1024, 1024), "float32"), NamedSharding(mesh, P("rows", "columns")))
each = functools.partial(jax.shard_map, mesh=mesh, in_specs=x.sharding.spec, check_vma=False)


@jax.jit
@each(out_specs=x.sharding.spec)
def by_hand(part):
    part = jax.lax.psum(part, "rows") + jax.lax.pmax(part, ("rows", "columns"))
    part = jax.lax.all_gather(jnp.tile(part, (16, 1)), "columns", tiled=True)
    part = jax.lax.psum_scatter(jnp.tanh(part), "columns", tiled=True)
    part = jax.lax.all_to_all(jnp.tanh(part), "rows", 0, 0, tiled=True)
    return jax.lax.ppermute(jnp.tanh(part), "rows", [(0, 1), (1, 0)])[::16]


by_hand(x).block_until_ready()
jax.jit(lambda x: x @ x.T, out_shardings=NamedSharding(mesh, P()))(x).block_until_ready()
mean = jax.pmap(lambda part: jax.lax.pmean(part, "cards"), "cards")
mean(np.ones((len(cards), 256), "float32")).block_until_ready()
