"""Less usual ways to write attention and residuals, against counts made by hand."""

import flax.linen as nn
import jax
import pytest
from jax import lax, numpy as jnp

import jinit
from tests import zoo

WIDTH, LENGTH = 8, 6
X = jnp.ones((2, LENGTH, WIDTH))
CAUSAL = jnp.tri(LENGTH, dtype=bool)


def dense(x):
    return nn.Dense(WIDTH)(x)


def feed_forward(x):
    return dense(nn.gelu(dense(x)))


def scores(x):
    return dense(x) @ dense(x).mT


def traced(block):
    return jinit.trace(zoo.module(lambda module, x: dense(block(module, x))), X)


def roles(net):
    return [layer.role for layer in net.layers if layer.is_kernel][:-1]


SOFTMAXES = {
    "where": lambda s: nn.softmax(s, where=CAUSAL),
    "logsumexp": lambda s: jnp.exp(s - nn.logsumexp(s, -1, keepdims=True)),
    "log_softmax": lambda s: jnp.exp(nn.log_softmax(s)),
    "masked log_softmax": lambda s: jnp.exp(nn.log_softmax(s, where=CAUSAL)),
    "plus one": lambda s: (e := jnp.exp(s)) / (1 + e.sum(-1, keepdims=True)),
    "with a sink": lambda s: nn.softmax(jnp.pad(s, [(0, 0), (0, 0), (0, 1)]))[..., :-1],
}


@pytest.mark.parametrize("name", SOFTMAXES)
def test_attention_with_any_spelling_of_softmax(name, key):
    net = traced(lambda _, x: x + dense(SOFTMAXES[name](scores(x)) @ dense(x)))
    assert (net.branches, net.attentions, net.unexamined) == (1, 1, ())
    assert roles(net) == ["query", "key", "value", "attention_output"]
    assert jinit.diagnose(net, jinit.init(key, net), jax.random.normal(key, X.shape)).ok


def test_differential_attention():
    def block(module, x):
        factor = module.param("factor", jinit.ones, ())
        return x + dense((nn.softmax(scores(x)) - factor * nn.softmax(scores(x))) @ dense(x))

    assert roles(traced(block)) == ["query", "key", "query", "key", "value", "attention_output"]


def test_attention_over_blocks_of_keys_counts_once():
    def block(_, x):
        queries = dense(x)
        keys, values = (dense(x).reshape(2, 3, -1, WIDTH).swapaxes(0, 1) for _ in range(2))

        def step(carry, pair):
            weights = jnp.exp(queries @ pair[0].mT)
            return (carry[0] + weights @ pair[1], carry[1] + weights.sum(-1, keepdims=True)), None

        empty = jnp.zeros_like(x), jnp.zeros_like(x[..., :1])
        (mixed, total), _ = lax.scan(step, empty, (keys, values))
        return x + dense(mixed / total)

    net = traced(block)
    assert (net.branches, net.attentions) == (1, 1)


def from_latents(module, x):
    latents = jnp.broadcast_to(module.param("latents", jinit.ones, X.shape[1:]), X.shape)
    return latents + dense(nn.softmax(dense(latents) @ dense(x).mT) @ dense(x))


RESIDUALS = {
    "interpolated": lambda module, x: (
        x + module.param("rate", jinit.ones, (WIDTH,)) * (feed_forward(x) - x)
    ),
    "subtracted branch": lambda _, x: x - feed_forward(x),
    "subtracted block": lambda _, x: jnp.tanh(x) - (x + feed_forward(x)),
    "learned latents": from_latents,
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_one_branch(name):
    assert traced(RESIDUALS[name]).branches == 1
