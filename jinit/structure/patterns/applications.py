"""Recognize the ops that apply a weight to a signal, and what each axis means there."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from jinit.graph.primitives import Effect
from jinit.graph.program import Op, Value, unscaled
from jinit.graph.views import View
from jinit.structure.kinds import Kind
from jinit.structure.patterns.norms import Norm, Norms
from jinit.structure.patterns.pointwise import Regions
from jinit.structure.patterns.statistics import NormKind
from jinit.structure.sites import Grouping
from jinit.structure.weights.forms import OPAQUE
from jinit.structure.weights.lookups import picked_axes
from jinit.structure.weights.reader import WeightReader
from jinit.structure.weights.signals import Signals
from jinit.structure.weights.terms import Weight

_APPLYING = (Effect.CONTRACT, Effect.POINTWISE, Effect.LOOKUP)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Application:
    kind: Kind
    op: Op
    input: Value
    operand: Value
    """The value that `weight` describes."""
    weight: Weight

    # The weight's axes.
    inputs: Sequence[int] = ()
    outputs: Sequence[int]
    window: Sequence[int] = ()
    experts: Sequence[int] = ()
    """Each of these gives an axis of the result."""
    picked: Sequence[int] = ()
    """Each row of the input takes one slice along these."""

    # The result's axes, and the input's.
    unit_axes: Sequence[int]
    expert_axes: Sequence[int] = ()
    input_axis: int | None = None

    groups: int = 1
    dilation: int = 1
    stride: int = 1
    transposed: bool = False
    norm: NormKind | None = None

    def result_layout(self) -> tuple[Grouping, View]:
        """The result's entries by what they stand for, and the result as a view of that."""
        return _layout(self.op.output.shape, tuple(self.expert_axes), tuple(self.unit_axes))


@functools.lru_cache(maxsize=1024)
def _layout(
    shape: tuple[int, ...], experts: tuple[int, ...], units: tuple[int, ...]
) -> tuple[Grouping, View]:
    rows = [axis for axis in range(len(shape)) if axis not in experts + units]
    order = [*rows, *experts, *units]
    ordered = View.of([shape[axis] for axis in order])
    layout = ordered.with_axes(ordered.axes[order.index(axis)] for axis in range(len(shape)))
    grouping = Grouping(
        rows=math.prod(shape[axis] for axis in rows),
        experts=math.prod(shape[axis] for axis in experts),
        units=math.prod(shape[axis] for axis in units),
    )
    return grouping, layout


