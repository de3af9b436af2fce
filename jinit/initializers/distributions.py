"""Distributions of one weight, as maps from U[0, 1). Each is a pytree, so scales can be traced."""

import abc
import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax, numpy as jnp
from jax.scipy import special

from jinit.common.arrays import numpy_for
from jinit.common.types import Scale
from jinit.initializers.base import Moments

TWO_SIGMA_STD = 0.8796256610342398
"""The standard deviation of a unit normal that is cut off at ±2."""

# Minimax fits of √2 erfinv(u) / u: numerator and denominator, highest power first.
# In -log2(1 - u²), for every float32 u. The error is 4e-8.
_WHOLE_FIT = (
    (5.372589440e-6, 2.156532020e-4, 3.724042838e-3, 4.106294775e-2, 0.3032232824, 1.253314431),
    (1.988491291e-7, 4.124803410e-5, 6.553475184e-4, 1.552544281e-2, 6.047323263e-2, 1.0),
)
# In 1 - u², within two standard deviations, where no logarithm is needed. The error is 6e-7.
_CENTRAL_FIT = (
    (-8.331781994, 144.932377653, 368.827176378, 98.702566843, 3.052560779),
    (192.664080364, 245.736516192, 45.063669604, 1.0),
)


@dataclasses.dataclass(frozen=True)
class Distribution(abc.ABC):
    """`shift + scale * z`, where a subclass says what z is."""

    scale: Scale
    shift: Scale

    @abc.abstractmethod
    def standard(self, unit: Array) -> Array:
        """z, from a draw of U[0, 1)."""

    @abc.abstractmethod
    def standard_moments(self) -> Moments:
        """The moments of z."""

    def standard_complex(self, first: Array, second: Array) -> Array:
        """A complex z with the real one's mean and variance, from two draws of U[0, 1)."""
        mean = self.standard_moments().mean
        real, imaginary = self.standard(first) - mean, self.standard(second) - mean
        return lax.complex(mean + real * 0.5**0.5, imaginary * 0.5**0.5)

    def transform(self, *units: Array) -> Array:
        """Real weights from one draw of U[0, 1), or complex weights from two."""
        z = self.standard(*units) if len(units) == 1 else self.standard_complex(*units)
        scale = jnp.asarray(self.scale, z.dtype)
        shift = jnp.asarray(self.shift, z.dtype)
        return z * jnp.broadcast_to(scale, z.shape) + jnp.broadcast_to(shift, z.shape)

    def moments(self) -> Moments:
        """The moments of all weights together."""
        return self.standard_moments().affine(self.scale, self.shift)

    # Not `register_dataclass`: it makes classes with like fields compare equal, so that a rare
    # collision in jit's cache would run one distribution's program for another.
    def tree_flatten(self) -> tuple[Sequence[Scale], tuple[object, ...]]:
        return (self.scale, self.shift), (type(self),)

    @classmethod
    def tree_unflatten(cls, aux: tuple[object, ...], arrays: Sequence[Scale]) -> "Distribution":
        return cls(*arrays, *aux[1:])


@jax.tree_util.register_pytree_node_class
class Uniform(Distribution):
    """z is uniform on [-1, 1), or on a disc."""

    def standard(self, unit: Array) -> Array:
        return unit * 2 - 1

    def standard_complex(self, first: Array, second: Array) -> Array:
        return _polar(jnp.sqrt(first * (2 / 3)), second)

    def standard_moments(self) -> Moments:
        return Moments(0.0, 1 / 3, -1.0, 1.0, kurtosis=1.8)


@jax.tree_util.register_pytree_node_class
class Normal(Distribution):
    """z is a unit normal."""

    def standard(self, unit: Array) -> Array:
        u = unit * 2 + np.nextafter(unit.dtype.type(-1), unit.dtype.type(0))
        return _normal_quantile(u)

    def standard_moments(self) -> Moments:
        return Moments(0.0, 1.0)


