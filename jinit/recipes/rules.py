"""Users' own rules."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, NamedTuple, TypeAlias, get_args

from jinit.common.arguments import check_choice
from jinit.frameworks import paths
from jinit.frameworks.foreign import is_initializer
from jinit.recipes.base import Choice, Opinion, biases, check_choosable, leaves, recipe, weights
from jinit.structure.kinds import KERNELS, MAIN_KINDS, Kind, Role
from jinit.structure.layer import Layer
from jinit.structure.network import Network

Names: TypeAlias = str | Sequence[str] | None


class Selection(NamedTuple):
    """Conditions on layers. `rule` describes them."""

    path: Names = None
    kind: Names = None
    role: Names = None
    where: Callable[[Layer], bool] | None = None

    @property
    def kinds(self) -> Sequence[str]:
        if self.kind:
            return _listed(self.kind)
        if self.where:
            return MAIN_KINDS
        kinds = (*KERNELS, "embedding") if self.path else KERNELS
        if not _TABLE_ROLES.isdisjoint(_listed(self.role)):
            return (*KERNELS, "embedding", "table")
        return kinds

    def named_leaves(self, net: Network) -> set[str]:
        """Those whose own name a pattern ends in. A pattern that matches nothing is an error."""
        named = set()
        for pattern in _listed(self.path):
            if not any(paths.matches(pattern, name) for name in net.template.paths):
                raise ValueError(paths.no_match(pattern, net.template.paths))
            named |= {name for name in net.template.paths if paths.names_leaf(pattern, name)}
        return named

    def layers(self, net: Network, named: set[str]) -> list[Layer]:
        return [layer for layer in net.layers if self.includes(layer, layer.path in named)]

    def includes(self, layer: Layer, is_named: bool) -> bool:
        if self.role and layer.role not in _listed(self.role):
            return False
        if is_named:
            is_wanted = not self.kind or layer.kind in self.kinds
        else:
            is_under = any(paths.matches(pattern, layer.path) for pattern in _listed(self.path))
            is_wanted = layer.kind in self.kinds and (is_under or not self.path)
        return is_wanted and (self.where is None or self.where(layer))

    def nothing_matches(self, what: str) -> ValueError:
        conditions = self._replace(kind=self.kind or self.kinds)._asdict()
        text = ", ".join(f"{name}={value!r}" for name, value in conditions.items() if value)
        return ValueError(f"No {what} matches the rule with {text}. print(net) lists the layers.")


_TABLE_ROLES = frozenset({"position", "relative_position", "token"})


def _listed(names: Names) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or []


def _check_kinds(name: str, given: Names) -> None:
    for kind in _listed(given):
        check_choice(name, kind, get_args(Kind))


def _check_roles(name: str, given: Names) -> None:
    for role in _listed(given):
        check_choice(name, role, get_args(Role))


def _optional_choice(name: str, given: Choice | None) -> None:
    if given is not None:
        check_choosable(name, given)


@recipe
def rule(
    net: Network,
    initializer: Annotated[Choice | None, _optional_choice] = None,
    *,
    bias: Annotated[Choice | None, _optional_choice] = None,
    path: Names = None,
    kind: Annotated[Names, _check_kinds] = None,
    role: Annotated[Names, _check_roles] = None,
    where: Callable[[Layer], bool] | None = None,
) -> Iterator[Opinion]:
    """Give the layers that meet every condition an initializer. Matching nothing is an error.

    Args:
        initializer: For the weights: an initializer, or a function from a layer to one.
        bias: Likewise for the biases. It sees the fans of the kernel.
        path: One or more runs of path parts, which may hold `*`. One that ends in a leaf's own
            name sets that leaf as it is stored, even if it is a bias, a gain or no layer at all.
        kind: One or more kinds. The default is dense and conv, with embeddings under a `path`, and
            norms and scales too for `where`.
        role: One or more roles.
        where: A predicate on the layer.

    >>> net = jinit.trace(nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), jnp.ones((1, 4)))
    >>> mine = [jinit.recipes.rule(jinit.zeros, role="head"), jinit.recipes.auto()]
    >>> jinit.plan(net, mine)["params/layers_2/kernel"][0].initializer
    zeros
    """
    if initializer is None and bias is None:
        raise ValueError("A rule needs an initializer, a bias, or both.")
    selection = Selection(path=path, kind=kind, role=role, where=where)
    named = selection.named_leaves(net)
    chosen = selection.layers(net, named)

    found: list[Opinion] = []
    if initializer is not None:
        found += _by_name_or_weight(net, selection, chosen, named, initializer)
    if bias is not None:
        found += biases(chosen, bias, "by rule")
    if not found:
        raise selection.nothing_matches("layer" if initializer is not None else "layer with a bias")
    yield from found


def select(net: Network, selection: Selection) -> list[Layer]:
    """The layers whose weights a rule with these conditions would claim."""
    _check_kinds("kind", selection.kind)
    _check_roles("role", selection.role)
    named = selection.named_leaves(net)
    chosen = selection.layers(net, named)
    if not chosen:
        raise selection.nothing_matches("layer")
    return chosen


def _by_name_or_weight(
    net: Network, selection: Selection, chosen: list[Layer], named: set[str], choice: Choice
) -> Iterator[Opinion]:
    has_only_path = not (selection.kind or selection.role or selection.where)
    if has_only_path and is_initializer(choice):
        of_layers = {
            layer.path for layer in net.layers if layer.is_main and not layer.form.obstacle
        }
        of_layers |= {layer.bias for layer in net.layers if layer.bias}
        yield from leaves(net, named - of_layers, choice, "by rule")

    for opinion in weights(chosen, choice, "by rule"):
        is_named = opinion.layer is not None and opinion.layer.path in named
        yield opinion._replace(target="leaf") if is_named else opinion

    claimed = set(chosen)
    for layer in net.layers:
        only_bias_is_named = layer.bias in named and layer not in claimed
        if only_bias_is_named and selection.includes(layer, is_named=True):
            for opinion in biases([layer], choice, "by rule"):
                yield opinion._replace(target="leaf")
