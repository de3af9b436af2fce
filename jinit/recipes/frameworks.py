"""The default starts of other frameworks' layers, quirks included, for porting."""

import math
from collections.abc import Iterator

from jinit.initializers.base import Initializer
from jinit.initializers.constants import ones, zeros
from jinit.initializers.independent import normal, uniform
from jinit.initializers.orthogonal import orthogonal
from jinit.initializers.scaling import classic_uniform, xavier_uniform
from jinit.recipes.base import Opinion, biases, kernels, of_kind, recipe, weights, with_role
from jinit.recipes.textbook import neutral
from jinit.structure.layer import Layer
from jinit.structure.network import Network


@recipe
def pytorch(net: Network) -> Iterator[Opinion]:
    """What `torch.nn`'s Linear, Conv, Embedding, MultiheadAttention and recurrent layers start as.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.recipes.pytorch())["params/bias"][0].initializer
    classic_uniform(fan_in=4)
    """
    cells = _cells(net)

    def default(layer: Layer) -> Initializer:
        *window, inputs, outputs = layer.shape
        if layer in cells:
            return classic_uniform(fan_in=outputs)
        channels = outputs // layer.groups if layer.transposed else inputs
        return classic_uniform(fan_in=math.prod(window) * channels if window else layer.fan_in)

    yield from weights(of_kind(net, "embedding"), normal(1.0), "Embedding")
    projections = with_role(net, "query", "key", "value")
    for attention in _by_attention(projections):
        # They are one matrix in PyTorch, unless keys or values have a width of their own.
        packed = 3 if len({layer.fan_in for layer in attention}) == 1 else 1
        for layer in attention:
            choice = xavier_uniform(fan_out=packed * layer.fan_out)
            yield from weights([layer], choice, "MultiheadAttention")
    yield from biases(projections + with_role(net, "attention_output"), zeros, "MultiheadAttention")
    yield from weights(kernels(net), default, "PyTorch's default")
    yield from biases(kernels(net), default, "PyTorch's default")
    yield from neutral(net)


@recipe
def keras(net: Network) -> Iterator[Opinion]:
    """What Keras's Dense, Conv, Embedding, MultiHeadAttention and recurrent layers start as.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.recipes.keras())["params/kernel"][0].initializer
    xavier_uniform(fan_in=4, fan_out=2)
    """
    cells = _cells(net)

    def default(layer: Layer) -> Initializer:
        *window, inputs, outputs = layer.shape
        gates = cells.get(layer, 1)  # Keras draws all gates as one matrix.
        if layer.role == "recurrent":
            return orthogonal(gates**-0.5)
        taps = math.prod(window)
        return xavier_uniform(fan_in=taps * inputs, fan_out=taps * outputs * gates)

    yield from weights(of_kind(net, "embedding"), uniform(minval=-0.05, maxval=0.05), "Embedding")
    yield from weights(kernels(net), default, "Keras's default")
    forget = {x.site.activated: x for x in cells if cells[x] == 4 and x.bias and _gates_state(x)}
    yield from biases(forget.values(), ones, "an LSTM's forget gate")
    yield from neutral(net)


def _cells(net: Network) -> dict[Layer, int]:
    """The input and recurrent kernels of each recurrent cell, with the cell's number of gates."""
    recurrent, cells = with_role(net, "recurrent"), {}
    for layer in recurrent:
        gates = {x.kernel_part.region for x in recurrent if x.site.op.loops == layer.site.op.loops}
        for other in kernels(net):
            same_gate = other.site.activated and other.site.activated is layer.site.activated
            if other is layer or same_gate:
                cells[other] = len(gates)
    return cells


def _gates_state(layer: Layer) -> bool:
    readers = layer.site.activated.consumers if layer.site.activated else []
    return any(x.made_by == "carry_in" for op in readers for x in op.inputs)


def _by_attention(projections: list[Layer]) -> Iterator[list[Layer]]:
    group: list[Layer] = []
    for layer in projections:
        if any(other.role == layer.role for other in group):
            yield group
            group = []
        group.append(layer)
    yield group
