"""Follow one axis of an array through the ops that move it."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from jinit.graph.primitives import Effect
from jinit.graph.program import Op, Value


class Move(NamedTuple):
    """One step of a signal: the op, and the operand and the output that carry it."""

    op: Op
    operand: Value
    output: Value


Moves: TypeAlias = tuple[Move, ...]


def axis_before(move: Move, axis: int) -> int | None:
    """The operand's axis that becomes this axis of the output, or its minor part."""
    op, before, after = move.op, move.operand.shape, move.output.shape
    if op.name == "transpose":
        return op.params["permutation"][axis]
    if op.name == "broadcast_in_dim":
        kept = op.params["broadcast_dimensions"]
        return kept.index(axis) if axis in kept else None
    if op.effect is Effect.REARRANGE:
        return _axis_with_stride(before, stride_of(after, axis))
    if op.effect is Effect.POOL and "axes" in op.params:
        kept = [old for old in range(len(before)) if old not in op.params["axes"]]
        return kept[axis]
    if op.name in ("slice_in", "unstack"):
        removed = op.params.get("axis", 0)
        return axis if axis < removed else axis + 1
    if op.name in ("stack_out", "stack"):
        added = op.params.get("axis", 0)
        if axis == added:
            return None
        return axis if axis < added else axis - 1
    if len(before) != len(after) or op.effect is Effect.CONTRACT:
        return None
    return axis


def stride_after(move: Move, size: int, stride: int) -> int | None:
    """Where a span of `size` units lies in the output, if it stays whole and in order.

    Units are known by their stride in the flat array, which no reshape changes.
    """
    op, before, after = move.op, move.operand.shape, move.output.shape
    if op.name in ("reshape", "squeeze") or (before == after and op.effect in _IN_PLACE):
        return stride
    axis = axis_holding(before, size, stride)
    if axis is None or op.name in ("gather", "rev"):
        return None
    for new, length in enumerate(after):
        if length == before[axis] and axis_before(move, new) == axis:
            return stride // stride_of(before, axis) * stride_of(after, new)
    return None


def axis_holding(shape: Sequence[int], size: int, stride: int) -> int | None:
    """The one axis in which this span of units lies."""
    for axis, length in enumerate(shape):
        inner = stride_of(shape, axis)
        if stride % inner == 0 and (inner * length) % (size * stride) == 0:
            return axis
    return None


def stride_of(shape: Sequence[int], axis: int) -> int:
    return math.prod(shape[axis + 1 :])


_IN_PLACE = (Effect.COPY, Effect.POINTWISE, Effect.CARRY)


def _axis_with_stride(shape: Sequence[int], stride: int) -> int | None:
    for axis, length in enumerate(shape):
        if length > 1 and stride_of(shape, axis) == stride:
            return axis
    return None
