"""Replay, against the function that it replays."""

import jax
import numpy as np
import pytest
from jax import lax, numpy as jnp

from jinit.graph.flattening import flatten
from jinit.graph.replay import Visited, can_tap, evaluate, replay

W, X = jnp.linspace(0.5, 1.5, 6).reshape(3, 2), jnp.array([0.3, -0.7])


@jax.custom_jvp
def doubled_slope(x):
    return jnp.cos(x)


doubled_slope.defjvp(lambda xs, ts: (jnp.cos(xs[0]), 2 * ts[0]))


def model(w, x, reverse=False, after_sine=lambda y, step: y):
    def step(x, scanned):
        x = after_sine(jnp.sin(x * scanned[0]), scanned[1])
        return x, x

    last, each = lax.scan(step, x, (w, jnp.arange(3.0)), reverse=reverse)
    return lax.cond(last[0] > 0, doubled_slope, jnp.negative, last) + doubled_slope(last), each


def program_of(function):
    return flatten(jax.make_jaxpr(function)(W, X), leaves=1)


def made_by(program, name):
    return [op.output for op in program.ops if op.name == name]


def test_values_and_custom_gradients_are_the_models():
    program = program_of(model)
    for ours, theirs in zip(evaluate(program, [W, X]), model(W, X), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-6)
    ours = jax.grad(lambda w: evaluate(program, [w, X])[0].sum())(W)
    np.testing.assert_allclose(ours, jax.grad(lambda w: model(w, X)[0].sum())(W), 1e-6)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_visit_inside_a_loop_changes_reports_and_counts(reverse):
    program = program_of(lambda w, x: model(w, x, reverse))
    (sine,) = made_by(program, "sin")

    def visit(value, array, extra, count):
        return Visited(array + extra, report=array + extra, state=count + 1)

    run = replay(program, [W, X], [sine], visit, extras={sine: jnp.arange(3.0)}, state=0)
    last, each = model(W, X, reverse, after_sine=lambda y, step: y + step)
    np.testing.assert_allclose(run.outputs[0], last, 1e-6)
    np.testing.assert_allclose(run.reports[sine], each, 1e-6)
    assert run.state == 3


def test_what_is_sealed_cannot_be_tapped():
    program = program_of(model)
    assert [can_tap(value) for value in made_by(program, "cos")] == [False, False]
    assert can_tap(made_by(program, "sin")[0])