@dataclasses.dataclass(frozen=True)
class Recognizer:
    signals: Signals
    regions: Regions
    norms: Norms
    reader: WeightReader

    def application(self, op: Op) -> Application | None:
        if op.effect not in _APPLYING or op.output not in self.signals:
            return None
        if not op.output.size or op in self.norms.inner:
            return None
        if op in self.signals.embeddings:
            return self._embedding(op)
        if op.name == "conv_general_dilated":
            return self._convolution(op)
        if op.effect is Effect.CONTRACT:
            return self._dense(op)
        if op.name in ("mul", "div") and op not in self.regions.slopes:
            return self._scale(op)
        return None

    def _dense(self, op: Op) -> Application | None:
        side = 1 if self.signals.is_weight(op.inputs[1]) else 0
        operand, signal = op.inputs[side], op.inputs[1 - side]
        weight = self.reader.read(operand)
        if weight is None:
            return None
        picked: Sequence[int] = ()
        if op.name == "ragged_dot_general":
            numbers = op.params["ragged_dot_dimension_numbers"]
            contracted, batch = numbers.dot_dimension_numbers
            picked = numbers.rhs_group_dimensions if side else ()
        else:
            contracted, batch = op.params["dimension_numbers"]

        taken = (*contracted[side], *batch[side], *picked)
        free = [axis for axis in range(len(operand.shape)) if axis not in taken]
        first_free = len(op.output.shape) - len(free) if side else len(batch[side])
        varying = weight.varying_axes
        outputs = [axis for axis in free if axis in varying or operand.shape[axis] == 1]
        experts = [axis for axis in batch[side] if axis in varying]
        pairs = zip(contracted[side], contracted[1 - side], strict=True)
        summed = [signal_axis for weight_axis, signal_axis in pairs if weight_axis in varying]
        return Application(
            kind="dense",
            op=op,
            input=signal,
            operand=operand,
            weight=weight,
            inputs=[axis for axis in contracted[side] if axis in varying],
            outputs=outputs,
            experts=experts,
            picked=picked,
            unit_axes=[first_free + free.index(axis) for axis in outputs],
            expert_axes=[batch[side].index(axis) for axis in experts],
            input_axis=summed[0] if len(summed) == 1 else None,
        )

    def _convolution(self, op: Op) -> Application | None:
        signal, operand = op.inputs
        weight = self.reader.read(operand)
        if weight is None:
            return None
        input_axes, (out_axis, in_axis, *window), result_axes = op.params["dimension_numbers"]
        dilation = math.prod(op.params["lhs_dilation"])
        is_flipped = any(term.flipped for term in weight.terms)
        return Application(
            kind="conv",
            op=op,
            input=signal,
            operand=operand,
            weight=weight,
            inputs=[in_axis],
            outputs=[out_axis],
            window=window,
            unit_axes=[result_axes[1]],
            input_axis=input_axes[1],
            groups=op.params["feature_group_count"] * op.params["batch_group_count"],
            dilation=dilation,
            stride=math.prod(op.params["window_strides"]),
            transposed=dilation > 1 or is_flipped or op.params["transposed"],
        )

    def _embedding(self, op: Op) -> Application | None:
        table = op.inputs[0]
        weight = self.reader.read(table)
        if weight is None:
            return None
        rows = picked_axes(op)
        features = [axis for axis in range(len(table.shape)) if axis not in rows]
        unit_axes = features
        if op.name == "gather":
            numbers = op.params["dimension_numbers"]
            dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            kept = [axis for axis in range(len(table.shape)) if axis not in dropped]
            places = zip(kept, numbers.offset_dims, strict=True)
            unit_axes = [place for axis, place in places if axis in features]
        return Application(
            kind="embedding",
            op=op,
            input=op.inputs[1 + rows[0] if op.name == "dynamic_slice" else 1],
            operand=table,
            weight=weight,
            inputs=rows,
            outputs=features,
            unit_axes=unit_axes,
        )

    def _scale(self, op: Op) -> Application | None:
        norm = self.norms.by_op.get(op)
        if norm:
            if norm.scale is None:
                return None
            operand, signal = norm.scale, norm.input
            weight = self.reader.read_moved(operand, norm.scale_moves)
        else:
            operands = self.signals.weights_among(op.inputs)
            if not operands or (op.name == "div" and operands[0] is op.inputs[0]):
                return None
            operand, signal = operands[0], op.other(operands[0])
            weight = self.reader.read(operand)
            earlier = unscaled(signal).producer
            norm = self.norms.by_op.get(earlier) if earlier else None
            if norm and norm.scale:
                norm = None
        if weight is None or not weight.terms or weight.terms[0].low_rank:
            return None
        if op.name == "div" and op not in self.norms.by_op:
            weight = weight.with_form(lambda _: OPAQUE)
        return Application(
            kind="norm" if norm else "scale",
            op=op,
            input=signal,
            operand=operand,
            weight=weight,
            outputs=weight.varying_axes,
            unit_axes=weight.varying_axes,
            norm=_kind_of(norm, weight) if norm else None,
        )


def _kind_of(norm: Norm, scale: Weight) -> NormKind:
    """A mean over the first axis is not one over the batch if the scale varies along that axis."""
    is_over_units = 0 in scale.varying_axes and not norm.is_stored
    return "layer" if is_over_units else norm.kind
