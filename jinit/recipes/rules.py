"""Users' own rules."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, TypeAlias, get_args

from jinit.common.arguments import check_choice
from jinit.frameworks import paths
from jinit.initializers.constants import zeros
from jinit.recipes.base import (
    Choice,
    Opinion,
    biases,
    check_choosable,
    is_initializer,
    leaves,
    recipe,
    weights,
)
from jinit.structure.layer import KERNELS, Kind, Layer, Role
from jinit.structure.network import Network

Names: TypeAlias = str | Sequence[str] | None


def listed(names: Names) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or []


def _among(choices: Any) -> Callable[[str, Names], None]:
    def check(name: str, given: Names) -> None:
        for each in listed(given):
            check_choice(name, each, get_args(choices))

    return check


def _optional_choice(name: str, given: Any) -> None:
    if given is not None:
        check_choosable(name, given)


@recipe
def rule(
    net: Network,
    initializer: Annotated[Choice | None, _optional_choice] = None,
    *,
    bias: Annotated[Choice | None, _optional_choice] = None,
    path: Names = None,
    kind: Annotated[Names, _among(Kind)] = None,
    role: Annotated[Names, _among(Role)] = None,
    where: Callable[[Layer], bool] | None = None,
) -> Iterator[Opinion]:
    """Give the layers that meet every condition an initializer. Matching nothing is an error.

    Args:
        initializer: For the weights: an initializer, or a function from a layer to one.
        bias: Likewise for the biases. It sees the fans of the kernel.
        path: One or more runs of path parts, which may hold `*`. One that ends in a leaf's own
            name selects that leaf, even if it is a bias or no layer at all.
        kind: One or more kinds. The default is dense and conv, with embeddings under a `path`, and
            every kind for `where`.
        role: One or more roles.
        where: A predicate on the layer.

    >>> net = jinit.trace(nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), jnp.ones((1, 4)))
    >>> mine = [jinit.recipes.rule(jinit.zeros, role="head"), jinit.recipes.auto()]
    >>> jinit.plan(net, mine)["params/layers_2/kernel"][0].initializer
    zeros
    """
    if initializer is None and bias is None:
        raise ValueError("A rule needs an initializer, a bias, or both.")
    patterns, every = listed(path), net.template.paths
    for pattern in patterns:
        if not any(paths.matches(pattern, name) for name in every):
            raise ValueError(paths.no_match(pattern, every))
    named = {name for name in every if any(paths.names_leaf(x, name) for x in patterns)}
    kinds = listed(kind) or (get_args(Kind) if where else (*KERNELS, "embedding")[: 2 + bool(path)])

    def meets(layer: Layer, is_named: bool) -> bool:
        under = not patterns or any(paths.matches(x, layer.path) for x in patterns)
        return (
            (is_named or under)
            and (layer.kind in kinds or (is_named and not kind))
            and (not role or layer.role in listed(role))
            and (not where or where(layer))
        )

    found: list[Opinion] = []
    chosen = [layer for layer in net.layers if meets(layer, layer.path in named)]
    if initializer is not None:
        found += weights(chosen, initializer, "by rule")
        by_bias = [x for x in net.layers if x.bias in named and meets(x, True) and x not in chosen]
        found += biases(by_bias, initializer, "by rule")
        if not (kind or role or where) and is_initializer(initializer):
            placed = {name for layer in net.layers for name in (layer.path, layer.bias)}
            found += leaves(net, named - placed, initializer, "by rule")
    if bias is not None:
        found += biases(chosen, bias, "by rule")
    if not found:
        conditions = {"path": path, "kind": kind or kinds, "role": role, "where": where}
        text = ", ".join(f"{name}={value!r}" for name, value in conditions.items() if value)
        what = "layer" if initializer is not None else "layer with a bias"
        raise ValueError(f"No {what} matches the rule with {text}. print(net) lists the layers.")
    yield from found


def select(
    net: Network, path: Names, kind: Names, role: Names, where: Callable[[Layer], bool] | None
) -> list[Layer]:
    """The layers whose weights a rule with these conditions would claim."""
    opinions = rule(zeros, path=path, kind=kind, role=role, where=where).opinions(net)
    return [x.layer for x in opinions if x.layer and x.is_kernel]
