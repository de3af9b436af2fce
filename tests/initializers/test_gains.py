import jax
import numpy as np
import pytest
from jax import numpy as jnp
from scipy import integrate, stats

import jinit

GAINS = {"relu": 1.4142, "tanh": 1.5925, "sigmoid": 1.8462, "gelu": 1.5335, "silu": 1.6765}
GAINS |= {"elu": 1.2452, "selu": 1.0}


@pytest.mark.parametrize(("name", "expected"), GAINS.items())
def test_gain_by_name_and_by_function(name, expected):
    assert jinit.gain(name) == pytest.approx(expected, abs=1e-4)
    assert jinit.gain(getattr(jax.nn, name)) == pytest.approx(expected, abs=1e-4)


def test_gain_of_leaky_relu():
    assert jinit.gain("leaky_relu", 0.2) == pytest.approx(1.3868, abs=1e-4)
    assert jinit.gain(lambda x: jnp.maximum(x, 0.2 * x)) == jinit.gain("leaky_relu", 0.2)


def test_gain_of_any_function_even_under_jit():
    def snake(x):
        return x + np.sin(x) ** 2

    expected = integrate.quad(lambda z: snake(z) ** 2 * stats.norm.pdf(z), -10, 10)[0] ** -0.5
    assert jax.jit(lambda: jinit.gain(snake))() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [(jax.nn.softmax, "pointwise"), (jnp.sum, "pointwise"), (jnp.zeros_like, "no gain")],
)
def test_functions_without_a_gain(function, message):
    with pytest.raises(ValueError, match=message):
        jinit.gain(function)


@pytest.mark.parametrize(
    ("activation", "bias", "weight"),
    [
        ("relu", None, 2),
        ("tanh", None, 1),
        ("tanh", 2.01e-5, 1.05),
        ("tanh", 0.05, 1.76095),
        ("tanh", 0.104, 2.0008),
        (jnp.abs, 0, 1),
    ],
)
def test_critical_points(activation, bias, weight):
    point = jinit.critical_point(activation, bias)
    assert point[:2] == pytest.approx((weight, bias or 0), rel=2e-4)


@pytest.mark.parametrize("f", [jax.nn.gelu, jax.nn.silu, jax.nn.sigmoid])
def test_a_critical_point_solves_both_equations(f):
    weight, bias, q = jinit.critical_point(f)
    x = np.float32(stats.norm.ppf((np.arange(200_000) + 0.5) / 200_000) * q**0.5)
    assert weight * np.mean(f(x) ** 2) + bias == pytest.approx(q, rel=1e-3)
    assert weight * np.mean(jax.vmap(jax.grad(f))(x) ** 2) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(("activation", "bias"), [("relu", 0.1), ("softplus", None), ("gelu", 0)])
def test_no_critical_point(activation, bias):
    with pytest.raises(ValueError, match="has no critical point"):
        jinit.critical_point(activation, bias)


def test_the_textbook_choice():
    assert jinit.for_activation("sigmoid") == jinit.xavier_uniform()
    assert jinit.for_activation(jnp.tanh) == jinit.xavier_normal()
    assert jinit.for_activation(jax.nn.gelu) == jinit.for_activation("relu") == jinit.he_normal()
    assert jinit.for_activation("leaky_relu", 0.2).variance((10, 1)) == pytest.approx(0.2 / 1.04)
    assert jinit.for_activation("elu").variance((10, 1)) == pytest.approx(0.15505, rel=1e-3)
