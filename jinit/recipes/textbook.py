"""Recipes that look at one layer at a time."""

from collections.abc import Iterator

from jinit.initializers.constants import ones, zeros
from jinit.initializers.independent import normal
from jinit.initializers.scaling import classic_uniform, he_normal
from jinit.initializers.textbook import for_activation
from jinit.recipes.base import (
    Factor,
    Opinion,
    adapters,
    biases,
    check_model_has,
    kernels,
    of_kind,
    recipe,
    weights,
)
from jinit.structure.network import Network


@recipe
def neutral(net: Network) -> Iterator[Opinion]:
    """How most recipes end: biases of 0, and norms and adapters that change nothing.

    >>> net = jinit.trace(nn.LayerNorm(), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.recipes.neutral())["params/scale"][0].initializer
    ones
    """
    yield from biases(net.layers, zeros, "a bias starts at 0")
    yield from weights(of_kind(net, "norm"), ones, "a norm's scale starts at 1")
    of_norms = [layer for layer in of_kind(net, "bias") if layer.norm and layer.form.is_affine]
    yield from weights(of_norms, zeros, "a bias starts at 0")
    # As in LoRA (Hu et al. 2021, arxiv.org/abs/2106.09685).
    yield from weights(adapters(net, "down"), classic_uniform(), "lets the adapter learn")
    yield from weights(adapters(net, "up"), zeros, "an adapter changes nothing at first")


@recipe
def by_activation(net: Network) -> Iterator[Opinion]:
    """`jinit.for_activation` for each kernel; biases 0; norm scales 1.

    >>> net = jinit.trace(nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(2)]), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.recipes.by_activation())["params/layers_0/kernel"][0].initializer
    xavier_normal()
    """
    for layer in kernels(net):
        reason = f"the textbook choice before {layer.activation or 'no activation'}"
        yield from weights([layer], for_activation(layer.activation), reason)
    yield from neutral().opinions(net)


@recipe
def vision(net: Network, scale: Factor = 1.0) -> Iterator[Opinion]:
    """Convolutions He by fan-out, and dense layers std 0.01. A `scale` below 1 shrinks both.

    >>> net = jinit.trace(nn.Conv(2, (2, 2)), jnp.ones((1, 4, 4, 3)))
    >>> round(jinit.plan(net, jinit.recipes.vision())["params/kernel"][0].variance, 4)
    0.25
    """
    convolutions = of_kind(net, "conv")
    check_model_has(convolutions, "recipes.vision()", "convolution")
    by_fan_out = he_normal(mode="fan_out", truncated=False, gain=scale)
    yield from weights(convolutions, by_fan_out, "keeps the gradient's variance")
    yield from weights(of_kind(net, "dense"), normal(0.01 * scale), "a small dense layer")
    yield from neutral().opinions(net)