@jax.tree_util.register_pytree_node_class
class TwoSigmaNormal(Distribution):
    """z is a unit normal cut off at ±2: the usual case, and the cheapest."""

    def standard(self, unit: Array) -> Array:
        edge = math.erf(2**0.5)
        u = unit * (2 * edge) - edge
        central = u.dtype == np.float32
        z = u * _rational(_CENTRAL_FIT, 1 - u * u) if central else _normal_quantile(u)
        inside = np.nextafter(u.dtype.type(2), u.dtype.type(0))
        return lax.clamp(-inside, z, inside)

    def standard_complex(self, first: Array, second: Array) -> Array:
        kept = -math.expm1(-4)
        variance = 1 - 4 * math.exp(-4) / kept
        return _polar(jnp.sqrt(jnp.log1p(first * -kept) * -(TWO_SIGMA_STD**2 / variance)), second)

    def standard_moments(self) -> Moments:
        return Moments(0.0, TWO_SIGMA_STD**2, -2.0, 2.0, kurtosis=2.37)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class TruncatedNormal(Distribution):
    """z is a unit normal cut off at `lower` and `upper`."""

    lower: Scale
    upper: Scale
    tail: int
    """+1 or -1 if the interval lies far out on that side, where erf rounds to ±1; else 0."""

    def tree_flatten(self) -> tuple[Sequence[Scale], tuple[object, ...]]:
        return (self.scale, self.shift, self.lower, self.upper), (type(self), self.tail)

    def standard(self, unit: Array) -> Array:
        lower, upper = _as_bound(self.lower, unit), _as_bound(self.upper, unit)
        if self.tail:
            a, b = special.ndtr(-self.tail * lower), special.ndtr(-self.tail * upper)
            inner = jnp.maximum(unit, jnp.finfo(unit.dtype).epsneg)
            z = -self.tail * special.ndtri(a * (1 - inner) + b * inner)
        else:
            a, b = lax.erf(lower / 2**0.5), lax.erf(upper / 2**0.5)
            inside = np.nextafter(unit.dtype.type(1), unit.dtype.type(0))
            z = _normal_quantile(lax.clamp(-inside, unit * (b - a) + a, inside))
        lower, upper = lax.stop_gradient((lower, upper))
        return jnp.clip(z, jnp.nextafter(lower, upper), jnp.nextafter(upper, lower))

    def standard_moments(self) -> Moments:
        # Quadrature, because the closed form cancels in narrow intervals and in the tails.
        xp = numpy_for(self.lower, self.upper)
        nodes, weights = np.polynomial.legendre.leggauss(96)
        lower, upper = xp.broadcast_arrays(self.lower, self.upper)
        a, b = xp.clip(lower, -16, 16)[..., None], xp.clip(upper, -16, 16)[..., None]
        z = (a + b) / 2 + (b - a) / 2 * nodes.reshape((1,) * (a.ndim - 1) + (-1,))
        density = xp.exp(-z * z / 2) * xp.broadcast_to(weights, z.shape)
        density = density / density.sum(-1, keepdims=True) / (z.size / len(nodes))
        mean = (density * z).sum()
        variance, fourth = ((density * (z - mean) ** power).sum() for power in (2, 4))
        return Moments(mean, variance, xp.min(self.lower), xp.max(self.upper), fourth / variance**2)


def _as_bound(bound: Scale, like: Array) -> Array:
    array = jnp.asarray(bound, like.dtype)
    return jnp.broadcast_to(array, like.shape) if array.ndim else array


def _normal_quantile(u: Array) -> Array:
    """The z for which a unit normal lies within ±z with probability u."""
    if u.dtype == np.float32:
        return u * _rational(_WHOLE_FIT, lax.log(1 - u * u) * (-1 / math.log(2)))
    return lax.erf_inv(u) * 2**0.5


def _rational(fit: tuple[Sequence[float], Sequence[float]], x: Array) -> Array:
    def polynomial(coefficients: Sequence[float]) -> Scale:
        total: Scale = np.float32(coefficients[0])
        for coefficient in coefficients[1:]:
            total = lax.add(lax.mul(total, x), np.float32(coefficient))
        return total

    return lax.div(*map(polynomial, fit))


def _polar(radius: Array, turns: Array) -> Array:
    angle = turns * (2 * math.pi)
    return lax.complex(radius * jnp.cos(angle), radius * jnp.sin(angle))
