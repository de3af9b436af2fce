"""Other libraries' initializers, and how to tell one from a user's other functions."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable
from typing import Self

import jax
import numpy as np
from jax import Array

from jinit.common.arrays import own_copy
from jinit.common.types import Function
from jinit.frameworks.snapshots import take_snapshot
from jinit.initializers.base import Initializer, Moments, Shape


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


def as_initializer(function: Function) -> Initializer:
    if isinstance(function, Initializer):
        return function
    spelling = getattr(function, "__qualname__", None) or repr(function)
    return Foreign(function, state=take_snapshot(function) or object(), spelling=spelling)


def is_initializer(function: Function) -> bool:
    """Whether it needs a key and a shape. A function of a layer, or of a key, needs no shape.

    JAX's initializers are plain functions, so only their signature can say.
    """
    if isinstance(function, Initializer):
        return True
    required = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and parameter.default is parameter.empty
    ]
    return len(required) >= 2
