import numpy as np
import pytest

import jinit
from jinit.testing import assert_bounds, assert_initialized, assert_mean, assert_variance

NORMAL = np.random.default_rng(0).normal(size=(100, 100))
ONE_WILD = np.where(np.arange(10_000) == 0, 1e3, NORMAL.ravel())


@pytest.mark.parametrize("size", [2, 5, 30, 1000])
def test_right_weights_pass_at_every_size(size):
    for weights in np.random.default_rng(size).normal(size=(300, size)):
        assert_initialized(weights, jinit.normal(1.0))


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda: assert_mean(NORMAL + 0.07), "mean"),
        (lambda: assert_variance(NORMAL * 1.06, 1), "variance"),
        (lambda: assert_variance(NORMAL * 0.95, 1), "variance"),
        (lambda: assert_variance(ONE_WILD, 1), "variance"),
        (lambda: assert_variance(np.zeros(4), 1), "variance"),
        (lambda: assert_variance(np.where(NORMAL > 3, np.nan, NORMAL), 1), "not finite"),
        (lambda: assert_bounds(NORMAL, -9, 3), "maximum"),
        (lambda: assert_bounds(NORMAL, -3, 9), "minimum"),
        (lambda: assert_initialized(NORMAL / 10, jinit.he_normal()), "variance"),
        (lambda: assert_initialized(NORMAL / 10, jinit.lecun_uniform()), "minimum"),
        (lambda: assert_initialized(NORMAL * 1e-9, jinit.zeros), "variance"),
    ],
)
def test_wrong_weights_fail(check, message):
    with pytest.raises(AssertionError, match=message):
        check()
