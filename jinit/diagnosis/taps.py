"""Which values a diagnosis looks at, and how their entries fall into slices, rows and units."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array, numpy as jnp

from jinit.diagnosis.statistics import Watch
from jinit.graph.program import Loop, Value
from jinit.graph.replay import can_tap, loops_of
from jinit.initializers.activations import Activation
from jinit.structure.layer import Layer


class Tap(NamedTuple):
    value: Value
    unit_axes: tuple[int, ...]
    stacked: tuple[Loop, ...] = ()
    """The loops whose iterations are layers of their own. Those of other loops are pooled."""
    watch: Watch = Watch()

    def arrange(self, array: Array) -> Array:
        """The value, with a leading axis for each loop around it, as `[slice, row, unit]`."""
        loops = loops_of(self.value)
        slices = [axis for axis, loop in enumerate(loops) if loop in self.stacked]
        units = [len(loops) + axis for axis in self.unit_axes]
        rows = [axis for axis in range(array.ndim) if axis not in (*slices, *units)]
        sizes = [math.prod(array.shape[a] for a in axes) for axes in (slices, rows, units)]
        return as_real(array.transpose(*slices, *rows, *units).reshape(sizes))


def tap_of(layer: Layer) -> Tap | None:
    """The activation that follows the layer, or else its output, if replay can reach either."""
    site = layer.site
    for value in (site.activated, site.end, site.output):
        if value and can_tap(value) and set(site.stacked) <= set(loops_of(value)):
            watch = _watch(layer.activation) if value is site.activated else Watch()
            return Tap(value, _unit_axes(layer, value), site.stacked, watch)
    return None


def feature_tap(layers: Sequence[Layer], outputs: Sequence[Value]) -> Tap | None:
    """What the last head reads, or else what the model returns."""
    heads = [(x.site.input, x.site.input_axis) for x in layers if x.role == "head"]
    for value, axis in heads[-1:] or [(value, None) for value in outputs]:
        if can_tap(value) and value.shape and jnp.issubdtype(value.dtype, jnp.inexact):
            return Tap(value, (len(value.shape) - 1 if axis is None else axis,))
    return None


def in_execution_order(layers: Sequence[Layer]) -> list[tuple[Layer, int]]:
    """Each layer with each of its slices, as the loops run them."""
    entered: dict[Loop, int] = {}
    keyed = []
    for position, layer in enumerate(layers):
        loops = layer.site.stacked
        for number, index in enumerate(np.ndindex(*(loop.length for loop in loops))):
            pairs = zip(loops, index, strict=True)
            key = [(entered.setdefault(x, position), -i if x.reverse else i) for x, i in pairs]
            keyed.append(((*itertools.chain(*key), position), layer, number))
    return [(layer, number) for _, layer, number in sorted(keyed, key=lambda x: x[0])]


def as_real(array: Array) -> Array:
    """In 32 bits or more. A complex entry's parts are added, which keeps its variance."""
    array = array.real + array.imag if jnp.iscomplexobj(array) else array
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)


def _unit_axes(layer: Layer, value: Value) -> tuple[int, ...]:
    site, (_, experts, units) = layer.site, layer.site.grouped
    if value.shape == site.output.shape:
        axes = enumerate(site.layout.axes)
        own = tuple(a for a, axis in axes if axis and all(f.stride < experts * units for f in axis))
        if own:
            return own
    alike = [axis for axis, size in enumerate(value.shape) if size == layer.shape[-1]]
    return tuple((alike or range(len(value.shape)))[-1:])


def _watch(f: Activation | None) -> Watch:
    if f is None or f.slope is not None:
        return Watch(rectifies=f == "relu")
    with np.errstate(all="ignore"):
        lowest, low, zero, high, highest = f(np.array([-80.0, -40.0, 0.0, 40.0, 80.0]))
    flat_left, flat_right = abs(lowest - low) < 0.02, abs(highest - high) < 0.02
    if flat_left and zero == 0 and abs(lowest) < 1e-3 and high > 0:  # gelu, silu, relu6
        return Watch(True, flat_above=0.995 * highest if flat_right else math.inf)
    if flat_left and flat_right and highest > lowest:  # Where tanh's slope is below 2%.
        margin = 0.005 * (highest - lowest)
        return Watch(False, lowest + margin, highest - margin)
    return Watch()
