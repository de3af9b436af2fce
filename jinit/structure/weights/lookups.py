"""`table[index]` with a traced index: an embedding, or one slice of a stack of weights.

In `x @ W[i] + b[i]`, both lookups pick a layer's parameters. In `E[tokens]`, the rows are a signal.
Only what happens to the result tells them apart.
"""

import math
from collections.abc import Container
from typing import NamedTuple

from jinit.graph.primitives import KEEPS_ENTRIES, SUMS, Effect
from jinit.graph.program import Loop, Op, Value, origin, readers, unscaled
from jinit.graph.views import Axis, NotAView, View


class Slicing(NamedTuple):
    """An axis of a leaf whose slices are used one at a time."""

    axis: Axis
    loop: Loop | None = None
    """The loop whose iterations take them in turn. Without one, the data picks them."""
    is_shard: bool = False
    """Whether each slice is one device's share."""


def picked_axes(lookup: Op) -> list[int]:
    """The table's axes of which a traced index picks one entry."""
    table, sizes = lookup.inputs[0], lookup.params["slice_sizes"]
    picked = []
    for axis, size in enumerate(sizes):
        start = _start_along(lookup, axis)
        if size == 1 < table.shape[axis] and (start is None or start.number is None):
            picked.append(axis)
    return picked


def is_embedding(lookup: Op, from_inputs: Container[Value]) -> bool:
    table, sizes = lookup.inputs[0], lookup.params["slice_sizes"]
    picked = picked_axes(lookup)
    if len(table.shape) < 2 or len(picked) != 1:
        return False
    if math.prod(sizes) * table.shape[picked[0]] != table.size:
        return False

    follows_data = any(index in from_inputs for index in lookup.inputs[1:])
    takes_one_row = lookup.output.size == math.prod(sizes)
    uses = readers(lookup.output, through=KEEPS_ENTRIES | {Effect.SLICE})
    if sum(size > 1 for size in sizes) > 1:
        is_kernel = any(op.effect is Effect.CONTRACT for op, _ in uses)
        return follows_data and not takes_one_row and not is_kernel

    is_counted = takes_one_row and bool(lookup.loops) and not follows_data
    for op, rows in uses:
        if op.name not in SUMS and op.name != "mul":
            continue
        other = unscaled(op.other(rows)).producer
        effect = other.effect if other else None
        if is_counted and effect is not Effect.LOOKUP:  # One iteration's bias or scale.
            return False
        is_added_to_product = op.name in SUMS and effect is Effect.CONTRACT
        if other and is_added_to_product and (takes_one_row or _uses_picked_experts(other)):
            return False
    return True


def pick(view: View, lookup: Op) -> tuple[View, list[Slicing]]:
    """The view that a lookup gives, and the axes from which it picks."""
    picked = picked_axes(lookup)
    slicings = []
    for axis, size in enumerate(lookup.params["slice_sizes"]):
        length = view.shape[axis]
        start = _start_along(lookup, axis)
        if axis in picked:
            loop = _loop_counted_by(start, length) if start else None
            slicings.append(Slicing(view.axes[axis], loop))
            view = view.slice(axis, 0, 1)
        elif size < length:
            if start is None or start.number is None:
                raise NotAView
            first = min(max(int(start.number), 0), length - size)
            view = view.slice(axis, first, first + size)
    if lookup.name == "dynamic_slice":
        return view, slicings

    numbers = lookup.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [runs for axis, runs in enumerate(view.axes) if axis not in dropped]
    return view.with_axes(kept).broadcast(lookup.output.shape, numbers.offset_dims), slicings


def _start_along(lookup: Op, axis: int) -> Value | None:
    """The index at which a lookup of one slice starts. None for a lookup of several."""
    if lookup.name == "dynamic_slice":
        return lookup.inputs[1 + axis]
    # Under `vmap`, some versions of JAX turn a dynamic slice into a gather.
    indices, axes = lookup.inputs[1], lookup.params["dimension_numbers"].start_index_map
    starts = indices.producer.inputs if indices.producer else []
    is_listed = indices.made_by == "concatenate" and indices.shape == (len(starts),)
    return starts[axes.index(axis)] if is_listed and axis in axes else None


def _uses_picked_experts(product: Op) -> bool:
    if product.name == "ragged_dot_general":
        return True
    for operand in product.inputs:
        lookup = origin(operand).producer
        if lookup and lookup.effect is Effect.LOOKUP and len(lookup.inputs[0].shape) > 2:
            return True
    return False


def _loop_counted_by(index: Value, length: int) -> Loop | None:
    """The loop in which the index runs from 0 to `length`, as `fori_loop`'s does."""
    index = origin(index)
    if index.producer and index.made_by == "select_n":  # It wraps a negative index around.
        index = origin(index.producer.inputs[1])
    border = index.producer
    if border is None or not border.loops or border.loops[-1].length != length:
        return None
    if border.name == "slice_in" and border.inputs[0].made_by == "iota":
        return border.loops[-1]
    if border.name == "carry_in" and border.inputs[0].number == 0:
        step = border.inputs[1].producer
        if step and step.name == "add" and step.other(index).number == 1:
            return border.loops[-1]
    return None
