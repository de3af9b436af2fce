"""Uniformly random orthogonal matrices, with no factorization.

The reflectors that a QR decomposition would find in a Gaussian matrix are themselves independent
Gaussian vectors (Stewart 1980, doi.org/10.1137/0717034), so they are drawn directly. Multiplying
them out in blocks takes only matrix products.
"""

import functools
import math

import jax
import numpy as np
from jax import Array, lax, numpy as jnp

from jinit.initializers.distributions import Normal
from jinit.initializers.sampling import sample

_NARROWEST_BLOCK = 128
_MOST_BLOCKS = 8  # More blocks save a little arithmetic, and each costs compilation.

_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def haar(key: Array, count: int, rows: int, columns: int, dtype: np.dtype) -> Array:
    """`count` matrices whose columns, or rows if they are fewer, are orthonormal."""
    if rows < columns:
        return haar(key, count, columns, rows, dtype).mT
    blocks = max(1, min(_MOST_BLOCKS, columns // _NARROWEST_BLOCK))
    width = math.ceil(columns / blocks)
    gaussian = sample(Normal(1.0, 0.0), key, (count, blocks, rows, width), dtype)
    if count == 1:  # XLA's batched products are slower.
        return _multiply_out(gaussian[0], columns)[None]
    return jax.vmap(functools.partial(_multiply_out, columns=columns))(gaussian)


def _multiply_out(gaussian: Array, columns: int) -> Array:
    blocks, rows, width = gaussian.shape
    block, row, within = (lax.broadcasted_iota(np.int32, gaussian.shape, i) for i in range(3))
    column = block * width + within
    # The barrier keeps XLA from fusing, and so repeating, the sampler in each of its readers.
    x = lax.optimization_barrier(jnp.where((row >= column) & (column < columns), gaussian, 0))
    first = jnp.sum(jnp.where(row == column, x, 0), axis=1, keepdims=True)
    phase = jnp.where(first == 0, 1, jnp.sign(first))
    length = jnp.linalg.norm(x, axis=1, keepdims=True).astype(x.dtype)
    v = jnp.where(row == column, x + phase * length, x)
    t = _compact_wy(_matmul(v.conj().mT, v))

    # A reflector maps its axis to -x / phase; without undoing that, the result is not uniform.
    signs = -phase.reshape(1, -1)
    q = jnp.zeros((rows - columns, 0), x.dtype)
    for i in reversed(range(blocks)):
        start = i * width
        new = columns - start - q.shape[1]
        q = jnp.pad(q, ((new, 0), (new, 0)))
        is_new = jnp.eye(len(q), q.shape[1], dtype=bool) & (jnp.arange(q.shape[1]) < new)[None]
        q = jnp.where(is_new, signs[:, start:columns], q)
        q -= _matmul(v[i, start:], _matmul(t[i], _matmul(v[i, start:].conj().T, q)))
    return q


def _compact_wy(gram: Array) -> Array:
    """The T for which each block's reflectors multiply to `I - V T Vᴴ`, from `Vᴴ V`.

    T inverts the upper triangle of the Gram matrix, with its diagonal halved. Each step here joins
    neighbouring diagonal blocks of the inverse. That beats waking LAPACK's threads.
    """
    row, column = (lax.broadcasted_iota(np.int32, gram.shape, i) for i in (1, 2))

    def join(step: Array, t: Array) -> Array:
        between = (row < column) & ((row ^ column) >> step == 1)
        return t - _matmul(_matmul(t, jnp.where(between, gram, 0)), t)

    diagonal = jnp.where((row == column) & (gram != 0), 2 / jnp.where(gram == 0, 1, gram), 0)
    steps = (gram.shape[-1] - 1).bit_length()
    return lax.fori_loop(np.int32(0), np.int32(steps), join, diagonal)
