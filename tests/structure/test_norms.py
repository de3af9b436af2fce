"""Norms in any spelling, and their running statistics."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import numpy as jnp

import jinit

INPUTS = 48
X = np.random.default_rng(0).standard_normal((256, INPUTS), "f")


def centred(x):
    return x - x.mean(-1, keepdims=True)


def deviation(x):
    return jnp.sqrt(x.var(-1, keepdims=True) + 1e-6)


NORMS = {
    "scale last": lambda x, g: centred(x) / deviation(x) * g,
    "scale first": lambda x, g: g * centred(x) / deviation(x),
    "scale folded": lambda x, g: centred(x) * (g / deviation(x)),
    "reciprocal": lambda x, g: (1 / deviation(x)) * g * centred(x),
    "power": lambda x, g: centred(x) * g * (x.var(-1, keepdims=True) + 1e-6) ** -0.5,
    "length": lambda x, g: x / jnp.linalg.norm(x, axis=-1, keepdims=True) * 8**0.5 * g,
    "offset": lambda x, g: centred(x) / deviation(x) * (1 + g),
    "offset first": lambda x, g: (g + 1) * centred(x) / deviation(x),
    "exponential": lambda x, g: centred(x) / deviation(x) * jnp.exp(g),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_in_any_order_of_its_factors(name, key):
    def model(p, x):
        return NORMS[name](x @ p["w"], p["g"]) + p["b"]

    params = {"w": jnp.zeros((INPUTS, 8)), "g": jnp.full(8, 5.0), "b": jnp.ones(8)}
    net = jinit.trace(model, X, params=params)
    facts = [(layer.kind, layer.norm, layer.bias, layer.input_factor) for layer in net.layers]
    assert facts == [("dense", "layer", None, 1), ("norm", "layer", "b", 1)]
    np.testing.assert_allclose((model(jinit.init(key, net), X) ** 2).mean(-1), 1, atol=1e-3)


def test_running_statistics_among_a_functions_parameters(key):
    def model(p, x, train):
        y = x @ p["w"]
        mean, variance = (y.mean(0), y.var(0)) if train else (p["mean"], p["variance"])
        updates = 0.9 * p["mean"] + 0.1 * mean, 0.9 * p["variance"] + 0.1 * variance
        y = nn.relu(p["g"] * (y - mean) / jnp.sqrt(variance + 1e-5) + p["b"])
        return (y, updates) if train else y

    shapes = dict.fromkeys(["mean", "variance", "g", "b"], jax.ShapeDtypeStruct((8,), "f"))
    shapes["w"] = jax.ShapeDtypeStruct((INPUTS, 8), "f")
    for train in (False, True):
        net = jinit.trace(model, X, params=shapes, train=train)
        facts = [(each.path, each.norm, each.bias, each.activation) for each in net.layers]
        assert facts == [("w", "batch", None, "relu"), ("g", "batch", "b", "relu")]
        state = [path for path, parameter in net.parameters.items() if not parameter.is_trainable]
        assert (state, net.unplaced) == (["mean", "variance"], {})
        assert np.all(jinit.init(key, net)["variance"] == 1)
