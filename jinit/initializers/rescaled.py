"""Another initializer's weights, times a factor and plus a shift."""

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np
from jax import Array

from jinit.common.types import Leaf, Scale
from jinit.initializers.base import Initializer, Moments, Shape
from jinit.initializers.precision import round_to, scale_to, working_dtype


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rescaled(Initializer):
    initializer: Initializer
    factor: Scale
    shift: float = 0.0

    def draw(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        wide = working_dtype(dtype)
        weights = self.initializer(key, shape, wide)
        if not self.shift:
            return scale_to(weights, self.factor, dtype)
        return round_to(scale_to(weights, self.factor, wide) + self.shift, dtype)

    def moments(self, shape: Shape) -> Moments:
        moments = self.initializer.moments(shape)
        if isinstance(self.factor, float) and self.factor < 0:
            moments = moments._replace(mean=-moments.mean, low=-moments.high, high=-moments.low)
        return moments.affine(abs(self.factor), self.shift)

    def for_layer(self, fan_in: float, fan_out: float, groups: int) -> Self:
        inner = self.initializer.for_layer(fan_in, fan_out, groups)
        return dataclasses.replace(self, initializer=inner)

    def rearranged(self, arrange: Callable[[Leaf], Array]) -> Self:
        return dataclasses.replace(self, initializer=self.initializer.rearranged(arrange))

    @property
    def needs_layout(self) -> bool:
        return self.initializer.needs_layout


def rescaled(initializer: Initializer, factor: Scale, shift: float = 0.0) -> Initializer:
    is_number = isinstance(factor, float | int)
    if is_number and factor == 1 and not shift:
        return initializer
    spelling = f"{factor:.4g} * {initializer!r}" if is_number else f"<traced> * {initializer!r}"
    if shift:
        spelling += f" {shift:+.4g}"
    return Rescaled(initializer, factor=factor, shift=shift, spelling=spelling)
