"""How the weight that a layer applies follows from what is stored.

    applied = offset + factor × gain × function(normalized(stored))

Most weights have the plain form, in which each of these changes nothing. Gemma's norms have an
offset of 1. Weight norm (Salimans and Kingma 2016, arxiv.org/abs/1602.07868) has a normalization
and a gain, and spectral norm (Miyato et al. 2018, arxiv.org/abs/1802.05957) only the former.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from jax import Array, numpy as jnp

from jinit.common.types import Scale
from jinit.initializers.activations import values_of
from jinit.structure.parts import Leaves, Part

Normalization: TypeAlias = Literal["rms", "spectral", "other"]

_SEARCHED = np.linspace(-32, 32, 2**14 + 1)


class Gain(NamedTuple):
    """A smaller leaf that multiplies a weight."""

    part: Part
    direction: Part
    """All of that weight, arranged so that `part` broadcasts to it."""
    form: "Form"
    """Its own, as in `1 + g` or `exp(g)`."""

    def read(self, leaves: Leaves) -> Array:
        """The numbers by which it multiplies."""
        return self.form.applied(self.part, leaves)

    def write(self, leaves: Leaves, applied: Array) -> Array:
        """Its leaf, such that it multiplies by these numbers."""
        stored = self.form.without_factor_and_offset(applied)
        if self.form.function:
            values = values_of(self.form.function, _SEARCHED)
            stored = jnp.interp(stored, values, _SEARCHED, right="extrapolate")
        return self.part.write(leaves, stored)


@dataclasses.dataclass(frozen=True)
class Form:
    factor: float = 1.0
    offset: float = 0.0
    function: Callable[[Array], Array] | None = None
    normalization: Normalization | None = None
    gain: Gain | None = None
    has_kept_gain: bool = False
    """Whether a learned factor that cannot be set multiplies it too, as `sigmoid(g)` does."""
    mask_rms: float | None = None
    """Of a constant array that multiplies the weight. It is 1 if tracing cannot see the array."""
    is_quantized: bool = False
    is_opaque: bool = False
    """Whether it is computed in a way that none of the above describes."""

    @property
    def is_affine(self) -> bool:
        return not (self.function or self.normalization or self.is_opaque)

    @property
    def can_be_gain(self) -> bool:
        """Whether it can take any positive size, as `1 + g`, `exp(g)` and `softplus(g)` can."""
        if self.function is None or self.normalization or self.is_opaque:
            return self.is_affine
        with np.errstate(all="ignore"):
            values = values_of(self.function, _SEARCHED)
        return bool(np.all(np.diff(values) >= 0) and values[0] < 1e-4 and values[-1] > 10)

    @property
    def obstacle(self) -> str | None:
        """Why its scale cannot be set, if it cannot."""
        if self.is_opaque or (self.offset and (self.gain or self.normalization)):
            return "is combined with other values before it is used"
        if self.function:
            return "goes through a nonlinear function before it is used"
        if self.normalization and (self.gain is None or self.normalization == "other"):
            return "is normalized, so the model fixes its scale"
        if self._has_positive_size and self.factor < 0:
            return "is normalized, and its gain cannot undo the model's negative factor"
        return None

    @property
    def can_be_zero(self) -> bool:
        if self.function and not self.is_opaque:
            return self.stored_for(0.0) is not None
        return self.obstacle is None and not self._has_positive_size

    @property
    def _has_positive_size(self) -> bool:
        return bool(self.normalization and self.gain and self.gain.form.function)

    def times(self, factor: float) -> "Form":
        return dataclasses.replace(self, factor=self.factor * factor, offset=self.offset * factor)

    def without_factor_and_offset(self, applied: Scale) -> Scale:
        return (applied - self.offset) / self.factor + 0.0  # Adding 0 turns -0.0 into 0.0.

    def stored_for(self, applied: float) -> float | None:
        """The stored number for which the layer applies this one, if there is any."""
        wanted = self.without_factor_and_offset(applied)
        if self.function is None:
            return wanted
        with np.errstate(all="ignore"):
            errors = values_of(self.function, _SEARCHED) - wanted
        before, after = errors[:-1], errors[1:]
        (crossings,) = np.nonzero((before * after <= 0) & (before != after))
        if not crossings.size:
            return None
        nearest = crossings[np.abs(_SEARCHED[crossings]).argmin()]
        share = before[nearest] / (before[nearest] - after[nearest])
        stored = float(_SEARCHED[nearest] + share * (_SEARCHED[1] - _SEARCHED[0]))
        return stored if abs(stored) < _SEARCHED[-1] / 4 else None  # Or it only saturates there.

    def sizes(self, direction: Array) -> Array:
        """What the normalization divides by, in the shape of the gain."""
        shape = self.gain.part.view.shape if self.gain else direction.shape[:1]
        shape += (1,) * (direction.ndim - len(shape))
        direction = direction.astype(jnp.promote_types(direction.dtype, jnp.float32))
        if self.normalization == "spectral":
            matrices = direction.reshape(len(direction), -1, direction.shape[-1])
            largest = jnp.linalg.norm(matrices, ord=2, axis=(1, 2))
            return jnp.broadcast_to(largest.reshape(-1, *[1] * (direction.ndim - 1)), shape)
        axes = [axis for axis, size in enumerate(shape) if size == 1]
        return jnp.sqrt(jnp.mean(jnp.abs(direction) ** 2, axes, keepdims=True))

    def applied(self, part: Part, leaves: Leaves) -> Array:
        """The entries that the layer applies, in the part's shape. Masks and rounding aside."""
        if self == PLAIN:
            return part.read(leaves)
        whole = self.gain.direction if self.gain else part
        entries = whole.read(leaves)
        if self.normalization in ("rms", "spectral"):
            sizes = self.sizes(entries)
            entries = entries / jnp.where(sizes > 0, sizes, 1)
        if self.function:
            entries = self.function(entries)
        if self.gain:
            entries = entries * self.gain.read(leaves)
        entries = self.offset + self.factor * entries
        return part.read({part.leaf: whole.write(leaves, entries)})


PLAIN = Form()
OPAQUE = Form(is_opaque=True)
