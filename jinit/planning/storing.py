"""What to store in the leaves, so that a layer applies the weight that a recipe asked for."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jinit.common.rounding import significant
from jinit.initializers.base import Initializer, Moments, Shape
from jinit.initializers.constants import Constant, constant, ones
from jinit.initializers.rescaled import rescaled
from jinit.recipes.base import Opinion
from jinit.structure.layer import Layer
from jinit.structure.parts import Part
from jinit.structure.weights.forms import PLAIN, Form


class Stored(NamedTuple):
    part: Part
    initializer: Initializer | None
    reason: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SizeOf(Initializer):
    """Stands in a plan for a gain, which `gains.py` sets once its weight has been drawn."""

    form: Form

    is_random = False

    def draw(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        return ones(key, shape, dtype)

    def moments(self, shape: Shape) -> Moments:
        raise TypeError(f"This gain is {self!r}, so it has no variance of its own.")


def to_store(opinion: Opinion) -> Iterator[Stored]:
    """Nothing, if the layer cannot be made to apply that weight."""
    layer, initializer = opinion.layer, opinion.initializer
    if layer is None or initializer is None or opinion.target == "leaf":
        yield Stored(opinion.part, initializer, opinion.reason)
    elif opinion.target == "bias":
        yield Stored(
            opinion.part, _undo(Form(factor=layer.bias_factor), initializer), opinion.reason
        )
    else:
        yield from _for_weight(layer, initializer, opinion.reason)


def _for_weight(layer: Layer, initializer: Initializer, reason: str) -> Iterator[Stored]:
    form, part = layer.form, layer.kernel_part
    if form.has_kept_gain:
        reason += "; a learned factor beside it keeps the model's start"
    if not form.can_be_zero and _only_value(initializer, part.view.shape) == 0:
        raise ValueError(
            f"The recipe wants {layer.path} to act as zero ({reason}), but it "
            f"{form.obstacle or 'is normalized, and its gain is never zero'}. "
            f"Put recipes.rule(..., path={layer.path!r}) first, to say what to store in it."
        )

    if form.obstacle:
        yield from _despite_obstacle(layer, initializer, reason)
    elif form.normalization:
        assert form.gain is not None
        yield Stored(part, initializer, reason)
        size = SizeOf(form, spelling=f"the size of {layer.path}")
        yield Stored(form.gain.part, size, "so that the layer applies the weight that was drawn")
    else:
        if layer.is_kernel and form.mask_rms:  # The entries that remain keep the signal's size.
            form = form.times(form.mask_rms)
        yield Stored(part, _undo(form, initializer), reason)
        if form.gain:
            unit = form.gain.form.stored_for(1.0)
            assert unit is not None
            yield Stored(
                form.gain.part, constant(significant(unit, digits=6)), "a gain starts at 1"
            )


def _despite_obstacle(layer: Layer, initializer: Initializer, reason: str) -> Iterator[Stored]:
    form, part = layer.form, layer.kernel_part
    number = _only_value(initializer, part.view.shape)
    if form.function and number is not None and not form.is_opaque:
        stored = form.stored_for(number)
        if stored is not None:
            yield Stored(part, constant(significant(stored, digits=6)), reason)
            return
    if form.normalization and not (form.function or form.is_opaque):
        yield Stored(
            part, initializer, f"{reason}; only in direction, as the model fixes its scale"
        )


def _undo(form: Form, initializer: Initializer) -> Initializer:
    if (form.factor, form.offset) == (PLAIN.factor, PLAIN.offset):
        return initializer
    if isinstance(initializer, Constant) and isinstance(initializer.value, float | int):
        return constant(significant(form.without_factor_and_offset(initializer.value), digits=7))
    return rescaled(initializer, 1 / form.factor, shift=-form.offset / form.factor)


def _only_value(initializer: Initializer, shape: Shape) -> float | None:
    """The number that every weight gets, if there is one and it is known now."""
    try:
        moments = initializer.moments(shape)
    except TypeError:  # Another library's initializer.
        return None
    if isinstance(moments.variance, jax.core.Tracer) or moments.variance != 0:
        return None
    return float(moments.mean)
