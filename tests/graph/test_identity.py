"""Change one thing in a random program and its identity changes; trace it twice and it does not."""

import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from jax import lax, numpy as jnp

import jinit
from jinit.graph.identity import identify
from tests import zoo

X = np.ones((4, 4), "f")


def with_backward_factor(factor, x):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, slope: (factor * slope,))
    return f(x)


def with_tangent_factor(factor, x):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda xs, slopes: (f(*xs), factor * slopes[0]))
    return f(x)


def one_entry(value):
    table = np.ones((4, 4), "f")
    table[2, 3] = value
    return table


def convolve(dilation, x, y):
    options = {"window_strides": (1,), "padding": "SAME", "rhs_dilation": (dilation,)}
    return lax.conv_general_dilated(x[None], jnp.stack([y] * 3, -1), **options)[0]


# Each takes a setting of 0 or 1, and two earlier values.
OPS = [
    lambda s, x, y: (jnp.sin, jnp.cos)[s](x) + y,
    lambda s, x, y: (x - y, y - x)[s],
    lambda s, x, y: x * (0.0, -0.0)[s] + y,
    lambda s, x, y: x * one_entry(1 + s * 1e-6) + y,
    lambda s, x, y: jnp.flip(x, s) + y,
    lambda s, x, y: lax.cumsum(x, 0, reverse=bool(s)) + y,
    lambda s, x, y: convolve(1 + s, x, y),
    lambda s, x, y: jnp.dot(x, y, precision=("highest", "high")[s]),
    lambda s, x, y: x.astype(("float16", "bfloat16")[s]).astype("f") + y,
    lambda s, x, y: (x.at[0].max, x.at[0].min)[s](y[0]),
    lambda s, x, y: x + y * jax.random.normal(KEYS[s], x.shape),
    lambda s, x, y: with_backward_factor(1.0 + s, x) + y,
    lambda s, x, y: with_backward_factor(one_entry(s), x) + y,
    lambda s, x, y: with_tangent_factor(1.0 + s, x) + y,
    lambda s, x, y: lax.scan(lambda c, _: (c * y, None), x, length=2 + s)[0],
]
KEYS = jax.random.key(0), jax.random.key(1)
NESTINGS = [
    lambda f, x, y: jax.jit(f)(x, y),
    lambda f, x, y: jax.checkpoint(f)(x, y),
    lambda f, x, y: lax.cond(x[0, 0] > 0, f, lambda x, y: x, x, y),
    lambda f, x, y: lax.scan(lambda c, _: (f(c, y), None), x, length=2)[0],
    lambda f, x, y: lax.while_loop(lambda c: c[0, 0] < 9, lambda c: f(c, y), x),
]


def random_steps(draw):
    return [
        {
            "op": draw.integers(len(OPS)),
            "setting": int(draw.integers(2)),
            "other": draw.integers(2 + position),
            "nestings": draw.integers(len(NESTINGS), size=draw.integers(3)),
        }
        for position in range(4)
    ]


def identity_of(steps):
    def program(x, y):  # All functions are new, so none of JAX's caches is at work.
        values = [x, y]
        for step in steps:
            f = partial(OPS[step["op"]], step["setting"])
            for nesting in step["nestings"]:
                f = partial(NESTINGS[nesting], f)
            values.append(f(values[-1], values[step["other"]]))
        return values[-1]

    return identify(program, X, X)


@pytest.mark.parametrize("seed", range(3 * len(OPS)))
def test_one_change_is_seen_and_a_second_trace_is_not(seed):
    draw = np.random.default_rng(seed)
    steps = random_steps(draw)
    step = steps[draw.integers(len(steps))]
    step["op"] = seed % len(OPS)
    original = identity_of(steps)
    assert (identity_of(steps), original.opaque) == (original, ())

    step["setting"] ^= 1
    with_setting = identity_of(steps)
    step["other"] = int(step["other"] == 0)
    assert len({original.digest, with_setting.digest, identity_of(steps).digest}) == 3


def digests_of_the_zoo():
    identities = [
        jinit.trace(model, *inputs).identity.computation for model, inputs in zoo.ALL.values()
    ]
    assert not any(identity.opaque for identity in identities)
    return " ".join(identity.digest for identity in identities)


def test_another_process_finds_the_same_digests():
    code = "from tests.graph.test_identity import *; print(digests_of_the_zoo())"
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == digests_of_the_zoo()


def test_a_callback_is_told_apart_only_within_its_process():
    def through(function):
        return identify(lambda x: jax.pure_callback(function, x, x), X)

    assert through(np.sin) == through(np.sin) != through(np.cos)
    assert through(np.sin).opaque
