"""Each named recipe against its published rule."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from chex import assert_trees_all_equal
from flax.traverse_util import flatten_dict
from jax import numpy as jnp

import jinit
from jinit import recipes
from jinit.testing import assert_variance
from tests import zoo

X = np.random.default_rng(0).standard_normal((64, 16), "f")
ATTENTION = "MultiHeadDotProductAttention_0"


def start(model, x, recipe, **options):
    variables = jinit.init(jax.random.key(0), jinit.trace(model, x), recipe, **options)
    return variables, flatten_dict(variables["params"], sep="/")


def planned_std(model, x, recipe, path):
    return jinit.plan(jinit.trace(model, x), recipe)[f"params/{path}"][0].variance ** 0.5


@pytest.mark.parametrize(
    ("activation", "variance"),
    [(nn.relu, 2 / 16), (nn.tanh, 2 / 272), (lambda x: nn.leaky_relu(x, 0.5), 2 / 1.25 / 16)],
)
def test_by_activation(activation, variance):
    model = zoo.mlp(2, 256, activation, bias_init=nn.initializers.ones)
    _, leaves = start(model, X, recipes.by_activation())
    assert_variance(leaves["Dense_0/kernel"], variance)
    assert not leaves["Dense_0/bias"].any()


def test_zero_residual_zeroes_the_last_norm_or_else_the_kernel():
    _, leaves = start(zoo.resnet, jnp.ones(zoo.IMAGES), recipes.zero_residual())
    zeros = [path for path, x in leaves.items() if not path.endswith("bias") and not x.any()]
    assert zeros == ["BatchNorm_2/scale", "BatchNorm_4/scale"]
    model = zoo.residual_mlp()
    variables, p = start(model, X, recipes.zero_residual())
    np.testing.assert_allclose(
        model.apply(variables, X), X @ p["Dense_0/kernel"] @ p["Dense_7/kernel"], atol=1e-4
    )
    assert_variance(start(model, X, recipes.zero_residual(0.1))[1]["Dense_1/kernel"], 0.02 / 32)


def test_under_rezero_only_the_gates_learn_inside_the_branches():
    model = zoo.residual_mlp(2, gate=nn.initializers.ones)
    grads = jax.grad(lambda p: model.apply(p, X).var())(start(model, X, recipes.rezero())[0])
    moving = {name for name, x in grads["params"].items() if optax.tree.norm(x) > 0}
    assert moving == {"Dense_0", "Dense_5", "g0", "g1"}


def test_fixup():
    model = zoo.residual_mlp(54, 4)
    assert planned_std(model, X, recipes.fixup(), "Dense_2/kernel") == pytest.approx(
        0.13608 * 0.5**0.5, 1e-4
    )
    variables, leaves = start(model, X, recipes.fixup())
    assert not leaves["Dense_1/kernel"].any()
    assert not model.apply(variables, X).any()


def test_fixup_with_three_layers_in_a_branch():
    def model(_, x):
        for _ in range(16):
            x = x + nn.Dense(16)(nn.relu(nn.Dense(16)(nn.relu(nn.Dense(16)(x)))))
        return x

    assert planned_std(zoo.module(model), X, recipes.fixup(), "Dense_1/kernel") == pytest.approx(
        0.5 / 8**0.5
    )


@pytest.mark.parametrize(
    ("recipe", "path", "std"),
    [
        (recipes.transformer(), f"{ATTENTION}/query/kernel", 64**-0.5),
        (recipes.transformer(), f"{ATTENTION}/value/kernel", 32**-0.5),
        (recipes.transformer(value_gain=0.5**0.5), f"{ATTENTION}/value/kernel", 64**-0.5),
        (recipes.nlp(), "Embed_0/embedding", 0.02),
        (recipes.nlp(), f"{ATTENTION}/key/kernel", (32 * 8) ** -0.5),
        (recipes.gpt2(), "Dense_0/kernel", 0.02),
        (recipes.gpt2(), f"{ATTENTION}/out/kernel", 0.01),
        (recipes.scaled(recipes.gpt2(), closers=0.5, attention=4), f"{ATTENTION}/out/kernel", 0.02),
        (recipes.scaled(recipes.gpt2(), input=2, feed_forward=3), "Embed_0/embedding", 0.04),
        (recipes.scaled(recipes.gpt2(), input=2, feed_forward=3), "Dense_0/kernel", 0.06),
    ],
)
def test_transformer_recipes(recipe, path, std):
    assert_variance(start(zoo.gpt(), zoo.TOKENS, recipe)[1][path], std**2)


def test_vision():
    _, leaves = start(zoo.resnet, jnp.ones(zoo.IMAGES), recipes.vision(0.5))
    assert_variance(leaves["Conv_4/kernel"], 0.25 * 2 / 144)
    assert_variance(leaves["Dense_0/kernel"], 0.005**2)


def test_policy():
    def actor_critic(_, x):
        x = nn.tanh(nn.Dense(16)(x))
        return nn.Dense(4)(x), nn.Dense(1)(x)

    model = zoo.module(actor_critic)
    variables, leaves = start(model, X, recipes.policy(expected_return=7))
    shares = nn.softmax(model.apply(variables, X)[0])
    assert -(shares * np.log(shares)).sum(1).mean() == pytest.approx(np.log(4), abs=1e-3)
    np.testing.assert_allclose(np.linalg.svd(leaves["Dense_0/kernel"])[1], 2**0.5, 1e-5)
    assert np.linalg.norm(leaves["Dense_2/kernel"]) == pytest.approx(1, 1e-5)
    assert leaves["Dense_2/bias"] == 7


def test_transfer_changes_only_the_head(key):
    model = zoo.mlp(bias_init=nn.initializers.ones)
    trained = model.init(key, X)
    new = start(model, X, recipes.transfer(), params=trained)[0]["params"]
    head, _ = new.pop("Dense_2"), trained["params"].pop("Dense_2")
    assert_trees_all_equal(new, trained["params"])
    assert_variance(head["kernel"], 1e-6)
    assert not head["bias"].any()


def test_transfer_spares_a_tied_embedding():
    trained, _ = start(zoo.gpt(1), zoo.TOKENS, recipes.gpt2())
    with pytest.warns(UserWarning, match="tied to embedding"):
        assert_trees_all_equal(
            start(zoo.gpt(1), zoo.TOKENS, recipes.transfer(), params=trained)[0], trained
        )


@pytest.mark.parametrize("activation", [nn.relu, nn.gelu, nn.silu, nn.softplus])
@pytest.mark.parametrize("width", [32, 33])
def test_auto_makes_a_deep_chain_linear(activation, width):
    model = zoo.mlp(40, width, activation)
    variables, _ = start(model, X, recipes.auto())
    y = model.apply(variables, X)
    np.testing.assert_allclose(model.apply(variables, X + X[::-1]), y + y[::-1], atol=2e-3)
    assert y.std() == pytest.approx(0.4, abs=0.05)


@pytest.mark.parametrize("name", zoo.ALL)
def test_auto_starts_every_model_healthy(name, key):
    model, inputs = zoo.ALL[name]
    net = jinit.trace(model, *inputs)
    report = jinit.diagnose(net, jinit.init(key, net), *inputs)
    assert {x.code for x in report.findings} <= {"redundant-bias"}


@pytest.mark.parametrize(
    ("model", "x", "classes"),
    [(zoo.residual_mlp(100, 16), X, 10), (zoo.gpt(24), np.arange(256).reshape(8, 32) % 100, 100)],
)
def test_auto_starts_deep_residual_models_near_ln_classes(model, x, classes):
    logits = model.apply(start(model, x, recipes.auto())[0], x)
    # Logits of std s cost s² / 2 over ln(classes), for labels that they know nothing about.
    assert -nn.log_softmax(logits).mean() == pytest.approx(np.log(classes), abs=0.2)
