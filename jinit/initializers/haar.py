"""Uniformly random orthogonal matrices, with no factorization.

The reflectors that a QR decomposition would find in a Gaussian matrix are themselves independent
Gaussian vectors (Stewart 1980), so they are drawn directly. Multiplying them out in blocks takes
only matrix products and small triangular solves.
"""

import functools

import numpy as np
from jax import Array, lax, numpy as jnp

from jinit.initializers.distributions import Normal
from jinit.initializers.sampling import sample

_NARROWEST_BLOCK = 128
_MOST_BLOCKS = 6  # More blocks save a little arithmetic, and each costs compilation.

_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def haar(key: Array, count: int, rows: int, columns: int, dtype: np.dtype) -> Array:
    """`count` matrices whose columns, or rows if they are fewer, are orthonormal."""
    if rows < columns:
        return haar(key, count, columns, rows, dtype).mT
    gaussian = sample(Normal(1.0, 0.0), key, (count, rows, columns), dtype)
    blocks = max(1, min(_MOST_BLOCKS, columns // _NARROWEST_BLOCK))
    width = -(-columns // blocks)
    q = None
    for start in reversed(range(0, columns, width)):
        q = _reflect(gaussian[:, start:, start : start + width], q)
    assert q is not None
    return q


def _reflect(gaussian: Array, rest: Array | None) -> Array:
    """Apply the reflectors of these columns to `[[signs, 0], [0, rest]]`."""
    _, rows, width = gaussian.shape
    on_diagonal = jnp.eye(rows, width, dtype=bool)[None]
    x = jnp.tril(gaussian)
    first = jnp.sum(jnp.where(on_diagonal[:, :width], x[:, :width], 0), axis=1, keepdims=True)
    phase = jnp.where(first == 0, 1, jnp.sign(first))
    length = jnp.linalg.norm(x, axis=1, keepdims=True).astype(x.dtype)
    v = jnp.where(on_diagonal, x + phase * length, x)
    adjoint = v.conj().mT

    # The product of the reflectors is I - v T vᴴ, and T's inverse is this triangle.
    gram = _matmul(adjoint, v)
    triangle = jnp.where(on_diagonal[:, :width], gram / 2, gram)
    # A reflector maps its axis to -x / phase; without undoing that, the result is not uniform.
    corner = jnp.where(on_diagonal, -phase, 0)
    projected = adjoint[:, :, :width] * -phase
    if rest is not None:
        projected = jnp.concatenate([projected, _matmul(adjoint[:, :, width:], rest)], axis=2)
        corner = jnp.concatenate([corner, jnp.pad(rest, ((0, 0), (width, 0), (0, 0)))], axis=2)
    return corner - _matmul(v, lax.linalg.triangular_solve(triangle, projected, left_side=True))
