"""Make weights where they will live, so that each device computes only its own shard."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Draw = Callable[[Array, tuple[int, ...], np.dtype], Array]


def draw_sharded(
    draw: Draw,
    key: Array,
    shape: tuple[int, ...],
    dtype: np.dtype,
    sharding: NamedSharding | PartitionSpec,
    cache: bool,
) -> Array:
    """`draw(key, shape, dtype)` with this sharding, on a mesh with explicit or automatic axes."""
    if isinstance(sharding, PartitionSpec):
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            raise ValueError(
                f"out_sharding={sharding} needs a mesh. Call the initializer inside "
                "`with jax.set_mesh(mesh):`, or pass NamedSharding(mesh, spec)."
            )
        sharding = NamedSharding(mesh, sharding)
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"out_sharding must be a NamedSharding or a PartitionSpec: {sharding!r}.")
    sharding.shard_shape(shape)  # Raises if the mesh does not divide the shape.
    compiled = (_compile if cache else _compile.__wrapped__)(draw, shape, dtype, sharding)
    return compiled(key)


@functools.lru_cache(maxsize=256)
def _compile(
    draw: Draw, shape: tuple[int, ...], dtype: np.dtype, sharding: NamedSharding
) -> Callable[[Array], Array]:
    mesh = sharding.mesh

    def sharded(key: Array) -> Array:
        def whole(key: Array) -> Array:
            return draw(key, shape, dtype)

        if not mesh.explicit_axes:
            return jax.lax.with_sharding_constraint(whole(key), sharding)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            axes = mesh.explicit_axes
            return jax.sharding.auto_axes(whole, axes=axes, out_sharding=sharding.spec)(key)

    return jax.jit(sharded, out_shardings=sharding) if isinstance(mesh, Mesh) else jax.jit(sharded)
