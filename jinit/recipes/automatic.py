"""The default recipe. `docs/auto.md` explains its constants."""

import math
from collections.abc import Iterator

from jinit.initializers.base import Initializer
from jinit.initializers.constants import constant
from jinit.initializers.gains import gain
from jinit.initializers.independent import normal
from jinit.initializers.orthogonal import orthogonal
from jinit.initializers.scaling import lecun_normal
from jinit.network.layer import Layer
from jinit.network.network import Network
from jinit.recipes.base import Opinion, kernels, of_kind, recipe, weights, with_role
from jinit.recipes.chains import Link, find_links
from jinit.recipes.textbook import neutral

_LOGIT_STD = 0.4
_SMALL_SIGNAL = 0.25
_BEFORE_NORM = 0.4
# Without pairs, only a smaller signal stays on the activation's straight part. It is allowed to
# grow back over the chain, because the activation's bend wears it down.
_SMALL_UNPAIRED_SIGNAL, _UNPAIRED_GROWTH = 0.15, 6.0
K = dict(emb=1.0, qk=1.0, closer=1.0, tied=1.0)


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
    small = not normalized and _passes_scale_on(net, links)
    yield from _embeddings(net)
    yield from weights(with_role(net, "recurrent"), orthogonal(), "keeps the state's length")
    for layer, link in links.items():
        yield from weights([layer], link.initializer(_link_factor(link, small)), "looks linear")
    yield from _branches(net, normalized)
    for layer in kernels(net):
        factor, reason = _factor(layer, small)
        yield from weights([layer], _scaled(factor * _gain(layer)), reason)
    yield from neutral(net)


def _passes_scale_on(net: Network, links: dict[Layer, Link]) -> bool:
    """Whether a smaller first layer makes a proportionally smaller input for the head."""
    if of_kind(net, "embedding") or with_role(net, "query", "recurrent", "router"):
        return False
    if net.branches:
        return not any(layer.depth == 1 and layer.branch_depth for layer in kernels(net))
    return all(layer in links for layer in kernels(net))


def _factor(layer: Layer, small: bool) -> tuple[float, str]:
    """Small logits come from a small first layer if they can, because a small head learns slowly."""
    if layer.role == "head":
        return _LOGIT_STD / (_SMALL_SIGNAL if small else 1), "the loss starts near ln(classes)"
    if layer.norm:
        return _BEFORE_NORM, "a norm follows, so smaller weights only learn faster"
    if small and layer.depth == 1:
        return _SMALL_SIGNAL, "a small signal, for a large head"
    return 1.0, "keeps the signal's variance"


def _link_factor(link: Link, small: bool) -> float:
    layer = link.layer
    if layer.norm or not small or link.paired_inputs or (link.paired_outputs and not link.source):
        return _factor(layer, small)[0]
    if link.source is None:
        return _SMALL_UNPAIRED_SIGNAL if layer.depth == 1 else 1.0
    return 1.0 if layer.role == "head" else min(2**0.5, _UNPAIRED_GROWTH ** (1 / link.length))


def _embeddings(net: Network) -> Iterator[Opinion]:
    stddev, reason = K["emb"], "a unit signal"
    for head in (x for x in with_role(net, "head") if "embedding" in x.ties):
        # A token's own logit is up to width × std, and the others' std is √width × std.
        width, classes = head.fan_in, head.fan_out
        stddev = K["tied"] * min(_LOGIT_STD / width**0.5, max(math.log(classes) - 3, 1) / width)
        reason = "small enough for the tied head"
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
            yield from weights([layer], _scaled(K["closer"] * count**-0.5 * _gain(layer)), adds_little)


def _gain(layer: Layer) -> float:
    """Undoes what the activation before the layer took away."""
    return gain(layer.input_activation) * (K["qk"] if layer.role in ("query", "key") else 1)


def _scaled(factor: float) -> Initializer:
    return lecun_normal(gain=_rounded(factor))


def _rounded(number: float) -> float:
    """So that the plan is easy to read."""
    return float(f"{number:.4g}")
