"""Which values a diagnosis looks at, and how their entries fall into slices, rows and units."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array, numpy as jnp

from jinit.diagnosis.statistics import FlatRegions
from jinit.graph.program import Loop, Value
from jinit.graph.replay import can_tap, loops_of
from jinit.initializers.activations import Activation
from jinit.structure.layer import Layer

_NEAR_BOUND = 0.005  # Of the activation's range. There, tanh's slope is below 2%.


class Tap(NamedTuple):
    value: Value
    unit_axes: tuple[int, ...]
    stacked: tuple[Loop, ...] = ()
    """The loops whose iterations are layers of their own. Those of other loops are pooled."""
    flat: FlatRegions = FlatRegions()

    def arrange(self, array: Array) -> Array:
        """The value, with a leading axis for each loop around it, as `[slice, row, unit]`."""
        loops = loops_of(self.value)
        slices = [axis for axis, loop in enumerate(loops) if loop in self.stacked]
        units = [len(loops) + axis for axis in self.unit_axes]
        rows = [axis for axis in range(array.ndim) if axis not in (*slices, *units)]
        sizes = [math.prod(array.shape[axis] for axis in axes) for axes in (slices, rows, units)]
        return real_valued(array.transpose(*slices, *rows, *units).reshape(sizes))


def tap_of(layer: Layer) -> Tap | None:
    """The activation that follows the layer, or else its output, if replay can reach either."""
    site = layer.site
    for value in (layer.activated, site.end, site.output):
        if value is None or not can_tap(value) or value.is_discrete:
            continue
        if set(site.stacked) <= set(loops_of(value)):
            flat = _flat_regions(layer.activation) if value is layer.activated else FlatRegions()
            return Tap(value, _unit_axes(layer, value), stacked=site.stacked, flat=flat)
    return None


def feature_tap(layers: Sequence[Layer], outputs: Sequence[Value]) -> Tap | None:
    """What the last head reads, or else what the model returns."""
    heads = [(layer.site.input, layer.site.input_axis) for layer in layers if layer.role == "head"]
    candidates = heads[-1:] or [(output, None) for output in outputs]
    for value, axis in candidates:
        if can_tap(value) and value.shape and jnp.issubdtype(value.dtype, jnp.inexact):
            return Tap(value, unit_axes=(len(value.shape) - 1 if axis is None else axis,))
    return None


def in_execution_order(layers: Sequence[Layer]) -> list[tuple[Layer, int]]:
    """Each layer with each of its slices, as the loops run them."""
    first_layer_in: dict[Loop, int] = {}
    times: dict[tuple[Layer, int], list[int]] = {}
    for position, layer in enumerate(layers):
        loops = layer.site.stacked
        for number, iterations in enumerate(np.ndindex(*(loop.length for loop in loops))):
            time = []
            for loop, iteration in zip(loops, iterations, strict=True):
                time.append(first_layer_in.setdefault(loop, position))
                time.append(-iteration if loop.reverse else iteration)
            times[layer, number] = [*time, position]
    return sorted(times, key=times.__getitem__)


def real_valued(array: Array) -> Array:
    """In 32 bits or more. A complex entry's parts are added, which keeps its variance."""
    if jnp.iscomplexobj(array):
        array = array.real + array.imag
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)


def _unit_axes(layer: Layer, value: Value) -> tuple[int, ...]:
    site = layer.site
    if value.shape == site.output.shape:
        row_stride = site.grouping.experts * site.grouping.units
        own = tuple(
            axis
            for axis, spans in enumerate(site.layout.axes)
            if spans and all(span.stride < row_stride for span in spans)
        )
        if own:
            return own
    alike = [axis for axis, size in enumerate(value.shape) if size == layer.shape[-1]]
    candidates = alike or list(range(len(value.shape)))
    return tuple(candidates[-1:])


def _flat_regions(activation: Activation | None) -> FlatRegions:
    if activation is None or activation.slope is not None:
        return FlatRegions(rectifies=activation == "relu")
    with np.errstate(all="ignore"):
        lowest, low, at_zero, high, highest = activation(np.array([-80.0, -40.0, 0.0, 40.0, 80.0]))
    is_flat_left = abs(lowest - low) < 0.02
    is_flat_right = abs(highest - high) < 0.02
    if is_flat_left and at_zero == 0 and abs(lowest) < 1e-3 and high > 0:  # gelu, silu, relu6
        above = (1 - _NEAR_BOUND) * highest if is_flat_right else math.inf
        return FlatRegions(rectifies=True, above=above)
    if is_flat_left and is_flat_right and highest > lowest:
        margin = _NEAR_BOUND * (highest - lowest)
        return FlatRegions(below=lowest + margin, above=highest - margin)
    return FlatRegions()
