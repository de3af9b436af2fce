"""Independent draws whose variance follows the fans: Xavier, He, LeCun and their engine.

Glorot and Bengio 2010, proceedings.mlr.press/v9/glorot10a.html
He et al. 2015, arxiv.org/abs/1502.01852
LeCun et al. 1998, "Efficient BackProp", section 4.6
"""

import dataclasses
from typing import Literal, TypeAlias, TypedDict, Unpack, get_args

from jax.typing import DTypeLike

from jinit.common.arguments import as_scale, check_choice
from jinit.common.types import Scale
from jinit.initializers import distributions, gains
from jinit.initializers.activations import ActivationLike
from jinit.initializers.base import Initializer, Shape, factory
from jinit.initializers.fans import Axes, Kernel, Layout
from jinit.initializers.independent import Independent

Mode: TypeAlias = Literal["fan_in", "fan_out", "fan_avg", "fan_geo_avg"]
Family: TypeAlias = Literal["truncated_normal", "normal", "uniform"]

_FAMILIES = {
    "truncated_normal": (distributions.TwoSigmaNormal, distributions.TWO_SIGMA_STD),
    "normal": (distributions.Normal, 1.0),
    "uniform": (distributions.Uniform, 3**-0.5),
}


class Options(TypedDict, total=False):
    """The keywords that every preset hands on to `variance_scaling`."""

    gain: Scale
    fan_in: float | None
    fan_out: float | None
    groups: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class VarianceScaling(Independent, Kernel):
    scale: Scale
    gain: Scale
    mode: Mode
    family: Family

    def distribution(self, shape: Shape) -> distributions.Distribution:
        family, std = _FAMILIES[self.family]
        return family(self.gain * (self.scale / self.fan(shape)) ** 0.5 / std, 0.0)

    def fan(self, shape: Shape) -> float:
        """The fan that divides the variance."""
        if self.mode in ("fan_in", "fan_out"):
            return self.layout.fan(self.mode, shape)
        return self.combine(self.layout.fan("fan_in", shape), self.layout.fan("fan_out", shape))

    def combine(self, fan_in: Scale, fan_out: Scale) -> Scale:
        """The fan that the mode makes of these two."""
        if self.mode in ("fan_in", "fan_out"):
            return fan_in if self.mode == "fan_in" else fan_out
        return (fan_in + fan_out) / 2 if self.mode == "fan_avg" else (fan_in * fan_out) ** 0.5


@factory
def variance_scaling(
    scale: Scale,
    mode: Mode,
    distribution: Family,
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
    dtype: DTypeLike | None = None,
    *,
    gain: Scale = 1.0,
    fan_in: float | None = None,
    fan_out: float | None = None,
    groups: int = 1,
) -> Initializer:
    """Zero mean and a variance of `gain² * scale / fan`, also after truncation.

    Args:
        scale: The factor on the variance.
        mode: Which fan to use: one of the two, or their arithmetic or geometric mean.
        distribution: A truncated normal is cut off at two of its standard deviations.
        in_axis: The axes that the layer sums over. Axes with no role are a convolution's window.
        out_axis: The axes of the layer's units.
        batch_axis: The axes of a stack of layers. They count in neither fan.
        dtype: Used if the call gives none.
        gain: The factor on the standard deviation.
        fan_in: Replaces the fan-in that the shape implies.
        fan_out: Replaces the fan-out that the shape implies.
        groups: A convolution's `feature_group_count`. It divides the fan-out.

    >>> depthwise = jinit.variance_scaling(9.0, "fan_out", "normal", groups=32)
    >>> depthwise.variance((3, 3, 1, 32))
    1.0
    """
    check_choice("mode", mode, get_args(Mode))
    check_choice("distribution", distribution, get_args(Family))
    layout = Layout(
        in_axis=in_axis,
        out_axis=out_axis,
        batch_axis=batch_axis,
        groups=groups,
        fan_in=fan_in,
        fan_out=fan_out,
    )
    return VarianceScaling(
        layout=layout,
        scale=as_scale("scale", scale),
        gain=as_scale("gain", gain),
        mode=mode,
        family=distribution,
        dtype=dtype,
    )


