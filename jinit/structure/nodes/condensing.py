"""Build the graph of layers from the steps.

A step that only moves a signal or multiplies it by a number becomes part of an edge. Equal steps
on equal edges become one node, so a Python loop over the batch reads like `vmap`.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jinit.graph.axes import Move
from jinit.graph.program import Loop, Op, Program, Value, origin
from jinit.structure.nodes.graph import Edge, Graph, Node, NodeKind, Unknown, before_dropout
from jinit.structure.nodes.simplifying import simplify
from jinit.structure.nodes.steps import Step
from jinit.structure.patterns.applications import Recognizer
from jinit.structure.patterns.uses import Block, Use

_NODE_KINDS: dict[str, NodeKind] = {
    "dense": "linear",
    "conv": "linear",
    "embedding": "embedding",
    "norm": "scale",
    "scale": "scale",
}


class WeightRead(NamedTuple):
    """A node, and a weight that it reads in some way."""

    node: Node
    weight: Value
    op: Op | None


def condense(
    program: Program, steps: dict[Value, Step], recognizer: Recognizer
) -> tuple[Graph, list[WeightRead]]:
    builder = _Builder(recognizer)
    for value, step in steps.items():
        builder.add(value, step)
    for node, later in builder.back_edges:
        node.inputs.append(builder.edges[later])
    graph = Graph(
        nodes=builder.nodes,
        outputs=[builder.edges[value] for value in program.outputs if value in builder.edges],
        adapters=[],
        adapter_outputs=[],
        unknown=builder.unknown,
        has_loops=bool(builder.back_edges),
    )
    return simplify(graph), builder.weight_reads


class _Builder:
    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer = recognizer
        self._signals = recognizer.signals
        self._by_key: dict[Hashable, Node] = {}
        self._by_block: dict[Block, Node] = {}
        self.nodes: list[Node] = []
        self.edges: dict[Value, Edge] = {}
        self.back_edges: list[tuple[Node, Value]] = []
        self.unknown: list[Unknown] = []
        self.weight_reads: list[WeightRead] = []

    def add(self, value: Value, step: Step) -> None:
        if step.blocks:
            edge = self._layers(value, step)
        elif step.kind is None:
            edge = self._extended(value, step)
        elif step.kind == "norm":
            edge = self._norm(value)
        elif step.kind == "loop":
            edge = Edge(self._carry(value, step), value)
        else:
            edge = self._operation(value, step, step.kind)
        self.edges[value] = edge
        self.weight_reads += [
            WeightRead(edge.node, weight, value.producer) for weight in step.weights
        ]

    def _node(
        self,
        kind: NodeKind,
        output: Value,
        inputs: list[Edge],
        controls: list[Edge],
        detail: Hashable = None,
    ) -> Node:
        """A new node, or the one that already does the same."""
        edges = tuple([(edge.node, edge.factor, edge.offset) for edge in inputs + controls])
        key = kind, output.made_by, output.shape, len(inputs), edges, detail
        if key not in self._by_key:
            index = len(self.nodes)
            node = Node(index=index, kind=kind, output=output, inputs=inputs, controls=controls)
            self._by_key[key] = node
            self.nodes.append(node)
        return self._by_key[key]

    def _extended(self, value: Value, step: Step) -> Edge:
        assert value.producer is not None
        edge = self.edges[step.inputs[0]]
        return Edge(
            node=edge.node,
            value=value,
            factor=edge.factor * step.factor,
            offset=edge.offset * step.factor + step.offset,
            moves=(*edge.moves, Move(value.producer, edge.value, value)),
        )

    def _norm(self, value: Value) -> Edge:
        assert value.producer is not None
        norm = self._recognizer.norms.by_op[value.producer]
        node = self._node("norm", value, [self.edges[norm.input]], [], detail=norm.kind)
        node.norm = norm.kind
        return Edge(node, value, factor=norm.factor)

    def _layers(self, value: Value, step: Step) -> Edge:
        terms = [Edge(self._layer(block, step), value, block.factor) for block in step.blocks]
        if len(terms) == 1:
            return terms[0]
        return Edge(self._node("sum", value, terms, []), value)

    def _layer(self, block: Block, step: Step) -> Node:
        if block in self._by_block:
            return self._by_block[block]
        application = block.application
        output, kind = application.op.output, _NODE_KINDS[application.kind]
        controls = [self.edges[control] for control in step.controls]
        if application.op in self._recognizer.norms.by_op:
            inputs = [self._norm(output)]
        elif application.input in self._signals:
            inputs = [self.edges[application.input]]
        else:
            inputs = []
        if application.norm and inputs[0].node.norm:  # The scale's axes tell its kind best.
            inputs[0].node.norm = application.norm
        if kind == "embedding":
            inputs, controls = [], inputs + controls

        node = self._node(kind, output, inputs, controls, detail=_regions(block.uses))
        if node.uses:
            node.copies.append(block.uses)
        else:
            node.uses = block.uses
            node.is_gate = kind == "scale" and _scales_softmax(node)
            node.hides_kernel = kind == "scale" and _may_mix_units(application.op, inputs)
        self.weight_reads.append(WeightRead(node, application.operand, application.op))
        self._by_block[block] = node
        return node

    def _carry(self, value: Value, step: Step) -> Node:
        assert value.producer is not None
        loop = value.producer.loops[-1]
        earlier = [operand for operand in step.inputs if operand.index < value.index]
        detail = loop.borders.index(value.producer), self._loop_key(loop)
        node = self._node("loop", value, [self.edges[operand] for operand in earlier], [], detail)
        if node.output is value:
            self.back_edges += [(node, later) for later in step.inputs if later not in earlier]
        return node

    def _loop_key(self, loop: Loop) -> Hashable:
        """Equal for loops that take the same weights and signals."""
        operands: list[Hashable] = []
        for operand in loop.operands:
            weight = self._recognizer.reader.read(operand)
            if operand in self.edges:
                operands.append(self.edges[operand].node)
            elif weight:
                operands.append(tuple((term.leaf, term.view) for term in weight.terms))
            else:
                operands.append(None if self._signals.is_constant(operand) else operand)
        return loop.length, loop.reverse, tuple(operands)

    def _operation(self, value: Value, step: Step, kind: NodeKind) -> Edge:
        op = value.producer
        inputs = [self.edges[operand] for operand in step.inputs]
        controls = [self.edges[operand] for operand in step.controls]
        if kind == "join" and not (controls or step.weights) and _are_alike(inputs):
            return self._extended(value, step)
        if kind == "sum" and op and op.name == "sub":
            inputs[1] = inputs[1]._replace(factor=-inputs[1].factor, offset=-inputs[1].offset)
        if kind == "product" and any(edge.node.is_gate for edge in inputs):
            kind = "gate"
            gate = inputs.pop(1 if inputs[1].node.is_gate else 0)
            controls = [gate, *controls]

        leaves = {leaf for weight in step.weights for leaf in self._signals.leaves_of(weight)}
        function = step.activation and (step.activation, step.activation.slope)
        is_unique = kind in ("input", "unknown")
        detail = value if is_unique else (frozenset(leaves), function, _spelling(step))
        node = self._node(kind, value, inputs, controls, detail)
        if node.output is value:
            node.activation = step.activation
            if leaves:
                node.is_gate = kind == "gate" and _scales_softmax(node)
            else:
                node.is_gate = _is_gate(node)
            if leaves and op:
                node.hides_kernel = kind == "unknown" or _may_mix_units(op, inputs)
            if kind == "unknown":
                self.unknown.append(Unknown(node, step.problem, tuple(sorted(leaves))))
        return Edge(node, value)


def _regions(uses: Sequence[Use]) -> Hashable:
    return tuple([use.part.region for use in uses])


def _spelling(step: Step) -> Hashable:
    """Tells apart the activations that have no name."""
    return step.activation.function if step.activation and step.activation == "custom" else None


def _are_alike(edges: Sequence[Edge]) -> bool:
    return len({(edge.node, edge.factor, edge.offset) for edge in edges}) == 1


def _is_gate(node: Node) -> bool:
    if node.kind == "input":
        return node.output.is_discrete
    if node.kind in ("softmax", "decision") or node.activation in ("sigmoid", "hard_sigmoid"):
        return True
    if node.output.made_by in ("sin", "cos"):  # Rotary embeddings, from positions that are inputs.
        return True
    return bool(node.inputs) and all(edge.node.is_gate for edge in node.inputs)


def _scales_softmax(node: Node) -> bool:
    """A softmax times a learned factor is still a gate, as in differential attention."""
    return any(before_dropout(edge.node).kind == "softmax" for edge in node.inputs)


def _may_mix_units(op: Op, inputs: Sequence[Edge]) -> bool:
    """A matrix product can be spelled as a broadcast, or as a pointwise product and a sum."""
    if op.name not in ("mul", "add", "sub", "max", "min"):
        return False
    is_broadcast = all(origin(edge.value).size < op.output.size for edge in inputs)
    reader = op.output.only_consumer
    is_summed = op.name == "mul" and reader is not None and reader.name == "reduce_sum"
    return is_broadcast or is_summed
