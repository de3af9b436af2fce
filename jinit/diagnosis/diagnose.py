"""`diagnose`: measure a start, check it, and report."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jinit.diagnosis.checks import find
from jinit.diagnosis.measurement import Instrument
from jinit.diagnosis.observations import Observed
from jinit.diagnosis.report import LayerReport, Report
from jinit.graph.losses import hoist_loss
from jinit.initializers.gains import gain
from jinit.structure.layer import Layer
from jinit.structure.network import Network, check_network


def diagnose(
    net: Network, params: Any, *inputs: Any, loss: Callable[[Any], Any] | None = None, **kwargs: Any
) -> Report:
    """Say what is wrong with a start, where, and what fixes it, from one forward and backward pass.

    Args:
        net: From `jinit.trace`.
        params: The weights to examine.
        *inputs: A batch of real data, of any size. 32 examples or more give steady figures.
        loss: `outputs -> losses`. Without it, gradients are those of a random direction.
        **kwargs: Passed on to the model.

    >>> net = jinit.trace(nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), x := jnp.eye(4))
    >>> report = jinit.diagnose(net, jinit.init(jax.random.key(0), net, jinit.zeros), x)
    >>> report.ok, [finding.code for finding in report.findings]
    (False, ['no-gradient'])
    """
    bound = check_network(net).bind(params, inputs, kwargs)
    now = bound.net
    if any(isinstance(x, jax.core.Tracer) for x in (*bound.leaves, *bound.inputs)):
        raise TypeError("diagnose returns plain data and compiles itself. Call it outside jit.")
    if not now.layers:
        raise ValueError("There is no layer to diagnose. print(net) says why, leaf by leaf.")
    hoisted, captured = None, list[Any]()
    if loss is not None:
        hoisted, captured = hoist_loss(loss, now.output_tree, now.program.outputs)
    instrument = net.cache.get(
        ("diagnose", now.identity, hoisted),
        lambda: Instrument(now, hoisted, on_host=jax.default_backend() == "cpu"),
    )
    measured = instrument.measure(bound.leaves, bound.inputs, captured)
    entropies = tuple(x.entropy for x in measured.attention)
    return Report(
        tuple(map(_layer_report, measured.layers)), find(measured), measured.loss, entropies
    )


def _layer_report(x: Observed) -> LayerReport:
    weights, seen = x.weights.statistics, x.activations
    ratio = weights.std / _std_called_for(x.layer) if x.layer.is_kernel else None
    own = x.name, x.layer.kind, weights, ratio, x.weight_gradients.statistics
    if seen is None or x.activation_gradients is None:
        return LayerReport(*own, None, None, None, None)
    gradients = x.activation_gradients.statistics
    return LayerReport(*own, seen.statistics, gradients, seen.dead, seen.saturated)


def _std_called_for(layer: Layer) -> float:
    f = layer.activation
    return _gain(f and f.function, f) / layer.fan_in**0.5


@functools.lru_cache(64)
def _gain(function: Any, activation: Any) -> float:
    """Keyed by the function too, because different activations can share a name."""
    return gain(activation)
