"""Recipes that are about the head: reinforcement learning and fine-tuning."""

from collections.abc import Iterator

from jinit.initializers.constants import constant, zeros
from jinit.initializers.independent import normal
from jinit.initializers.orthogonal import orthogonal
from jinit.recipes.base import (
    Factor,
    Number,
    Opinion,
    biases,
    kernels,
    recipe,
    require,
    weights,
    with_role,
)
from jinit.recipes.rules import Names, rule, select
from jinit.recipes.textbook import neutral
from jinit.structure.network import Network
from jinit.structure.overlaps import overlap


@recipe
def policy(
    net: Network,
    *,
    policy_gain: Factor = 0.01,
    expected_return: Number = 0.0,
    value_path: Names = None,
) -> Iterator[Opinion]:
    """For actors and critics: orthogonal, with a nearly uniform policy.

    Args:
        policy_gain: The gain of the policy's head. Hidden layers get √2, and value heads 1.
        expected_return: The bias of the value heads.
        value_path: Names the value heads, or none with `()`. By default they are the heads that
            have one output.

    >>> net = jinit.trace(nn.Dense(1), jnp.ones((1, 4)))
    >>> recipe = jinit.recipes.policy(expected_return=5)
    >>> jinit.init(jax.random.key(0), net, recipe)["params"]["bias"]
    Array([5.], dtype=float32)
    """
    heads = require(with_role(net, "head"), "recipes.policy()", "head")
    if value_path is None:
        values = [layer for layer in heads if layer.shape[-1] == 1]
        if len(values) == len(heads) > 1:
            raise ValueError(
                "recipes.policy() cannot tell the value head from the policy's, because all have "
                f"one output. Name it, as in value_path={heads[-1].path!r}."
            )
    else:
        values = select(net, value_path, None, "head", None) if value_path else []
    yield from weights(values, orthogonal(), "a value head")
    yield from biases(values, constant(expected_return), "the expected return")
    yield from weights(heads, orthogonal(policy_gain), "a nearly uniform policy")
    yield from weights(with_role(net, "recurrent"), orthogonal(), "keeps the state's length")
    yield from weights(kernels(net), orthogonal(2**0.5), "a hidden layer")
    yield from neutral(net)


@recipe
def transfer(net: Network, path: Names = None, *, stddev: Factor = 0.001) -> Iterator[Opinion]:
    """Reset only the head, or the layers under `path`: this std, and biases of 0.

    A head that is the embedding table keeps its weights, with a warning, unless `path` names it.

    >>> net = jinit.trace(nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.recipes.transfer()).kept
    ['params/layers_0/bias', 'params/layers_0/kernel']
    """
    if path is not None:
        yield from rule(normal(stddev), bias=zeros, path=path).opinions(net)
        return
    heads = with_role(net, "head")
    if not heads:
        unplaced = f" It could not place {', '.join(net.unplaced)}." if net.unplaced else ""
        raise ValueError(
            f"recipes.transfer() does not fit this model, in which trace found no head.{unplaced} "
            "Name the weights to reset with path=."
        )
    others = [layer for layer in net.layers if layer.role != "head"]
    for head in heads:
        for other in others:
            if overlap(head.kernel_part, other.kernel_part):
                reason = f"it is tied to {other.kind}, and a reset would erase its other use"
                yield Opinion(head.kernel_part, None, reason, head)
    yield from weights(heads, normal(stddev), "a new head")
    yield from biases(heads, zeros, "a new head")
