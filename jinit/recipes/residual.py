"""Recipes that start a residual network as, or near, the identity."""

import math
from collections.abc import Iterator

from jinit.initializers.constants import constant, ones, zeros
from jinit.initializers.scaling import he_normal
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
from jinit.recipes.textbook import by_activation, neutral
from jinit.structure.layer import Layer
from jinit.structure.network import Network


def closers(net: Network, who: str) -> list[Layer]:
    """The last weight, scale or gate of each residual branch. A model without any is refused."""
    layers = [layer for layer in net.layers if layer.closes_residual]
    check_model_has(layers, who, "residual branch")
    return layers


@recipe
def zero_residual(net: Network, scale: Factor = 0.0) -> Iterator[Opinion]:
    """He, with each branch's closer times `scale`. 0.1 is the soft form.

    The closer is the last norm's scale where there is one, because a zero kernel before a norm
    blows up its gradient. From Goyal et al. 2017, arxiv.org/abs/1706.02677.

    >>> net = jinit.trace(lambda w, x: x + x @ w, jnp.ones(2), params=jnp.eye(2))
    >>> bool(jnp.any(jinit.init(jax.random.key(0), net, jinit.recipes.zero_residual())))
    False
    """
    for layer in closers(net, "recipes.zero_residual()"):
        if layer.is_kernel and layer.norm:
            raise ValueError(
                f"recipes.zero_residual() does not fit: a norm with no scale follows {layer.path} "
                "and would undo the factor. Give that norm a scale."
            )
        choice = he_normal(gain=scale) if layer.is_kernel else constant(scale)
        yield from weights([layer], choice, "closes a residual branch")
    yield from weights(kernels(net), he_normal(), "an ordinary kernel")
    yield from neutral().opinions(net)


@recipe
def rezero(net: Network) -> Iterator[Opinion]:
    """The gate at the end of each branch is 0; the rest is `by_activation`.

    From Bachlechner et al. 2020, arxiv.org/abs/2003.04887.

    >>> params = {"w": jnp.eye(2), "g": jnp.ones(())}
    >>> net = jinit.trace(lambda p, x: x + p["g"] * (x @ p["w"]), jnp.ones(2), params=params)
    >>> float(jinit.init(jax.random.key(0), net, jinit.recipes.rezero())["g"])
    0.0
    """
    gates = closers(net, "recipes.rezero()")
    ungated = [layer.path for layer in gates if layer.kind != "scale"]
    if ungated:
        raise ValueError(
            f"recipes.rezero() does not fit: the branch that ends in {ungated[0]} has no gate. "
            "Multiply each branch by a scalar parameter, or use recipes.zero_residual()."
        )
    yield from weights(gates, zeros, "gates a residual branch")
    yield from by_activation().opinions(net)


@recipe
def fixup(net: Network) -> Iterator[Opinion]:
    """For residual networks without normalization (Zhang et al. 2019, arxiv.org/abs/1901.09321).

    Each branch's last kernel and the head are 0. Its other kernels are He times `L^(-1/(2m-2))`,
    for L branches of m layers. Scalar multipliers are 1 and scalar biases 0; the paper's code
    trains those at a tenth of the learning rate.

    >>> net = jinit.trace(lambda w, x: x + x @ w, jnp.ones(2), params=jnp.eye(2))
    >>> bool(jnp.any(jinit.init(jax.random.key(0), net, jinit.recipes.fixup())))
    False
    """
    closers(net, "recipes.fixup()")
    last = [layer for layer in kernels(net) if layer.ends_branch]
    normalized = [layer.path for layer in last if layer.norm]
    if normalized:
        raise ValueError(
            f"recipes.fixup() does not fit: it would zero {normalized[0]}, whose gradient the norm "
            "after it then blows up. Use recipes.zero_residual()."
        )
    yield from weights(last, zeros, "ends a residual branch")
    untied_heads = [layer for layer in with_role(net, "head") if not layer.ties]
    yield from weights(untied_heads, zeros, "the head")
    for layer in kernels(net):
        if layer.branch_depth > 1:
            factor = net.branches ** (-1 / (2 * layer.branch_depth - 2))
            reason = f"inside one of {net.branches} branches of {layer.branch_depth} layers"
            yield from weights([layer], he_normal(gain=factor), reason)
    yield from weights(kernels(net), he_normal(), "outside the branches")
    yield from weights(of_kind(net, "scale"), ones, "a multiplier starts at 1")
    loose_biases = [layer for layer in of_kind(net, "bias") if layer.form.is_affine]
    scalars = [layer for layer in loose_biases if math.prod(layer.shape) == 1]
    yield from weights(scalars, zeros, "a scalar bias starts at 0")
    yield from neutral().opinions(net)
