"""What each leaf would get, and why."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jinit.initializers.base import Initializer, Scale, Shape
from jinit.network.layer import Part
from jinit.network.network import Network, check_network
from jinit.recipes.automatic import auto
from jinit.recipes.base import RecipeLike, opinions_of
from jinit.tables import Tabular, table


@dataclasses.dataclass(frozen=True)
class Assignment:
    """What one leaf, or one block of a fused leaf, gets."""

    name: str
    initializer: Initializer | None
    """None if the weights are kept."""
    reason: str
    ties: tuple[str, ...]
    part: Part = dataclasses.field(repr=False)
    leaf_shape: Shape = dataclasses.field(repr=False)

    @property
    def is_whole(self) -> bool:
        return self.part.view.size == math.prod(self.leaf_shape)

    @property
    def shape(self) -> Shape:
        """The shape in which the initializer draws."""
        as_stored = self.is_whole and not (self.initializer and self.initializer.needs_layout)
        return self.leaf_shape if as_stored else self.part.view.shape

    @property
    def variance(self) -> Scale:
        if self.initializer is None:
            raise ValueError(f"{self.name} is kept, so the plan does not know its variance.")
        return self.initializer.variance(self.shape)


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Tabular, Mapping[str, list[Assignment]]):
    """The assignments of each leaf, by path. A leaf that nothing claims has none.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.he_normal()).kept
    ['params/bias']
    """

    assignments: dict[str, list[Assignment]]
    unplaced: dict[str, str]

    @property
    def kept(self) -> list[str]:
        """The leaves that keep their value, or else get the model's own initializer."""
        return [path for path, found in self.items() if not any(x.initializer for x in found)]

    def __getitem__(self, path: str) -> list[Assignment]:
        return self.assignments[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self.assignments)

    def __len__(self) -> int:
        return len(self.assignments)

    def sections(self) -> Iterator[Any]:
        rows: list[tuple[object, ...]] = []
        for path, found in self.items():
            for x in found:
                ties = ", ".join(dict.fromkeys(x.ties))
                rows.append((x.name, x.leaf_shape, x.initializer or "kept", x.reason, ties))
            if not found:
                rows.append(
                    (path, None, "kept", self.unplaced.get(path, "no rule claims it"), None)
                )
        yield table(("leaf", "shape", "gets", "why", "tied to"), rows)


def plan(net: Network, recipe: RecipeLike | None = None) -> Plan:
    """What `jinit.init` would give each leaf, and why. Print it.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.he_normal())["params/kernel"][0].reason
    'for every kernel'
    """
    check_network(net)
    paths, shapes = net.template.paths, [array.shape for array in net.template.arrays]
    assignments: dict[str, list[Assignment]] = {path: [] for path in paths}
    for opinion in opinions_of(auto() if recipe is None else recipe, net):
        part, layer = opinion.part, opinion.layer
        earlier = assignments[path := paths[part.leaf]]
        if not any(x.is_whole or x.part.region == part.region for x in earlier):
            name = path if layer is None or layer.block is None else f"{path}[{layer.block}]"
            ties = layer.ties if layer and opinion.is_kernel else ()
            facts = opinion.initializer, opinion.reason, ties, part, shapes[part.leaf]
            earlier.append(Assignment(name, *facts))
    return Plan(assignments, net.unplaced)
