"""Independent draws at a scale that the user gives."""

import abc
import dataclasses

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jinit.common.arguments import as_real, as_scale, check_broadcasts, check_order
from jinit.common.types import Scale
from jinit.initializers import distributions
from jinit.initializers.base import Initializer, Moments, Shape, factory
from jinit.initializers.distributions import Distribution
from jinit.initializers.precision import check_fits
from jinit.initializers.sampling import sample

_TAIL_START = 3.0  # Beyond this, erf is too close to 1 to resolve the interval in float32.
_TAIL_END = 12.0  # Beyond this, the interval's probability underflows in float32.


class Independent(Initializer):
    """An initializer whose weights are independent draws from one distribution."""

    @abc.abstractmethod
    def distribution(self, shape: Shape) -> Distribution:
        """The distribution of each weight."""

    def draw(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        distribution = self.distribution(shape)
        check_broadcasts("The scale", distribution.scale, shape)
        check_broadcasts("The mean", distribution.shift, shape)
        check_fits(distribution.scale, dtype, self)
        return sample(distribution, key, shape, dtype, in_blocks=self.is_in_blocks)

    def moments(self, shape: Shape) -> Moments:
        return self.distribution(shape).moments()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RandomUniform(Independent):
    low: Scale
    high: Scale

    def distribution(self, shape: Shape) -> Distribution:
        return distributions.Uniform((self.high - self.low) / 2, (self.high + self.low) / 2)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RandomNormal(Independent):
    stddev: Scale
    mean: Scale

    def distribution(self, shape: Shape) -> Distribution:
        return distributions.Normal(self.stddev, self.mean)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RandomTruncatedNormal(RandomNormal):
    lower: Scale
    upper: Scale

    def distribution(self, shape: Shape) -> Distribution:
        lower, upper = self.lower, self.upper
        tail = 0
        if isinstance(lower, float) and isinstance(upper, float):
            if (lower, upper) == (-2, 2):
                return distributions.TwoSigmaNormal(self.stddev, self.mean)
            if lower >= _TAIL_START:
                tail = 1
            elif upper <= -_TAIL_START:
                tail = -1
        return distributions.TruncatedNormal(self.stddev, self.mean, lower, upper, tail)


@factory
def uniform(
    scale: Scale | None = None,
    dtype: DTypeLike | None = None,
    *,
    minval: Scale | None = None,
    maxval: Scale | None = None,
) -> Initializer:
    """U[0, `scale`), as in JAX (the default scale is 0.01), or U[`minval`, `maxval`).

    >>> round(jinit.uniform(minval=-3, maxval=3).variance((8, 8)), 6)
    3.0
    """
    if minval is None and maxval is None:
        return RandomUniform(0.0, as_scale("scale", 0.01 if scale is None else scale), dtype=dtype)
    if scale is not None or minval is None or maxval is None:
        raise ValueError("Give either scale, for U[0, scale), or both minval and maxval.")
    low, high = as_real("minval", minval), as_real("maxval", maxval)
    check_order(minval=low, maxval=high)
    return RandomUniform(low, high, dtype=dtype)


@factory
def normal(stddev: Scale = 0.01, dtype: DTypeLike | None = None, *, mean: Scale = 0) -> Initializer:
    """N(`mean`, `stddev`²).

    >>> jinit.normal(0.5).variance((8, 8))
    0.25
    """
    return RandomNormal(as_scale("stddev", stddev), as_real("mean", mean), dtype=dtype)


@factory
def truncated_normal(
    stddev: Scale = 0.01,
    dtype: DTypeLike | None = None,
    lower: Scale = -2.0,
    upper: Scale = 2.0,
    *,
    mean: Scale = 0,
) -> Initializer:
    """`mean + stddev * z`, for a unit normal z that is kept between `lower` and `upper`.

    As in JAX, the bounds are in units of `stddev`, and `stddev` is that before truncation.

    >>> round(jinit.truncated_normal(1.0).variance((8, 8)), 4)
    0.7737
    """
    lower, upper = as_real("lower", lower, infinite=True), as_real("upper", upper, infinite=True)
    check_order(lower=lower, upper=upper)
    known = [bound for bound in (lower, -upper) if not isinstance(bound, jax.core.Tracer)]
    if any(np.any(bound > _TAIL_END) for bound in known):
        raise ValueError(
            f"lower={lower} and upper={upper} keep only values beyond {_TAIL_END:g} standard "
            "deviations. The bounds are in units of stddev, measured from the mean."
        )
    stddev, mean = as_scale("stddev", stddev), as_real("mean", mean)
    return RandomTruncatedNormal(stddev=stddev, mean=mean, lower=lower, upper=upper, dtype=dtype)
