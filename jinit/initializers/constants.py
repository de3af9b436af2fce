"""Weights that are given, not drawn."""

import dataclasses
import math

import jax
import numpy as np
from jax import Array, numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jinit.common.arguments import as_value, check_broadcasts, is_key
from jinit.common.types import Argument, Scale
from jinit.initializers.base import Initializer, Moments, Shape, factory
from jinit.initializers.host import adopt, aligned_empty, runs_on_host
from jinit.initializers.precision import check_fits


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Constant(Initializer):
    """Every weight has one value. `jinit.zeros` and `jinit.ones` are used without a call.

    >>> jinit.zeros(jax.random.key(0), (2,))
    Array([0., 0.], dtype=float32)
    """

    value: Scale

    is_random = False
    allows_integers = True

    def __call__(
        self, key: Argument = None, shape: Argument = None, *args: Argument, **kwargs: Argument
    ) -> Array:
        if shape is None:
            raise TypeError(
                f"jinit.{self} is already an initializer, to be called with a key and a shape. "
                f"Write bias_init=jinit.{self}, without further parentheses."
            )
        return super().__call__(key, shape, *args, **kwargs)

    def draw(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        check_broadcasts("value", self.value, shape)
        value = self.value if isinstance(self.value, jax.core.Tracer) else self._cast(dtype)
        if isinstance(value, np.ndarray) and is_key(key) and runs_on_host(key):
            out = aligned_empty(math.prod(shape), dtype).reshape(shape)
            out[...] = value
            return adopt(out, key)
        return jnp.full(shape, value, dtype)

    def _cast(self, dtype: np.dtype) -> np.ndarray:
        """The value in this dtype, which must be able to hold it."""
        value = np.asarray(self.value)
        if not value.ndim and self.value in (0, 1) and value.dtype.kind != "c":
            return value.astype(dtype)  # Every bias comes this way, so it skips the checks.
        if value.dtype.kind == "c" and dtype.kind != "c":
            raise ValueError(f"{self!r} is complex and cannot be stored as {dtype}.")
        with np.errstate(all="ignore"):
            stored = value.astype(dtype)
        if dtype.kind in "fc" or jnp.issubdtype(dtype, jnp.floating):
            check_fits(float(np.abs(value).max(initial=0, where=np.isfinite(value))), dtype, self)
        elif np.any(stored != value):
            raise ValueError(f"{self!r} cannot be stored as {dtype}. Use a floating dtype.")
        return stored

    def moments(self, shape: Shape) -> Moments:
        return Moments(0.0, 0.0, 0.0, 0.0).affine(0.0, self.value)


@factory
def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Initializer:
    """Every weight is `value`: a number, or an array that broadcasts to the shape.

    >>> jinit.constant(0.5)(jax.random.key(0), (2,))
    Array([0.5, 0.5], dtype=float32)
    """
    return Constant(as_value("value", value, kinds="biufc"), dtype=dtype)


zeros = Constant(0, spelling="zeros")
ones = Constant(1, spelling="ones")


def zeros_init() -> Initializer:
    """`zeros`, as `flax.linen.initializers` spells it.

    >>> jinit.zeros_init()(jax.random.key(0), (2,))
    Array([0., 0.], dtype=float32)
    """
    return zeros


def ones_init() -> Initializer:
    """`ones`, as `flax.linen.initializers` spells it.

    >>> jinit.ones_init()(jax.random.key(0), (2,))
    Array([1., 1.], dtype=float32)
    """
    return ones
