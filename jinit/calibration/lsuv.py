"""Layer-sequential unit variance, in one forward pass."""

import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.calibration.regions import rescale
from jinit.common.arguments import as_scale
from jinit.common.tables import Tabular, table
from jinit.graph.convolutions import compile_for_backend
from jinit.graph.program import Value
from jinit.graph.replay import can_tap, replay
from jinit.initializers.base import Scale
from jinit.recipes.rules import Names, select
from jinit.structure.layer import Layer
from jinit.structure.network import Network, check_network
from jinit.structure.overlaps import overlapping

Uses = tuple[Layer, ...]
"""The uses of one weight, in execution order."""

_ROUNDING_ERRORS = 1000  # How many can add up in one output, when its terms mostly cancel.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class LsuvInfo(Tabular):
    """What `lsuv` did, by layer name. A stack has one figure for each slice.

    >>> net = jinit.trace(lambda w, x: x @ w, jnp.ones((2, 1)), params=jnp.ones((1, 1)))
    >>> _, info = jinit.lsuv(net, jnp.zeros((1, 1)), jnp.array([[1.0], [-1.0]]))
    >>> info.skipped
    {'': 'is zero'}
    """

    stds: dict[str, Array]
    """Each layer's output std once the layers before it were scaled, and it was not yet."""
    factors: dict[str, Array]
    zeros: dict[str, Array]
    """Whether the weights were all zero, and so were left alone."""
    unscalable: tuple[tuple[str, str], ...] = dataclasses.field(metadata={"static": True})

    @property
    def skipped(self) -> dict[str, str]:
        """The layers that were left alone, and why."""
        return dict(self.unscalable) | {k: "is zero" for k, v in self.zeros.items() if np.any(v)}

    def sections(self) -> Iterator[Any]:
        figures = ((name, self.stds[name], factor) for name, factor in self.factors.items())
        rows = ((name, *(f"{np.mean(x):.4g}" for x in pair)) for name, *pair in figures)
        yield table(("layer", "std found", "factor"), rows)
        yield from (f"Left alone: {name} {reason}." for name, reason in self.skipped.items())


def lsuv(
    net: Network,
    params: Any,
    *inputs: Any,
    target: Scale = 1.0,
    path: Names = None,
    kind: Names = None,
    role: Names = None,
    where: Callable[[Layer], bool] | None = None,
    **kwargs: Any,
) -> tuple[Any, LsuvInfo]:
    """Scale each layer, in execution order, so that its output has unit std (Mishkin and Matas).

    A layer is linear in its kernel and bias together, so both are divided by the std that they
    gave, and no iteration is needed. A shared weight is scaled at its first use. Recurrent kernels
    and zeros are left alone. The paper starts from `jinit.init(key, net, jinit.orthogonal())`.

    Args:
        net: From `jinit.trace`.
        params: The start to scale.
        *inputs: A batch of real data, of any size.
        target: The std to reach.
        path: With `kind`, `role` and `where`, chooses layers as `recipes.rule` does.
        **kwargs: Passed on to the model.

    >>> x = jax.random.normal(jax.random.key(0), (32, 4))
    >>> net = jinit.trace(model := nn.Dense(8), x)
    >>> params, info = jinit.lsuv(net, jinit.init(jax.random.key(1), net), x)
    >>> round(float(model.apply(params, x).std()), 3)
    1.0
    """
    if isinstance(target := as_scale("target", target), float) and target == 0:
        raise ValueError("target must be above zero. For zero weights, use jinit.zeros in a rule.")
    bound = check_network(net).bind(params, inputs, kwargs)
    weights, unscalable = _choose(bound.net, select(bound.net, path, kind, role, where))
    names = tuple(uses[0].name for uses in weights)
    measure = functools.partial(_measure, bound.net, weights)
    compiled = net.cache.get(
        ("lsuv", bound.net.identity, names), lambda: compile_for_backend(measure, bound.net.program)
    )
    stds, factors, zeros = compiled(bound.leaves, bound.inputs, target)
    factors = _checked(names, stds, factors)
    parts = {
        part.region: (part, factor)
        for uses, factor in zip(weights, factors, strict=True)
        for layer in uses
        for part in (layer.kernel_part, layer.bias_part)
        if part
    }
    stds, factors, zeros = (OrderedDict(zip(names, x, strict=True)) for x in (stds, factors, zeros))
    info = LsuvInfo(stds, factors, zeros, unscalable)
    return bound.as_params(rescale(bound.leaves, parts.values())), info


