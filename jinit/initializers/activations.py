"""Activations by name, and the name of a function from its values."""

import functools
from collections.abc import Callable
from typing import Self, TypeAlias

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.common.arguments import as_real, check_choice
from jinit.common.rounding import significant
from jinit.common.types import Argument, Leaf

ActivationLike: TypeAlias = str | Callable[[Array], Leaf] | None

# Straight on each side of zero, with this slope on the left. These have closed forms.
_SLOPES = {"linear": 1.0, "identity": 1.0, "relu": 0.0, "leaky_relu": 0.01}
# Each with its value at -1, which spares compiling all of them to recognize one.
_TABLE: dict[str, tuple[Callable[[Array], Array], float]] = {
    "tanh": (jnp.tanh, -0.762),
    "sigmoid": (jax.nn.sigmoid, 0.269),
    "gelu": (functools.partial(jax.nn.gelu, approximate=False), -0.159),
    "silu": (jax.nn.silu, -0.269),
    "swish": (jax.nn.silu, -0.269),
    "elu": (jax.nn.elu, -0.632),
    "celu": (jax.nn.celu, -0.632),
    "selu": (jax.nn.selu, -1.111),
    "softplus": (jax.nn.softplus, 0.313),
    "mish": (jax.nn.mish, -0.303),
    "relu6": (jax.nn.relu6, 0.0),
    "hard_tanh": (jax.nn.hard_tanh, -1.0),
    "hard_sigmoid": (jax.nn.hard_sigmoid, 0.333),
    "hard_silu": (jax.nn.hard_silu, -0.333),
    "soft_sign": (jax.nn.soft_sign, -0.5),
    "sin": (jnp.sin, -0.841),
}
_CURVES = {name: function for name, (function, _) in _TABLE.items()}
PROBES = np.linspace(-8, 8, 65, dtype=np.float32)
_TOLERANCE = 2e-3  # Lets gelu's tanh form and constants rounded to bfloat16 keep their names.


class Activation(str):
    """A pointwise function. It equals its name, which is `"custom"` if it has none."""

    function: Callable[[Array], Leaf]
    slope: float | None
    """The slope left of zero, if the function is a leaky relu, a relu or the identity."""

    def __new__(cls, name: str, function: Callable[[Array], Leaf], slope: float | None) -> Self:
        self = super().__new__(cls, name)
        self.function, self.slope = function, slope
        return self

    def __getnewargs__(self) -> Argument:
        return str(self), self.function, self.slope

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The function's values as float64, computed now even under `jit`."""
        if self.slope is not None:
            return np.where(x > 0, x, self.slope * x).astype(np.float64)
        return values_of(self.function, x)


def as_activation(activation: ActivationLike, negative_slope: float | None = None) -> Activation:
    """Look up a name, or identify a callable. A `negative_slope` makes a relu leaky."""
    if isinstance(activation, Activation):
        found = activation
    elif callable(activation):
        found = _identify(activation)
    else:
        name = "linear" if activation is None else activation
        check_choice("activation (if not a function)", name, [*_SLOPES, *_CURVES])
        found = _leaky(_SLOPES[name]) if name in _SLOPES else Activation(name, _CURVES[name], None)
    if negative_slope is None:
        return found
    if found not in ("relu", "leaky_relu"):
        raise ValueError(f"negative_slope belongs to leaky_relu, but the activation is {found}.")
    return _leaky(as_real("negative_slope", negative_slope))


def values_of(function: Callable[[Array], Leaf], x: np.ndarray) -> np.ndarray:
    """`function(x)` as float64, computed now even under `jit`."""
    with jax.ensure_compile_time_eval():
        y = np.asarray(function(jnp.asarray(x, jnp.float32)), np.float64)
    if y.shape != x.shape:
        raise ValueError(f"activation must be pointwise, but it maps {x.shape} to {y.shape}.")
    return y


def _leaky(slope: float) -> Activation:
    name = {0.0: "relu", 1.0: "linear"}.get(slope, "leaky_relu")
    return Activation(name, functools.partial(jax.nn.leaky_relu, negative_slope=slope), slope)


def _identify(function: Callable[[Array], Leaf]) -> Activation:
    y = values_of(function, PROBES)
    others_changed = values_of(function, np.where(PROBES < 0, 0, PROBES))
    if not np.allclose(y[PROBES > 0], others_changed[PROBES > 0], rtol=1e-5, equal_nan=True):
        raise ValueError("activation must be pointwise, but one output depends on other inputs.")
    slope = significant(y[0] / PROBES[0], digits=6) + 0.0
    if np.isfinite(slope) and np.allclose(y, _leaky(slope)(PROBES), rtol=1e-5, atol=0):
        return _leaky(slope)
    (at_minus_one,) = y[PROBES == -1]
    for name, (_, known_at_minus_one) in _TABLE.items():
        is_near = abs(at_minus_one - known_at_minus_one) < 0.01
        if is_near and np.allclose(y, _known(name), rtol=_TOLERANCE, atol=_TOLERANCE):
            return Activation(name, function, slope=None)
    return Activation("custom", function, slope=None)


@functools.cache
def _known(name: str) -> np.ndarray:
    with jax.core.eval_context():
        return np.asarray(jax.jit(_CURVES[name])(PROBES))
