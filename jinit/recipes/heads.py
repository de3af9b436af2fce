"""Recipes that are about the head: reinforcement learning and fine-tuning."""

from collections.abc import Iterator

from jinit.graph.views import View
from jinit.initializers.constants import constant, zeros
from jinit.initializers.independent import normal
from jinit.initializers.orthogonal import orthogonal
from jinit.recipes.base import (
    Factor,
    Number,
    Opinion,
    biases,
    check_model_has,
    kernels,
    recipe,
    weights,
    with_role,
)
from jinit.recipes.rules import Names, Selection, rule, select
from jinit.recipes.textbook import neutral
from jinit.structure.layer import Layer
from jinit.structure.network import Network
from jinit.structure.overlaps import overlap
from jinit.structure.parts import Part


@recipe
def policy(
    net: Network,
    *,
    policy_gain: Factor = 0.01,
    expected_return: Number = 0.0,
    value_path: Names = None,
) -> Iterator[Opinion]:
    """For actors and critics: orthogonal, with a nearly uniform policy.

    From Andrychowicz et al. 2020, arxiv.org/abs/2006.05990.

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
    heads = with_role(net, "head")
    check_model_has(heads, "recipes.policy()", "head")
    if value_path is None:
        values = [layer for layer in heads if layer.shape[-1] == 1]
        if len(values) == len(heads) > 1:
            raise ValueError(
                "recipes.policy() cannot tell the value head from the policy's, because all have "
                f"one output. Name it, as in value_path={heads[-1].path!r}."
            )
    elif value_path:
        values = select(net, Selection(path=value_path, role="head"))
    else:
        values = []
    yield from weights(values, orthogonal(), "a value head")
    yield from biases(values, constant(expected_return), "the expected return")
    yield from weights(heads, orthogonal(policy_gain), "a nearly uniform policy")
    yield from weights(with_role(net, "recurrent"), orthogonal(), "keeps the state's length")
    yield from weights(kernels(net), orthogonal(2**0.5), "a hidden layer")
    yield from neutral().opinions(net)


@recipe
def transfer(net: Network, path: Names = None, *, stddev: Factor = 0.001) -> Iterator[Opinion]:
    """Reset only the head, or the layers under `path`: this std, and biases of 0.

    A head that has another use, as a tied embedding has, keeps its weights, with a warning, unless
    `path` names it.

    >>> net = jinit.trace(nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.recipes.transfer()).kept
    ['params/layers_0/bias', 'params/layers_0/kernel']
    """
    if path is not None:
        yield from rule(normal(stddev), bias=zeros, path=path).opinions(net)
        return
    heads = with_role(net, "head")
    unplaced = net.analysis.possible_heads
    if not heads:
        hint = f" It could not place {', '.join(unplaced)}." if unplaced else ""
        raise ValueError(
            f"recipes.transfer() does not fit this model, in which trace found no head.{hint} "
            "Name the weights to reset with path=."
        )
    for head in heads:
        other_use = _other_use(head, net)
        if other_use:
            reason = f"it is tied to {other_use}, and a reset would erase its other use"
            yield Opinion("weight", head.kernel_part, initializer=None, reason=reason, layer=head)
    for name in unplaced:
        part = Part(net.template.paths.index(name), View.of(net.parameters[name].shape))
        reason = "it may be another head, but is used in a way that trace does not know"
        yield Opinion("leaf", part, initializer=None, reason=reason)
    yield from weights(heads, normal(stddev), "a new head")
    yield from biases(heads, zeros, "a new head")


def _other_use(head: Layer, net: Network) -> str | None:
    for use in net.parameters[head.path].uses:
        if use.layer.role != "head" and overlap(head.kernel_part, use.layer.kernel_part):
            return use.layer.kind
    for unknown in net.analysis.unknown:
        if head.path in unknown.leaves:
            return unknown.what
    return None
