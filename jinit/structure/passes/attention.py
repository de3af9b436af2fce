"""Find attention (Vaswani et al. 2017, arxiv.org/abs/1706.03762), and the routers of experts.

Both are a softmax that weights another signal. In attention, its scores are a product of signals.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from jinit.graph.axes import Move, Moves, axis_before
from jinit.graph.program import Value
from jinit.graph.replay import can_tap
from jinit.structure.nodes.graph import Edge, Graph, Node, behind, upstream
from jinit.structure.patterns.statistics import softmax_axis


class Scores(NamedTuple):
    """What a softmax reads, up to a shift."""

    value: Value
    axis: int


class Attention(NamedTuple):
    node: Node
    """Where the values are mixed."""
    head_size: int
    queries: list[Node]
    keys: list[Node]
    values: list[Node]
    scores: Scores | None
    """None if replay cannot reach them, as inside a fused kernel."""
    biases: list[Node]
    """The nodes that add something to the scores."""


class Softmaxes(NamedTuple):
    attention: list[Attention]
    routers: list[Node]


class _ScoresProduct(NamedTuple):
    query: Edge
    key: Edge
    head_size: int
    passed: list[Node]


def find_attention(graph: Graph, kernels: Container[Node], joins: Container[Node]) -> Softmaxes:
    """`joins` are the residual sums, at which the search for a projection ends."""

    def projections(edge: Edge) -> list[Node]:
        ends = behind([edge.node], stop=lambda node: node in kernels or node in joins)
        return [node for node in ends if node in kernels]

    def attention(node: Node, product: _ScoresProduct, scores: Scores | None) -> Attention:
        return Attention(
            node=node,
            head_size=product.head_size,
            queries=projections(product.query),
            keys=projections(product.key),
            values=projections(node.inputs[0]),
            scores=scores,
            biases=product.passed,
        )

    steered = defaultdict(list)
    for node in graph.nodes:
        for edge in node.controls:
            steered[edge.node].append(node)

    found = Softmaxes(attention=[], routers=[])
    for node in graph.nodes:
        if node.kind == "attention":
            found.attention.append(attention(node, _fused_product(node), scores=None))
        if node.kind not in ("softmax", "decision") or not node.inputs:
            continue
        weighted = next(_steered_by(node, steered), None)
        product = _scores_product(node) if node.kind == "softmax" else None
        if weighted and product:
            found.attention.append(attention(weighted, product, _scores(node)))
        elif weighted and _routes(node, weighted):
            found.routers.extend(projections(node.inputs[0]))
    return found


def attention_outputs(
    graph: Graph, attention: list[Attention], joins: Container[Node]
) -> set[Node]:
    """The linear nodes that read what an attention has mixed."""
    mixed = {each.node for each in attention}
    outputs = set()
    for node in graph.nodes:
        if any(edge.node in mixed for edge in node.inputs):
            if node.kind == "linear":
                outputs.add(node)
            elif node not in joins and (node.carries or node.kind in ("activation", "product")):
                mixed.add(node)
    return outputs


def _steered_by(gate: Node, steered: dict[Node, list[Node]]) -> Iterator[Node]:
    """The nodes in which a gate, or another that is made from it, acts on a signal."""
    pending = [gate]
    seen = {gate}
    for node in pending:
        for reader in node.readers + steered.get(node, []):
            if reader.is_gate and reader not in seen:
                seen.add(reader)
                pending.append(reader)
            elif not reader.is_gate and reader.inputs and reader in steered.get(node, []):
                yield reader


def _routes(gate: Node, weighted: Node) -> bool:
    if gate.kind == "softmax" or gate.output.made_by in ("top_k", "approx_top_k"):
        return True
    return gate.output.made_by == "argmax" and weighted.kind == "linear"


def _fused_product(node: Node) -> _ScoresProduct:
    query, key, *added = node.controls
    passed = [node, *upstream((edge.node for edge in added), within=lambda each: each.carries)]
    return _ScoresProduct(query, key, head_size=query.value.shape[-1], passed=passed)


def _scores(softmax: Node) -> Scores | None:
    """Replay cannot reach into a softmax that has a custom derivative, but to just before it."""
    assert softmax.op is not None
    edge, axis = softmax.inputs[0], softmax_axis(softmax.op)
    values = [edge.value, *(move.operand for move in reversed(edge.moves))]
    if edge.node.kind == "gate":  # The softmax's own mask.
        values.append(edge.node.inputs[0].value)
    for value in values:
        if axis is None or value.shape != edge.value.shape:
            break
        if can_tap(value):
            return Scores(value, axis)
    return None


def _scores_product(softmax: Node) -> _ScoresProduct | None:
    """Walk back from a softmax, and follow the axis that it sums over."""
    assert softmax.op is not None
    pending = [(softmax.inputs[0], softmax_axis(softmax.op))]
    passed: list[Node] = []
    product = None
    for edge, axis_in_edge in pending:
        node, op = edge.node, edge.node.op
        if node in passed or op is None:
            continue
        passed.append(node)
        axis = _axis_at_start(edge.moves, axis_in_edge)
        if node.kind == "product" and op.name == "dot_general" and axis is not None:
            product = product or _query_and_key(node, axis, passed)
        elif node.kind == "activation":
            pending.append((node.inputs[0], axis))
        elif node.carries and not node.is_gate and not node.norm:
            for earlier in node.inputs:
                move = Move(op, earlier.value, node.output)
                pending.append((earlier, _axis_at_start((move,), axis)))
    return product


def _query_and_key(product: Node, axis: int, passed: list[Node]) -> _ScoresProduct:
    """The key is the factor that has the softmax's axis."""
    assert product.op is not None
    (contracted, _), _ = product.op.params["dimension_numbers"]
    left, right = product.inputs
    head_size = math.prod(left.value.shape[each] for each in contracted)
    if axis < len(left.value.shape) - len(contracted):
        return _ScoresProduct(query=right, key=left, head_size=head_size, passed=passed)
    return _ScoresProduct(query=left, key=right, head_size=head_size, passed=passed)


def _axis_at_start(moves: Moves, axis: int | None) -> int | None:
    for move in reversed(moves):
        if axis is not None:
            axis = axis_before(move, axis)
    return axis
