"""LSUV's one forward pass: measure each layer's output, scale it, and go on with the scaled one.

A weight that is used again keeps the factor from its first use.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jax import Array, numpy as jnp

from jinit.calibration.lsuv_choice import Scalable
from jinit.common.types import PyTree, Scale
from jinit.graph.program import Value
from jinit.graph.replay import Visited, can_tap, replay
from jinit.structure.layer import Layer
from jinit.structure.network import Network
from jinit.structure.sites import Site

_NOT_YET_MEASURED = -1
_ROUNDING_ERRORS = 1000  # How many can add up in one output, when its terms mostly cancel.


class Measurement(NamedTuple):
    """Of one weight, with an entry for each slice that is scaled on its own."""

    std: Array
    factor: Array
    is_zero: Array


class _State(NamedTuple):
    """Both by the weight's number."""

    stds: list[Array]
    has_signal: list[Array]


def measure(
    net: Network,
    weights: Sequence[Scalable],
    leaves: list[Array],
    inputs: list[Array],
    target: Scale,
) -> list[Measurement]:
    sites_at: dict[Value, list[tuple[int, Site]]] = defaultdict(list)
    products_at: dict[Value, list[int]] = defaultdict(list)
    for number, weight in enumerate(weights):
        for site in [site for layer in weight.layers for site in layer.sites]:
            sites_at[site.output].append((number, site))
            if can_tap(site.op.output):
                products_at[site.op.output].append(number)
    scaler = _Scaler(
        sites_at=dict(sites_at),
        products_at=dict(products_at),
        zeros=[_is_zero(weight.first, leaves) for weight in weights],
        has_data=_has_data(net, inputs),
        target=target,
    )

    slice_numbers = {
        value: [site.slice_numbers() for _, site in sites] for value, sites in sites_at.items()
    }
    unmeasured = _State(
        stds=[jnp.full(zeros.shape, _NOT_YET_MEASURED, float) for zeros in scaler.zeros],
        has_signal=[scaler.has_data] * len(weights),
    )
    taps = {*sites_at, *products_at}
    run = replay(net.program, leaves + inputs, taps, scaler, extras=slice_numbers, state=unmeasured)

    measurements = []
    for number, std in enumerate(run.state.stds):
        shape = _shape_of_factors(weights[number].first)
        measurement = Measurement(
            std=std.reshape(shape),
            factor=scaler.factor(number, std).reshape(shape),
            is_zero=scaler.zeros[number].reshape(shape),
        )
        measurements.append(measurement)
    return measurements


@dataclasses.dataclass(frozen=True)
class _Scaler:
    """What replay calls at each layer's product and output."""

    sites_at: dict[Value, list[tuple[int, Site]]]
    products_at: dict[Value, list[int]]
    zeros: list[Array]
    has_data: Array
    target: Scale

    def factor(self, number: int, stds: Array) -> Array:
        return jnp.where(self.zeros[number], 1, self.target / stds)

    def __call__(self, value: Value, output: Array, slices: PyTree, state: _State) -> Visited:
        stds, has_signal = list(state.stds), list(state.has_signal)
        for number in self.products_at.get(value, ()):  # A bias alone would give a false std.
            has_signal[number] = self.has_data & output.any()

        for (number, site), running in zip(self.sites_at.get(value, ()), slices or (), strict=True):
            std = jnp.where(has_signal[number], _std_beyond_rounding(site.units(output)), 0)
            earlier = stds[number][running]
            std = jnp.where(earlier == _NOT_YET_MEASURED, std.astype(earlier.dtype), earlier)
            stds[number] = stds[number].at[running].set(std)
            output = site.scaled(output, self.factor(number, stds[number])[running])
        return Visited(output, state=_State(stds, has_signal))


def _is_zero(layer: Layer, leaves: list[Array]) -> Array:
    applied = layer.form.applied(layer.kernel_part, leaves)
    return ~applied.reshape(layer.site.measured_stack, -1).any(axis=1)


def _shape_of_factors(layer: Layer) -> tuple[int, ...]:
    """The stack's, except that experts which the data picks share one factor."""
    if layer.site.measured_stack == layer.slices:
        return layer.stack
    return (layer.site.measured_stack,) if layer.site.measured_stack > 1 else ()


def _has_data(net: Network, inputs: list[Array]) -> Array:
    """Whether the batch is more than zeros, or than one number that a batch norm would subtract."""
    if not all(jnp.issubdtype(array.dtype, jnp.inexact) for array in inputs):
        return jnp.array(True)
    if any(layer.norm == "batch" for layer in net.layers):
        return jnp.array([jnp.any(array.ravel() != array.ravel()[:1]) for array in inputs]).any()
    return jnp.array([jnp.any(array != 0) for array in inputs]).any()


def _std_beyond_rounding(units: Array) -> Array:
    """The std of each expert's outputs, or 0 if rounding errors could explain it."""
    units = units.astype(jnp.promote_types(units.dtype, jnp.float32))
    std = units.std((0, 2))
    rounding = _ROUNDING_ERRORS * jnp.finfo(std.dtype).eps * jnp.abs(units.mean((0, 2)))
    return jnp.where(std < rounding, 0, std)
