"""What lies directly before and after each layer: activations, norms and other layers."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from jinit.graph.program import Value, axis_before
from jinit.structure.flow import Flow, Norm
from jinit.structure.layer import Layer


class Neighbours:
    """A program's layers, indexed by the values around them."""

    def __init__(self, flow: Flow, layers: Sequence[Layer]) -> None:
        self.flow, self.layers = flow, layers
        self.ending_at: dict[Value, list[Layer]] = defaultdict(list)
        for layer in layers:
            self.ending_at[layer.site.end].append(layer)
        self.ending_at = dict(self.ending_at)
        self.kernel_ops = {layer.site.op for layer in layers if layer.is_kernel}
        self.depths = self._depths()
        """The most kernels in series before each value, counting every iteration of a stack."""

    def kernels_at(self, value: Value) -> list[Layer]:
        return [layer for layer in self.ending_at.get(value, ()) if layer.is_kernel]

    def _depths(self) -> dict[Value, int]:
        depths: dict[Value, int] = defaultdict(int)
        stacked = {loop for x in self.layers if x.stack for loop in x.site.op.loops}
        entries = {}
        for op in self.flow.program.ops:
            depth = max((depths[x] for x in op.inputs), default=0) + (op in self.kernel_ops)
            if op.name == "carry_in":
                entries[op.inputs[1]] = (depth, op.loops[-1])
            elif op.name == "carry_out" and op.inputs[0] in entries:
                entry, loop = entries[op.inputs[0]]
                depth += (depth - entry) * (loop.length - 1) * (loop in stacked)
            depths.update(dict.fromkeys(op.outputs, depth))
        return depths


def mark_neighbours(graph: Neighbours) -> None:
    """Set each layer's `activation`, `input_activation`, `norm`, `depth` and `sources`."""
    flow = graph.flow
    following, preceding = _following_activations(flow), _preceding_activations(flow)
    norms = _normalized_ends(graph)
    positions = {layer: position for position, layer in enumerate(graph.layers)}
    for layer in graph.layers:
        site = layer.site
        activated = following.get(site.end)
        layer.site = dataclasses.replace(site, activated=activated)
        layer.activation = flow.activations[activated] if activated else None
        before = preceding.get(site.input)
        layer.input_activation = flow.activations[before] if before else None
        layer.depth = graph.depths[site.op.output]
        if layer.kind != "norm":
            layer.norm = norms.get(site.end)
        if layer.is_kernel:
            layer.sources = tuple(sorted(positions[source] for source in _sources(graph, layer)))


def _following_activations(flow: Flow) -> dict[Value, Value]:
    """For each value, the output of the first activation that it is carried to."""
    own = {flow.regions.source(output): output for output in reversed(flow.activations)}
    found = dict(own)
    for _ in range(1 + flow.program.has_loops):  # The second pass crosses the loops' back edges.
        for op in reversed(flow.program.ops):
            if output := next((found[x] for x in op.outputs if x in found), None):
                found.update((x, output) for x in flow.carriers(op) if x not in own)
    return found


def _preceding_activations(flow: Flow) -> dict[Value, Value]:
    """For each value, the output of the activation that it all comes from."""
    found = {output: output for output in flow.activations}
    for _ in range(1 + flow.program.has_loops):
        for op in flow.program.ops:
            if op.outputs and op.output not in found and op.output not in flow.normalized:
                earlier = [found.get(x) for x in flow.carriers(op)]
                if op.name == "carry_in":  # All iterations but one read the back edge.
                    earlier = earlier[-1:]
                if earlier and all(earlier) and earlier[0]:
                    found.update(dict.fromkeys(op.outputs, earlier[0]))
    return found


def _normalized_ends(graph: Neighbours) -> dict[Value, Norm]:
    """The values that go straight into a norm, and into no sum or other layer."""
    flow, found = graph.flow, {}
    for value, norm in flow.normalized.items():
        while (op := value.producer) and not (value in found and value in graph.ending_at):
            earlier = flow.carriers(op)[: 1 if op.name == "sub" else None]
            if len(earlier) != 1:
                break
            (value,) = earlier
            if any(x.name == "add" or x in graph.kernel_ops for x in value.consumers):
                break
            found[value] = norm
    return found


def _sources(graph: Neighbours, layer: Layer) -> list[Layer]:
    """The kernels whose units reach this layer's inputs one to one, through one activation."""
    flow, sources, seen = graph.flow, [], set()
    pending = [(layer.site.input, layer.site.input_axis, 0)]
    while pending:
        value, axis, activations = pending.pop()
        op = value.producer
        if axis is None or op is None or activations > 1 or value in seen:
            return []
        seen.add(value)
        if kernels := graph.kernels_at(value):
            site = kernels[0].site
            if value is not site.output or site.layout.axes[axis] != ((site.grouped[2], 1),):
                return []
            sources += kernels
        elif value in flow.activations:
            pending.append((flow.regions.source(value), axis, activations + 1))
        else:
            earlier = flow.carriers(op)[: 1 if op.name == "sub" else None]  # Less a norm's mean.
            resized = op.name in ("slice", "pad") and op.inputs[0].shape[axis] != value.shape[axis]
            mixes = op.name in ("concatenate", "rev", "gather", "split", "dot_general")
            if resized or mixes or (len(earlier) != 1 and op.name != "carry_in"):
                return []
            pending += [(x, axis_before(op, x, axis), activations) for x in earlier]
    return sources
