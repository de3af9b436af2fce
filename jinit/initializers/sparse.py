"""Kernels in which only some connections exist."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jax import Array, lax, numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jinit.common.arguments import as_count, as_scale, as_value, check_broadcasts
from jinit.common.arrays import numpy_for
from jinit.common.types import Function, Leaf, Scale
from jinit.initializers.base import Initializer, Moments, Shape, factory
from jinit.initializers.distributions import Normal, Uniform
from jinit.initializers.fans import Axes, Layout
from jinit.initializers.precision import round_to, working_dtype
from jinit.initializers.sampling import sample
from jinit.initializers.scaling import VarianceScaling
from jinit.initializers.structured import Structured, taps


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sparse(Structured):
    connections: int

    def build(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        slices, inputs, units = shape[0], self._inputs(shape), shape[-1]
        place_key, value_key = jax.random.split(key)
        lots = sample(Uniform(1.0, 0.0), place_key, (slices * units, inputs), np.dtype("float32"))
        rows = lax.top_k(lots, self.connections)[1].reshape(slices, units, -1).mT
        values = sample(Normal(1.0, 0.0), value_key, rows.shape, dtype)
        empty = jnp.zeros((slices, inputs, units), dtype)
        return jnp.put_along_axis(empty, rows, values, axis=1, inplace=False)

    def unit_moments(self, shape: Shape) -> Moments:
        return Moments(0.0, 1.0).diluted(self.connections / self._inputs(shape))

    def _inputs(self, shape: Shape) -> int:
        inputs = taps(shape) * shape[-2]
        if inputs < self.connections:
            raise ValueError(f"{self!r} asks for more connections than a unit's {inputs} inputs.")
        return inputs


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Masked(Initializer):
    initializer: Function
    mask: Leaf

    def draw(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        weights = self.initializer(key, shape, working_dtype(dtype))
        factors = jnp.asarray(self._factors(shape), weights.dtype)
        return round_to(weights * factors, dtype)

    def moments(self, shape: Shape) -> Moments:
        if not isinstance(self.initializer, Initializer):
            raise TypeError(f"The variance of {self.initializer!r} is unknown: it is not jinit's.")
        return self.initializer.moments(shape).affine(self._factors(shape))

    def for_layer(self, fan_in: float, fan_out: float, groups: int) -> Self:
        if not isinstance(self.initializer, Initializer):
            return self
        inner = self.initializer.for_layer(fan_in, fan_out, groups)
        return dataclasses.replace(self, initializer=inner)

    def rearranged(self, arrange: Callable[[Leaf], Array]) -> Self:
        inner = self.initializer
        if isinstance(inner, Initializer):
            inner = inner.rearranged(arrange)
        return dataclasses.replace(self, initializer=inner, mask=arrange(self.mask))

    @property
    def needs_layout(self) -> bool:
        return True

    def _factors(self, shape: Shape) -> Leaf:
        """Zero where the mask is, and elsewhere the change from the full fan to the real one."""
        check_broadcasts("mask", self.mask, shape)
        xp = numpy_for(self.mask)
        mask = xp.reshape(self.mask, (1,) * (len(shape) - np.ndim(self.mask)) + np.shape(self.mask))
        mask = mask.astype(np.float32)
        inner = self.initializer
        if not isinstance(inner, VarianceScaling):
            return mask
        layout = inner.layout
        _, window, inputs, outputs = layout.axes(shape)
        fan_in = layout.fan("fan_in", shape) * mask.mean(window + inputs, keepdims=True)
        fan_out = layout.fan("fan_out", shape) * mask.mean(window + outputs, keepdims=True)
        return mask * xp.sqrt(inner.fan(shape) / xp.maximum(inner.combine(fan_in, fan_out), 1e-9))


@factory
def sparse(
    connections: int = 15,
    stddev: Scale | None = None,
    dtype: DTypeLike | None = None,
    *,
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
) -> Initializer:
    """Each unit gets exactly `connections` normal weights, on random inputs.

    From Martens 2010, "Deep learning via Hessian-free optimization", section 5.
    The default `stddev` is `1 / sqrt(connections)`, which preserves the variance of the input.

    >>> (jinit.sparse(3)(jax.random.key(0), (100, 4)) != 0).sum(axis=0).tolist()
    [3, 3, 3, 3]
    """
    connections = as_count("connections", connections)
    scale = connections**-0.5 if stddev is None else as_scale("stddev", stddev)
    layout = Layout(in_axis=in_axis, out_axis=out_axis, batch_axis=batch_axis)
    return Sparse(layout=layout, scale=scale, connections=connections, dtype=dtype)


@factory
def masked(initializer: Function, mask: ArrayLike) -> Initializer:
    """`initializer` where `mask` is true, and zero elsewhere.

    For jinit's Xavier, He, LeCun and `variance_scaling`, each unit's fans count only its real
    connections. Any other initializer keeps its scale.

    >>> causal = jinit.masked(jinit.lecun_normal(), jnp.triu(jnp.ones((4, 4))))
    >>> round(causal.variance((4, 4)) * 16, 4)  # One per unit
    4.0
    """
    if not callable(initializer):
        raise TypeError(f"initializer must be one such as jinit.he_normal(), got {initializer!r}.")
    mask = as_value("mask", mask)
    if not isinstance(mask, jax.core.Tracer) and not np.isin(mask, (0, 1)).all():
        raise ValueError("mask must hold only booleans, or zeros and ones.")
    dtype = initializer.dtype if isinstance(initializer, Initializer) else None
    return Masked(initializer, mask.astype(bool) if np.ndim(mask) else bool(mask), dtype=dtype)
