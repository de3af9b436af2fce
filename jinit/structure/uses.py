"""Recognize the ops that use a weight as a layer, and read the true fans off each."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jinit.graph.program import Op, Value, origin
from jinit.structure.flow import Flow
from jinit.structure.layer import Kind
from jinit.structure.weights import Joined


@dataclasses.dataclass(frozen=True)
class Use:
    """A weight meeting the signal, and what each axis means there."""

    kind: Kind
    op: Op
    weight: Value
    input: Value
    inputs: Sequence[int]
    outputs: Sequence[int]
    unit_axes: Sequence[int]
    """Where the weight's output axes are in the result."""
    window: Sequence[int] = ()
    experts: Sequence[int] = ()
    """The weight's batch axes, which come first in the result."""
    input_axis: int | None = None
    dilation: int = 1
    stride: int = 1
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)


def find_uses(flow: Flow, weights: dict[Value, Joined]) -> Iterator[Use]:
    """The uses in execution order."""
    for op in flow.program.ops:
        if op.name in _READERS and (use := _READERS[op.name](op, flow, weights)):
            yield use


def _dense(op: Op, flow: Flow, weights: dict[Value, Joined]) -> Use | None:
    side = int(op.inputs[1] in weights)
    weight, x = op.inputs[side], op.inputs[1 - side]
    if weight not in weights or x not in flow.signals:
        return None
    contracted, batch = op.params["dimension_numbers"]
    free = [a for a in range(len(weight.shape)) if a not in (*contracted[side], *batch[side])]
    first = len(op.output.shape) - len(free) if side else len(batch[side])
    axis = contracted[1 - side][0] if len(contracted[0]) == 1 else None
    units = range(first, first + len(free))
    return Use("dense", op, weight, x, contracted[side], free, units, (), batch[side], axis)


def _conv(op: Op, flow: Flow, weights: dict[Value, Joined]) -> Use | None:
    x, weight = op.inputs
    if weight not in weights or x not in flow.signals:
        return None
    x_axes, (out_axis, in_axis, *window), y_axes = op.params["dimension_numbers"]
    dilation, stride = (math.prod(op.params[name]) for name in ("lhs_dilation", "window_strides"))
    facts = {
        "groups": op.params["feature_group_count"] * op.params["batch_group_count"],
        "transposed": dilation > 1 or weights[weight].parts[0].flipped,
    }
    axes = [in_axis], [out_axis], [y_axes[1]], window, (), x_axes[1]
    return Use("conv", op, weight, x, *axes, dilation, stride, facts)


def _embedding(op: Op, flow: Flow, weights: dict[Value, Joined]) -> Use | None:
    table = op.inputs[0]
    if table not in weights or len(table.shape) != 2:
        return None
    sizes = tuple(op.params["slice_sizes"])
    if sizes not in ((1, table.shape[1]), (table.shape[0], 1)):
        return None
    rows = int(sizes[0] != 1)
    features = [a for a, n in enumerate(op.output.shape) if n == table.shape[1 - rows]]
    if op.name == "gather":
        features = [a for a in features if a in op.params["dimension_numbers"].offset_dims]
    return Use("embedding", op, table, op.inputs[1], [rows], [1 - rows], features[-1:])


def _scale(op: Op, flow: Flow, weights: dict[Value, Joined]) -> Use | None:
    for factor, x in (op.inputs, op.inputs[::-1]):
        if x not in flow.signals or x in flow.normalizers or factor in flow.regions.slopes:
            continue
        # Flax and Haiku fold a norm's scale into its inverse deviation first.
        folded = factor in flow.normalizers
        weight = _folded_weight(factor, flow, weights) if folded else factor
        if weight in weights and weights[weight].axis is None:
            norm = flow.normalizers[factor] if folded else flow.normalized.get(origin(x))
            axes = weights[weight].parts[0].view.axes
            own = [a for a, axis in enumerate(axes) if any(f.stride for f in axis)]
            units = own if len(axes) == len(op.output.shape) else []
            return Use(
                "norm" if norm else "scale", op, weight, x, [], own, units, facts={"norm": norm}
            )
    return None


def _folded_weight(normalizer: Value, flow: Flow, weights: dict[Value, Joined]) -> Value | None:
    op = origin(normalizer).producer
    return next((x for x in op.inputs if x in weights), None) if op and op.name == "mul" else None


_READERS = {
    "dot_general": _dense,
    "conv_general_dilated": _conv,
    "gather": _embedding,
    "dynamic_slice": _embedding,
    "mul": _scale,
}