def _normal(truncated: bool) -> Family:
    return "truncated_normal" if truncated else "normal"


@factory
def xavier_uniform(
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
    dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Initializer:
    """Uniform, with a variance of 2 / (fan_in + fan_out).

    From Glorot and Bengio 2010. `variance_scaling` describes the other arguments.

    >>> round(jinit.xavier_uniform().variance((30, 10)), 6)
    0.05
    """
    return variance_scaling(
        1.0, "fan_avg", "uniform", in_axis, out_axis, batch_axis, dtype, **options
    )


@factory
def xavier_normal(
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
    dtype: DTypeLike | None = None,
    *,
    truncated: bool = True,
    **options: Unpack[Options],
) -> Initializer:
    """Normal, with a variance of 2 / (fan_in + fan_out).

    From Glorot and Bengio 2010. It is truncated as in JAX, unless `truncated=False`.
    `variance_scaling` describes the other arguments.

    >>> round(jinit.xavier_normal().variance((30, 10)), 6)
    0.05
    """
    return variance_scaling(
        1.0, "fan_avg", _normal(truncated), in_axis, out_axis, batch_axis, dtype, **options
    )


@factory
def he_uniform(
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
    dtype: DTypeLike | None = None,
    *,
    mode: Mode = "fan_in",
    activation: ActivationLike = "relu",
    negative_slope: float | None = None,
    **options: Unpack[Options],
) -> Initializer:
    """Uniform, with a variance of gain(activation)² / fan, which is 2 / fan_in by default.

    From He et al. 2015. `variance_scaling` describes the other arguments.

    >>> round(jinit.he_uniform().variance((40, 10)), 6)
    0.05
    """
    scale = gains.squared_gain(activation, negative_slope)
    return variance_scaling(scale, mode, "uniform", in_axis, out_axis, batch_axis, dtype, **options)


@factory
def he_normal(
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
    dtype: DTypeLike | None = None,
    *,
    mode: Mode = "fan_in",
    activation: ActivationLike = "relu",
    negative_slope: float | None = None,
    truncated: bool = True,
    **options: Unpack[Options],
) -> Initializer:
    """Normal, with a variance of gain(activation)² / fan, which is 2 / fan_in by default.

    From He et al. 2015. It is truncated as in JAX, unless `truncated=False`.
    `variance_scaling` describes the other arguments.

    >>> round(jinit.he_normal().variance((40, 10)), 6)
    0.05
    """
    scale = gains.squared_gain(activation, negative_slope)
    return variance_scaling(
        scale, mode, _normal(truncated), in_axis, out_axis, batch_axis, dtype, **options
    )


@factory
def lecun_uniform(
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
    dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Initializer:
    """Uniform, with a variance of 1 / fan_in.

    From LeCun et al. 1998. `variance_scaling` describes the other arguments.

    >>> round(jinit.lecun_uniform().variance((20, 10)), 6)
    0.05
    """
    return variance_scaling(
        1.0, "fan_in", "uniform", in_axis, out_axis, batch_axis, dtype, **options
    )


@factory
def lecun_normal(
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
    dtype: DTypeLike | None = None,
    *,
    truncated: bool = True,
    **options: Unpack[Options],
) -> Initializer:
    """Normal, with a variance of 1 / fan_in.

    From LeCun et al. 1998. It is truncated as in JAX, unless `truncated=False`.
    `variance_scaling` describes the other arguments.

    >>> round(jinit.lecun_normal().variance((20, 10)), 6)
    0.05
    """
    return variance_scaling(
        1.0, "fan_in", _normal(truncated), in_axis, out_axis, batch_axis, dtype, **options
    )


@factory
def classic_uniform(
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
    dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Initializer:
    """U(±1/√fan_in), with a variance of 1 / (3 fan_in): the default of PyTorch's layers.

    `variance_scaling` describes the arguments.

    >>> round(jinit.classic_uniform(gain=3**0.5).variance((20, 10)), 6)
    0.05
    """
    return variance_scaling(
        1 / 3, "fan_in", "uniform", in_axis, out_axis, batch_axis, dtype, **options
    )


glorot_uniform, glorot_normal = xavier_uniform, xavier_normal
kaiming_uniform, kaiming_normal = he_uniform, he_normal
