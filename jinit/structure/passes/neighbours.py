"""What lies before and after each node: activations, norms, and how many kernels."""

from collections.abc import Container, Mapping

from jinit.graph.program import Loop
from jinit.initializers.activations import Activation
from jinit.structure.nodes.graph import Graph, Node
from jinit.structure.patterns.statistics import NormKind


def following_activations(graph: Graph) -> dict[Node, Node]:
    """For each node, the first activation that its signal is carried to."""
    found: dict[Node, Node] = {}
    for _ in graph.rounds:
        for node in reversed(graph.nodes):
            direct = [reader for reader in node.readers if reader.kind == "activation"]
            later = [found[reader] for reader in node.readers if reader.carries and reader in found]
            if direct or later:
                found[node] = (direct or later)[0]
    return found


def preceding_activations(
    graph: Graph, declared: Mapping[Node, Activation | None], in_first_iteration: bool = False
) -> dict[Node, Activation]:
    """For each node, the activation that all of its output comes from.

    `declared` has the activations that the user gave for some layers. Each replaces what follows.
    """
    found = {node: activation for node, activation in declared.items() if activation}
    replaced = set(declared)  # Their signal has not yet passed its activation.
    for _ in graph.rounds:
        for node in graph.nodes:
            sources = [edge.node for edge in node.inputs]
            if node.kind == "loop":
                sources = sources[:1] if in_first_iteration else sources[-1:]
            if node in declared or not sources:
                continue
            is_replaced = replaced.issuperset(sources)
            if is_replaced and (node.carries or node.kind == "unknown"):
                replaced.add(node)
            hands_on = node in replaced or node.activation or (node.carries and not node.norm)
            if node.activation and not is_replaced:
                found[node] = node.activation
            elif hands_on and all(source in found for source in sources):
                found[node] = found[sources[0]]
    return found


def following_norms(graph: Graph) -> dict[Node, NormKind]:
    """The nodes whose signal goes straight into a norm, and into no sum or kernel."""
    found = {}
    for norm in graph.nodes:
        node = norm.carried
        while norm.norm and node:
            if any(reader.kind in ("sum", "shift", "linear") for reader in node.readers):
                break
            found[node] = norm.norm
            node = None if node.kind == "norm" else node.carried
    return found


def depths(graph: Graph, kernels: Container[Node]) -> dict[Node, int]:
    """The most kernels in series up to each node, counting every iteration of a stack."""
    stacks = {loop for node in graph.nodes if _is_stacked(node) for loop in node.loops}
    found: dict[Node, int] = {}
    entries: dict[Node, tuple[int, Loop]] = {}
    for node in graph.nodes:
        depth = max((found.get(edge.node, 0) for edge in node.edges), default=0)
        if node in kernels:
            depth += 1
        if node.kind == "loop":
            entries[node.inputs[-1].node] = depth, node.loops[-1]
        elif node.kind == "loop_exit" and node.inputs[0].node in entries:
            entry, loop = entries[node.inputs[0].node]
            if loop in stacks:
                depth += (depth - entry) * (loop.length - 1)
        found[node] = depth
    for adapter in graph.adapters:
        found[adapter] = found.get(adapter.inputs[0].node, 0) + 1
    return found


def serial_loops(graph: Graph) -> set[Loop]:
    """The loops that repeat layers. The others only go through the examples of a batch."""
    loops = {loop for node in graph.nodes for use in node.uses for loop in use.site.stacked}
    for node in graph.nodes:
        if node.kind == "loop" and any(reader.kind != "sum" for reader in node.readers):
            loops.add(node.loops[-1])
    return loops


def _is_stacked(node: Node) -> bool:
    return any(use.stack or use.takes_turns for use in node.uses)
