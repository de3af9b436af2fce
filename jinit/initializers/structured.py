"""Kernels that are built as a whole, in one standard order of axes."""

import abc
import dataclasses
import functools
import math

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.common.arguments import check_broadcasts
from jinit.common.types import Scale
from jinit.initializers.base import Moments, Shape
from jinit.initializers.fans import Kernel
from jinit.initializers.precision import check_fits, round_to, working_dtype


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Structured(Kernel):
    """A subclass builds `(slices, *window, inputs, outputs)` at unit scale."""

    scale: Scale

    @abc.abstractmethod
    def build(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        """The unscaled weights, for a shape in the standard order."""

    @abc.abstractmethod
    def unit_moments(self, shape: Shape) -> Moments:
        """The moments of the unscaled weights, for a shape in the standard order."""

    def draw(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        check_broadcasts("scale", self.scale, shape)
        check_fits(self.scale, dtype, self)
        return _draw(self._unscaled, key if self.is_random else None, self.scale, shape, dtype)

    def moments(self, shape: Shape) -> Moments:
        return self.unit_moments(self._standard(shape)).affine(self.scale)

    @property
    def needs_layout(self) -> bool:
        return True

    @functools.cached_property
    def _unscaled(self) -> "Structured":
        """Stands for every scale in the compilation cache."""
        return dataclasses.replace(self, scale=1.0)

    def _standard(self, shape: Shape) -> Shape:
        if len(shape) < 2:
            raise ValueError(
                f"{self!r} needs an input and an output axis, but the shape is {shape}. For a "
                "vector, use an initializer with explicit fans, such as lecun_normal(fan_in=128)."
            )
        slices, _, inputs, outputs = self.layout.sizes(shape)
        return slices, *(shape[axis] for axis in self.layout.axes(shape)[1]), inputs, outputs


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def _draw(kernel: Structured, key: Array, scale: Scale, shape: Shape, dtype: np.dtype) -> Array:
    weights = kernel.build(key, kernel._standard(shape), working_dtype(dtype))
    order = sum(kernel.layout.axes(shape), ())
    weights = weights.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
    return round_to(weights * jnp.broadcast_to(jnp.asarray(scale, weights.dtype), shape), dtype)


def at_centre(matrices: Array, shape: Shape) -> Array:
    """A kernel that is zero except for the tap that `padding="SAME"` aligns with its output."""
    window = shape[1:-2]
    padding = [(0, 0), *(((size - 1) // 2, size // 2) for size in window), (0, 0), (0, 0)]
    return jnp.pad(matrices.reshape(shape[0], *(1 for _ in window), *shape[-2:]), padding)


def taps(shape: Shape) -> int:
    """The size of the window of a shape in the standard order."""
    return math.prod(shape[1:-2])
