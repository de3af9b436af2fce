"""Initializers that recipes build around other initializers."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.common.arrays import own_copy
from jinit.frameworks.snapshots import take_snapshot
from jinit.graph.views import View
from jinit.initializers.base import Initializer, Moments, Scale, Shape
from jinit.initializers.precision import scale_to, working_dtype


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Foreign(Initializer):
    """Another library's `(key, shape, dtype)` function. It sees one `(*window, in, out)` slice."""

    function: Callable[..., Array]
    state: Hashable
    """Of all that the function reads, so that a cached program is not used after that changes."""
    sliced: bool = False

    def draw(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        if not self.sliced:
            return own_copy(self.function(key, shape, dtype))  # It may return trained weights.
        keys = jax.random.split(key, shape[0])
        return jax.vmap(lambda key: self.function(key, shape[1:], dtype))(keys)

    def moments(self, shape: Shape) -> Moments:
        raise TypeError(f"The variance of {self!r} is unknown: it is not jinit's.")

    def for_layer(self, fan_in: float, fan_out: float, groups: int) -> Self:
        return dataclasses.replace(self, sliced=True)

    @property
    def needs_layout(self) -> bool:
        return self.sliced


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rescaled(Initializer):
    """Another initializer's weights times a factor."""

    initializer: Initializer
    factor: Scale

    def draw(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        return scale_to(self.initializer(key, shape, working_dtype(dtype)), self.factor, dtype)

    def moments(self, shape: Shape) -> Moments:
        return self.initializer.moments(shape).affine(self.factor)

    def for_layer(self, fan_in: float, fan_out: float, groups: int) -> Self:
        inner = self.initializer.for_layer(fan_in, fan_out, groups)
        return dataclasses.replace(self, initializer=inner)

    def rearranged(self, arrange: Callable[[Any], Array]) -> Self:
        return dataclasses.replace(self, initializer=self.initializer.rearranged(arrange))

    @property
    def needs_layout(self) -> bool:
        return self.initializer.needs_layout


def as_initializer(function: Any) -> Initializer:
    if isinstance(function, Initializer):
        return function
    spelling = getattr(function, "__qualname__", None) or repr(function)
    return Foreign(function, take_snapshot(function) or object(), spelling=spelling)


def rescaled(initializer: Initializer, factor: Scale) -> Initializer:
    if isinstance(factor, float | int) and factor == 1:
        return initializer
    text = f"{factor:.4g}" if isinstance(factor, float | int) else "<traced>"
    return Rescaled(initializer, factor, spelling=f"{text} * {initializer!r}")


def for_view(initializer: Initializer, view: View, leaf_shape: Shape) -> Initializer:
    """The initializer, to draw this view of a leaf in the view's own shape."""

    def arrange(mask: Any) -> Array:
        return view.read(jnp.broadcast_to(mask, leaf_shape)).reshape(view.shape)

    return initializer.rearranged(arrange)
