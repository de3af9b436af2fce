"""Layers inside loops, `cond`, `shard_map` and custom rules."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from jax import P, lax, numpy as jnp

import jinit

INPUTS, OUTPUTS = 48, 64
X = np.random.default_rng(0).standard_normal((256, INPUTS), "f")


def block(h, w, b):
    return h + jnp.tanh(h @ w + b)


def in_while_loop(p, x):
    def step(carry):
        i, h = carry
        return i + 1, block(h, p["w"][i], p["b"][i])

    return lax.while_loop(lambda carry: carry[0] < 3, step, (0, x))[1]


@pytest.mark.parametrize(
    "model",
    [
        lambda p, x: lax.fori_loop(0, 3, lambda i, h: block(h, p["w"][i], p["b"][i]), x),
        in_while_loop,
    ],
    ids=["fori_loop", "while_loop"],
)
def test_a_loop_that_indexes_a_stack(model, key):
    params = {"w": jnp.ones((3, INPUTS, INPUTS)), "b": jnp.ones((3, INPUTS))}
    net = jinit.trace(model, X, params=params)
    (layer,) = net.layers
    assert (layer.stack, layer.fan_in, layer.bias, net.branches) == ((3,), INPUTS, "b", 3)
    assert not jinit.init(key, net)["b"].any()


def test_lsuv_scales_each_slice_of_a_fori_loop(key):
    def model(w, x):
        return lax.fori_loop(0, 3, lambda i, h: h @ w[i], x)

    weights = jinit.normal(1.0)(key, (3, INPUTS, INPUTS))
    scaled, _ = jinit.lsuv(jinit.trace(model, X, params=weights), weights, X)
    stds = [(X @ scaled[0]).std(), (X @ scaled[0] @ scaled[1]).std(), model(scaled, X).std()]
    np.testing.assert_allclose(stds, 1, atol=1e-3)


def sharded(layer, x_spec, w_spec, out_spec):
    mesh = jax.make_mesh(
        (2,), ("m",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    specs = {"in_specs": (x_spec, w_spec), "out_specs": out_spec}
    return jax.shard_map(layer, mesh=mesh, check_vma=False, **specs)


def with_custom_vmap(x, w):
    layer = jax.custom_batching.custom_vmap(lambda x, w: x @ w)
    layer.def_vmap(lambda size, batched, x, w: (x @ w, True))
    return layer(x, w)


def gathering(x, w):
    return x @ lax.all_gather(w, "m", tiled=True)


WRAPPED = {
    "cond": lambda x, w: lax.cond(x.sum() > 0, jnp.matmul, lambda x, w: x @ w, x, w),
    "platform_dependent": lambda x, w: lax.platform_dependent(
        x, w, cpu=jnp.matmul, default=lambda x, w: jnp.einsum("bi,io->bo", x, w)
    ),
    "custom_vmap": with_custom_vmap,
    "shard_map by columns": lambda x, w: sharded(jnp.matmul, P(), P(None, "m"), P(None, "m"))(x, w),
    "shard_map by rows": lambda x, w: sharded(
        lambda x, w: lax.psum(x @ w, "m"), P(None, "m"), P("m"), P()
    )(x, w),
    "shard_map with all_gather": lambda x, w: sharded(gathering, P("m"), P("m"), P("m"))(x, w),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_layer_inside_another_transformation(name, key):
    def model(p, x):
        return nn.relu(WRAPPED[name](x, p["a"])) @ p["b"]

    params = {"a": jnp.ones((INPUTS, OUTPUTS)), "b": jnp.ones((OUTPUTS, 4))}
    net = jinit.trace(model, X, params=params)
    assert [(each.shape, each.stack, each.activation, each.role) for each in net.layers] == [
        ((INPUTS, OUTPUTS), (), "relu", None),
        ((OUTPUTS, 4), (), None, "head"),
    ]
    labels = np.arange(len(X)) % 4
    params = jinit.init(key, net)
    report = jinit.diagnose(
        net, params, X, loss=lambda y: optax.softmax_cross_entropy_with_integer_labels(y, labels)
    )
    assert report.ok
