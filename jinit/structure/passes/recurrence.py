"""Find recurrent kernels: those that are applied to a state which they helped to make."""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple

from jinit.structure.nodes.graph import Graph, Node, behind, upstream
from jinit.structure.parts import Region


class Cell(NamedTuple):
    """A kernel's place in a recurrent cell."""

    gates: int
    """How many recurrent kernels the cell has: 4 for an LSTM, and 3 for a GRU."""
    is_forget_gate: bool
    gate: Region
    """The recurrent kernel of the same gate."""


def find_recurrent(graph: Graph, in_branches: Container[Node]) -> set[Node]:
    by_weight: dict[Region, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.kind == "linear":
            by_weight[node.region].append(node)
    found = set()
    for nodes in by_weight.values():
        if nodes[0] not in in_branches and (_cycles_in_loop(nodes[0]) or _cycles_unrolled(nodes)):
            found.update(nodes)
    return found


def find_cells(
    graph: Graph, recurrent: Container[Node], activations: Mapping[Node, Node]
) -> dict[Node, Cell]:
    """For the recurrent kernels, and for the input kernels that feed the same gates."""
    kernels = [node for node in graph.nodes if node.kind == "linear"]
    by_state: dict[Node, list[Node]] = defaultdict(list)
    for node in kernels:
        if node in recurrent and node.inputs:
            by_state[_state_read_by(node)].append(node)
    # Of an LSTM's gates, only this one multiplies the state.
    forgetting = {
        edge.node for node in filter(_gates_a_state, graph.nodes) for edge in node.controls
    }

    by_region: dict[Region, Cell] = {}
    by_activation: dict[Node, Cell] = {}
    for nodes in by_state.values():
        gates = len({use.part.region for node in nodes for use in node.uses})
        for node in nodes:
            is_forget_gate = gates == 4 and activations.get(node) in forgetting
            cell = Cell(gates=gates, is_forget_gate=is_forget_gate, gate=node.region)
            by_region[node.region] = cell
            if node in activations:
                by_activation[activations[node]] = cell
    for node in kernels:  # An input kernel's first step may have no state beside it.
        gates_fed = [activations.get(each) for each in (node, *node.readers)]
        for activation in gates_fed:
            if activation in by_activation and node not in recurrent:
                by_region[node.region] = by_activation[activation]
    return {node: by_region[node.region] for node in kernels if node.region in by_region}


def _state_read_by(kernel: Node) -> Node:
    """A GRU may multiply the state by its reset gate first."""
    node = kernel.inputs[0].node
    return node.inputs[0].node if _gates_a_state(node) else node


def _gates_a_state(node: Node) -> bool:
    """A state comes from a loop, or in an unrolled one from the last step's sum."""
    return node.kind == "gate" and node.inputs[0].node.kind in ("loop", "sum")


def _cycles_in_loop(node: Node) -> bool:
    use = node.uses[0]
    if len(use.stack) >= len(node.loops) or use.takes_turns:
        return False
    shared_over = [loop for loop in node.loops if loop not in use.site.stacked]
    carries = behind((edge.node for edge in node.inputs), stop=lambda each: each.kind == "loop")
    return any(
        carry.loops[-1] in shared_over and _depends_on(carry.inputs[-1].node, node)
        for carry in carries
    )


def _depends_on(later: Node, earlier: Node) -> bool:
    return earlier in upstream([later], within=lambda node: node.index > earlier.index)


def _cycles_unrolled(steps: list[Node]) -> bool:
    """Each step's product comes from the one before, and is added to the next input's."""
    if len(steps) < 2:
        return False
    previous, last = steps[-2:]
    if not _depends_on(last, previous):
        return False
    node = last
    while len(node.readers) == 1 and node.readers[0].carried:
        node = node.readers[0]
    return len(node.readers) == 1 and len(node.readers[0].inputs) > 1
