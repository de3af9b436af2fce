"""Weights are computed in 32 bits or more, and rounded once to the dtype that was asked for."""

import functools

import jax
import numpy as np
from jax import Array, lax, numpy as jnp
from jax.typing import ArrayLike


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which to compute weights that will be stored as `dtype`."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def round_to(x: Array, dtype: np.dtype) -> Array:
    """Cast `x`, saturating where a narrow dtype would overflow to infinity or NaN."""
    if dtype.itemsize < 4:
        largest = x.dtype.type(usable_range(dtype)[1])
        x = lax.clamp(-largest, x, largest)
    return x.astype(dtype)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def scale_to(weights: Array, factor: ArrayLike, dtype: np.dtype) -> Array:
    """`weights * factor`, rounded once."""
    wide = working_dtype(dtype)
    return round_to(weights.astype(wide) * jnp.asarray(factor, wide), dtype)


@functools.cache
def usable_range(dtype: np.dtype) -> tuple[float, float]:
    """The smallest and largest positive values of a floating dtype."""
    info = jnp.finfo(dtype)
    return float(info.smallest_subnormal), float(info.max)


def check_fits(magnitude: object, dtype: np.dtype, owner: object) -> None:
    """Refuse weights that would nearly all underflow or saturate. Traced scales pass."""
    smallest, largest = usable_range(dtype)
    if isinstance(magnitude, float) and magnitude and not smallest / 4 < magnitude <= largest:
        raise ValueError(
            f"{owner!r} gives weights of about {magnitude:.3g}, but {dtype} holds only "
            f"{smallest:.3g} to {largest:.3g}. Use a wider dtype or another scale."
        )
