"""Fans, frameworks, transformations, overrides and errors."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import numpy as jnp

import jinit
from tests import zoo


def experts(self, x):
    return jnp.einsum("ebd,edf->ebf", x, self.param("w", nn.initializers.zeros, (8, 64, 32)))


@pytest.mark.parametrize(
    ("model", "shape", "fans"),
    [
        (nn.Einsum((64, 8, 16), "bd,dhk->bhk"), (256, 64), (64, 128)),
        (zoo.module(experts), (8, 64, 64), (64, 32)),
        (nn.DenseGeneral(32, batch_dims=(0,)), (8, 64, 64), (64, 32)),
        (nn.ConvTranspose(16, (4, 4), (2, 2), padding="CIRCULAR"), (4, 8, 8, 64), (256, 256)),
        (
            nn.ConvTranspose(16, (4, 4), transpose_kernel=True, padding="CIRCULAR"),
            (4, 8, 8, 64),
            (1024, 256),
        ),
        (nn.Conv(256, (3, 3), feature_group_count=256, padding="CIRCULAR"), (4, 8, 8, 256), (9, 9)),
    ],
)
def test_true_fans_keep_a_unit_signal(model, shape, fans, key):
    x = jax.random.normal(key, shape)
    net = jinit.trace(model, x)
    assert (net.layers[0].fan_in, net.layers[0].fan_out) == fans
    params = jinit.init(key, net, jinit.lecun_normal())
    weights = max(leaf.size for leaf in jax.tree.leaves(params))
    error = (2 / weights + 4 / x.size) ** 0.5
    assert np.mean(model.apply(params, x) ** 2) == pytest.approx(1, abs=5 * error)


def outline(net):
    return [(x.fan_in, x.fan_out, x.activation, x.role, bool(x.bias)) for x in net.layers]


TWO_LAYERS = [(4, 8, "tanh", None, True), (8, 2, None, "head", True)]


def test_nnx(nnx, key):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 8, rngs=rngs), jnp.tanh, nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Linear(8, 2, rngs=rngs))
    net = jinit.trace(model, jnp.ones((1, 4)))
    assert outline(net) == TWO_LAYERS
    nnx.update(model, jinit.init(key, net, jinit.zeros))
    assert not model(jnp.ones((1, 4))).any()


def test_equinox(key):
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(4, 2, 8, 1, jnp.tanh, key=key)
    net = jinit.trace(lambda model, x: jax.vmap(model)(x), jnp.ones((3, 4)), params=model)
    assert outline(net) == TWO_LAYERS
    weight = jinit.init(key, net, jinit.orthogonal()).layers[0].weight
    np.testing.assert_allclose(weight.T @ weight, np.eye(4), atol=1e-5)


def test_haiku(key):
    hk = pytest.importorskip("haiku")
    model = hk.without_apply_rng(
        hk.transform(lambda x: hk.nets.MLP([8, 2], activation=jnp.tanh)(x))
    )
    x = jnp.ones((1, 4))
    assert outline(jinit.trace(model.apply, x, params=model.init(key, x))) == TWO_LAYERS


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint, lambda f: jax.vmap(f, (None, 0))])
def test_transformations_and_abstract_inputs(transform):
    def model(p, x):
        return jnp.tanh(x @ p[0] + p[1]) @ p[2] + p[3]

    params = [jax.ShapeDtypeStruct(shape, "f") for shape in ((4, 8), (8,), (8, 2), (2,))]
    x = jax.ShapeDtypeStruct((10**6, 4), "f")
    assert outline(jinit.trace(transform(model), x, params=params)) == TWO_LAYERS


@pytest.mark.parametrize(
    ("function", "name", "gain"),
    [
        (lambda x: x * (x > 0), "relu", 2**0.5),
        (lambda x: x / (1 + jnp.exp(-x)), "silu", 1.6765),
        (lambda x: jax.nn.leaky_relu(x, 0.2), "leaky_relu", 1.3868),
        (jnp.square, "custom", 3**-0.5),
        (lambda x: jnp.abs(x - jnp.round(x)), "custom", 12**0.5),  # Uniform on [0, 1/2].
        (lambda x: 3 * x / 2 + 1, None, 1),
    ],
)
def test_activations_are_known_by_their_values(function, name, gain):
    found = jinit.trace(zoo.mlp(2, activation=function), jnp.ones((1, 4))).layers[0].activation
    assert (found, jinit.gain(found)) == (name, pytest.approx(gain, abs=1e-3))


def test_prelu():
    model = zoo.module(lambda _, x: nn.Dense(2)(nn.PReLU()(nn.Dense(8)(x))))
    net = jinit.trace(model, jnp.ones((1, 4)))
    found = [(layer.kind, layer.activation) for layer in net.layers]
    assert found == [("dense", "leaky_relu"), ("slope", None), ("dense", None)]


def test_an_unrolled_recurrence_is_no_residual():
    def model(p, xs):
        h = jnp.zeros((2, 4))
        for x in xs:
            h = jnp.tanh(x @ p["in"] + h @ p["state"])
        return h

    params = {"in": jnp.ones((3, 4)), "state": jnp.ones((4, 4))}
    net = jinit.trace(model, jnp.ones((4, 2, 3)), params=params)
    assert {x.role for x in net.layers if x.path == "state"} == {"recurrent"}
    assert net.branches == 0


def test_an_unplaced_weight_can_be_declared(key):
    net = jinit.trace(lambda w, x: x @ (w - w.T), jnp.ones((1, 64)), params=jnp.eye(64))
    assert "goes through sub" in net.unplaced[""]
    net = net.override("", kind="dense")
    jinit.testing.assert_variance(jinit.init(key, net, jinit.he_normal()), 2 / 64)


def test_override_changes_a_copy():
    net = jinit.trace(zoo.mlp(), jnp.ones((1, 4)))
    changed = net.override("Dense_1", fan_in=2, activation="tanh")
    assert (net.layers[1].fan_in, changed.layers[1].activation) == (32, "tanh")
    assert jinit.plan(changed, jinit.he_normal())["params/Dense_1/kernel"][
        0
    ].variance == pytest.approx(1)
    with pytest.raises(ValueError, match="Did you mean 'Dense_"):
        net.override("Dens_1", fan_in=2)
    with pytest.raises(ValueError, match="role must be one of"):
        net.override("Dense_1", role="tail")


def test_bad_models():
    with pytest.raises(TypeError, match="instance"):
        jinit.trace(nn.Dense, jnp.ones(3))
    with pytest.raises(TypeError, match="params=params"):
        jinit.trace(lambda p, x: x, jnp.ones(3))


def test_names_stay_text():
    name = "[bold]<b>:smile:"
    net = jinit.trace(lambda p, x: x @ p[name], jnp.ones(2), params={name: jnp.eye(2)})
    assert name in str(net)
    assert "&lt;b&gt;" in net._repr_html_()
