import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import numpy as jnp

import jinit
from jinit.testing import assert_bounds, assert_initialized, assert_variance


@pytest.mark.parametrize(
    ("init", "shape", "variance"),
    [
        (jinit.xavier_normal(gain=3), (100, 50), 9 * 2 / 150),
        (jinit.he_normal(mode="fan_out"), (3, 3, 16, 32), 2 / 288),
        (jinit.he_uniform(negative_slope=0.2), (100, 50), 2 / 1.04 / 100),
        (jinit.he_normal(activation=jnp.tanh), (100, 50), 1.5925**2 / 100),
        (jinit.he_normal(mode="fan_out", groups=512), (3, 3, 1, 512), 2 / 9),
        (jinit.he_normal(fan_in=8), (4000,), 2 / 8),
        (jinit.xavier_uniform(fan_in=8, fan_out=24), (4000,), 1 / 16),
        (jinit.lecun_normal(batch_axis=0), (8, 64, 32), 1 / 64),
        (jinit.lecun_normal(0, (1, 2)), (64, 8, 16), 1 / 64),
        (jinit.classic_uniform(), (100, 50), 1 / 300),
    ],
    ids=repr,
)
def test_variance(init, shape, variance, key):
    assert init.variance(shape) == pytest.approx(variance, rel=1e-4)
    assert_variance(init(key, shape), variance)


def test_truncation_is_optional(key):
    edge = 2 / 0.87962566 * 0.1
    assert_bounds(jinit.lecun_normal()(key, (100, 100)), -edge, edge)
    assert jinit.lecun_normal(truncated=False)(key, (100, 100)).max() > 0.3


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    shape=st.lists(st.integers(2, 9), min_size=3, max_size=5).map(tuple),
    dtype=st.sampled_from(["float32", "bfloat16", "float16", "complex64"]),
    family=st.sampled_from(["uniform", "normal", "truncated_normal"]),
    data=st.data(),
)
def test_any_axes_and_dtype(shape, dtype, family, data):
    inputs, outputs, batch, *window = data.draw(st.permutations(range(len(shape))))
    init = jinit.variance_scaling(2.0, "fan_avg", family, inputs - len(shape), outputs, batch)
    fan = math.prod(shape[axis] for axis in window) * (shape[inputs] + shape[outputs]) / 2
    assert init.variance(shape) == pytest.approx(2 / fan)
    assert_initialized(init(jax.random.key(0), shape, dtype), init)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda k: jinit.truncated_normal(lower=2, upper=-2), "lower must be below upper"),
        (lambda k: jinit.truncated_normal(lower=20, upper=30), "units of stddev"),
        (lambda k: jinit.uniform(1.0, minval=-1), "both minval and maxval"),
        (lambda k: jinit.normal(np.inf), "stddev must be finite"),
        (lambda k: jinit.he_normal(mode="fanin"), "'fan_in', 'fan_out', 'fan_avg'"),
        (lambda k: jinit.he_normal(activation="rleu"), "'relu'"),
        (lambda k: jinit.he_normal(activation="tanh", negative_slope=0.1), "leaky_relu"),
        (lambda k: jinit.he_normal(fan_in=0), "fan_in must be one positive"),
        (lambda k: jinit.he_normal(0, -2)(k, (4, 4)), r"Axis 0 of shape \(4, 4\)"),
        (lambda k: jinit.he_normal(batch_axis=1)(k, (2, 4, 4)), "both batch_axis and in_axis"),
        (lambda k: jinit.orthogonal(batch_axis=2)(k, (2, 4, 4)), r"Axis 2 of shape \(2, 4, 4\)"),
        (lambda k: jinit.he_normal(5)(k, (4, 4)), "out of range"),
        (lambda k: jinit.he_normal()(k, (4,)), "fan_in=128"),
        (lambda k: jinit.orthogonal()(k, (4,)), "fan_in=128"),
        (lambda k: jinit.he_normal(groups=3)(k, (3, 3, 1, 4)), "does not divide"),
        (lambda k: jinit.normal()(jax.random.split(k), (4,)), "jax.vmap"),
        (lambda k: jinit.normal()(k, (-1, 4)), "negative size"),
        (lambda k: jinit.normal(np.ones(3))(k, (4, 4)), "does not broadcast"),
        (lambda k: jinit.constant(300)(k, (4,), jnp.int8), "cannot be stored"),
        (lambda k: jinit.constant(1j)(k, (4,)), "complex"),
        (lambda k: jinit.normal()(k, (8,), None, jax.P("x")), "needs a mesh"),
    ],
)
def test_bad_values(mistake, message, key):
    with pytest.raises(ValueError, match=message):
        mistake(key)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jinit.zeros(), "bias_init=jinit.zeros,"),
        (lambda: jinit.xavier_uniform(1.4), "given by keyword"),
        (lambda: jinit.normal()(0, (4,)), "jax.random.key"),
        (lambda: jinit.normal("0.1"), "real number"),
    ],
)
def test_bad_types(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake()


def test_constants(key):
    np.testing.assert_array_equal(jinit.zeros(None, (2,), jnp.int32), np.zeros(2, np.int32))
    np.testing.assert_array_equal(jinit.ones(key, (2,), bool), [True, True])
    np.testing.assert_array_equal(jinit.constant([1.0, -np.inf])(key, (3, 2))[2], [1, -np.inf])


def test_a_scale_for_each_column(key):
    weights = jinit.normal(np.array([1.0, 5.0]))(key, (4000, 2))
    assert_variance(weights[:, 0], 1)
    assert_variance(weights[:, 1], 25)


def test_the_dtype_of_the_call_wins(key):
    init = jinit.normal(1.0, jnp.bfloat16)
    assert (init(key, (2,)).dtype, init(key, (2,), jnp.float16).dtype) == ("bfloat16", "float16")
