"""The default starts of other frameworks' layers, quirks included, for porting."""

import math
from collections.abc import Iterator

from jinit.initializers.base import Initializer
from jinit.initializers.constants import constant, ones, zeros
from jinit.initializers.independent import normal, uniform
from jinit.initializers.orthogonal import orthogonal
from jinit.initializers.scaling import classic_uniform, xavier_uniform
from jinit.recipes.base import Opinion, biases, kernels, of_kind, recipe, weights, with_role
from jinit.recipes.textbook import neutral
from jinit.structure.layer import Layer
from jinit.structure.network import Network


@recipe
def pytorch(net: Network) -> Iterator[Opinion]:
    """How `torch.nn` starts Linear, Conv, Embedding, PReLU, attention and recurrent layers.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.recipes.pytorch())["params/bias"][0].initializer
    classic_uniform(fan_in=4)
    """
    yield from weights(of_kind(net, "embedding"), normal(1.0), "Embedding")
    yield from weights(of_kind(net, "slope"), constant(0.25), "PReLU")
    projections = with_role(net, "query", "key", "value")
    packed = _packed_projections(net)
    for layer in projections:
        fan_out = 3 * layer.fan_out if layer in packed else layer.fan_out
        yield from weights([layer], xavier_uniform(fan_out=fan_out), "MultiheadAttention")
    yield from biases(projections + with_role(net, "attention_output"), zeros, "MultiheadAttention")
    yield from weights(kernels(net), _pytorch_default, "PyTorch's default")
    yield from biases(kernels(net), _pytorch_default, "PyTorch's default")
    yield from neutral().opinions(net)


@recipe
def keras(net: Network) -> Iterator[Opinion]:
    """How Keras starts Dense, Conv, Embedding, PReLU, attention and recurrent layers.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.recipes.keras())["params/kernel"][0].initializer
    xavier_uniform(fan_in=4, fan_out=2)
    """
    yield from weights(of_kind(net, "embedding"), uniform(minval=-0.05, maxval=0.05), "Embedding")
    yield from weights(of_kind(net, "slope"), zeros, "PReLU")
    yield from weights(kernels(net), _keras_default, "Keras's default")
    forget_gates = {  # If a gate has two biases, only one of them gets the 1.
        layer.cell: layer
        for layer in kernels(net)
        if layer.cell and layer.cell.is_forget_gate and layer.bias
    }
    yield from biases(forget_gates.values(), ones, "an LSTM's forget gate")
    yield from neutral().opinions(net)


def _packed_projections(net: Network) -> set[Layer]:
    """They are one matrix in PyTorch, unless keys or values have a width of their own."""
    packed = set()
    for attention in net.analysis.attention:
        projections = attention.queries + attention.keys + attention.values
        if len({layer.fan_in for layer in projections}) == 1:
            packed.update(projections)
    return packed


def _pytorch_default(layer: Layer) -> Initializer:
    *window, inputs, outputs = layer.shape
    if layer.cell:
        return classic_uniform(fan_in=outputs)
    if not window:
        return classic_uniform(fan_in=layer.fan_in)
    channels = outputs // layer.groups if layer.transposed else inputs
    return classic_uniform(fan_in=math.prod(window) * channels)


def _keras_default(layer: Layer) -> Initializer:
    *window, inputs, outputs = layer.shape
    taps = math.prod(window)
    gates = layer.cell.gates if layer.cell else 1  # Keras draws all gates as one matrix.
    if layer.role == "recurrent":
        rows = taps * inputs
        return orthogonal((max(rows, gates * outputs) / max(rows, outputs)) ** -0.5)
    if layer.groups > 1 and inputs == 1:  # It stores a depthwise kernel as (channels, multiplier).
        inputs, outputs = layer.groups, outputs // layer.groups
    return xavier_uniform(fan_in=taps * inputs, fan_out=taps * outputs * gates)
