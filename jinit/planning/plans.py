"""What each leaf would get, and why."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jinit.common.tables import Tabular, table
from jinit.frameworks.trees import Flat
from jinit.initializers.base import Initializer, Scale, Shape
from jinit.recipes.automatic import auto
from jinit.recipes.base import RecipeLike, opinions_of
from jinit.recipes.wrappers import for_view
from jinit.structure.layer import Part, part_name
from jinit.structure.network import Network, check_network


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
        return for_view(self.initializer, self.part.view, self.leaf_shape).variance(self.shape)


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Tabular, Mapping[str, list[Assignment]]):
    """The assignments of each leaf, by path. A leaf that nothing claims has none.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.he_normal()).kept
    ['params/bias']
    """

    assignments: dict[str, list[Assignment]]
    unplaced: dict[str, str]
    given: frozenset[str]
    """The leaves that were passed as `params`."""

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
                reason = self.unplaced.get(path, "no rule claims it")
                rows.append((path, None, "kept", "given" if path in self.given else reason, None))
        yield table(("leaf", "shape", "gets", "why", "tied to"), rows)


def plan(net: Network, recipe: RecipeLike | None = None, *, params: Any = None) -> Plan:
    """What `jinit.init` would give each leaf for the same arguments, and why. Print it.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> jinit.plan(net, jinit.he_normal())["params/kernel"][0].reason
    'for every kernel'
    """
    net, _ = check_network(net).current(params)
    return make_plan(net, recipe, given=Flat.of(params).by_path())


def make_plan(net: Network, recipe: RecipeLike | None, given: Collection[str]) -> Plan:
    """The plan for an up-to-date network. Only a recipe that the user chose resets given leaves."""
    paths, arrays = net.template.paths, net.template.arrays
    protected = set(given) if recipe is None else set()
    assignments: dict[str, list[Assignment]] = {path: [] for path in paths}
    for opinion in opinions_of(auto() if recipe is None else recipe, net):
        part, layer = opinion.part, opinion.layer
        path = paths[part.leaf]
        earlier = assignments[path]
        if path in protected or any(x.is_whole or x.part.region == part.region for x in earlier):
            continue
        assignment = Assignment(
            name=path if layer is None else part_name(path, layer.block, layer.piece),
            initializer=opinion.initializer,
            reason=opinion.reason,
            ties=layer.ties if layer and opinion.is_kernel else (),
            part=part,
            leaf_shape=arrays[part.leaf].shape,
        )
        earlier.append(assignment)
    return Plan(assignments=assignments, unplaced=net.unplaced, given=frozenset(given))
