"""Views under random rearrangements, against the indices that JAX itself moves."""

import jax
import numpy as np
import pytest
from jax import numpy as jnp

from jinit.graph.flattening import flatten
from jinit.graph.views import NotAView, View

SHAPE = (4, 6, 2)
BASE = jnp.arange(48).reshape(SHAPE)


def rearranged(x, seed):
    draw = np.random.default_rng(seed)
    for move in draw.choice(["transpose", "merge", "divide", "slice", "split"], 4):
        axis = int(draw.integers(x.ndim))
        size = x.shape[axis]
        if move == "transpose":
            x = x.transpose(draw.permutation(x.ndim).tolist())
        elif move == "merge" and axis:
            x = x.reshape(*x.shape[: axis - 1], -1, *x.shape[axis + 1 :])
        elif move == "divide" and size % 2 == 0:
            x = x.reshape(*x.shape[:axis], 2, -1, *x.shape[axis + 1 :])
        elif move == "slice" and size > 2:
            x = jax.lax.slice_in_dim(x, 1, size, int(draw.integers(1, 3)), axis)
        elif move == "split" and size % 2 == 0:
            x = jnp.split(x, 2, axis)[draw.integers(2)]
    return x


def view_of(function):
    program = flatten(jax.make_jaxpr(function)(BASE), leaves=1)
    views = {program.leaves[0]: View.of(SHAPE)}
    for op in program.ops:
        views |= {output: views[op.inputs[0]].output_of(op, output) for output in op.outputs}
    view = views[program.outputs[0]]
    view.box()
    return view


def test_reading_and_writing():
    followed = 0
    for seed in range(20):
        try:
            view = view_of(lambda x, seed=seed: rearranged(x, seed))
        except NotAView:
            continue
        followed += 1
        shown = np.asarray(rearranged(BASE, seed))
        np.testing.assert_array_equal(view.read(BASE).reshape(view.shape), shown)
        expected = np.where(np.isin(BASE, shown), -BASE, BASE)
        np.testing.assert_array_equal(view.write(BASE, -shown).reshape(SHAPE), expected)
    assert followed > 10


def test_a_broadcast_adds_no_entries():
    view = view_of(lambda x: jnp.broadcast_to(x[:, None, 0], (4, 5, 2)))
    assert (view.shape, view.size, view.varying_axes) == ((4, 5, 2), 8, (0, 2))


def test_a_region_is_the_same_in_any_arrangement():
    half = view_of(lambda x: x[2:])
    assert view_of(lambda x: x.reshape(2, 24)[1].reshape(3, 8).T).region == half.region
    assert view_of(lambda x: x[:2]).region != half.region


def test_what_strides_cannot_say_is_refused():
    with pytest.raises(NotAView):
        view_of(lambda x: x.transpose(1, 0, 2).reshape(4, 12))
