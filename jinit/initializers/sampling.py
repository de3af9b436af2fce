"""Fill an array from a distribution, with the values that `jax.random` gives for the key."""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from jax import Array, lax

from jinit.initializers import threefry
from jinit.initializers.base import Shape
from jinit.initializers.distributions import Distribution
from jinit.initializers.host import adopt, aligned_empty, runs_on_host
from jinit.initializers.precision import round_to, working_dtype

_BLOCK = 2**18  # Stays in cache, and divides 2**32 so that no block carries into the high word.
# Below this size, making a whole block costs more than JAX does.
_SMALLEST_BLOCKWISE = 2**16


def sample(
    distribution: Distribution, key: Array, shape: Shape, dtype: np.dtype, in_blocks: bool = False
) -> Array:
    """Draw independent weights. `in_blocks` lets small shapes share the large ones' program."""
    if (
        (in_blocks or math.prod(shape) >= _SMALLEST_BLOCKWISE)
        and all(isinstance(number, float) for number in jax.tree.leaves(distribution))
        and threefry.is_counter_based(key)
        and runs_on_host(key)
    ):
        return _sample_blockwise(distribution, key, shape, dtype)
    return _sample_fused(distribution, key, shape, dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sample_fused(distribution: Distribution, key: Array, shape: Shape, dtype: np.dtype) -> Array:
    return _weights(distribution, key, dtype, lambda k, word: threefry.random_bits(k, shape, word))


def _sample_blockwise(
    distribution: Distribution, key: Array, shape: Shape, dtype: np.dtype
) -> Array:
    """One compiled block serves every shape, and NumPy's huge pages save most page faults."""

    def launch(start: int) -> Array:
        return _block(distribution, key, np.array(divmod(start, 2**32), np.uint32), dtype)

    out = aligned_empty(math.prod(shape), dtype)
    block = launch(0)
    for start in range(0, out.size, _BLOCK):
        ready = block
        if start + _BLOCK < out.size:
            block = launch(start + _BLOCK)  # Runs while the one before is copied.
        out[start : start + _BLOCK] = np.asarray(ready)[: out.size - start]
    return adopt(out.reshape(shape), key)


@functools.partial(jax.jit, static_argnums=3, compiler_options={"xla_cpu_prefer_vector_width": 512})
def _block(distribution: Distribution, key: Array, start: Array, dtype: np.dtype) -> Array:
    high, low = start[0], start[1] + lax.iota(np.uint32, _BLOCK)
    return _weights(distribution, key, dtype, lambda k, word: threefry.bits_at(k, high, low, word))


def _weights(
    distribution: Distribution,
    key: Array,
    dtype: np.dtype,
    bits: Callable[[Array, np.dtype], Array],
) -> Array:
    real = np.finfo(working_dtype(dtype))
    word = np.dtype(f"uint{real.bits}")

    def unit(key: Array) -> Array:
        mantissa = bits(key, word) >> word.type(real.bits - real.nmant)
        one = real.dtype.type(1)
        return lax.bitcast_convert_type(mantissa | one.view(word), real.dtype) - one

    keys = jax.random.split(key) if dtype.kind == "c" else [key]
    return round_to(distribution.transform(*map(unit, keys)), dtype)
