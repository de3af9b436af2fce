"""Recipes for Transformers."""

from collections.abc import Iterator

from jinit.initializers.independent import normal
from jinit.initializers.scaling import xavier_uniform
from jinit.recipes.base import (
    Factor,
    Opinion,
    check_model_has,
    kernels,
    of_kind,
    recipe,
    weights,
    with_role,
)
from jinit.recipes.residual import closers
from jinit.recipes.textbook import neutral
from jinit.structure.network import Network


@recipe
def transformer(
    net: Network, *, query_key_gain: Factor = 2**-0.5, value_gain: Factor = 1.0
) -> Iterator[Opinion]:
    """Xavier uniform, with a gain of 1/√2 on queries and keys. fairseq uses it on values too.

    >>> net = jinit.trace(nn.MultiHeadAttention(2), jnp.ones((1, 3, 8)))
    >>> round(jinit.plan(net, jinit.recipes.transformer())["params/key/kernel"][0].variance, 4)
    0.0625
    """
    scoring = with_role(net, "query", "key")
    check_model_has(scoring, "recipes.transformer()", "attention")
    yield from weights(scoring, xavier_uniform(gain=query_key_gain), "keeps the softmax soft")
    yield from weights(with_role(net, "value"), xavier_uniform(gain=value_gain), "a value")
    untied = [layer for layer in kernels(net) if "embedding" not in layer.tied_kinds]
    yield from weights(untied, xavier_uniform(), "an ordinary kernel")
    yield from neutral().opinions(net)


@recipe
def nlp(net: Network, stddev: Factor = 0.02) -> Iterator[Opinion]:
    """Embeddings of this std, and Xavier: queries and keys over √(head size), the head over 10.

    >>> net = jinit.trace(nn.Embed(10, 4), jnp.zeros(3, int))
    >>> jinit.plan(net, jinit.recipes.nlp())["params/embedding"][0].initializer
    normal(0.02)
    """
    embeddings = of_kind(net, "embedding")
    scoring = with_role(net, "query", "key")
    check_model_has(embeddings + scoring, "recipes.nlp()", "embedding or attention")
    yield from weights(embeddings, normal(stddev), "an embedding")
    for layer in scoring:
        gain = (layer.head_size or layer.fan_out) ** -0.5
        yield from weights([layer], xavier_uniform(gain=gain), "keeps the softmax soft")
    yield from weights(with_role(net, "head"), xavier_uniform(gain=0.1), "the head")
    yield from weights(kernels(net), xavier_uniform(), "an ordinary kernel")
    yield from neutral().opinions(net)


@recipe
def gpt2(net: Network, stddev: Factor = 0.02) -> Iterator[Opinion]:
    """Normal with this std, and `stddev / √L` for the last kernel of each of L residual branches.

    From Radford et al. 2019, "Language Models are Unsupervised Multitask Learners", section 2.3.

    >>> net = jinit.trace(lambda w, x: x + x @ w, jnp.ones(2), params=jnp.eye(2))
    >>> jinit.plan(net, jinit.recipes.gpt2())[""][0].initializer
    normal(0.02)
    """
    closers(net, "recipes.gpt2()")
    last = [layer for layer in kernels(net) if layer.ends_branch]
    count = net.branches
    yield from weights(last, normal(stddev / count**0.5), f"ends one of {count} branches")
    others = of_kind(net, "embedding", "dense", "conv")
    yield from weights(others, normal(stddev), "one std for all")
    yield from neutral().opinions(net)
