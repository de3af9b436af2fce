"""Position encodings (Vaswani et al. 2017, arxiv.org/abs/1706.03762, section 3.5)."""

import dataclasses
import functools
import math

import jax
import numpy as np
from jax import Array, numpy as jnp
from jax.typing import DTypeLike

from jinit.common.arguments import as_scale
from jinit.common.types import Scale
from jinit.initializers.base import Initializer, Moments, Shape, factory
from jinit.initializers.precision import check_fits, round_to, working_dtype


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sinusoidal(Initializer):
    scale: Scale
    base: float
    interleaved: bool

    is_random = False

    def draw(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        check_fits(self.scale, dtype, self)
        return _table(self.scale, self.base, self.interleaved, shape, dtype)

    def moments(self, shape: Shape) -> Moments:
        frequency, phase = _waves(self.base, self.interleaved, shape)
        table = np.sin(np.arange(shape[-2])[:, None] * frequency + phase)
        return Moments(table.mean(), table.var(), -1.0, 1.0).affine(self.scale)


def _waves(base: float, interleaved: bool, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The frequency and phase of each feature."""
    if len(shape) < 2:
        raise ValueError(f"sinusoidal needs a shape (..., positions, features), got {shape}.")
    features = np.arange(shape[-1])
    if not interleaved:
        features = np.concatenate([features[::2], features[1::2]])
    return base ** (-(features // 2 * 2) / shape[-1]), features % 2 * (math.pi / 2)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _table(scale: Scale, base: float, interleaved: bool, shape: Shape, dtype: np.dtype) -> Array:
    # A float32 angle loses the phase of late positions. So sin(a + b) is assembled from two small
    # float64 tables, which is also faster than a sine per entry.
    frequency, phase = _waves(base, interleaved, shape)
    positions, step = shape[-2], math.isqrt(shape[-2])
    a = np.arange(0, positions, step)[:, None, None] * frequency
    b = np.arange(step)[None, :, None] * frequency + phase
    work = working_dtype(dtype)
    sin_a, cos_a = jnp.asarray(np.sin(a), work), jnp.asarray(np.cos(a), work)
    sin_b, cos_b = jnp.asarray(np.sin(b), work), jnp.asarray(np.cos(b), work)
    table = jnp.clip((sin_a * cos_b + cos_a * sin_b).real, -1, 1).reshape(-1, shape[-1])
    table = jnp.broadcast_to(table[:positions], shape).astype(work)
    return round_to(table * jnp.broadcast_to(jnp.asarray(scale, work), shape), dtype)


@factory
def sinusoidal(
    scale: Scale = 1.0,
    dtype: DTypeLike | None = None,
    *,
    base: float = 10_000.0,
    interleaved: bool = True,
) -> Initializer:
    """The position encodings of Vaswani et al. 2017, for a shape `(..., positions, d)`.

    Features 2i and 2i + 1 are the sine and cosine of `position / base ** (2i / d)`. With
    `interleaved=False`, all sines come first.

    >>> jinit.sinusoidal()(jax.random.key(0), (16, 4))[0].round(3).tolist()
    [0.0, 1.0, 0.0, 1.0]
    """
    base = as_scale("base", base)
    if not isinstance(base, float) or base < 1:
        raise ValueError(f"base must be one number of at least 1, got {base}.")
    return Sinusoidal(as_scale("scale", scale), base, interleaved, dtype=dtype)
