"""All that is known about a model once the passes have run and the overrides are in."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jinit.structure.building import build_layers
from jinit.structure.facts import Declared, Facts, derive_facts
from jinit.structure.layer import Layer
from jinit.structure.nodes.graph import Node
from jinit.structure.nodes.reading import Reading
from jinit.structure.overrides import Override, apply_overrides
from jinit.structure.passes.attention import Attention, Scores
from jinit.structure.patterns.uses import Use


class AttentionLayers(NamedTuple):
    queries: list[Layer]
    keys: list[Layer]
    values: list[Layer]
    scores: Scores | None
    repeats: int


class UnknownOp(NamedTuple):
    """An op for which jinit has no rule. No fact about a layer is derived across one."""

    what: str
    leaves: tuple[str, ...]
    """The paths of the weights that it reads."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Analysis:
    layers: list[Layer]
    branches: int
    attention: list[AttentionLayers]
    has_norms: bool
    unplaced: dict[str, str]
    unused: frozenset[str]
    """The leaves that no output depends on."""
    unknown: list[UnknownOp]
    possible_heads: list[str]
    """The leaves that come after every kernel, and may act as one in a way that is not known."""


def analyse(reading: Reading, paths: Sequence[str], overrides: Sequence[Override]) -> Analysis:
    """Everything that the structure of a program says about its parameters."""
    overridden = apply_overrides(reading, paths, overrides)
    nodes, by_node = overridden.nodes, overridden.by_node()
    facts = derive_facts(reading.graph, by_node)
    layers = build_layers(reading.graph, paths, facts, overridden)

    placed = {use.part.leaf for use in nodes}
    unknown = [
        UnknownOp(
            what=each.what,
            leaves=tuple(paths[leaf] for leaf in each.leaves),
        )
        for each in reading.graph.unknown
        if "kind" not in by_node.get(each.node, {})
    ]
    return Analysis(
        layers=list(layers.values()),
        branches=_count_branches(facts, layers, nodes),
        attention=_attention_layers(facts, layers),
        has_norms=any(node.norm for node in reading.graph.nodes),
        unplaced={paths[leaf]: why for leaf, why in reading.unplaced.items() if leaf not in placed},
        unused=frozenset(_unused(reading, paths)),
        unknown=unknown,
        possible_heads=[paths[leaf] for leaf in _possible_heads(reading, facts, by_node)],
    )


def _unused(reading: Reading, paths: Sequence[str]) -> list[str]:
    returned = set(reading.program.outputs)
    pairs = zip(paths, reading.program.leaves, strict=True)
    return [path for path, leaf in pairs if not (leaf.consumers or leaf in returned)]


def _possible_heads(reading: Reading, facts: Facts, declared: Mapping[Node, Declared]) -> list[int]:
    last = {node for node in facts.last_nodes if node.hides_kernel and node not in declared}
    leaves = {use.part.leaf for use, node in reading.uses.items() if node in last}
    for unknown in reading.graph.unknown:
        if unknown.node in last:
            leaves.update(unknown.leaves)
    return sorted(leaves)


def _count_branches(
    facts: Facts, layers: Mapping[Use, Layer], nodes: Mapping[Use, Node | None]
) -> int:
    """Those that were found, and one for each closer that the user declared outside them."""
    count = sum(facts.repeats(branch.join) for branch in facts.branches)
    known = facts.closers | facts.owners.keys()
    for use, layer in layers.items():
        if layer.closes_residual and nodes[use] not in known:
            count += layer.repeats
    return count


def _attention_layers(facts: Facts, layers: Mapping[Use, Layer]) -> list[AttentionLayers]:
    def layers_of(projections: list[Node]) -> list[Layer]:
        return [layers[use] for node in projections for use in node.uses if not use.adapter]

    def repeats(attention: Attention) -> int:
        """A loop with no projection in it goes through the blocks of one attention."""
        projections = attention.queries + attention.keys + attention.values
        own = facts.repeats(attention.node)
        return min(own, max(map(facts.repeats, projections), default=own))

    return [
        AttentionLayers(
            queries=layers_of(attention.queries),
            keys=layers_of(attention.keys),
            values=layers_of(attention.values),
            scores=attention.scores,
            repeats=repeats(attention),
        )
        for attention in facts.attention
    ]
