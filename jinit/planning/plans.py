"""What each leaf would get, and why."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping

from jax import Array, numpy as jnp

from jinit.common.tables import Section, Tabular, table
from jinit.common.types import Leaf, PyTree, Scale
from jinit.frameworks.trees import Flat
from jinit.graph.views import View
from jinit.initializers.base import Initializer, Shape
from jinit.planning.storing import to_store
from jinit.recipes.automatic import auto
from jinit.recipes.base import RecipeLike, opinions_of
from jinit.structure.network import Network, check_network
from jinit.structure.overlaps import covers_leaf
from jinit.structure.parts import Part, Region, part_name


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
        needs_layout = self.initializer is not None and self.initializer.needs_layout
        return self.leaf_shape if self.is_whole and not needs_layout else self.part.view.shape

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
    unexamined: tuple[str, ...]
    """What the trace did not understand, so that the recipe could not allow for it."""
    obstacles: dict[str, str]
    """Why recipes leave some leaves alone."""

    @property
    def kept(self) -> list[str]:
        """The leaves that keep their value, or else get the model's own initializer."""
        return [
            path
            for path, assignments in self.items()
            if not any(assignment.initializer for assignment in assignments)
        ]

    def __getitem__(self, path: str) -> list[Assignment]:
        return self.assignments[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self.assignments)

    def __len__(self) -> int:
        return len(self.assignments)

    def sections(self) -> Iterator[Section]:
        rows: list[tuple[object, ...]] = []
        for path, assignments in self.items():
            for each in assignments:
                gets = each.initializer or "kept"
                rows.append((each.name, each.leaf_shape, gets, each.reason, ", ".join(each.ties)))
            if not assignments:
                rows.append((path, None, "kept", self._why_kept(path), None))
        yield table(("leaf", "shape", "gets", "why", "tied to"), rows)
        for sentence in self.unexamined:
            yield f"Not examined: {sentence}."

    def _why_kept(self, path: str) -> str:
        if path in self.given:
            return "given"
        return self.obstacles.get(path, "no rule claims it")


def plan(net: Network, recipe: RecipeLike | None = None, *, params: PyTree = None) -> Plan:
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
    claims = {path: _Claims() for path in paths}
    for opinion in opinions_of(auto() if recipe is None else recipe, net):
        layer = opinion.layer
        for part, initializer, reason in to_store(opinion):
            path = paths[part.leaf]
            if path in protected or not claims[path].is_open(part):
                continue
            is_own = layer is not None and part == opinion.part
            is_weight = layer is not None and part == layer.kernel_part
            assignment = Assignment(
                name=part_name(path, layer.block, layer.piece) if layer and is_own else path,
                initializer=initializer,
                reason=reason,
                ties=layer.ties if layer and is_weight else (),
                part=part,
                leaf_shape=arrays[part.leaf].shape,
            )
            claims[path].add(assignment)
    return Plan(
        assignments={path: each.assignments for path, each in claims.items()},
        unplaced=net.unplaced,
        given=frozenset(given),
        unexamined=net.unexamined,
        obstacles=_obstacles(net),
    )


def for_view(initializer: Initializer, view: View, leaf_shape: Shape) -> Initializer:
    """The initializer, to draw this view of a leaf in the view's own shape."""

    def arrange(mask: Leaf) -> Array:
        return view.read(jnp.broadcast_to(mask, leaf_shape)).reshape(view.shape)

    return initializer.rearranged(arrange)


class _Claims:
    """The assignments of one leaf so far."""

    def __init__(self) -> None:
        self.assignments: list[Assignment] = []
        self._regions: set[Region] = set()
        self._entries = 0
        self._is_covered = False

    def is_open(self, part: Part) -> bool:
        return not self._is_covered and part.region not in self._regions

    def add(self, assignment: Assignment) -> None:
        view = assignment.part.view
        self.assignments.append(assignment)
        self._regions.add(assignment.part.region)
        self._entries += view.size
        if assignment.is_whole:
            self._is_covered = True
        elif self._entries == view.total:
            self._is_covered = covers_leaf([each.part for each in self.assignments])


def _obstacles(net: Network) -> dict[str, str]:
    reasons = {}
    for layer in net.layers:
        if layer.form.obstacle:
            reasons[layer.path] = layer.form.obstacle
        elif not layer.is_main:
            what = layer.role.replace("_", " ") + " table" if layer.role else layer.kind
            reasons[layer.path] = f"a {what} keeps the model's own start"
    for leaf, state in net.reading.state.items():
        reasons[net.template.paths[leaf]] = f"is state: {state}"
    return reasons | net.unplaced
