"""Fused layers: one product whose result is cut into gates, or into query, key and value."""

import contextlib
from collections.abc import Collection

import numpy as np

from jinit.graph.program import REARRANGEMENTS, SLICES, Value
from jinit.graph.views import NotAView, View
from jinit.structure.flow import Flow
from jinit.structure.layer import Columns


def find_blocks(
    output: Value, layout: View, units: int, flow: Flow, outputs: Collection[Value]
) -> dict[Columns, Value]:
    """The sets of units into which a layer's output is cut, and the value that each becomes."""
    value = output
    with contextlib.suppress(NotAView):
        while (op := value.only_consumer) and op.name not in SLICES:
            if op.name in REARRANGEMENTS:
                (layout,) = layout.through(op)
            elif op.name != "add" or not all(
                _is_sum_of(x, outputs) or x is value for x in op.inputs
            ):
                break  # An LSTM adds two fused products before it cuts them.
            value = op.output
        blocks = {
            _columns(view, units): piece
            for op in value.consumers
            if op.name in SLICES
            for view, piece in zip(layout.through(op), op.outputs, strict=True)
        }
        covered = sum((c.stop - c.start) * (units // c.period) for c in blocks)
        if (
            covered == units
            and len(blocks) > 1
            and all(op.name in SLICES for op in value.consumers)
            and not any(_is_rotated(piece, flow) for piece in blocks.values())
        ):
            return dict(sorted(blocks.items()))
    return {Columns(units, 0, units): output}


def _is_sum_of(value: Value, outputs: Collection[Value]) -> bool:
    while value not in outputs and value.producer and value.made_by in REARRANGEMENTS:
        value = value.producer.inputs[0]
    return value in outputs


def _columns(view: View, units: int) -> Columns:
    """Which units a slice of the output holds. Their index is the position modulo `units`."""
    held = np.array([view.offset % units])
    for size, stride in view.factors:
        if stride % units:
            held = np.unique((held[:, None] + np.arange(min(size, units)) * stride) % units)
    (breaks,) = np.nonzero(np.diff(held) > 1)
    run = int(breaks[0]) + 1 if breaks.size else len(held)
    start, period = int(held[0]), int(held[run] - held[0]) if breaks.size else units
    expected = (np.arange(0, units, period)[:, None] + np.arange(start, start + run)).ravel()
    if units % period or not np.array_equal(held, expected):
        raise NotAView
    return Columns(period, start, start + run)


def _is_rotated(piece: Value, flow: Flow) -> bool:
    """Rotary embeddings halve a query or key too, and multiply the halves by sines."""
    while (op := piece.only_consumer) and op.name in REARRANGEMENTS:
        piece = op.output
    products = [op for op in piece.consumers if op.name == "mul"]
    tables = (x for op in products for x in op.inputs if not flow.regions.is_number(x))
    return len(products) > 1 and all(
        x in flow.gates or x not in flow.signals for x in tables if x is not piece
    )
