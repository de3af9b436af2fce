"""The roles that follow from a layer's place in the whole network, and its ties."""

from collections import defaultdict
from collections.abc import Iterator

from jinit.graph.program import Op, Value, origin
from jinit.structure.flow import MOVES
from jinit.structure.layer import Layer
from jinit.structure.neighbours import Neighbours
from jinit.structure.pointwise import POINTWISE
from jinit.structure.residuals import Branch


def mark_roles(graph: Neighbours, branches: dict[Value, Branch]) -> None:
    """Sets the `feed_forward`, `recurrent` and `head` roles, and `ties`."""
    for branch in branches.values():
        kernels = [layer for layer in branch.layers if layer.is_kernel]
        attends = any(layer.role in ("query", "attention_output") for layer in kernels)
        if not attends and all(x.kind == "dense" and x.branch_depth > 1 for x in kernels):
            for layer in kernels:
                layer.role = layer.role or "feed_forward"

    uses = defaultdict(list)
    for layer in graph.layers:
        uses[layer.kernel_part.region].append(layer)
    for same in uses.values():
        if _is_recurrent(graph, same):
            for layer in same:
                layer.role = layer.role or "recurrent"

    upstream = _upstream_of_kernels(graph)
    for layer in graph.layers:
        is_last = layer.is_kernel and layer.site.end not in upstream
        if is_last and not (layer.role or layer.branch_depth or layer.norm):
            layer.role = "head"

    for same in uses.values():
        names = [f"{layer.kind} ({layer.role})" if layer.role else layer.kind for layer in same]
        for position, layer in enumerate(same):
            layer.ties = (*names[:position], *names[position + 1 :])


def _is_recurrent(graph: Neighbours, uses: list[Layer]) -> bool:
    """Whether the same weights are applied to a state that they helped to make."""
    first, flow = uses[0], graph.flow
    if not first.is_kernel or first.branch_depth:
        return False
    op = first.site.op
    if op.loops and len(first.stack) < len(op.loops):
        borders = flow.behind(first.site.input, lambda x: x.made_by in ("carry_in", "slice_in"))
        return any(x.made_by == "carry_in" for x in borders)
    # Unrolled: each step's product is added to another shared one, which sits less deep.
    last = uses[-1]
    if len(uses) < 2 or last.depth <= first.depth:
        return False
    value = last.site.end
    while (reader := value.only_consumer) and flow.carriers(reader) == [value]:
        value = reader.output
    others = [x for x in reader.inputs if x in flow.signals and x is not value] if reader else []
    return bool(others) and all(graph.depths[x] < last.depth for x in others)


def _upstream_of_kernels(graph: Neighbours) -> set[Value]:
    """What a kernel reads, or weights that act as one but were not placed, and all before that."""
    found = {layer.site.input for layer in graph.layers if layer.is_kernel}
    found.update(_inputs_of_unplaced_kernels(graph))
    pending = list(found)
    while pending:
        op = pending.pop().producer
        new = [x for x in op.inputs if x not in found] if op else []
        found.update(new)
        pending += new
    return found


def _inputs_of_unplaced_kernels(graph: Neighbours) -> Iterator[Value]:
    flow = graph.flow
    from_weights = set(flow.weights)
    flow.spread(from_weights)
    lookups = {layer.site.op for layer in graph.layers if layer.kind == "embedding"}
    for op in flow.program.ops:
        signals = [x for x in op.inputs if x in flow.signals]
        has_weights = any(x in from_weights and x not in flow.signals for x in op.inputs)
        if signals and has_weights and op not in lookups and _mixes_units(op, signals):
            yield from signals


def _mixes_units(op: Op, signals: list[Value]) -> bool:
    """Whether an op may do more with its weights than shift or scale each unit."""
    if op.name not in POINTWISE:
        return op.name not in MOVES
    # A product can be spelled as a broadcast, or as an elementwise product and a sum.
    is_broadcast = op.output.size > max(origin(x).size for x in signals)
    reader = op.output.only_consumer
    is_summed = op.name == "mul" and reader is not None and reader.name == "reduce_sum"
    return is_broadcast or is_summed
