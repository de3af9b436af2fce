"""Fused layers: one product whose result is cut into gates, or into query, key and value."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from jinit.graph.primitives import ONLY_MOVES, SUMS, Effect
from jinit.graph.program import Op, Value, constant_factor, origin, unscaled
from jinit.graph.views import NotAView, View
from jinit.structure.parts import Columns
from jinit.structure.patterns.applications import Application, Recognizer
from jinit.structure.patterns.routes import route

_MOST_ROTATION_OPS = 24


class Cut(NamedTuple):
    pieces: dict[Columns, list[Value]]
    """The units of each block, and the values that hold them."""
    factor: float = 1.0
    """By which those values differ from the product."""


def find_cut(application: Application, recognizer: Recognizer, products: Container[Op]) -> Cut:
    """How a layer's result is cut up. An LSTM adds several `products` before it cuts them."""
    value, factor = application.op.output, 1.0
    grouping, layout = application.result_layout()
    whole = Cut({Columns.every(grouping.units): [value]})
    for stop in route(value, layout, recognizer):
        signals = recognizer.signals.among([stop.addend] if stop.addend else [])
        if not all(_is_sum_of(addend, products, recognizer) for addend in signals):
            return whole
        value, layout, factor = stop.op.output, stop.layout, stop.factor
    if not value.consumers or any(op.effect is not Effect.SLICE for op in value.consumers):
        return whole

    try:
        units_of = {}
        for op in value.consumers:
            for piece in op.outputs:
                units_of[piece] = _units_in(layout.output_of(op, piece), grouping.units)
        pieces: dict[Columns, list[Value]] = {}
        for group in _rotated_together(list(units_of), recognizer):
            units = np.unique(np.concatenate([units_of[piece] for piece in group]))
            pieces.setdefault(_as_columns(units, grouping.units), []).extend(group)
    except NotAView:
        return whole
    covered = sum((stop - start) * (grouping.units // period) for period, start, stop in pieces)
    if covered != grouping.units or len(pieces) == 1:
        return whole
    return Cut(pieces=dict(sorted(pieces.items())), factor=factor)


def _is_sum_of(
    value: Value, products: Container[Op], recognizer: Recognizer, depth: int = 4
) -> bool:
    op = unscaled(origin(value, through=ONLY_MOVES - {Effect.SLICE})).producer
    if op is None:
        return False
    if op in products:
        return True
    if op.name not in SUMS or depth == 0:
        return False
    terms = recognizer.signals.among(op.inputs)
    return all(
        term.only_consumer and _is_sum_of(term, products, recognizer, depth - 1) for term in terms
    )


def _units_in(view: View, units: int) -> np.ndarray:
    """Which units a slice of the result holds. Their index is the position modulo `units`."""
    held = np.array([view.offset % units])
    for size, stride in view.spans:
        if stride % units:
            held = np.unique((held[:, None] + np.arange(min(size, units)) * stride) % units)
    return held


def _as_columns(held: np.ndarray, units: int) -> Columns:
    (breaks,) = np.nonzero(np.diff(held) > 1)
    start = int(held[0])
    length, period = len(held), units
    if breaks.size:
        length = int(breaks[0]) + 1
        period = int(held[length]) - start
    expected = np.arange(0, units, period)[:, None] + np.arange(start, start + length)
    if units % period or not np.array_equal(held, expected.ravel()):
        raise NotAView
    return Columns(period=period, start=start, stop=start + length)


def _rotated_together(pieces: list[Value], recognizer: Recognizer) -> list[list[Value]]:
    """Rotary embeddings (arxiv.org/abs/2104.09864) cut a query up too, but join it again."""
    reached = {piece: _reach(piece, recognizer) for piece in pieces}
    joins = [op for ops in reached.values() for op, is_rotated in ops.items() if is_rotated]
    group_of = {piece: [piece] for piece in pieces}
    for join in dict.fromkeys(joins):
        members = [piece for piece in pieces if join in reached[piece]]
        group = list(dict.fromkeys(other for piece in members for other in group_of[piece]))
        group_of |= dict.fromkeys(group, group)
    return list({id(group): group for group in group_of.values()}.values())


def _reach(piece: Value, recognizer: Recognizer) -> dict[Op, bool]:
    """The joins that a piece gets to without any layer, and whether a table multiplied it."""
    joins: dict[Op, bool] = {}
    pending = [(piece, False)]
    for value, is_rotated in pending:
        if len(pending) > _MOST_ROTATION_OPS:
            break
        for op in value.consumers:
            if op.effect is Effect.JOIN or op.name in SUMS:
                joins[op] = joins.get(op, False) or is_rotated
            elif op.name == "mul" and constant_factor(op, value) is None:
                if op.other(value) not in recognizer.signals.learned:
                    pending.append((op.output, True))
                continue
            elif op.effect not in ONLY_MOVES and constant_factor(op, value) is None:
                continue
            if op.name != "concatenate" or not is_rotated:
                pending += [(output, is_rotated) for output in op.outputs]
    return joins
