"""One cause gives one finding, its fix works, and deliberate oddities raise no alarm."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from jax import numpy as jnp

import jinit
from jinit import recipes
from tests import zoo

X = np.random.default_rng(0).standard_normal((64, 16), "f")
HE, SHALLOW, DEEP = jinit.he_normal(), zoo.mlp(4, 64), zoo.mlp(30, 64)


def loss(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, np.arange(64) % 10)


@zoo.module
def attends(_, x):
    return nn.Dense(10)(nn.MultiHeadAttention(2)(jnp.stack([x, -x, x[::-1], -x[::-1]], 1))[:, 0])


def same_key(key, shape, dtype):
    return HE(jax.random.key(0), shape, dtype)


@pytest.mark.parametrize(
    ("code", "is_error", "model", "recipe", "x"),
    [
        ("vanishing-signal", True, DEEP, jinit.lecun_normal(), X),
        ("vanishing-signal", True, DEEP, jinit.normal(1e-3), X),
        ("vanishing-signal", True, zoo.mlp(100, 128), HE, X),
        ("exploding-signal", True, SHALLOW, jinit.normal(1.0), X),
        ("exploding-signal", True, DEEP, jinit.normal(100.0), X),
        ("vanishing-gradient", True, zoo.mlp(12, 64, nn.sigmoid), jinit.xavier_uniform(), X),
        ("exploding-gradient", True, zoo.mlp(40, 64, nn.tanh), jinit.lecun_normal(gain=2), X),
        ("no-gradient", True, SHALLOW, jinit.zeros, X),
        ("saturated", True, zoo.mlp(4, 64, nn.tanh), jinit.normal(2.0), X),
        ("dead-units", True, SHALLOW, recipes.rule(HE, bias=jinit.constant(-9.0)), X),
        ("symmetric", True, SHALLOW, jinit.constant(0.1), X),
        ("symmetric", True, zoo.mlp(3, 64, nn.sigmoid), jinit.zeros, X),
        ("duplicate-weights", False, SHALLOW, same_key, X),
        ("biased-weights", True, SHALLOW, jinit.uniform(1.0), X),
        ("non-finite", True, SHALLOW, HE, np.where(X > 3, np.nan, X)),
        (
            "attention-saturated",
            True,
            attends,
            [recipes.rule(jinit.normal(9.0), role="query"), HE],
            X,
        ),
        ("initial-loss", True, SHALLOW, [recipes.rule(jinit.normal(9.0), role="head"), HE], X),
        ("unnormalized-input", True, SHALLOW, HE, 70 * X + 120),
    ],
)
def test_one_cause_one_finding_and_a_fix_that_works(code, is_error, model, recipe, x, key):
    net = jinit.trace(model, x)
    scope = {"jax": jax, "jinit": jinit, "net": net, "params": jinit.init(key, net, recipe), "x": x}
    report = jinit.diagnose(net, scope["params"], x, loss=loss)
    assert ([finding.code for finding in report.findings], report.ok) == ([code], not is_error)
    assert set(report.findings[0].layers) <= {layer.name for layer in report.layers}
    exec(report.findings[0].fix, scope)
    assert not jinit.diagnose(net, scope["params"], scope["x"], loss=loss).findings


def test_a_halving_signal_calls_for_he(key):
    net = jinit.trace(DEEP, X)
    (finding,) = jinit.diagnose(net, jinit.init(key, net, []), X).findings
    assert "he_normal()" in finding.fix
    assert float(finding.message.split()[-1][:-1]) == pytest.approx(0.5, abs=0.1)


def test_a_nan_weight_is_named(key):
    params = jinit.init(key, net := jinit.trace(SHALLOW, X))
    params["params"]["Dense_2"]["kernel"] *= np.nan
    (finding,) = jinit.diagnose(net, params, X).findings
    assert (finding.code, finding.layers) == ("non-finite", ("params/Dense_2/kernel",))


def test_a_bias_before_batch_norm_is_advice(key):
    model, inputs = zoo.ALL["resnet"]
    report = jinit.diagnose(net := jinit.trace(model, *inputs), jinit.init(key, net), *inputs)
    assert [(x.code, x.layers) for x in report.findings] == [
        ("redundant-bias", ("params/Conv_0/bias",))
    ]
    assert report.ok


@zoo.module
def lora(_, x):
    adapter = nn.Dense(32, use_bias=False, kernel_init=jinit.zeros)(nn.Dense(2, use_bias=False)(x))
    return nn.Dense(10)(nn.relu(nn.Dense(32)(x) + adapter))


@pytest.mark.parametrize(
    ("model", "recipe"),
    [
        (zoo.residual_mlp(), recipes.fixup()),
        (zoo.residual_mlp(), recipes.zero_residual()),
        (zoo.residual_mlp(gate=jinit.ones), recipes.rezero()),
        (lora, []),
        (DEEP, HE),
        (zoo.mlp(4, 16), jinit.identity()),
        (SHALLOW, recipes.policy()),
        (SHALLOW, recipes.pytorch()),
    ],
)
def test_healthy_starts(model, recipe, key):
    net = jinit.trace(model, X)
    assert jinit.diagnose(net, jinit.init(key, net, recipe), X, loss=loss).findings == ()


def test_a_scale_that_only_evaluation_mode_has_is_no_error(key):
    (x,) = zoo.ALL["resnet"][1]
    net = jinit.trace(zoo.resnet, x, train=False)
    report = jinit.diagnose(net, jinit.init(key, net, jinit.normal(1.0)), x)
    assert report.ok
    assert "train=True" in report.findings[0].fix


def test_the_input_is_judged_as_the_first_layer_gets_it(key):
    net = jinit.trace(zoo.module(lambda _, x: nn.Dense(4)(x / 255)), X)
    assert not jinit.diagnose(net, jinit.init(key, net), 255 * X).findings
    net = jinit.trace(SHALLOW, X)
    (finding,) = jinit.diagnose(net, jinit.init(key, net), 0 * X).findings
    assert (finding.code, finding.severity) == ("unnormalized-input", "error")


def test_assert_healthy(key):
    net = jinit.trace(SHALLOW, X)
    jinit.testing.assert_healthy(net, jinit.init(key, net), X)
    with pytest.raises(AssertionError, match=r"no-gradient(.|\n)*fix: +params ="):
        jinit.testing.assert_healthy(net, jinit.init(key, net, jinit.zeros), X)


def test_the_probe_finds_the_edge_of_stability():
    """On `(w·x)²` with x = 1, each step multiplies w by `1 - 2 × rate`."""
    w, x = jnp.ones((1, 1)), jnp.ones((1, 1))
    probe = jinit.probe_rates(
        jinit.trace(lambda w, x: x @ w, x, params=w),
        w,
        x,
        loss=jnp.square,
        rates=[1e-4, 0.1, 0.9, 1.1],
    )
    assert [trial.verdict for trial in probe.trials] == [
        "stalled",
        "learning",
        "learning",
        "exploding",
    ]
    assert probe.trials[1].losses[3] == pytest.approx(0.8**6, 1e-5)
    assert probe.rate == 0.1


@pytest.mark.parametrize(("stddev", "word"), [(1e-3, "small"), (30.0, "large")])
def test_the_probe_asks_for_another_scale(stddev, word, key):
    net = jinit.trace(zoo.mlp(6), X)
    probe = jinit.probe_rates(net, jinit.init(key, net, jinit.normal(stddev)), X, loss=loss)
    assert (probe.rate, probe.trials[0].rate) == (None, 1e-4)
    assert f"too {word}" in str(probe)
