"""The bits of `jax.random.bits`, in a form that XLA fuses into one loop.

On the CPU, JAX runs Threefry's rounds as a loop over whole arrays. Written out, they stay in
vector registers. Element i depends only on the key and i, so any part can be made on its own.
The rounds are from Salmon et al. 2011, doi.org/10.1145/2063384.2063405.
"""

import math

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def is_counter_based(key: Array) -> bool:
    """Whether JAX makes element i of this key's bits from Threefry's counter i."""
    return jax.random.key_impl(key) == "threefry2x32" and jax.config.values.get(
        "jax_threefry_partitionable", True
    )


def random_bits(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """The same as `jax.random.bits`, for uint32 and uint64."""
    if not is_counter_based(key):
        return jax.random.bits(key, shape, dtype)
    if math.prod(shape) <= 2**32:
        return bits_at(key, np.uint32(0), _flat_index(shape, np.uint32), dtype)
    with jax.enable_x64():
        index = _flat_index(shape, np.uint64)
        high, low = (index >> np.uint64(32)).astype(np.uint32), index.astype(np.uint32)
    return bits_at(key, high, low, dtype)


def bits_at(key: Array, high: ArrayLike, low: Array, dtype: DTypeLike) -> Array:
    """The bits at the flat positions `high * 2**32 + low`."""
    k0, k1 = lax.split(jax.random.key_data(key), (1, 1))
    k0, k1 = lax.reshape(k0, ()), lax.reshape(k1, ())
    keys = (k0, k1, lax.bitwise_xor(lax.bitwise_xor(k0, k1), _PARITY))
    # `lax` throughout: it traces several times faster than the operators do.
    x, y = lax.add(high, k0), lax.add(low, k1)
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = lax.add(x, y)
            left = lax.shift_left(y, np.uint32(distance))
            right = lax.shift_right_logical(y, np.uint32(32 - distance))
            y = lax.bitwise_xor(x, lax.bitwise_or(left, right))
        x = lax.add(x, keys[group % 3])
        y = lax.add(y, lax.add(keys[(group + 1) % 3], np.uint32(group)))
    if dtype == np.uint32:
        return lax.bitwise_xor(x, y)
    return (x.astype(dtype) << np.uint64(32)) | y.astype(dtype)


def _flat_index(shape: tuple[int, ...], dtype: type[np.unsignedinteger]) -> Array:
    # One iota per axis, because a reshaped flat iota cannot be split across devices.
    index = lax.full(shape, 0, dtype)
    for axis, size in enumerate(shape):
        if size > 1:
            stride = dtype(math.prod(shape[axis + 1 :]))
            index = lax.add(index, lax.mul(lax.broadcasted_iota(dtype, shape, axis), stride))
    return index
