"""Run the passes over the graph of layers, in order.

What the user declared goes in at the start, so all that follows from it is derived like the rest.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import TypeAlias

from jinit.common.types import Argument
from jinit.graph.program import Loop
from jinit.initializers.activations import Activation
from jinit.structure.kinds import KERNELS, Role
from jinit.structure.nodes.graph import Graph, Node
from jinit.structure.passes import neighbours
from jinit.structure.passes.attention import Attention, find_attention
from jinit.structure.passes.recurrence import Cell, find_cells
from jinit.structure.passes.residuals import Branch, find_branches
from jinit.structure.passes.roles import find_roles, last_nodes
from jinit.structure.patterns.statistics import NormKind

Declared: TypeAlias = Mapping[str, Argument]
"""Values for some of a `Layer`'s fields."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Facts:
    activations: dict[Node, Node]
    input_activations: dict[Node, Activation]
    first_input_activations: dict[Node, Activation]
    norms: dict[Node, NormKind]
    depths: dict[Node, int]
    branches: list[Branch]
    owners: dict[Node, Branch]
    """The innermost branch around each node."""
    closers: set[Node]
    last_kernels: set[Node]
    attention: list[Attention]
    head_sizes: dict[Node, int]
    roles: dict[Node, Role | None]
    cells: dict[Node, Cell]
    last_nodes: set[Node]
    serial_loops: set[Loop]

    def repeats(self, node: Node) -> int:
        return math.prod(loop.length for loop in node.loops if loop in self.serial_loops)


def derive_facts(graph: Graph, declared: Mapping[Node, Declared]) -> Facts:
    def given(fact: str) -> dict[Node, Argument]:
        return {node: facts[fact] for node, facts in declared.items() if fact in facts}

    kinds = given("kind")
    kernels = {node for node in graph.nodes if node.kind == "linear" and node not in kinds}
    kernels |= {node for node, kind in kinds.items() if kind in KERNELS}
    unknown_kernels = {each.node for each in graph.unknown if each.leaves}
    depths = neighbours.depths(graph, kernels | unknown_kernels)
    activations = neighbours.following_activations(graph)
    norms = neighbours.following_norms(graph) | given("norm")
    norms = {node: norm for node, norm in norms.items() if norm}

    denied = {node for node, closes in given("closes_residual").items() if not closes}
    branches = find_branches(graph, kernels | unknown_kernels, depths)
    branches = [each for each in branches if not (each.closers and denied >= set(each.closers))]
    owners = _owners(branches)
    softmaxes = find_attention(graph, kernels, joins={branch.join for branch in branches})
    roles = find_roles(graph, kernels, branches, owners, softmaxes, norms, given("role"))
    recurrent = {node for node, role in roles.items() if role == "recurrent"}

    steady = first = neighbours.preceding_activations(graph, given("activation"))
    if graph.has_loops:
        first = neighbours.preceding_activations(
            graph, given("activation"), in_first_iteration=True
        )
    head_sizes: dict[Node, int] = {}
    for attention in softmaxes.attention:
        projections = attention.queries + attention.keys + attention.values
        head_sizes |= dict.fromkeys(projections, attention.head_size)
    return Facts(
        activations=activations,
        input_activations=steady,
        first_input_activations=first,
        norms=norms,
        depths=depths,
        branches=branches,
        owners=owners,
        closers={node for branch in branches for node in branch.closers},
        last_kernels={node for branch in branches for node in branch.last_kernels},
        attention=softmaxes.attention,
        head_sizes=head_sizes,
        roles=roles,
        cells=find_cells(graph, recurrent, activations) if recurrent else {},
        last_nodes=last_nodes(graph, kernels),
        serial_loops=neighbours.serial_loops(graph),
    )


def _owners(branches: list[Branch]) -> dict[Node, Branch]:
    shortcuts = set()
    owners: dict[Node, Branch] = {}
    for branch in branches:
        for node in branch.members:
            if node not in shortcuts:
                owners.setdefault(node, branch)
        shortcuts.add(branch.shortcut)
    return owners
