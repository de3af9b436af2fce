"""Arrays of every kind: real, abstract, and random keys."""

from collections.abc import Sequence
from types import ModuleType

import jax
import numpy as np
from jax import numpy as jnp
from jax.sharding import Sharding

from jinit.common.types import Leaf


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def numpy_for(*values: object) -> ModuleType:
    """NumPy, which compiles nothing, unless a value is JAX's and so may be traced."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def is_typed_key(array: Leaf) -> bool:
    return jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)


def unwrap_key(array: Leaf) -> Leaf:
    """A key's integers. Any other array stays as it is."""
    return jax.random.key_data(array) if is_typed_key(array) else array


def wrap_keys(arrays: Sequence[Leaf], likes: Sequence[Leaf]) -> list[Leaf]:
    """Undo `unwrap_key` wherever `likes` has a key."""
    return [
        jax.random.wrap_key_data(array, dtype=like.dtype) if is_typed_key(like) else array
        for array, like in zip(arrays, likes, strict=True)
    ]


def as_numbers(array: Leaf) -> np.ndarray:
    """An array on the host. A key becomes its integers."""
    with jax.core.eval_context():
        return np.asarray(unwrap_key(array))


def own_copy(array: Leaf, sharding: Sharding | jax.P | None = None) -> jax.Array:
    """The array in a new buffer, so that donating a result takes nothing from the user."""
    if isinstance(array, np.ndarray):
        array = array.copy()  # JAX may adopt NumPy's memory, or read it later.
        return jax.device_put(array, sharding)
    return jax.device_put(array, sharding, may_alias=False)


def shape_of(array: Leaf) -> jax.ShapeDtypeStruct:
    """An array's shape, dtype and, if it is spread over a mesh, its sharding."""
    known = jax.typeof(array) if isinstance(array, jax.core.Tracer) else array
    sharding = getattr(known, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.empty:
        sharding = None
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)
