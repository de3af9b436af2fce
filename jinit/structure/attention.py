"""Find attention: the two products of signals around a softmax, and the layers that feed them."""

import math
from collections.abc import Collection
from typing import NamedTuple

from jinit.graph.program import Op, Value, axis_before
from jinit.structure.flow import PRODUCTS
from jinit.structure.layer import Layer, Role
from jinit.structure.neighbours import Neighbours


class Attention(NamedTuple):
    scores: Value
    """What the softmax reads, up to a shift."""
    axis: int
    layers: list[Layer]
    """The queries and keys."""


def find_attention(graph: Neighbours, joins: Collection[Value]) -> list[Attention]:
    """Sets the roles around each attention, and `router` for a softmax that picks experts."""
    flow, found, mixed = graph.flow, [], {}

    def assign(start: Value, role: Role, head_size: int | None = None) -> list[Layer]:
        ends = flow.behind(start, lambda x: x in joins or bool(graph.kernels_at(x)))
        layers = [layer for end in ends for layer in graph.kernels_at(end)]
        for layer in layers:
            layer.role, layer.head_size = layer.role or role, head_size
        return layers

    for exponential, axis in flow.softmaxes.items():
        assert exponential.producer is not None
        scores = exponential.producer.inputs[0]
        weighting = _weighting(graph, exponential)
        if weighting and (product := _scores_product(graph, scores, axis)):
            op, key_side = product
            size = math.prod(op.inputs[0].shape[a] for a in op.params["dimension_numbers"][0][0])
            layers = assign(op.inputs[1 - key_side], "query", size)
            layers += assign(op.inputs[key_side], "key", size)
            assign(flow.carriers(weighting)[0], "value", size)
            found.append(Attention(_outside_softmax(scores), axis, layers))
            mixed[weighting.output] = size
        elif weighting:
            assign(scores, "router")
    for op in flow.program.ops:
        if op.name == "top_k":
            assign(op.inputs[0], "router")

    for layer in graph.layers:
        if mixed and layer.is_kernel and layer.role is None:
            stops = flow.behind(layer.site.input, lambda x: x in mixed or x in joins)
            if any(value in mixed for value in stops):
                layer.role = "attention_output"
    return found


def _outside_softmax(scores: Value) -> Value:
    """Replay cannot reach into a softmax that has a custom derivative."""
    while scores.sealed and scores.producer:
        alike = [
            x for x in scores.producer.inputs if (x.shape, x.dtype) == (scores.shape, scores.dtype)
        ]
        if len(alike) != 1 or scores.made_by == "dot_general":
            break
        scores = alike[0]
    return scores


def _weighting(graph: Neighbours, exponential: Value) -> Op | None:
    """The product in which a softmax weights another signal."""
    flow, pending, seen = graph.flow, [exponential], {exponential}
    for value in pending:
        for op in value.consumers:
            if op.output in flow.gates and op.output not in seen:
                seen.add(op.output)
                pending.append(op.output)
            elif op.name in PRODUCTS and op.output not in flow.gates and flow.carriers(op):
                return op
    return None


def _scores_product(graph: Neighbours, scores: Value, axis: int) -> tuple[Op, int] | None:
    """The product of queries and keys, and which operand holds the axis of the softmax."""
    flow, pending, seen = graph.flow, [(scores, axis)], set()
    for value, axis in pending:
        op = value.producer
        if op is None or value in seen or graph.kernels_at(value):
            continue
        seen.add(value)
        if op.name == "dot_general" and all(x in flow.signals for x in op.inputs):
            contracted = op.params["dimension_numbers"][0][0]
            return op, int(axis >= len(op.inputs[0].shape) - len(contracted))
        for x in flow.before(value):
            before = axis if value in flow.activations else axis_before(op, x, axis)
            if before is not None:
                pending.append((x, before))
    return None
