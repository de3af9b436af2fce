"""Recognize a value as a statistic of another: its variance, its range, or any summary of it."""

import math
from typing import Literal, NamedTuple, TypeAlias

from jinit.graph.primitives import KEEPS_ENTRIES, ONLY_MOVES, SUMS, Effect
from jinit.graph.program import Op, Value, constant_factor, origin, readers
from jinit.structure.weights.signals import Signals

NormKind: TypeAlias = Literal["batch", "layer"]

_MOST_VALUES = 40  # No statistic takes more ops than this. A search for one stops there.


class Variance(NamedTuple):
    """A multiple of the mean square of `measured`."""

    measured: Value
    multiple: float
    kind: NormKind
    is_stored: bool = False
    """Whether `measured` is itself the variance, kept from earlier batches."""


class _Search(NamedTuple):
    value: Value
    multiple: float = 1.0
    kind: NormKind | None = None
    """None until the search has passed a sum."""
    is_mean: bool = False
    """Whether it has passed a division by a count that tracing does not know."""


def read_variance(value: Value, signals: Signals) -> Variance | None:
    """Search back through means, epsilons and rearrangements for a sum of squares."""
    pending = [_Search(value)]
    for _ in range(_MOST_VALUES):
        if not pending:
            break
        search = pending.pop()
        op = search.value.producer
        if op is None:
            if search.kind is None and search.value in signals.positions:
                return Variance(search.value, multiple=1.0, kind="batch", is_stored=True)
        elif not _is_square(op):
            pending += reversed(_earlier(search, op))
        elif search.kind is not None:
            multiple = 1.0 if search.is_mean else search.multiple
            return Variance(op.inputs[0], multiple=multiple, kind=search.kind)
    return None


def summarizes(summary: Value, value: Value, signals: Signals) -> bool:
    """Whether `summary` is pooled from the value, with no weight, as its mean or maximum is."""
    if summary not in signals:
        return False
    wanted = _unmasked(value)
    pending = [(summary, False)]
    for _ in range(_MOST_VALUES):
        if not pending:
            break
        current, is_pooled = pending.pop()
        if _unmasked(current) is wanted:
            return is_pooled
        op = current.producer
        if op and op.effect is not Effect.CONTRACT and not signals.weights_among(op.inputs):
            is_pooled = is_pooled or op.name.startswith(("reduce_sum", "reduce_max", "reduce_min"))
            operands = reversed(signals.among(op.inputs))
            pending += [
                (operand, is_pooled) for operand in operands if operand.index >= wanted.index
            ]
    return False


def is_range(value: Value, signals: Signals) -> bool:
    """Whether it comes from `max(abs(x))`, as the step size for rounding x does."""
    for _ in range(_MOST_VALUES):
        op = value.producer
        if op is None or not (op.effect in KEEPS_ENTRIES or op.effect is Effect.POINTWISE):
            break
        operands = signals.among(op.inputs)
        if not operands or origin(operands[-1]).size > origin(value).size:
            return False
        value = operands[-1]
    op = value.producer
    return op is not None and op.name == "reduce_max" and origin(op.inputs[0]).made_by == "abs"


def softmax_axis(op: Op) -> int | None:
    """The axis over which the result is summed, if the op is a softmax's exponential."""
    if op.name != "exp":
        return None
    total = _sum_of(op.output) or _sum_in_logsumexp(op.inputs[0])
    return total.params["axes"][-1] if total and total.params["axes"] else None


def _sum_of(value: Value) -> Op | None:
    """The op that adds up its entries, perhaps under a mask."""
    ops = [op for op, _ in readers(value, through={Effect.COPY})]
    for mask in [op for op in ops if op.name == "select_n" and _unmasked(op.output) is value]:
        ops += [op for op, _ in readers(mask.output, through={Effect.COPY})]
    return next((op for op in ops if op.name == "reduce_sum"), None)


def _sum_in_logsumexp(exponent: Value) -> Op | None:
    """For `x - logsumexp(x)`, the op that adds up the exponentials."""
    difference = _unmasked(exponent).producer
    if difference is None or difference.name != "sub":
        return None
    pending = [difference.inputs[1]]
    for _ in range(_MOST_VALUES):
        if not pending:
            break
        op = pending.pop(0).producer
        if op and op.name == "reduce_sum" and _unmasked(op.inputs[0]).made_by == "exp":
            return op
        if op and (op.effect in KEEPS_ENTRIES or op.name in ("add", "log", "abs")):
            pending += op.variables
    return None


def _unmasked(value: Value) -> Value:
    """What the value is a rearrangement of, with some entries perhaps replaced by a number."""
    value = origin(value)
    while value.producer and value.made_by == "select_n":
        cases = [case for case in value.producer.inputs[1:] if case.number is None]
        if len(cases) != 1:
            break
        value = origin(cases[0])
    return value


def _is_square(op: Op) -> bool:
    if op.name == "mul":
        return origin(op.inputs[0]) is origin(op.inputs[1])
    return (
        op.name == "square"
        or (op.name == "integer_pow" and op.params["y"] == 2)
        or (op.name == "pow" and op.inputs[1].number == 2)
    )


def _earlier(search: _Search, op: Op) -> list[_Search]:
    """Where the search goes on, the likeliest first."""
    operands = [operand for operand in op.variables if not operand.is_discrete]
    if not operands:
        return []
    if op.name == "reduce_sum":
        shape, axes = op.inputs[0].shape, op.params["axes"]
        over_examples = search.kind == "batch" or (0 in axes and len(axes) < len(shape))
        multiple = search.multiple * math.prod(shape[axis] for axis in axes)
        kind: NormKind = "batch" if over_examples else "layer"
        return [search._replace(value=operands[0], multiple=multiple, kind=kind)]
    factor = constant_factor(op, operands[0])
    if factor is not None:
        return [search._replace(value=operands[0], multiple=search.multiple * factor)]
    if op.name == "div":
        return [search._replace(value=operands[0], is_mean=True)]
    is_masking = op.name == "mul" and search.kind is not None
    is_passing = op.effect in ONLY_MOVES or op.effect is Effect.LOOKUP or op.name in SUMS
    if is_masking or is_passing or op.name in ("max", "select_n", "stack", "concatenate", "choice"):
        return [search._replace(value=operand) for operand in operands]
    return []
