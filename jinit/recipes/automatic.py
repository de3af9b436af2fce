"""The default recipe. `docs/auto.md` explains its constants."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jinit.initializers.base import Initializer
from jinit.initializers.constants import constant
from jinit.initializers.gains import gain
from jinit.initializers.independent import normal
from jinit.initializers.orthogonal import orthogonal
from jinit.initializers.scaling import lecun_normal
from jinit.recipes.base import Opinion, kernels, of_kind, recipe, weights, with_role
from jinit.recipes.chains import Link, find_links
from jinit.recipes.textbook import neutral
from jinit.structure.layer import Layer
from jinit.structure.network import Network

_LOGIT_STD = 0.4
_SMALL_SIGNAL, _LARGE_SIGNAL = 0.25, 2.0
_AFTER_GLOBAL_POOLING = 1.5
_BEFORE_NORM = 0.4
# Without pairs, only a smaller signal stays on the activation's straight part. It is allowed to
# grow back over the chain, because the activation's bend wears it down.
_SMALL_UNPAIRED_SIGNAL, _UNPAIRED_GROWTH = 0.15, 6.0
_QUERY_AND_KEY = 0.7
_ALL_BRANCHES_STD = 0.5


class _Signal(NamedTuple):
    """The signal's std after the first layer and at the head, and the layer where it changes."""

    first: float = 1.0
    last: float = 1.0
    waist: Layer | None = None


@recipe
def auto(net: Network) -> Iterator[Opinion]:
    """A start that trains, from what the trace found. `jinit.plan` gives the reason for each leaf.

    Plain chains look linear, residual branches shrink with their number, and the first loss is near
    ln(classes).

    >>> net = jinit.trace(nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.recipes.auto())["params/layers_0/kernel"][0].reason
    'looks linear'
    """
    links = {link.layer: link for link in find_links(net.layers)}
    normalized = any(layer.norm for layer in net.layers)
    signal = _Signal() if normalized else _signal(net, links)
    yield from _embeddings(net)
    yield from weights(with_role(net, "recurrent"), orthogonal(), "keeps the state's length")
    for layer, link in links.items():
        yield from weights([layer], link.initializer(_link_factor(link, signal)), "looks linear")
    yield from _branches(net, normalized)
    for layer in kernels(net):
        factor, reason = _factor(layer, signal)
        yield from weights([layer], _scaled(factor * _gain(layer)), reason)
    yield from neutral(net)


def _signal(net: Network, links: dict[Layer, Link]) -> _Signal:
    """Some layer must be small, for the logits to be. That slows the learning of all the others.

    A layer learns in proportion to its fan-in, so the one with the most inputs loses the least by
    being left to do the learning.
    """
    firsts = [layer for layer in kernels(net) if layer.depth == 1]
    if of_kind(net, "embedding") or with_role(net, "query", "recurrent", "router"):
        return _Signal()
    if any(layer.branch_depth or layer.ties or layer.site.op.loops for layer in firsts):
        return _Signal()  # A factor would be bypassed, or applied many times.
    if not (net.branches or all(layer in links for layer in kernels(net))):
        return _Signal()  # Outside a chain, a factor may not reach the head unchanged.
    wide = max([48, *(2 * layer.fan_in for layer in firsts)])
    paired = [x for x in links if links[x].paired_inputs and x.kind == "dense" and not x.stack]
    widest = max(reversed(paired), key=lambda layer: layer.fan_in, default=None)
    if net.branches or widest is None or widest.fan_in <= wide:
        return _Signal(_SMALL_SIGNAL, _SMALL_SIGNAL)
    if widest.role == "head":
        return _Signal(_LARGE_SIGNAL, _LARGE_SIGNAL)
    return _Signal(_LARGE_SIGNAL, _SMALL_SIGNAL, widest)


def _factor(layer: Layer, signal: _Signal) -> tuple[float, str]:
    if layer.role == "head":
        return _LOGIT_STD / signal.last, "the loss starts near ln(classes)"
    if layer.role in ("query", "key"):
        return _QUERY_AND_KEY, "keeps the softmax soft"
    if layer.norm:
        return _BEFORE_NORM, "a norm follows, so smaller weights only learn faster"
    if layer.depth == 1 or layer is signal.waist:
        factor = signal.first if layer.depth == 1 else signal.last / signal.first
        return factor, "sets the signal's variance"
    return 1.0, "keeps the signal's variance"


def _link_factor(link: Link, signal: _Signal) -> float:
    layer, paired = link.layer, link.paired_inputs if link.source else link.paired_outputs
    if paired or signal.first != _SMALL_SIGNAL:
        pooled = layer.role == "head" and link.follows_global_pooling
        return _factor(layer, signal)[0] * (_AFTER_GLOBAL_POOLING if pooled else 1)
    if link.source is None:
        return _SMALL_UNPAIRED_SIGNAL if layer.depth == 1 else 1.0
    return 1.0 if layer.role == "head" else min(2**0.5, _UNPAIRED_GROWTH ** (1 / link.length))


def _embeddings(net: Network) -> Iterator[Opinion]:
    stddev, reason = 1.0, "a unit signal"
    for head in (x for x in with_role(net, "head") if "embedding" in x.ties):
        stddev, reason = _LOGIT_STD / head.fan_in**0.5, "small enough for the tied head"
        # Unless normalized branches drown the embedding, a token's own logit is width × std.
        if not any(x.branch_depth for x in of_kind(net, "norm")):
            stddev = min(stddev, max(math.log(head.fan_out) - 3, 1) / head.fan_in)
    yield from weights(of_kind(net, "embedding"), normal(_rounded(stddev)), reason)


def _branches(net: Network, normalized: bool) -> Iterator[Opinion]:
    count = max(net.branches, 1)
    adds_little = f"{count} branches together add as much as one"
    for layer in net.layers:
        if layer.kind == "norm" and layer.closes_residual:
            yield from weights([layer], constant(_rounded(count**-0.5)), adds_little)
        elif layer.is_kernel and layer.branch_depth > 1 and not normalized:
            factor = count ** (-1 / (2 * layer.branch_depth - 2))  # As in Fixup.
            reason = f"{count} branches together learn as fast as one"
            yield from weights([layer], _scaled(factor * _gain(layer)), reason)
        elif layer.ends_branch and not layer.norm:
            factor = _ALL_BRANCHES_STD * count**-0.5
            yield from weights([layer], _scaled(factor * _gain(layer)), adds_little)


def _gain(layer: Layer) -> float:
    """Undoes what the activation before the layer took away."""
    return gain(layer.input_activation)


def _scaled(factor: float) -> Initializer:
    return lecun_normal(gain=_rounded(factor))


def _rounded(number: float) -> float:
    """So that the plan is easy to read."""
    return float(f"{number:.4g}")
