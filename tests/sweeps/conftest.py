import jax
import numpy as np
import pytest

import jinit
from jinit.sweeps.runner import Runner
from tests import zoo


@pytest.fixture(scope="session")
def run(digits):
    """A small sweep on one device, with any of its arguments replaced."""

    def run(model=None, inits=None, train=digits.train, test=digits.test, **options):
        defaults = {"seeds": 2, "steps": 6, "eval_every": 3, "devices": jax.devices()[:1]}
        inits = inits or {"He": jinit.he_normal()}
        return jinit.sweep(
            model or zoo.mlp(2), inits, train, test, progress=False, **defaults | options
        )

    return run


@pytest.fixture(scope="session")
def assert_same():
    def assert_same(a, b, tolerance=1e-4):
        for name in ("train_loss", "test_loss"):
            np.testing.assert_allclose(a.metrics[name], b.metrics[name], tolerance)

    return assert_same


@pytest.fixture
def steps_trained(monkeypatch):
    """A list that gets the number of steps of each stretch that any run takes."""
    steps, stretch = [], Runner._stretch

    def counted(runner, state, part, start, stop):
        steps.append(len(part) * (stop - start))
        return stretch(runner, state, part, start, stop)

    monkeypatch.setattr(Runner, "_stretch", counted)
    return steps
