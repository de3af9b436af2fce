"""Run the passes over a program, in order."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from jinit.graph.program import Program, Value
from jinit.structure.attention import Attention, find_attention
from jinit.structure.flow import Flow
from jinit.structure.layer import Layer
from jinit.structure.layers import find_layers
from jinit.structure.neighbours import Neighbours, mark_neighbours
from jinit.structure.residuals import Branch, find_branches
from jinit.structure.roles import mark_roles
from jinit.structure.weights import Joined, follow_weights

ADDED = "is added to the signal, but not as a layer's bias"


class Analysis(NamedTuple):
    layers: list[Layer]
    unplaced: dict[str, str]
    branches: list[Branch]
    attention: list[Attention]
    trainable: list[int]


def analyse(program: Program, paths: Sequence[str], trainable: Collection[int]) -> Analysis:
    """Everything that the structure of a program says about its parameters."""
    weights = follow_weights(program, trainable)
    flow = Flow(program, weights)
    layers = find_layers(flow, weights, paths)
    graph = Neighbours(flow, layers)
    mark_neighbours(graph)
    branches = find_branches(graph)
    attention = find_attention(graph, branches)
    mark_roles(graph, branches)

    placed = {part.leaf for x in layers for part in (x.kernel_part, x.bias_part) if part}
    unplaced = {
        paths[leaf]: _why_unplaced(program.leaves[leaf], flow, weights)
        for leaf in sorted(set(trainable) - placed)
    }
    return Analysis(layers, unplaced, list(branches.values()), attention, sorted(trainable))


def _why_unplaced(leaf: Value, flow: Flow, weights: dict[Value, Joined]) -> str:
    views, readers = [leaf], []
    for value in views:
        for op in value.consumers:
            if op.outputs and op.output in weights:
                views += op.outputs
            else:
                readers.append(op)
    if not readers:
        return "is not used"
    if any(value in flow.regions.slopes for value in views):
        return "is an activation's slope"
    op = readers[0]
    if not any(x in flow.signals for x in op.inputs):
        return f"goes through {op.name} before it meets the signal"
    return ADDED if op.name == "add" else f"meets the signal in {op.name}, as no known layer does"
