"""The graph of layers itself, against graphs that were drawn on paper."""

import flax.linen as nn
import jax
from jax import numpy as jnp

import jinit
from jinit import recipes
from tests import zoo

X = jnp.ones((2, 3, 8))


def outline(function):
    """Each node's kind, and its inputs as positions in the list with their factors."""
    nodes = jinit.trace(zoo.module(lambda _, x: function(x)), X).reading.graph.nodes
    return [
        (node.kind, *((nodes.index(edge.node), round(edge.factor, 4)) for edge in node.inputs))
        for node in nodes
    ]


def test_a_block_is_a_few_nodes_with_its_factors_on_the_edges():
    assert outline(lambda x: 2 * x - nn.Dense(8)(nn.gelu(nn.Dense(4)(nn.LayerNorm()(x)))) / 4) == [
        ("input",),
        ("norm", (0, 1)),
        ("scale", (1, 1)),
        ("linear", (2, 1)),
        ("activation", (3, 1)),
        ("linear", (4, 1)),
        ("sum", (0, 2), (5, -0.25)),
    ]


def test_attention():
    assert outline(lambda x: nn.softmax(x @ x.mT / jnp.sqrt(4.0)) @ x) == [
        ("input",),
        ("product", (0, 1), (0, 1)),
        ("softmax", (1, 0.5)),
        ("gate", (2, 1)),  # The division by the sum.
        ("gate", (0, 1)),
    ]


def test_a_loop_is_one_node_with_a_back_edge():
    assert outline(lambda x: jax.lax.fori_loop(0, 1000, lambda _, h: jnp.tanh(h), x)) == [
        ("input",),
        ("loop", (0, 1), (2, 1)),
        ("activation", (1, 1)),
        ("loop_exit", (2, 1)),
    ]


def test_nested_sums_are_one_node():
    found = outline(lambda x: x + 3 * (nn.Dense(8)(x) + 2 * nn.Dense(8)(x)))
    assert found[-1] == ("sum", (0, 1), (1, 3), (2, 6))


def test_a_python_loop_over_the_batch_is_one_set_of_nodes():
    def looped(x):
        layer = nn.Dense(4)
        return jnp.stack([nn.relu(layer(row)) for row in x])

    assert outline(looped) == outline(lambda x: nn.relu(nn.Dense(4)(x)))


def test_a_recipe_from_public_names(key):
    @recipes.recipe
    def constant_kernels(net, value):
        yield from recipes.weights(net.layers, jinit.constant(value), "as asked")
        yield from recipes.neutral().opinions(net)

    start = constant_kernels(3)
    params = jinit.init(key, jinit.trace(nn.Dense(1), X), start)["params"]
    assert (repr(start), params["kernel"][0, 0], params["bias"][0]) == ("constant_kernels(3)", 3, 0)
