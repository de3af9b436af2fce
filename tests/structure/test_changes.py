"""A model changes after its trace, and every tool answers for the model as it is now."""

import dataclasses
import gc
import types
import weakref

import flax.linen as nn
import jax
import numpy as np
import pytest
from chex import assert_trees_all_equal
from jax import numpy as jnp

import jinit
from jinit import recipes
from tests import zoo

X = np.random.default_rng(0).standard_normal((32, 4), "f")
W = np.random.default_rng(1).standard_normal((4, 4), "f")
FACTOR = 1.0


def assert_measures(expected, net, params, **kwargs):
    report = jinit.diagnose(net, params, X, loss=jnp.square, **kwargs)
    assert report.loss == pytest.approx(float(jnp.square(expected).mean()), 1e-4)


@pytest.fixture
def normalized(nnx):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.relu
    return nnx.Sequential(*layers, nnx.Dropout(0.0, rngs=rngs), nnx.Linear(8, 2, rngs=rngs))


def test_a_new_head_leaves_the_body_as_it_was_trained(normalized, nnx, key):
    net = jinit.trace(normalized, X)
    normalized.layers[0].kernel[...] += 1
    normalized(X)
    trained = jax.tree.map(np.array, nnx.state(normalized.layers[:2]))
    nnx.update(normalized, jinit.init(key, net, recipes.transfer()))
    assert_trees_all_equal(nnx.state(normalized.layers[:2]), trained)


def test_the_mode_of_an_nnx_model_and_of_its_copy(normalized, nnx):
    net = jinit.trace(normalized, X)
    assert_measures(nnx.clone(normalized)(X), net, normalized)
    copy = nnx.clone(normalized)
    copy.eval()
    assert_measures(copy(X), net, copy)
    normalized.eval()
    assert_measures(normalized(X), net, nnx.state(normalized))


def test_the_plan_follows_an_nnx_models_structure(normalized, nnx, key):
    net = jinit.trace(normalized, X).override("layers/0", fan_in=2)
    normalized.layers[2] = jnp.tanh
    normalized.layers[4] = nnx.Linear(8, 5, rngs=nnx.Rngs(0))
    (first,) = jinit.plan(net, recipes.by_activation())["layers/0/kernel"]
    assert (first.reason.split()[-1], first.variance) == ("tanh", pytest.approx(2 / (2 + 8)))
    assert jinit.init(key, net)["layers"][4]["kernel"].shape == (8, 5)
    assert "tanh" in str(net)


def test_a_number_among_the_parameters(key):
    def model(p, x):
        return x @ p["w"] / p["t"]

    params = {"w": W, "t": 1.0}
    net = jinit.trace(model, X, params=params)
    assert_measures(X @ W, net, params)
    assert_measures(X @ W / 2, net, {"w": W, "t": 2.0})
    assert_measures(X @ W / 4, net, {"w": W, "t": jnp.array(4.0)})
    params["t"] = 3.0
    assert_measures(X @ W / 3, net, {"w": W})
    assert jinit.init(key, net)["t"] == 3.0
    assert model(jinit.lsuv(net, {"w": W, "t": 5.0}, X)[0], X).std() == pytest.approx(0.2, 1e-4)


def test_an_equinox_activation_and_static_field(key):
    eqx = pytest.importorskip("equinox")

    class Scaled(eqx.Module):
        mlp: eqx.nn.MLP
        factor: float = eqx.field(static=True)

    def run(model, x):
        return model.factor * jax.vmap(model.mlp)(x)

    model = Scaled(eqx.nn.MLP(4, 2, 8, 1, key=key), 1.0)
    net = jinit.trace(run, X, params=model)
    assert_measures(run(model, X), net, eqx.filter(model, eqx.is_array))
    for changed in (eqx.tree_at(lambda m: m.mlp.activation, model, jnp.tanh), Scaled(model.mlp, 3)):
        assert_measures(run(changed, X), net, changed)
        np.testing.assert_array_equal(run(jinit.init(key, net, params=changed), X), run(changed, X))


class Settings:
    factor = 1.0


@dataclasses.dataclass(slots=True, repr=False)
class Slotted:
    factor: float = 1.0


def in_a_keyword(settings):
    net = jinit.trace(lambda w, x, options: x @ w * options.factor, X, params=W, options=settings)
    return net, lambda: setattr(settings, "factor", 3.0)


def in_a_closure(settings, owner=None):
    net = jinit.trace(lambda w, x: x @ w * settings.factor, X, params=W)
    return net, lambda: setattr(owner or settings, "factor", 3.0)


def in_a_class():
    subclass = type("Subclass", (Settings,), {})
    return in_a_closure(subclass(), owner=subclass)


def in_a_module():
    module = types.ModuleType("configuration")
    module.factor = 1.0
    return in_a_closure(module)


