"""GradInit against its own definition, and against training."""

import jax
import numpy as np
import optax
import pytest

import jinit
from tests import zoo


@pytest.mark.parametrize(("optimizer", "order", "gamma"), [("sgd", 2, 1), ("adam", 1, 100)])
def test_it_scales_each_tensor_until_the_gradient_is_bounded(optimizer, order, gamma, digits, key):
    model, (x, y) = zoo.mlp(4), (array[:128] for array in digits.train)
    net = jinit.trace(model, x)
    before = jinit.init(key, net, jinit.he_normal(gain=3))
    after, info = jinit.gradinit(net, before, x, targets=y, optimizer=optimizer)

    def norm(params):
        loss = optax.softmax_cross_entropy_with_integer_labels
        grads = jax.grad(lambda p: loss(model.apply(p, x), y).mean())(params)
        return np.linalg.norm(np.concatenate(jax.tree.leaves(grads), axis=None), order)

    assert info.gradient_norms[0] == pytest.approx(norm(before), 1e-3)
    assert norm(after) < 1.2 * gamma < norm(before) / 10
    kernels = (p["params"]["Dense_1"]["kernel"] for p in (after, before))
    np.testing.assert_allclose(np.divide(*kernels), info.factors["params/Dense_1/kernel"], 1e-5)


def test_it_rescues_a_scanned_network_that_does_not_train(digits, key):
    model, (x, y) = zoo.scanned_mlp(10, 64), digits.train
    net = jinit.trace(model, x)
    sick = jinit.init(key, net, jinit.he_normal(gain=0.4))
    cured, _ = jinit.gradinit(net, sick, x, targets=y, learning_rate=0.01)
    starts = {"sick": lambda _: sick, "cured": lambda _: cured}
    result = jinit.sweep(model, starts, *digits, seeds=1, steps=400, progress=False)
    before, after = result.metrics["test_accuracy"].max(-1).ravel()
    assert before < 0.2
    assert after > 0.8


def test_bad_data(key):
    net = jinit.trace(zoo.mlp(), x := np.full((4, 3), np.nan, "f"))
    with pytest.raises(ValueError, match="not finite"):
        jinit.gradinit(net, jinit.init(key, net), x, targets=np.arange(4))
    with pytest.raises(ValueError, match="one length"):
        jinit.gradinit(net, jinit.init(key, net), x, targets=np.arange(3))


def test_each_slice_of_a_python_loop_gets_its_own_scale(digits):
    def model(p, x):
        for i in range(3):
            x = jax.nn.relu(x @ p["w"][i] + p["b"][i])
        return x

    draw, (x, y) = np.random.default_rng(0), digits.train
    before = {"w": draw.standard_normal((3, 64, 64), "f"), "b": draw.standard_normal((3, 64), "f")}
    after, info = jinit.gradinit(
        jinit.trace(model, x, params=before), before, x, targets=y, steps=5
    )
    for name in before:
        ratios = (after[name] / before[name]).reshape(3, -1)[:, 0]
        np.testing.assert_allclose([info.factors[f"{name}:{i}"] for i in range(3)], ratios, 1e-5)
        assert np.all(ratios != 1)
