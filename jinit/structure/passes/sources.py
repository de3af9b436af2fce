"""Which kernel's units are another's inputs, one to one. Plain chains are made of such pairs."""

from typing import NamedTuple

from jinit.graph.axes import Move, Moves, axis_holding, stride_after, stride_of
from jinit.structure.nodes.graph import Edge, Node


class Source(NamedTuple):
    node: Node
    spacing: int = 1
    """How far apart its units lie among the inputs. Flattening channels first sets them apart."""


class Sources(NamedTuple):
    first: Source | None
    later: Source | None = None
    """In a loop, for all iterations after the first."""


def find_sources(node: Node) -> Sources:
    """Through at most one activation, and any norms, gates and pooling."""
    if not node.inputs:
        return Sources(None)
    start, moves, activations = _walk_back(node.inputs[0], moves=(), activations=0)
    if start.kind != "loop":
        return Sources(_source(node, start, moves, activations))
    found = [_source(node, *_walk_back(edge, moves, activations)) for edge in start.inputs]
    return Sources(first=found[0] if len(found) == 2 else None, later=found[-1])


def _walk_back(edge: Edge, moves: Moves, activations: int) -> tuple[Node, Moves, int]:
    while True:
        node, moves = edge.node, edge.moves + moves
        passes = node.carried and node.kind not in ("join", "attention", "loop")
        if not (passes or node.kind == "activation") or node.op is None:
            return node, moves, activations
        edge = node.inputs[0]
        if node.kind == "activation":
            activations += 1
        else:
            moves = (Move(node.op, edge.value, node.output), *moves)


def _source(reader: Node, start: Node, moves: Moves, activations: int) -> Source | None:
    input_axis = reader.uses[0].site.input_axis
    if start.kind != "linear" or activations > 1 or input_axis is None or len(start.uses) > 1:
        return None
    (use,) = start.uses
    if use.block is not None or use.stride_of_units is None:
        return None
    units, stride = use.site.grouping.units, use.stride_of_units
    for move in moves:
        later = stride_after(move, units, stride)
        if later is None:
            return None
        stride = later
    shape = reader.uses[0].site.input.shape
    if units > 1 and axis_holding(shape, units, stride) != input_axis:
        return None
    return Source(start, spacing=max(stride // stride_of(shape, input_axis), 1))
