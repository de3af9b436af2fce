"""LSUV against what the model itself then computes, and against the PyTorch package."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from chex import assert_trees_all_close, assert_trees_all_equal
from flax.traverse_util import flatten_dict
from jax import numpy as jnp

import jinit
from jinit import recipes
from tests import zoo

X = 3 * np.random.default_rng(0).standard_normal((64, 12), "f") + 1


def prepare(model, *inputs, recipe=None):
    net = jinit.trace(model, *(x[:1] for x in inputs))
    return net, jinit.init(jax.random.key(0), net, recipe or recipes.pytorch())


def output_stds(model, params, *inputs):
    def is_kernel(module, _):
        return isinstance(module, nn.Dense | nn.DenseGeneral | nn.Conv | nn.ConvTranspose)

    options = {"mutable": True, "rngs": {"params": jax.random.key(0)}}
    run = jax.jit(lambda p: model.apply(p, *inputs, capture_intermediates=is_kernel, **options))
    seen = flatten_dict(run(params)[1]["intermediates"])
    return {path[:-1]: float(calls[0].std()) for path, calls in seen.items()}


@pytest.mark.parametrize("name", ["mlp", "resnet", "depthwise", "unet", "gpt"])
def test_every_layer_gets_unit_variance(name):
    model, inputs = zoo.ALL[name]
    params, _ = jinit.lsuv(*prepare(model, *inputs), *inputs)
    np.testing.assert_allclose(list(output_stds(model, params, *inputs).values()), 1, atol=1e-3)


def test_layers_are_taken_in_the_order_they_run_and_shared_ones_once():
    def run(_, x):
        last, shared, first = nn.Dense(4), nn.Dense(8), nn.Dense(8)
        return last(shared(nn.relu(shared(nn.relu(first(x))))))

    params, info = jinit.lsuv(*prepare(model := zoo.module(run), X), X, target=0.5)
    np.testing.assert_allclose(list(output_stds(model, params, X).values()), 0.5, atol=1e-3)
    assert list(info.factors) == [f"params/Dense_{i}/kernel" for i in (2, 1, 0)]


@pytest.mark.parametrize("reverse", [False, True])
def test_each_slice_of_a_scan(reverse):
    def model(p, x):
        return jax.lax.scan(
            lambda x, p: (jnp.tanh(y := x @ p[0] + p[1]), y.std()), x, p, reverse=reverse
        )

    draw = np.random.default_rng(1)
    params = draw.standard_normal((5, 12, 12), "f"), draw.standard_normal((5, 12), "f")
    params, _ = jinit.lsuv(jinit.trace(model, X, params=params), params, X)
    np.testing.assert_allclose(model(params, X)[1], 1, atol=1e-3)


def test_each_fused_block_and_each_expert():
    def model(w, x):
        a, b = jnp.split(x @ w["fused"], 2, axis=-1)
        y = jnp.einsum("ebd,edf->ebf", jnp.stack([a * b, 9 * b]), w["experts"])
        return a.std(), b.std(), *y.std((1, 2))

    params = {"fused": X[:12] * np.arange(12, dtype="f"), "experts": X[:4].reshape(2, 6, 4)}
    params, _ = jinit.lsuv(jinit.trace(model, X, params=params), params, X)
    np.testing.assert_allclose(model(params, X), 1, atol=1e-3)


def test_a_subset():
    net, before = prepare(model := zoo.mlp(), X)
    after, _ = jinit.lsuv(net, before, X, path="Dense_1")
    assert_trees_all_equal(after["params"]["Dense_0"], before["params"]["Dense_0"])
    assert output_stds(model, after, X)["Dense_1",] == pytest.approx(1, abs=1e-3)


def test_what_is_left_alone_is_reported():
    _, info = jinit.lsuv(*prepare(zoo.residual_mlp(1), X, recipe=recipes.zero_residual()), X)
    assert info.skipped == {"params/Dense_1/kernel": "is zero"}
    for name, count, reason in (("gru", 3, "is recurrent"), ("gpt", 1, "first used as embedding")):
        model, inputs = zoo.ALL[name]
        assert str(jinit.lsuv(*prepare(model, *inputs), *inputs)[1]).count(reason) == count


def test_jit_and_vmap():
    net, params = prepare(zoo.mlp(), X)
    batched, _ = jax.jit(jax.vmap(lambda x: jinit.lsuv(net, params, x)))(np.stack([X, 2 * X]))
    alone, _ = jinit.lsuv(net, params, 2 * X)
    assert_trees_all_close(jax.tree.map(lambda x: x[1], batched), alone, atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_a_bad_batch_is_an_error_even_with_biases(value, wrap):
    net, params = prepare(zoo.mlp(), X)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="params/Dense_0/kernel"):
        jax.block_until_ready(wrap(lambda x: jinit.lsuv(net, params, x))(np.full_like(X, value)))


def test_nnx(nnx):
    model = nnx.Linear(12, 8, rngs=nnx.Rngs(0))
    nnx.update(model, jinit.lsuv(jinit.trace(model, X), nnx.state(model), X)[0])
    assert model(X).std() == pytest.approx(1, abs=1e-3)


def test_agrees_with_the_pytorch_package():
    torch, package = pytest.importorskip("torch"), pytest.importorskip("lsuv")
    net, params = prepare(zoo.mlp(4), X, recipe=jinit.orthogonal(0.3))
    layers = []
    for layer in params["params"].values():
        layers += [linear := torch.nn.Linear(*layer["kernel"].shape), torch.nn.ReLU()]
        linear.load_state_dict(
            {"weight": torch.tensor(np.array(layer["kernel"].T)), "bias": 0 * linear.bias}
        )
    package.lsuv_with_singlebatch(
        torch.nn.Sequential(*layers[:-1]), torch.tensor(X), do_orthonorm=False, verbose=False
    )
    for ours, theirs in zip(
        jinit.lsuv(net, params, X)[0]["params"].values(), layers[::2], strict=True
    ):
        np.testing.assert_allclose(ours["kernel"].T, theirs.weight.detach(), rtol=0.1)


def test_each_slice_of_a_python_loop_is_reported():
    def model(w, x):
        return [(x := x @ w[i]).std() for i in range(3)]

    weights = np.random.default_rng(1).standard_normal((3, 12, 12), "f")
    scaled, info = jinit.lsuv(jinit.trace(model, X, params=weights), weights, X)
    np.testing.assert_allclose(model(scaled, X), 1, atol=1e-3)
    assert list(info.factors) == [":0", ":1", ":2"]
    np.testing.assert_allclose(list(info.factors.values()), (scaled / weights)[:, 0, 0], 1e-5)


def test_overlapping_slices_are_left_alone():
    net = jinit.trace(lambda w, x: (x @ w[:, :8], x @ w[:, 4:]), X, params=X[:12])
    params, info = jinit.lsuv(net, X[:12], X)
    np.testing.assert_array_equal(params, X[:12])
    assert list(info.skipped.values()) == ["shares some of its entries with another weight"] * 2


@pytest.mark.parametrize("norm", [nn.LayerNorm, lambda: nn.BatchNorm(False)])
def test_rounding_errors_do_not_pass_for_variation(norm):
    model = zoo.module(lambda _, x: nn.Dense(1)(nn.relu(norm()(nn.Dense(8)(x)))))
    x = np.full((33, 16), 0.3, "f")
    with pytest.raises(ValueError, match="does not vary"):
        jinit.lsuv(*prepare(model, x, recipe=recipes.auto()), x)


def test_a_mean_in_bfloat16_does_not_pass_for_rounding():
    model = nn.Dense(2, dtype=jnp.bfloat16)
    params, _ = jinit.lsuv(*prepare(model, X, recipe=jinit.ones), X)
    assert model.apply(params, X).astype(float).std() == pytest.approx(1, abs=0.02)
