"""chex assertions about weights, for your own tests. Tolerances come from the standard error."""

import math

import chex
import numpy as np
from jax import numpy as jnp
from jax.typing import ArrayLike

from jinit.common.types import Argument, PyTree
from jinit.diagnosis.diagnose import diagnose
from jinit.diagnosis.report import Report
from jinit.initializers.base import Initializer
from jinit.structure.network import Network

_SIGMAS = 5.0  # Right weights fail about once in two million checks.


def assert_mean(
    weights: ArrayLike,
    mean: complex = 0.0,
    *,
    variance: float | None = None,
    sigmas: float = _SIGMAS,
) -> None:
    """Check the mean to within `sigmas` standard errors, of `variance` or else of the sample's.

    >>> jinit.testing.assert_mean(jinit.normal(mean=1.0)(jax.random.key(0), (64, 64)), 1.0)
    """
    values = _values(weights)
    variance = values.var() if variance is None else variance
    tolerance = sigmas * math.sqrt(variance / values.size) + _rounding(weights, abs(mean))
    _assert_close("mean", values.mean(), mean, tolerance)


def assert_variance(
    weights: ArrayLike, variance: float, *, kurtosis: float = 3.0, sigmas: float = _SIGMAS
) -> None:
    """Check the variance to within `sigmas` standard errors. The default kurtosis is a normal's.

    >>> jinit.testing.assert_variance(jinit.he_normal()(jax.random.key(0), (64, 64)), 2 / 64)
    """
    values = _values(weights)
    if values.size < 2:
        raise ValueError("A variance needs at least two weights.")
    # The kurtosis is not measured, because one wild weight would then excuse itself.
    error = math.sqrt((kurtosis - 1) / values.size + 2 / values.size / (values.size - 1))
    # A sample variance is skewed, but its cube root is nearly normal (Wilson and Hilferty).
    centre, reach = 1 - (error / 3) ** 2, sigmas * error / 3
    low, high = (variance * (centre + side * reach) ** 3 for side in (-1, 1))
    rounding = _rounding(weights, math.sqrt(variance) + abs(values.mean())) ** 2
    measured = values.var(ddof=1)
    tolerance = high - variance if measured > variance else variance - low
    if measured == 0 < variance - rounding:
        tolerance = 0.0  # No sample is small enough to excuse constant weights.
    _assert_close("variance", measured, variance, tolerance + rounding)


def assert_bounds(weights: ArrayLike, low: float, high: float) -> None:
    """Check that real weights lie from `low` to `high`, up to the rounding of their dtype.

    >>> jinit.testing.assert_bounds(jinit.uniform(2.0)(jax.random.key(0), (64,)), 0, 2)
    """
    values = _values(weights)
    if np.iscomplexobj(values):
        raise ValueError("Complex weights have no bounds. Check abs(weights) instead.")
    for name, value in (("minimum", values.min()), ("maximum", values.max())):
        nearest = min(max(value, low), high)
        _assert_close(name, value, nearest, 2 * _rounding(weights, abs(nearest)))


def assert_initialized(
    weights: ArrayLike, initializer: Initializer, *, sigmas: float = _SIGMAS
) -> None:
    """Check that weights have the mean, variance and bounds that `initializer` gives their shape.

    >>> weights = jax.nn.initializers.he_normal()(jax.random.key(0), (64, 64))
    >>> jinit.testing.assert_initialized(weights, jinit.he_normal())
    """
    mean, variance, low, high, kurtosis = initializer.moments(np.shape(weights))
    if np.size(weights) > 1:
        assert_variance(weights, variance, kurtosis=kurtosis, sigmas=sigmas)
    assert_mean(weights, mean, variance=variance, sigmas=sigmas)
    if not np.iscomplexobj(weights):
        assert_bounds(weights, low, high)


def assert_healthy(
    net: Network | Report, params: PyTree = None, *inputs: PyTree, **options: Argument
) -> None:
    """Check that `diagnose` finds no error. It takes the same arguments, or a report.

    >>> x = jnp.eye(4)
    >>> net = jinit.trace(nn.Dense(2), x)
    >>> jinit.testing.assert_healthy(net, jinit.init(jax.random.key(0), net), x)
    """
    report = net if isinstance(net, Report) else diagnose(net, params, *inputs, **options)
    errors = [str(finding) for finding in report.findings if finding.severity == "error"]
    chex.assert_equal(
        len(errors), 0, custom_message="\n".join(errors), include_default_message=False
    )


def _values(weights: ArrayLike) -> np.ndarray:
    values = np.asarray(weights).astype(complex if np.iscomplexobj(weights) else float)
    if values.size == 0:
        raise ValueError("The weights are empty, so there is nothing to check.")
    chex.assert_equal(
        int(np.sum(~np.isfinite(values))), 0, custom_message="Some weights are not finite"
    )
    return values


def _rounding(weights: ArrayLike, magnitude: float) -> float:
    """The most that storing a number of this size in the weights' dtype can change it."""
    dtype = np.asarray(weights).dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    info = jnp.finfo(dtype)
    arithmetic = 4 if info.bits >= 32 else 0.5  # Narrow weights are rounded only once.
    return max(arithmetic * float(info.eps) * magnitude, float(info.smallest_subnormal) / 2)


def _assert_close(name: str, measured: complex, expected: complex, tolerance: float) -> None:
    message = f"The weights' {name} is {measured:.6g}, not {expected:.6g} ± {tolerance:.2g}"
    chex.assert_scalar_in(
        float(abs(measured - expected)),
        0.0,
        float(tolerance),
        custom_message=message,
        include_default_message=False,
    )