def _choose(net: Network, chosen: Sequence[Layer]) -> tuple[tuple[Uses, ...], Any]:
    """The weights to scale, and the chosen layers that cannot be scaled, with the reason."""
    by_region, by_columns, by_bias = defaultdict(list), defaultdict(list), defaultdict(set)
    for layer in net.layers:
        by_region[layer.kernel_part.region].append(layer)
        by_columns[layer.site.output, layer.site.columns].append(layer)
        by_bias[layer.bias_part and layer.bias_part.region].add(layer.kernel_part.region)
    shared = overlapping(layer.kernel_part for layer in net.layers)
    wanted, weights, unscalable = set(chosen), [], []
    for uses in (uses for uses in by_region.values() if not wanted.isdisjoint(uses)):
        first, sites = uses[0], [layer.site for layer in uses]
        obstacles = {
            "is recurrent, and first sees an empty state": first.role == "recurrent",
            f"is first used as {first.kind}": first not in wanted,
            "shares some of its entries with another weight": first.kernel_part.region in shared,
            "lies where replay cannot reach": not all(can_tap(x.output) for x in sites),
            "shares its output or bias with another weight": any(
                len(by_columns[x.site.output, x.site.columns]) > 1
                or (x.bias_part and len(by_bias[x.bias_part.region]) > 1)
                for x in uses
            ),
        }
        if reasons := [reason for reason, applies in obstacles.items() if applies]:
            unscalable.append((first.name, reasons[0]))
        else:
            weights.append(tuple(uses))
    return tuple(weights), tuple(unscalable)


def _measure(
    net: Network, weights: Sequence[Uses], leaves: list[Array], inputs: list[Array], target: Scale
) -> tuple[list[Array], list[Array], list[Array]]:
    """Each weight's std, factor and whether it is zero, in the shape of its stack."""
    at_output, at_product = defaultdict(list), defaultdict(list)
    for number, uses in enumerate(weights):
        for layer in uses:
            at_output[layer.site.output].append((number, layer))
            at_product[layer.site.op.output].append(number)
    firsts = [uses[0] for uses in weights]
    zeros = [~x.kernel_part.slices(leaves).any(axis=1) for x in firsts]
    has_data = _has_data(net, inputs)

    def factor(number: int, stds: Array) -> Array:
        return jnp.where(zeros[number], 1, target / stds)

    def visit(value: Value, y: Array, rows: Any, state: Any) -> tuple[Array, None, Any]:
        stds, alive = map(list, state)
        for number in at_product.get(value, ()):  # A bias alone would give a std, but a false one.
            alive[number] = has_data & y.any()
        for (number, layer), row in zip(at_output.get(value, ()), rows or (), strict=True):
            std = _std_beyond_rounding(layer.site.units(y))
            std = jnp.where(alive[number], std, 0).astype(stds[number].dtype)
            known = stds[number][row]
            stds[number] = stds[number].at[row].set(jnp.where(known < 0, std, known))
            y = layer.site.scaled(y, factor(number, stds[number])[row])
        return y, None, (stds, alive)

    rows = {value: [x.slice_numbers() for _, x in layers] for value, layers in at_output.items()}
    state = [jnp.full(x.slices, -1, float) for x in firsts], [jnp.array(True)] * len(firsts)
    stds = replay(net.program, leaves + inputs, {*rows, *at_product}, visit, rows, state).state[0]
    found = stds, [factor(*pair) for pair in enumerate(stds)], zeros
    shaped = ([a.reshape(x.stack) for a, x in zip(each, firsts, strict=True)] for each in found)
    return next(shaped), next(shaped), next(shaped)


def _has_data(net: Network, inputs: list[Array]) -> Array:
    """Whether the batch is more than zeros, or than one number that a batch norm would subtract."""
    if not all(jnp.issubdtype(x.dtype, jnp.inexact) for x in inputs):
        return jnp.array(True)
    if any(layer.norm == "batch" for layer in net.layers):
        entries = [x.ravel() for x in inputs]
        is_varied = [jnp.any(x != x[:1]) for x in entries]
        return jnp.array(is_varied).any()
    return jnp.array([jnp.any(x != 0) for x in inputs]).any()


def _std_beyond_rounding(units: Array) -> Array:
    """The std of each expert's outputs, or 0 if rounding errors could explain it."""
    units = units.astype(jnp.promote_types(units.dtype, float))
    std = units.std((0, 2))
    rounding = _ROUNDING_ERRORS * jnp.finfo(std.dtype).eps * jnp.abs(units.mean((0, 2)))
    return jnp.where(std < rounding, 0, std)


def _checked(names: Sequence[str], stds: list[Array], factors: list[Array]) -> list[Array]:
    """The factors, unless one is unusable. Under `jit`, the error comes when the program runs."""

    def check(stds: list[Any], factors: list[Any]) -> list[Any]:
        for name, std, factor in zip(names, stds, factors, strict=True):
            if not np.isfinite(std).all():
                raise ValueError(
                    f"lsuv cannot scale {name}: its output is not finite. Look for NaN or infinity "
                    "in the batch and in the weights."
                )
            if not np.isfinite(factor).all():
                raise ValueError(
                    f"lsuv cannot scale {name}: its input is zero, or its output does not vary. "
                    "Pass a batch of real data, or leave this layer out with where=."
                )
        return factors

    if not any(isinstance(x, jax.core.Tracer) for x in factors):
        return check(stds, factors)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in factors]
    return jax.pure_callback(check, shapes, stds, factors, vmap_method="broadcast_all")
