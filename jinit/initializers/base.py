"""The protocol that every initializer follows."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, NamedTuple, ParamSpec, Self, TypeAlias, TypeVar

import jax
import numpy as np
from jax import Array, numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jinit.common import arguments
from jinit.common.arrays import numpy_for
from jinit.common.types import Argument, Leaf, Scale
from jinit.initializers.placement import draw_sharded

Shape: TypeAlias = tuple[int, ...]

_P = ParamSpec("_P")
_I = TypeVar("_I", bound="Initializer")


class Moments(NamedTuple):
    """What is known about all entries of a weight together, before it is drawn."""

    mean: Scale
    variance: Scale
    low: Scale = -math.inf
    high: Scale = math.inf
    kurtosis: Scale = 3.0
    """An upper bound. It sets the standard error of a measured variance."""

    def affine(self, scale: Scale, shift: Scale = 0.0) -> "Moments":
        """The moments of `shift + scale * w`, for a scale that is not negative."""
        xp = numpy_for(scale, shift, *self)
        scale, shift = xp.broadcast_arrays(scale, shift)
        means = shift + scale * self.mean
        square = xp.mean(scale**2)
        spread = xp.mean(scale**4) / xp.where(square > 0, square**2, 1)
        # An infinite bound times a scale of zero would be NaN.
        low = shift + scale * xp.where(scale > 0, self.low, 0)
        high = shift + scale * xp.where(scale > 0, self.high, 0)
        return Moments(
            mean=xp.mean(means),
            variance=square * self.variance + xp.var(means),
            low=xp.min(low),
            high=xp.max(high),
            kurtosis=self.kurtosis * xp.maximum(spread, 1),
        )

    def diluted(self, share: Scale) -> "Moments":
        """The moments if only this share of the entries is kept, and the rest are zero."""
        mean = share * self.mean
        return Moments(
            mean=mean,
            variance=share * (self.variance + self.mean**2) - mean**2,
            low=min(self.low, 0),
            high=max(self.high, 0),
            kurtosis=self.kurtosis / max(share, 1e-30),
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Initializer(abc.ABC):
    """A pure function `(key, shape, dtype=None, out_sharding=None) -> Array`, as a frozen value.

    It compares, hashes, pickles, and prints as the call that made it.

    >>> init = jinit.he_normal(mode="fan_out")
    >>> init
    he_normal(mode='fan_out')
    >>> init(jax.random.key(0), (4, 8)).shape, round(init.variance((4, 8)), 6)
    ((4, 8), 0.25)
    """

    _: dataclasses.KW_ONLY
    dtype: DTypeLike | None = None
    spelling: str = dataclasses.field(default="", compare=False)
    is_in_blocks: bool = dataclasses.field(default=False, compare=False)

    is_random: ClassVar[bool] = True
    allows_integers: ClassVar[bool] = False

    @abc.abstractmethod
    def draw(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        """Make the weights, from checked arguments and a shape that is not empty."""

    @abc.abstractmethod
    def moments(self, shape: Shape) -> Moments:
        """The mean, variance and bounds of real weights of this shape."""

    def __call__(
        self,
        key: Array,
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        out_sharding: NamedSharding | PartitionSpec | None = None,
    ) -> Array:
        shape = arguments.as_shape(shape)
        dtype = self.dtype if dtype is None else dtype
        dtype = arguments.as_dtype(dtype, self.allows_integers)
        if self.is_random:
            key = arguments.as_key(key)
        if out_sharding is not None:
            key = key if self.is_random else jnp.zeros(())
            return draw_sharded(self, key, shape, dtype, out_sharding, cache=not self._is_traced())
        return jnp.zeros(shape, dtype) if 0 in shape else self.draw(key, shape, dtype)

    def variance(self, shape: Sequence[int]) -> Scale:
        """The expected `|w - mean|²` over all entries of a weight of this shape."""
        shape = arguments.as_shape(shape)
        variance = 0.0 if 0 in shape else self.moments(shape).variance
        return variance if isinstance(variance, jax.core.Tracer) else float(variance)

    def for_layer(self, fan_in: float, fan_out: float, groups: int) -> Self:
        """This initializer for a `(slices, *window, in, out)` kernel with these true fans."""
        return self

    def rearranged(self, arrange: Callable[[Leaf], Array]) -> Self:
        """This initializer, with `arrange` applied to any mask that is laid out like the leaf."""
        return self

    def in_blocks(self) -> Self:
        """The same weights, from one compiled block whatever their shape.

        For a whole model, compiling for each small shape costs more than the wasted entries do.
        """
        if not self.is_random:
            return self
        wrapped: dict[str, Argument] = {
            name: value.in_blocks()
            for name, value in vars(self).items()
            if isinstance(value, Initializer) and not name.startswith("_")
        }
        return dataclasses.replace(self, is_in_blocks=True, **wrapped)

    @property
    def needs_layout(self) -> bool:
        """Whether it matters how the axes are arranged, even if the fans are known."""
        return False

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", np.dtype(self.dtype))
            arguments.check_dtype(np.dtype(self.dtype), self.allows_integers)

    def __getstate__(self) -> dict[str, Argument]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        return self.spelling or f"{type(self).__name__}{tuple(self._values())}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Initializer) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def _values(self) -> list[Argument]:
        return [getattr(self, field.name) for field in dataclasses.fields(self) if field.compare]

    @functools.cached_property
    def _identity(self) -> Hashable:
        return type(self), *map(_hashable, self._values())

    def _is_traced(self) -> bool:
        for value in self._values():
            if isinstance(value, jax.core.Tracer):
                return True
            if isinstance(value, Initializer) and value._is_traced():
                return True
        return False


def factory(make: Callable[_P, _I]) -> Callable[_P, _I]:
    """Mark a public constructor: its result prints as the call, and a forgotten call is caught."""

    @functools.wraps(make)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _I:
        if len(args) > 1 and arguments.is_key(args[0]):
            name = make.__name__
            raise TypeError(
                f"jinit.{name} makes an initializer and was used as one. Call it first: "
                f"write kernel_init=jinit.{name}(), with any arguments in the parentheses."
            )
        initializer = make(*args, **kwargs)
        object.__setattr__(initializer, "spelling", arguments.spell(make.__name__, args, kwargs))
        return initializer

    return wrapper


def _hashable(value: Argument) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.name, value.tobytes()
    if isinstance(value, np.dtype):
        return value.name  # NumPy holds that float64 equals None.
    return ("traced", id(value)) if isinstance(value, jax.core.Tracer) else value