def in_an_array(size):
    table = np.ones(size, "f")
    net = jinit.trace(lambda w, x: x @ w * table[-4:], X, params=W)
    return net, lambda: table.fill(3)


def in_a_global():
    def helper(x):
        return [FACTOR * row for row in [x]][0]  # noqa: RUF015

    globals()["FACTOR"] = 1.0
    net = jinit.trace(lambda w, x: helper(x @ w), X, params=W)
    return net, lambda: globals().update(FACTOR=3.0)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda: in_a_keyword(Settings()),
        lambda: in_a_keyword(Slotted()),
        lambda: in_a_closure(types.SimpleNamespace(factor=jnp.array(1.0))),
        lambda: in_a_closure(types.SimpleNamespace(factor=1.0, more=list(range(10**5)))),
        lambda: in_an_array(4),
        lambda: in_an_array(10**7),
        in_a_class,
        in_a_module,
        in_a_global,
    ],
)
def test_state_that_the_model_reads(prepare):
    net, triple = prepare()
    assert_measures(X @ W, net, W)
    triple()
    assert_measures(3 * X @ W, net, W)


def test_a_linen_modules_configuration(key):
    options = {"activation": nn.relu, "width": 8}
    model = zoo.module(
        lambda _, x: nn.Dense(2)(options["activation"](nn.Dense(options["width"])(x)))
    )
    net = jinit.trace(model, X)
    old = jinit.init(key, net)
    options.update(activation=nn.tanh, width=6)
    new = jinit.init(key, net)
    assert_trees_all_equal(new, jinit.init(key, jinit.trace(model, X)))
    assert_measures(model.apply(new, X), net, new)
    with pytest.raises(ValueError, match="but the model needs"):
        jinit.diagnose(net, old, X)


def test_another_librarys_initializer_under_shardings(key):
    net, settings = jinit.trace(lambda w, x: x @ w, X, params=W), Settings()
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P())

    def fill(key, shape, dtype):
        return jnp.full(shape, settings.factor, dtype)

    for settings.factor in (1.0, 3.0):
        assert np.all(jinit.init(key, net, fill, shardings=everywhere) == settings.factor)


@pytest.mark.parametrize("name", zoo.ALL)
def test_an_unchanged_model_is_not_traced_again(name):
    model, inputs = zoo.ALL[name]
    net = jinit.trace(model, *inputs)
    assert net.current()[0] is net


def test_training_calls_for_no_new_trace_and_keeps_no_old_weights(normalized, nnx):
    net = jinit.trace(normalized, X)
    jinit.diagnose(net, normalized, X)
    old = weakref.ref(normalized.layers[0].kernel.get_value())
    normalized.layers[0].kernel[...] += 1
    assert net.bind(normalized, [X], {}).net is net
    gc.collect()
    assert old() is None


def scaled_backwards(factor):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, slope: (factor * slope,))
    return f


@pytest.mark.parametrize(
    "scale",
    [
        lambda factor: jax.jit(lambda x: x * np.full(4, factor, "f")),
        lambda factor: lambda x: jax.lax.cond(x[0, 0] < 99, lambda: factor * x, lambda: x),
        scaled_backwards,
    ],
    ids=["jit", "cond", "custom_vjp"],
)
def test_a_closure_deep_inside_the_loss(scale):
    net = jinit.trace(lambda w, x: x @ w, X, params=W)
    for factor in (1.0, 3.0):

        def loss(y, f=scale(factor)):  # noqa: B008
            return f(y) ** 2

        expected = jax.grad(lambda w: loss(X @ w).mean())(W).std()
        found = jinit.diagnose(net, W, X, loss=loss).layers[0].weight_gradients.std
        assert found == pytest.approx(float(expected), 1e-4)


def test_a_number_in_the_loss_needs_no_new_program_and_the_cache_is_bounded():
    net = jinit.trace(lambda w, x: x @ w, X, params=W)
    for step in range(1, 4):
        report = jinit.diagnose(net, W, X, loss=lambda y, step=step: 0.1 * step * y**2)
        assert report.loss == pytest.approx(0.1 * step * np.mean((X @ W) ** 2), 1e-4)
    assert len(net.cache) == 1
    for power in range(12):
        jinit.diagnose(net, W, X, loss=lambda y, power=power: y**power)
    assert len(net.cache) == 8


@pytest.mark.parametrize("setting", ["ref", "hijax"])
def test_mutable_nnx_variables_are_refused_with_a_fix_that_works(setting, nnx):
    with nnx.var_defaults(**{setting: True}):
        model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"nnx\.with_vars\(model, ref=False, hijax=False\)"):
        jinit.trace(model, X)
    assert jinit.trace(nnx.with_vars(model, ref=False, hijax=False), X).layers[0].fan_in == 4
