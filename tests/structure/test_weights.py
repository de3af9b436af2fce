"""Weights that are computed from their leaves, against what the model itself then applies."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from chex import assert_trees_all_equal
from jax import lax, numpy as jnp

import jinit
from jinit import recipes
from jinit.testing import assert_variance
from tests import zoo

INPUTS, OUTPUTS = 48, 64
X = np.random.default_rng(0).standard_normal((256, INPUTS), "f")
MASK = np.random.default_rng(1).random((INPUTS, OUTPUTS)) < 0.3


def straight_through(w):
    step = jnp.abs(w).max() / 127
    return w + lax.stop_gradient(jnp.round(w / step) * step - w)


def asymmetric(w):
    step = (w.max() - w.min()) / 255
    zero_point = jnp.round(-w.min() / step)
    return (jnp.clip(jnp.round(w / step) + zero_point, 0, 255) - zero_point) * step


def symmetric(w):
    return jnp.round(w * 127 / jnp.abs(w).max()) * (jnp.abs(w).max() / 127)


def unit(w):
    return w / jnp.linalg.norm(w, axis=0)


def standardized(w):
    return (w - w.mean(0)) * lax.rsqrt(w.var(0) * len(w) + 1e-12)


FORMULAS = {
    "factor": lambda p: p["w"] * 0.1,
    "factors": lambda p: -(3 * p["w"].T).T / jnp.sqrt(INPUTS),
    "mask": lambda p: p["w"] * MASK,
    "selection": lambda p: jnp.where(jnp.tri(INPUTS, OUTPUTS, dtype=bool), 0, p["w"]),
    "weight norm": lambda p: p["g"] * p["w"] / jnp.linalg.norm(p["w"], axis=0),
    "gain first": lambda p: p["w"] * (p["g"] / jnp.linalg.norm(p["w"], axis=0)),
    "gain with an offset": lambda p: p["w"] / jnp.linalg.norm(p["w"], axis=0) * (1 + p["g"]),
    "exponential gain": lambda p: unit(p["w"]) * jnp.exp(p["g"]),
    "softplus gain": lambda p: unit(p["w"]) * nn.softplus(p["g"]),
    "exponential gain alone": lambda p: p["w"] * jnp.exp(p["g"]),
    "standardized": lambda p: standardized(p["w"]) * p["g"],
    "spectral with a gain": lambda p: p["w"] / jnp.linalg.norm(p["w"], 2) * p["g"],
    "gain alone": lambda p: p["w"] * p["g"],
    "low rank": lambda p: p["w"] + 2 * p["a"] @ p["b"],
    "low rank, transposed": lambda p: (p["b"].T @ p["a"].T + p["w"].T).T,
    "dora": lambda p: (v := p["w"] + p["a"] @ p["b"]) / jnp.linalg.norm(v, axis=0) * p["g"],
    "straight through": lambda p: straight_through(p["w"]),
    "factor, then quantized": lambda p: straight_through(p["w"] * 0.25),
    "quantized, then a factor": lambda p: symmetric(p["w"]) * 0.25,
    "with a zero point": lambda p: 3 * asymmetric(p["w"]),
    "rounded": lambda p: jnp.clip(jnp.round(p["w"] * 128), -127, 127) / 128,
    "fp8": lambda p: p["w"].astype(jnp.float8_e4m3fn).astype(float),
}


def traced(formula):
    shapes = {"w": (INPUTS, OUTPUTS), "g": (OUTPUTS,), "a": (INPUTS, 2), "b": (2, OUTPUTS)}
    params = {name: jnp.full(shape, 0.5) for name, shape in shapes.items()}
    params["bias"] = jnp.ones(OUTPUTS)
    return jinit.trace(lambda p, x: x @ formula(p) + p["bias"], X, params=params)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_recipe_sets_the_weight_that_is_applied(name, key):
    net = traced(FORMULAS[name])
    layer = net.layers[0]
    assert (layer.path, layer.kind, layer.role, layer.bias) == ("w", "dense", "head", "bias")
    assert (layer.fan_in, layer.fan_out, net.unexamined) == (INPUTS, OUTPUTS, ())
    applied = FORMULAS[name](jinit.init(key, net, jinit.he_normal()))
    assert_variance(applied, 2 / INPUTS, kurtosis=10)  # A mask of density 0.3 has 3 / 0.3.


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"rounded", "fp8"}))
def test_lsuv_sets_the_weight_that_is_applied(name, key):
    net = traced(FORMULAS[name])
    params = jinit.init(key, net, recipes.pytorch()) | {"b": jnp.full((2, OUTPUTS), 0.1)}
    params, _ = jinit.lsuv(net, params, X)
    assert (X @ FORMULAS[name](params) + params["bias"]).std() == pytest.approx(1, abs=1e-3)


BASE = np.random.default_rng(2).standard_normal((INPUTS, OUTPUTS), "f")
CANNOT_BE_SET = {
    "identity beside it": lambda p: jnp.eye(INPUTS, OUTPUTS) + p["w"],
    "frozen base": lambda p: BASE + 0.1 * p["w"],
    "learned noise": lambda p: p["w"] + p["g"] * BASE,
    "filled": lambda p: jnp.where(MASK, p["w"], 1.0),
    "bounded below": lambda p: jnp.maximum(p["w"], 1.0),
    "binary": lambda p: p["w"] + lax.stop_gradient(jnp.sign(p["w"]) - p["w"]),
    "adapter with a fixed matrix": lambda p: p["w"] + BASE[:, :2] @ p["b"],
}


@pytest.mark.parametrize("name", CANNOT_BE_SET)
def test_a_weight_that_cannot_be_set_is_kept_and_the_tools_say_so(name, key):
    formula = CANNOT_BE_SET[name]
    net = traced(formula)
    params = jinit.init(key, net)
    scaled, info = jinit.lsuv(net, params, X)
    for result in (params, scaled):
        assert all(np.all(result[leaf] == 0.5) for leaf in "wgab")
    assert "w" in info.skipped
    assert "w" in jinit.plan(net).obstacles


def test_the_plan_names_a_factor_that_it_cannot_set():
    plan = jinit.plan(traced(lambda p: p["w"] * nn.sigmoid(p["g"])))
    assert "a learned factor beside it" in plan["w"][0].reason
    assert "g" in plan.kept


def test_a_positive_gain_cannot_give_zero(key):
    with pytest.raises(ValueError, match="gain is never zero"):
        jinit.init(key, traced(FORMULAS["exponential gain"]), jinit.zeros)


def test_each_side_of_a_low_rank_product_has_its_own_form(key):
    def factored(p):
        return (3 * p["a"]) @ (p["b"] * p["g"])

    params = jinit.init(key, traced(factored), jinit.ones)
    np.testing.assert_allclose(factored(params), 2, rtol=1e-5)  # The rank.


def test_an_adapters_factor_can_stand_anywhere(key):
    updates = [lambda a, b: 4 * a @ b, lambda a, b: 4 * (a @ b), lambda a, b: a @ (4 * b)]
    nets = [traced(lambda p, update=update: p["w"] + update(p["a"], p["b"])) for update in updates]
    assert_trees_all_equal(*(jinit.init(key, net) for net in nets))


def test_lsuv_measures_after_a_step_size_that_multiplies_the_result(key):
    def model(w, x):
        step = jnp.abs(w).max(0) / 127
        return (x @ jnp.round(w / step)) * step

    scaled, _ = jinit.lsuv(jinit.trace(model, X, params=BASE), BASE, X)
    assert model(scaled, X).std() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("add", [lambda y, b: y + (b + 1), lambda y, b: y + 1 + b])
def test_lsuv_does_not_scale_a_number_that_is_added(add):
    def model(p, x):
        return nn.relu(add(x @ p["w"], p["b"])) @ p["head"]

    params = {"w": BASE, "b": BASE[0], "head": BASE.T}
    scaled, _ = jinit.lsuv(jinit.trace(model, X, params=params), params, X)
    assert model(scaled, X).std() == pytest.approx(1, abs=1e-3)


def test_weight_norm_applies_exactly_what_was_drawn(key):
    model = zoo.module(lambda _, x: nn.WeightNorm(nn.Dense(OUTPUTS))(x))
    net = jinit.trace(model, X)
    applied = model.apply(jinit.init(key, net, jinit.orthogonal(3)), jnp.eye(INPUTS))
    np.testing.assert_allclose(applied @ applied.T, 9 * np.eye(INPUTS), atol=1e-4)


def test_a_zero_under_weight_norm_is_a_zero_gain_that_can_learn(key):
    formula = FORMULAS["weight norm"]
    params = jinit.init(key, traced(formula), jinit.zeros)
    assert not formula(params).any()
    assert jax.grad(lambda p: formula(p).sum())(params)["g"].all()


def test_resetting_one_block_keeps_the_gains_of_the_others(key):
    def model(p, x):
        return jnp.split(x @ FORMULAS["weight norm"](p), 2, axis=-1)

    trained = {"w": jinit.normal(1.0)(key, (INPUTS, OUTPUTS)), "g": jnp.full(OUTPUTS, 7.0)}
    net = jinit.trace(model, X, params=trained)
    reset = recipes.rule(jinit.zeros, where=lambda layer: layer.block == 0)
    first, second = model(jinit.init(key, net, reset), X)
    assert not first.any()
    np.testing.assert_array_equal(second, model(trained, X)[1])


def test_a_rule_that_names_a_leaf_sets_it_as_it_is_stored(key):
    net = traced(FORMULAS["factor"])
    assert np.all(jinit.init(key, net, recipes.rule(jinit.ones, path="w"))["w"] == 1)
    assert np.all(jinit.init(key, net, recipes.rule(jinit.ones, kind="dense"))["w"] == 10)


@pytest.mark.parametrize("name", ["weight norm", "gain with an offset", "factors"])
def test_gradinit_scales_the_weight_that_is_applied(name, key):
    net = traced(FORMULAS[name])
    before = jinit.init(key, net, jinit.he_normal(gain=4))
    after, info = jinit.gradinit(net, before, X, targets=np.arange(len(X)) % OUTPUTS, steps=10)
    assert abs(info.factors["w"] - 1) > 0.05
    expected = info.factors["w"] * FORMULAS[name](before)
    np.testing.assert_allclose(FORMULAS[name](after), expected, rtol=1e-4)


def test_spectral_norm_fixes_the_scale(key):
    model = zoo.module(lambda _, x: nn.SpectralNorm(nn.Dense(8))(x, update_stats=True))
    net = jinit.trace(model, X)
    assert [(layer.kind, layer.fan_in, layer.role) for layer in net.layers] == [
        ("dense", 48, "head")
    ]
    assert "only in direction" in str(jinit.plan(net))
    _, info = jinit.lsuv(net, jinit.init(key, net), X)
    assert "fixes its scale" in info.skipped["params/Dense_0/kernel"]
    with pytest.raises(ValueError, match="to act as zero"):
        jinit.init(key, net, jinit.zeros)

    variables = jax.eval_shape(model.init, key, X)
    as_function = jinit.trace(lambda v, x: model.apply(v, x, mutable=True)[0], X, params=variables)
    assert not as_function.parameters["batch_stats/SpectralNorm_0/Dense_0/kernel/u"].is_trainable


def test_fp8_dots(key):
    model = zoo.mlp(3, 64, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    nets = jinit.trace(model, X), jinit.trace(zoo.mlp(3, 64), X)
    assert_trees_all_equal(*(jinit.init(key, net)["params"] for net in nets))
    params, _ = jinit.lsuv(nets[0], jinit.init(key, nets[0], jinit.he_normal()), X)
    assert model.apply(params, X).std() == pytest.approx(1, abs=0.05)


def test_quantized_signals_change_no_fact():
    def model(p, x, quantize):
        hidden = nn.relu(quantize(x) @ quantize(p["a"]) + p["b"])
        return x + quantize(hidden) @ quantize(p["c"])

    params = {"a": jnp.ones((INPUTS, 8)), "b": jnp.ones(8), "c": jnp.ones((8, INPUTS))}
    plans = [
        str(jinit.plan(jinit.trace(model, X, params=params, quantize=quantize)))
        for quantize in (straight_through, lambda x: x)
    ]
    assert plans[0] == plans[1]


@pytest.mark.parametrize(("gate", "stored"), [(lambda g: 1 + g, -1), (jnp.tanh, 0)])
def test_a_closer_is_zero_as_it_is_applied(gate, stored, key):
    params = {"w": jnp.ones((INPUTS, INPUTS)), "g": jnp.ones(())}
    net = jinit.trace(lambda p, x: x + gate(p["g"]) * (x @ p["w"]), X, params=params)
    assert jinit.init(key, net, recipes.rezero())["g"] == stored


def test_a_gate_that_cannot_be_zero_is_no_closer():
    params = {"w": jnp.ones((INPUTS, INPUTS)), "g": jnp.ones(())}
    net = jinit.trace(lambda p, x: x + nn.sigmoid(p["g"]) * (x @ p["w"]), X, params=params)
    assert [layer.path for layer in net.layers if layer.closes_residual] == ["w"]


def test_factors_on_the_signal_are_kept_and_not_undone(key):
    params = {"w": jnp.ones((INPUTS, OUTPUTS)), "b": jnp.ones(OUTPUTS)}
    net = jinit.trace(lambda p, x: (x / 4 @ p["w"]) * 3 + p["b"] * 0.5, X, params=params)
    (layer,) = net.layers
    assert (layer.input_factor, layer.output_factor, layer.bias) == (0.25, 3, "b")
    params = jinit.init(key, net, recipes.rule(jinit.he_normal(), bias=jinit.ones))
    assert_variance(params["w"], 2 / INPUTS)
    assert np.all(params["b"] == 2)


def test_a_bias_after_a_sum_of_products_is_placed_gate_by_gate():
    def model(p, xs):
        def step(h, x):
            gate, candidate = jnp.split(x @ p["in"] + h @ p["state"] + p["bias"], 2, axis=-1)
            return nn.sigmoid(gate) * jnp.tanh(candidate), None

        return lax.scan(step, jnp.zeros((2, 4)), xs)[0]

    params = {"in": jnp.ones((3, 8)), "state": jnp.ones((4, 8)), "bias": jnp.ones(8)}
    net = jinit.trace(model, jnp.ones((5, 2, 3)), params=params)
    assert [(each.name, each.bias, each.activation, each.role) for each in net.layers] == [
        ("in[0]", "bias", "sigmoid", None),
        ("in[1]", "bias", "tanh", None),
        ("state[0]", None, "sigmoid", "recurrent"),
        ("state[1]", None, "tanh", "recurrent"),
    ]


def test_what_each_axis_of_a_leaf_means():
    net = jinit.trace(zoo.scanned_mlp(), X)
    stack = next(each for each in net.parameters.values() if len(each.shape) == 3)
    assert stack.uses[0].axes == ("stack", "input", "output")
    tied = jinit.trace(zoo.gpt(1), zoo.TOKENS).parameters
    assert [use.axes for use in tied["params/Embed_0/embedding"].uses] == [
        ("input", "output"),
        ("output", "input"),
    ]
    heads = tied["params/MultiHeadDotProductAttention_0/out/kernel"]
    assert heads.uses[0].axes == ("input", "input", "output")
