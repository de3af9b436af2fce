"""A user's corrections to what `trace` found."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, get_args

from jinit.common.arguments import check_choice
from jinit.frameworks import paths
from jinit.initializers.activations import as_activation
from jinit.initializers.fans import Layout
from jinit.structure.facts import Declared
from jinit.structure.kinds import Kind, Role
from jinit.structure.layer import Layer
from jinit.structure.nodes.graph import Node
from jinit.structure.nodes.reading import Reading
from jinit.structure.patterns.uses import Use, whole_leaf
from jinit.structure.weights.forms import PLAIN

_FACTS = [field.name for field in dataclasses.fields(Layer) if field.repr and field.name != "path"]


class Override(NamedTuple):
    """The layers under `path` have these facts."""

    path: str
    block: int | None
    facts: Declared


class Overridden(NamedTuple):
    nodes: dict[Use, Node | None]
    """Every use, the declared ones included, with its node."""
    declared: dict[Use, Declared]

    def by_node(self) -> dict[Node, Declared]:
        """What was declared for a table or a slope says nothing about the node that reads it."""
        found: dict[Node, Declared] = {}
        for use, facts in self.declared.items():
            node = self.nodes[use]
            if node and node.stands_for(use):
                found[node] = {**found.get(node, {}), **facts}
        return found


def apply_overrides(
    reading: Reading, names: Sequence[str], overrides: Sequence[Override]
) -> Overridden:
    """`names` are the paths of the leaves."""
    result = Overridden(nodes=dict(reading.uses), declared={})
    for override in overrides:
        facts = _checked(override.facts)
        if "kind" in facts:
            result.nodes.update(_new_uses(reading, names, override, result))
        chosen = [
            use
            for use in result.nodes
            if paths.matches(override.path, names[use.part.leaf])
            and override.block in (None, use.block)
        ]
        if not chosen and any(paths.matches(override.path, name) for name in names):
            raise ValueError(
                f"{override.path!r} is no layer. To make it one, name it and give a kind."
            )
        if not chosen:
            raise ValueError(paths.no_match(override.path, names))
        for use in chosen:
            result.declared[use] = {**result.declared.get(use, {}), **facts}
    return result


def _checked(given: Declared) -> Declared:
    facts = dict(given)
    for name, value in given.items():
        check_choice("A fact", name, _FACTS)
        if name == "kind":
            check_choice("kind", value, get_args(Kind))
        elif name == "role":
            check_choice("role", value, (*get_args(Role), None))
        elif name in ("fan_in", "fan_out"):
            Layout(**{name: value})
        elif name in ("activation", "input_activation") and value:
            facts[name] = as_activation(value)
    if "input_activation" in facts:
        facts["first_input_activation"] = facts["input_activation"]
    if "closes_residual" in facts:
        facts.setdefault("ends_branch", facts["closes_residual"])
    return facts


def _new_uses(
    reading: Reading, names: Sequence[str], override: Override, so_far: Overridden
) -> dict[Use, Node | None]:
    """A layer for each unplaced leaf that the path names. It takes its unknown node's place."""
    placed = {use.part.leaf for use in so_far.nodes}
    holders = {leaf: each.node for each in reversed(reading.graph.unknown) for leaf in each.leaves}
    uses = {}
    for leaf in reading.unplaced:
        if leaf not in placed and paths.names_leaf(override.path, names[leaf]):
            use = whole_leaf("dense", leaf, reading.program.leaves[leaf], PLAIN)
            uses[use] = holders.get(leaf)
    return uses
