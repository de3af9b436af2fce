"""What an activation does to a normal signal: its gain and its critical point, by quadrature.

The critical point is that of Schoenholz et al. 2017, arxiv.org/abs/1611.01232.
"""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import numpy as jnp

from jinit.common.arguments import as_scale, check_choice
from jinit.initializers.activations import Activation, ActivationLike, as_activation, values_of

_PYTORCH_GAINS = {
    **dict.fromkeys(["linear", "sigmoid", "conv1d", "conv2d", "conv3d"], 1.0),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], 1.0),
    "tanh": 5 / 3,
    "relu": 2**0.5,
    "selu": 3 / 4,
}


def gain(activation: ActivationLike, negative_slope: float | None = None) -> float:
    """`1 / sqrt(E f(z)²)` for a unit normal z: the factor that restores unit variance after f.

    `activation` is a name or any pointwise function.

    >>> round(jinit.gain("tanh"), 4), round(jinit.gain(lambda x: 2 * jax.nn.relu(x)), 4)
    (1.5925, 0.7071)
    """
    return math.sqrt(squared_gain(activation, negative_slope))


def squared_gain(activation: ActivationLike, negative_slope: float | None = None) -> float:
    """The square of `gain`, which is exactly 2 for relu."""
    f = as_activation(activation, negative_slope)
    if f.slope is not None:
        return 2 / (1 + f.slope**2)
    z, weights = _quadrature()
    mean_square = float(weights @ f(z) ** 2)
    if not 0 < mean_square < math.inf:
        raise ValueError(f"This activation has no gain: E f(z)² is {mean_square} for normal z.")
    return 1 / mean_square


def pytorch_gain(nonlinearity: str, negative_slope: float = 0.01) -> float:
    """The value of `torch.nn.init.calculate_gain`, which is partly convention. For porting.

    >>> jinit.pytorch_gain("selu")
    0.75
    """
    check_choice("nonlinearity", nonlinearity, [*_PYTORCH_GAINS, "leaky_relu"])
    if nonlinearity == "leaky_relu":
        return gain("leaky_relu", negative_slope)
    return _PYTORCH_GAINS[nonlinearity]


class CriticalPoint(NamedTuple):
    """Weights of variance `weight_variance / fan_in`, biases, and the signal that they sustain.

    >>> jinit.critical_point("relu")
    CriticalPoint(weight_variance=2.0, bias_variance=0.0, signal_variance=1.0)
    """

    weight_variance: float
    bias_variance: float
    signal_variance: float


def critical_point(
    activation: ActivationLike,
    bias_variance: float | None = None,
    *,
    negative_slope: float | None = None,
) -> CriticalPoint:
    """The edge of chaos, where depth changes neither the signal nor the gradient.

    It solves `q = sw² E f(√q z)² + sb²` and `sw² E f'(√q z)² = 1` for a q that does not repel the
    signal. With no `bias_variance`, it takes the smallest that works. If there is no solution, a
    `ValueError` says so.

    >>> round(jinit.critical_point("tanh", 0.05).weight_variance, 3)
    1.761
    """
    f = as_activation(activation, negative_slope)
    wanted = None if bias_variance is None else as_scale("bias_variance", bias_variance)
    grid = np.geomspace(1e-4, 400, 64)
    _, biases, growth = np.transpose([_balance(f, q) for q in grid])
    stable = growth <= 1 + 1e-6
    if np.all(np.abs(biases) < 1e-5 * grid) and stable.all():  # Like relu: every q is as good.
        if not wanted:
            return CriticalPoint(squared_gain(f), 0.0, 1.0)
    elif not wanted and stable[grid < 0.01].all() and abs(biases[0]) < grid[0] / 100:
        return CriticalPoint(_balance(f, 1e-24)[0], 0.0, 0.0)  # Like tanh: linear near zero.
    else:
        point = _search(f, grid, fits=stable & (biases >= (wanted or 0)), bias=wanted or 0.0)
        if point:
            tolerance = 1e-5 * point.signal_variance
            if math.isclose(point.bias_variance, wanted or 0, rel_tol=1e-3, abs_tol=tolerance):
                return point._replace(bias_variance=wanted or 0.0)
            if wanted is None:
                return point
    condition = "" if wanted is None else f" with bias_variance={wanted}"
    raise ValueError(
        f"The activation {f} has no critical point{condition}: no weight variance keeps both the "
        "signal and the gradient steady. For a deep plain network, see jinit.mirrored."
    )


def _search(f: Activation, grid: np.ndarray, fits: np.ndarray, bias: float) -> CriticalPoint | None:
    """Bisect for the smallest stable signal that needs at least this bias variance."""
    (hits,) = np.nonzero(fits)
    if not hits.size:
        return None
    low = grid[hits[0] - 1] if hits[0] else 0.0
    high = grid[hits[0]]
    for _ in range(30):
        middle = (low + high) / 2
        _, needed, growth = _balance(f, middle)
        if needed >= bias and growth <= 1 + 1e-6:
            high = middle
        else:
            low = middle
    weight, needed, _ = _balance(f, high)
    return CriticalPoint(weight_variance=weight, bias_variance=needed, signal_variance=float(high))


def _balance(f: Activation, q: float) -> tuple[float, float, float]:
    """The sw² and sb² that make q critical, and the factor by which a layer scales errors in q."""
    z, weights = _quadrature()
    x = math.sqrt(q) * z
    y = f(x)
    slope = values_of(lambda x: jax.jvp(f.function, (x,), (jnp.ones_like(x),))[1], x)
    with np.errstate(all="ignore"):
        weight = 1 / (weights @ slope**2)
        bias, growth = q - weight * (weights @ y**2), weight * (weights @ (y * slope * x)) / q
    return float(weight), float(bias), float(growth)


@functools.cache
def _quadrature() -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a unit normal. Panels end on round numbers, where kinks lie."""
    nodes, weights = np.polynomial.legendre.leggauss(8)
    z = np.arange(-10, 10, 1 / 16)[:, None] + (nodes + 1) / 32
    density = weights * np.exp(-z * z / 2)
    return z.ravel(), density.ravel() / density.sum()
