"""The default recipe. `docs/auto.md` has the experiments behind its constants."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from jinit.initializers.activations import Activation
from jinit.initializers.base import Initializer
from jinit.initializers.constants import constant
from jinit.initializers.gains import gain
from jinit.initializers.independent import normal
from jinit.initializers.mirrored import mirrored
from jinit.initializers.orthogonal import delta_orthogonal, orthogonal
from jinit.initializers.scaling import lecun_normal
from jinit.network.layer import Layer
from jinit.network.network import Network
from jinit.recipes.base import Opinion, kernels, of_kind, recipe, weights, with_role
from jinit.recipes.textbook import neutral

K = dict(deep=2, head=0.4, first=0.25, chain_head=1.5, odd_first=0.25, closer=1.0, qk=1.0, centred=True, emb=1.0, prenorm=0.3, grow=1.0, inner=1.0, stem=1.0)


@recipe
def auto(net: Network) -> Iterator[Opinion]:
    """A start that trains, from what the trace found. `jinit.plan` gives the reason for each leaf.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.recipes.auto())["params/bias"][0].initializer
    zeros
    """
    yield from _embeddings(net)
    yield from weights(with_role(net, "recurrent"), orthogonal(), "keeps the state's length")
    yield from _deep_chains(net)
    yield from _branch_ends(net)
    for layer in with_role(net, "head"):
        yield from weights([layer], _scaled(K["head"] * _gain(layer.input_activation)), "starts near ln(classes)")
    yield from weights(with_role(net, "query", "key"), _scaled(K["qk"]), "keeps the softmax soft")
    for layer in kernels(net):
        f = layer.activation or layer.input_activation
        c = K["prenorm"] if layer.norm else K["stem"] if layer.depth == 1 and not layer.branch_depth else net.branches ** -0.5 if layer.branch_depth and K["inner"] != 1 else 1
        yield from weights([layer], _scaled(c * _gain(f)), f"keeps the variance through {f or 'it'}")
    yield from neutral(net)


def _scaled(factor: float) -> Initializer:
    return lecun_normal(gain=float(f"{factor:.4g}"))


def _gain(f: Activation | None) -> float:
    return gain(f)


def _embeddings(net: Network) -> Iterator[Opinion]:
    embeddings = of_kind(net, "embedding")
    stddev, reason = K["emb"], "a unit signal"
    for head in (x for x in with_role(net, "head") if "embedding" in x.ties):
        # A token's own logit is up to width × std, and the others' std is √width × std.
        width, classes = head.fan_in, head.fan_out
        stddev = min(K["head"] / width**0.5, max(math.log(classes) - 3, 1) / width)
        reason = "small enough for the tied head"
    yield from weights(embeddings, normal(float(f"{stddev:.4g}")), reason)


def _branch_ends(net: Network) -> Iterator[Opinion]:
    count = net.branches
    for layer in net.layers:
        factor = K["closer"] / max(count, 1) ** 0.5
        reason = f"{count} branches together add as much as one"
        if layer.kind == "norm" and layer.closes_residual:
            yield from weights([layer], constant(float(f"{factor:.4g}")), reason)
        elif layer.ends_branch and not layer.norm:
            yield from weights([layer], _scaled(factor * _gain(layer.input_activation)), reason)


def _odd_slope(f: Activation | None) -> tuple[float, bool]:
    """The slope of `f(x) - f(-x)` at zero, and whether f has an even part to cancel."""
    if f is None:
        return 2.0, False
    x = np.array([1e-2, 1.0, 2.0])
    plus, minus = f(x), f(-x)
    return float(plus[0] - minus[0]) / x[0], bool(abs(plus[1] + minus[1]) > 0.35 * abs(plus[1] - minus[1]))


def _deep_chains(net: Network) -> Iterator[Opinion]:
    layers = net.layers
    plain = {i for i, x in enumerate(layers) if x.is_kernel and not x.branch_depth and x.groups == 1 and x.role in (None, "head")}
    links = {i: layers[i].sources for i in sorted(plain) if layers[i].sources and plain.issuperset(layers[i].sources)}
    chain = {i: i for i in plain}
    for i, sources in links.items():
        chain[i] = chain[min(sources)]
    lengths: dict[int, int] = {}
    for i in plain:
        lengths[chain[i]] = lengths.get(chain[i], 0) + layers[i].site.op.repeats
    feeding = {s for sources in links.values() for s in sources}

    def pairs(i: int) -> bool:
        slope, even = _odd_slope(layers[i].activation)
        return i in feeding and even and abs(slope) > 0.1 and layers[i].shape[-1] > 1

    for i in sorted(plain):
        layer = layers[i]
        if lengths[chain[i]] < K["deep"]:
            continue
        inputs = i in links and all(map(pairs, links[i]))
        outputs = pairs(i)
        *window, rows, columns = layer.shape
        slope = _odd_slope(layers[links[i][0]].activation)[0] if i in links else 2.0
        scale = 1 / abs(slope) if inputs else 2 / abs(slope)
        centred = K["centred"] and i in links
        rows = rows // (1 + inputs) * (1 if centred else math.prod(window))
        scale *= max(1, columns // (1 + outputs) / rows) ** 0.5
        if i not in links:
            scale *= K["first"] if outputs else K["odd_first"]
        if layer.role == "head":
            scale *= K["chain_head"]
        if i in links and not inputs and layer.role != "head":
            scale *= min(1.41, K["grow"] ** (1 / lengths[chain[i]]))
        if layer.norm and (i in links):
            scale *= K["prenorm"]
        choice = mirrored(float(f"{scale:.6g}"), inputs=inputs, outputs=outputs, centred=centred)
        if inputs:
            choice = dataclasses.replace(choice, positions=layer.shape[-2] // layers[links[i][0]].shape[-1])
        yield from weights([layer], choice, "looks linear")
