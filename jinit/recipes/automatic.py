"""The default recipe. `docs/auto.md` explains its constants."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jinit.common.rounding import significant
from jinit.initializers.base import Initializer
from jinit.initializers.constants import constant
from jinit.initializers.gains import gain
from jinit.initializers.independent import normal
from jinit.initializers.orthogonal import orthogonal
from jinit.initializers.scaling import lecun_normal
from jinit.recipes.base import Opinion, kernels, of_kind, recipe, weights, with_role
from jinit.recipes.chains import Link, find_links
from jinit.recipes.stacks import by_input_activation
from jinit.recipes.textbook import neutral
from jinit.structure.layer import Layer
from jinit.structure.network import Network

_LOGIT_STD = 0.4
_SMALL_SIGNAL = 0.25
_LARGE_SIGNAL = 2.0
_AFTER_GLOBAL_POOLING = 1.5
_BEFORE_NORM = 0.4
# Without pairs, only a smaller signal stays on the activation's straight part. It is allowed to
# grow back over the chain, because the activation's bend wears it down.
_SMALL_UNPAIRED_SIGNAL = 0.15
_UNPAIRED_GROWTH = 6.0
_QUERY_AND_KEY = 0.7
_SCORE_BIAS_STD = 0.02
_ALL_BRANCHES_STD = 0.5
_NARROWEST_WIDE_LAYER = 48


class _Signal(NamedTuple):
    """The signal's std after the first layer and at the head, and the layer where it changes."""

    first: float = 1.0
    last: float = 1.0
    changes_at: Layer | None = None


@recipe
def auto(net: Network) -> Iterator[Opinion]:
    """A start that trains, from what the trace found. `jinit.plan` gives the reason for each leaf.

    Plain chains look linear, residual branches shrink with their number, and the first loss is near
    ln(classes).

    >>> net = jinit.trace(nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.recipes.auto())["params/layers_0/kernel"][0].reason
    'looks linear'
    """
    links = find_links(net.layers)
    linked = {link.original for link in links}
    unlinked = [layer for layer in kernels(net) if layer not in linked]
    others = [piece for layer in unlinked for piece in by_input_activation(layer)]
    signal = _Signal() if net.analysis.has_norms else _choose_signal(net, links, others)

    yield from _embeddings(net)
    yield from weights(with_role(net, "recurrent"), orthogonal(), "keeps the state's length")
    for link in links:
        yield from weights(
            [link.layer], link.initializer(_link_factor(link, signal)), "looks linear"
        )
    yield from _branches(net, others)
    for layer in others:
        factor, reason = _factor(layer, signal)
        yield from weights([layer], _lecun(layer, factor), reason)
    yield from neutral().opinions(net)


def _choose_signal(net: Network, links: list[Link], others: list[Layer]) -> _Signal:
    """Some layer must be small, for the logits to be. That slows the learning of all the others.

    A layer learns in proportion to its fan-in, so the one with the most inputs loses the least by
    being left to do the learning.
    """
    if of_kind(net, "embedding") or with_role(net, "query", "recurrent", "router"):
        return _Signal()
    firsts = [layer for layer in [link.layer for link in links] + others if layer.depth == 1]
    if any(layer.branch_depth or layer.ties or layer.repeats > 1 for layer in firsts):
        return _Signal()  # A factor would be bypassed, or applied many times.
    if any(layer.form.obstacle for layer in firsts) or (others and not net.branches):
        return _Signal()  # Outside a chain, a factor may not reach the head unchanged.

    paired = [link.layer for link in links if link.paired_inputs]
    candidates = [layer for layer in paired if layer.kind == "dense" and not layer.stack]
    widest = max(reversed(candidates), key=lambda layer: layer.fan_in, default=None)
    wide = max([_NARROWEST_WIDE_LAYER, *(2 * layer.fan_in for layer in firsts)])
    if net.branches or widest is None or widest.fan_in <= wide:
        return _Signal(first=_SMALL_SIGNAL, last=_SMALL_SIGNAL)
    if widest.role == "head":
        return _Signal(first=_LARGE_SIGNAL, last=_LARGE_SIGNAL)
    return _Signal(first=_LARGE_SIGNAL, last=_SMALL_SIGNAL, changes_at=widest)


def _factor(layer: Layer, signal: _Signal) -> tuple[float, str]:
    if layer.role == "head":
        return _LOGIT_STD / signal.last, "the loss starts near ln(classes)"
    if layer.role in ("query", "key"):
        return _QUERY_AND_KEY, "keeps the softmax soft"
    if layer.norm:
        return _BEFORE_NORM, "a norm follows, so smaller weights only learn faster"
    if layer.depth == 1:
        return signal.first, "sets the signal's variance"
    if layer is signal.changes_at:
        return signal.last / signal.first, "sets the signal's variance"
    return 1.0, "keeps the signal's variance"


def _link_factor(link: Link, signal: _Signal) -> float:
    layer = link.layer
    is_paired = link.paired_inputs if link.source else link.paired_outputs
    if is_paired or signal.first != _SMALL_SIGNAL:
        factor, _ = _factor(layer, signal)
        if layer.role == "head" and link.follows_global_pooling:
            factor *= _AFTER_GLOBAL_POOLING
        return factor
    if link.source is None:
        return _SMALL_UNPAIRED_SIGNAL if layer.depth == 1 else 1.0
    if layer.role == "head":
        return 1.0
    return min(2**0.5, _UNPAIRED_GROWTH ** (1 / link.length))


def _embeddings(net: Network) -> Iterator[Opinion]:
    embeddings = of_kind(net, "embedding")
    in_scores = [layer for layer in embeddings if layer.role == "relative_position"]
    yield from weights(in_scores, normal(_SCORE_BIAS_STD), "keeps the softmax soft")

    stddev, reason = 1.0, "a unit signal"
    for head in with_role(net, "head"):
        if "embedding" not in head.tied_kinds:
            continue
        stddev, reason = _LOGIT_STD / head.fan_in**0.5, "small enough for the tied head"
        # Unless normalized branches drown the embedding, a token's own logit is width × std.
        if not any(norm.branch_depth for norm in of_kind(net, "norm")):
            stddev = min(stddev, max(math.log(head.fan_out) - 3, 1) / head.fan_in)
    yield from weights(embeddings, normal(_rounded(stddev)), reason)


def _branches(net: Network, layers: list[Layer]) -> Iterator[Opinion]:
    count = max(net.branches, 1)
    adds_little = f"{count} branches together add as much as one"
    closing_norms = [layer for layer in of_kind(net, "norm") if layer.closes_residual]
    yield from weights(closing_norms, constant(_rounded(count**-0.5)), adds_little)
    for layer in layers:
        if layer.branch_depth > 1 and not net.analysis.has_norms:
            factor = count ** (-1 / (2 * layer.branch_depth - 2))  # As in `fixup`.
            reason = f"{count} branches together learn as fast as one"
            yield from weights([layer], _lecun(layer, factor), reason)
        elif layer.ends_branch and not layer.norm:
            yield from weights([layer], _lecun(layer, _ALL_BRANCHES_STD * count**-0.5), adds_little)


def _lecun(layer: Layer, factor: float) -> Initializer:
    """LeCun's start times a factor, and times the gain of the activation before the layer."""
    return lecun_normal(gain=_rounded(factor * gain(layer.input_activation)))


def _rounded(number: float) -> float:
    """So that the plan is easy to read."""
    return significant(number, digits=4)
