"""`diagnose`: measure a start, check it, and report."""

import functools
from collections.abc import Hashable, Iterator

import jax

from jinit.common.types import Argument, Function, Leaf, PyTree
from jinit.diagnosis.checks import find
from jinit.diagnosis.layer_report import LayerReport
from jinit.diagnosis.measurement import Instrument
from jinit.diagnosis.observations import Measured, Observed
from jinit.diagnosis.report import Report
from jinit.graph.losses import hoist_loss
from jinit.initializers.activations import Activation
from jinit.initializers.gains import gain
from jinit.structure.layer import Layer
from jinit.structure.network import Network, check_network


def diagnose(
    net: Network, params: PyTree, *inputs: PyTree, loss: Function | None = None, **kwargs: Argument
) -> Report:
    """Say what is wrong with a start, where, and what fixes it, from one forward and backward pass.

    Args:
        net: From `jinit.trace`.
        params: The weights to examine.
        *inputs: A batch of real data, of any size. 32 examples or more give steady figures.
        loss: `outputs -> losses`. Without it, gradients are those of a random direction.
        **kwargs: Passed on to the model.

    >>> x = jnp.eye(4)
    >>> net = jinit.trace(nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), x)
    >>> report = jinit.diagnose(net, jinit.init(jax.random.key(0), net, jinit.zeros), x)
    >>> report.ok, [finding.code for finding in report.findings]
    (False, ['no-gradient'])
    """
    bound = check_network(net).bind(params, inputs, kwargs)
    now = bound.net
    if any(isinstance(array, jax.core.Tracer) for array in (*bound.leaves, *bound.inputs)):
        raise TypeError("diagnose returns plain data and compiles itself. Call it outside jit.")
    if not any(layer.is_main for layer in now.layers):
        raise ValueError("There is no layer to diagnose. print(net) says why, leaf by leaf.")
    hoisted = None
    captured: list[Leaf] = []
    if loss is not None:
        hoisted, captured = hoist_loss(loss, now.output_tree, now.program.outputs)
    instrument = net.cache.get(
        ("diagnose", now.identity, hoisted),
        lambda: Instrument(now, hoisted, on_host=jax.default_backend() == "cpu"),
    )
    measured = instrument.measure(bound.leaves, bound.inputs, captured)
    return Report(
        layers=tuple(map(_layer_report, measured.layers)),
        findings=find(measured),
        loss=measured.loss,
        attention_entropy=tuple(attention.entropy for attention in measured.attention),
        unexamined=(*now.unexamined, *_out_of_reach(measured)),
    )


def _layer_report(seen: Observed) -> LayerReport:
    layer, activations, gradients = seen.layer, seen.activations, seen.activation_gradients
    weights = seen.weights.statistics
    return LayerReport(
        name=seen.name,
        kind=layer.kind,
        weights=weights,
        weight_ratio=weights.std / _std_called_for(layer) if layer.is_kernel else None,
        weight_gradients=seen.weight_gradients.statistics,
        activations=activations.statistics if activations else None,
        activation_gradients=gradients.statistics if gradients else None,
        dead=activations.dead if activations else None,
        saturated=activations.saturated if activations else None,
    )


def _out_of_reach(measured: Measured) -> Iterator[str]:
    for name in dict.fromkeys(seen.layer.name for seen in measured.layers if not seen.activations):
        yield f"the output of {name}, which lies where replay cannot reach"
    fused = sum(each.repeats for each in measured.net.analysis.attention if each.scores is None)
    if fused:
        yield f"the scores of {fused} of the attention layers, which lie where replay cannot reach"


def _std_called_for(layer: Layer) -> float:
    activation = layer.activation
    function = activation.function if activation else None
    return _gain(function, activation) / layer.fan_in**0.5


@functools.lru_cache(64)
def _gain(function: Hashable, activation: Activation | None) -> float:
    """Keyed by the function too, because different activations can share a name."""
    return gain(activation)
