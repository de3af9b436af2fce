"""Give sums one spelling: `(a + b) + c` is one node, and a LoRA beside a kernel is set apart."""

import dataclasses
from collections import Counter

from jinit.structure.nodes.graph import Edge, Graph, Node, before_dropout


def simplify(graph: Graph) -> Graph:
    """Rewires the nodes in place, and gives them their readers."""
    edges = [edge for node in graph.nodes for edge in node.edges] + graph.outputs
    reads = Counter(edge.node for edge in edges)
    removed: set[Node] = set()
    adapter_outputs: list[Edge] = []
    for node in reversed(graph.nodes):
        if node.kind == "sum" and node not in removed:
            terms = _terms(node, reads, removed)
            node.inputs, beside = _split_off_adapters(terms, reads)
            adapter_outputs += beside

    ups = [before_dropout(edge.node) for edge in adapter_outputs]
    adapters = [before_dropout(up.inputs[0].node) for up in ups] + ups
    removed.update(adapters)
    removed.update(node for node in graph.nodes if _has_one_term(node))
    nodes = [node for node in graph.nodes if node not in removed]
    for node in nodes + adapters:
        node.inputs = [_past_single_terms(edge) for edge in node.inputs]
        node.controls = [_past_single_terms(edge) for edge in node.controls]
    for node in nodes:
        for source in dict.fromkeys(edge.node for edge in node.inputs):
            source.readers.append(node)
    outputs = [_past_single_terms(edge) for edge in graph.outputs]
    return dataclasses.replace(
        graph, nodes=nodes, outputs=outputs, adapters=adapters, adapter_outputs=adapter_outputs
    )


def _terms(total: Node, reads: Counter[Node], removed: set[Node]) -> list[Edge]:
    """The sum's terms, with the inner sums that nothing else reads opened."""
    terms = []
    pending = list(reversed(total.inputs))
    while pending:
        edge = pending.pop()
        inner = edge.node
        is_private = inner.kind == "sum" and reads[inner] == 1 and not inner.controls
        if is_private and inner.output.size == total.output.size and inner.loops == total.loops:
            removed.add(inner)
            for term in reversed(inner.inputs):
                pending.append(term._replace(factor=term.factor * edge.factor))
        else:
            terms.append(edge)
    return terms


def _split_off_adapters(terms: list[Edge], reads: Counter[Node]) -> tuple[list[Edge], list[Edge]]:
    """Take `x @ A @ B` out of a sum that also has `x @ W` (arxiv.org/abs/2106.09685)."""
    kernel_inputs = {_input_of_linear(before_dropout(term.node)) for term in terms} - {None}
    kept, adapters = [], []
    for term in terms:
        up = before_dropout(term.node)
        down = _input_of_linear(up)
        is_beside_kernel = down is not None and _input_of_linear(down) in kernel_inputs
        if down and is_beside_kernel and reads[up] == 1 and _narrows(down):
            adapters.append(term)
        else:
            kept.append(term)
    return kept, adapters


def _narrows(node: Node) -> bool:
    return all(use.part.view.shape[-1] <= use.fan_in for use in node.uses)


def _input_of_linear(node: Node) -> Node | None:
    return before_dropout(node.inputs[0].node) if node.kind == "linear" and node.inputs else None


def _has_one_term(node: Node) -> bool:
    return node.kind == "sum" and len(node.inputs) == 1


def _past_single_terms(edge: Edge) -> Edge:
    while _has_one_term(edge.node):
        (term,) = edge.node.inputs
        factor, moves = edge.factor * term.factor, term.moves + edge.moves
        edge = edge._replace(node=term.node, factor=factor, moves=moves)
    return edge
