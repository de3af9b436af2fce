"""The factor by which a quantized weight differs from its leaf.

A quantizer divides by a step size, rounds, and multiplies the step back in (Jacob et al. 2017,
arxiv.org/abs/1712.05877). Its constants can be spread over both steps, so they are hard to tell
from a factor that the model means. Running the formula on a few numbers, with no rounding and no
clipping, cancels the former and leaves the latter.
"""

import dataclasses

import numpy as np

from jinit.common.rounding import significant
from jinit.graph.constants import run_in_numpy
from jinit.graph.primitives import IN_NUMPY, ONLY_MOVES, Effect
from jinit.graph.program import Op, Value, ancestors
from jinit.structure.weights.forms import Form

# Each entry is tried beside each range, to see that the step size cancels.
_ENTRIES = np.array([[0.0, 1.0, 3.0]])
_RANGES = np.array([[1.0], [2.0]])
_ANY_OTHER_ARRAY = np.ones((1, 1))
_IGNORED = ("floor", "ceil", "clamp", "max", "min", "select_n")


def is_rounded(value: Value) -> bool:
    """Whether the op that makes it rounds, or casts to an integer or to 8 bits."""
    op = value.producer
    if op is None:
        return False
    is_narrow = value.is_discrete or value.dtype.itemsize == 1
    return op.name in ("round", "floor") or (op.effect is Effect.COPY and is_narrow)


def quantized(form: Form) -> Form:
    """Forget the division by a step size, which the model undoes later."""
    if form.normalization in ("rms", "spectral"):
        return dataclasses.replace(form, is_quantized=True, offset=0.0)
    return dataclasses.replace(
        form, is_quantized=True, normalization=None, gain=None, has_kept_gain=False
    )


def with_true_factor(form: Form, weight: Value, leaf: Value) -> Form:
    """The form of a quantized weight, once the whole formula is known."""
    since_last_product = ancestors([weight], within=lambda each: each.made_by not in ("mul", "div"))
    if any(map(is_rounded, since_last_product)):  # The step multiplies the layer's result.
        return dataclasses.replace(form, factor=1.0, offset=0.0)
    slope = _slope(weight, leaf)
    if slope is None:
        return dataclasses.replace(form, factor=1.0, offset=0.0, is_opaque=True)
    return dataclasses.replace(form, factor=slope, offset=0.0)


def _slope(weight: Value, leaf: Value) -> float | None:
    """None if the weight is no multiple of the leaf, as its sign is not."""
    known = {leaf: _ENTRIES}
    with np.errstate(all="ignore"):
        for value in sorted(ancestors([weight]) - {leaf}, key=lambda each: each.index):
            if value.number is not None:
                known[value] = np.full((1, 1), value.number)
            elif value.producer:
                operands = [known.get(each, _ANY_OTHER_ARRAY) for each in value.producer.inputs]
                known[value] = _run(value.producer, operands)
        results = known[weight].astype(float)
        slopes = np.diff(results) / np.diff(_ENTRIES)
    if not slopes.size or not np.isfinite(slopes).all():
        return None
    slope = significant(slopes[0, 0], digits=6)
    return slope if slope and np.allclose(slopes, slope, rtol=1e-3, atol=0) else None


def _run(op: Op, operands: list[np.ndarray]) -> np.ndarray:
    if op.effect is Effect.POOL:
        return -_RANGES if op.name == "reduce_min" else _RANGES
    if op.effect in ONLY_MOVES or op.effect is Effect.LOOKUP:
        return operands[0]
    entrywise = [each for each in operands if each.shape[-1] > 1 and each.dtype != bool]
    if len(entrywise) == 1 and (op.name in _IGNORED or op.effect is Effect.JOIN):
        return entrywise[0]
    if op.name in IN_NUMPY and op.name != "select_n":
        return run_in_numpy(op, operands)
    return np.full(_ENTRIES.shape, np.nan) if entrywise else _ANY_OTHER_ARRAY
