"""Eager calls on the CPU can build their result in NumPy, which needs no compilation."""

import jax
import numpy as np
from jax import Array

_ALIGNMENT = 64  # XLA adopts a host buffer without copying only if it is aligned like this.


def runs_on_host(key: Array) -> bool:
    """Whether work on `key` would run now, on one CPU device, and not be staged out."""
    if isinstance(key, jax.core.Tracer) or jax.default_backend() != "cpu":
        return False
    data = jax.random.key_data(key)  # A tracer under `jit`, even if the key is a constant.
    return (
        not isinstance(data, jax.core.Tracer)
        and jax.sharding.get_abstract_mesh().empty
        and (isinstance(data, np.ndarray) or len(data.devices()) == 1)
    )


def aligned_empty(size: int, dtype: np.dtype) -> np.ndarray:
    """An uninitialized vector that `adopt` can take over."""
    raw = np.empty(size * dtype.itemsize + _ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % _ALIGNMENT
    return raw[skip : skip + size * dtype.itemsize].view(dtype)


def adopt(array: np.ndarray, key: Array) -> Array:
    """The array, without a copy, on the device where work on `key` would have put it."""
    device = next(iter(key.devices())) if getattr(key, "committed", False) else None
    return jax.device_put(array, device, may_alias=True)
