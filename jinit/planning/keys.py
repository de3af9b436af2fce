"""From the user's key to each leaf's."""

import hashlib

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, Sharding

from jinit.common.arrays import as_numbers
from jinit.common.types import Leaf


def key_for(key: Array, path: str) -> Array:
    """The key's bits, flipped by a hash of the path. Unlike `fold_in`, it compiles nothing."""
    data: Leaf = jax.random.key_data(key)
    words = np.frombuffer(hashlib.blake2b(path.encode()).digest(), "<u4")[: data.size]
    data = data if isinstance(data, jax.core.Tracer) else np.asarray(data)
    return jax.random.wrap_key_data(data ^ words, impl=jax.random.key_impl(key))


def uncommit(key: Array) -> tuple[Array, Sharding | None]:
    """The same key, free to be used on any device, and the one device that it was put on."""
    if isinstance(key, jax.core.Tracer) or not getattr(key, "committed", False):
        return key, None
    if isinstance(key.sharding, NamedSharding):
        return key, None
    numbers: Leaf = as_numbers(key)
    free = jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(key))
    return free, key.sharding
