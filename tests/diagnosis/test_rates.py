"""What `probe_rates` blames, and what it lets the optimizer see."""

import jax
import numpy as np
import optax
import pytest
from jax import numpy as jnp

import jinit
from tests import zoo

X = np.random.default_rng(0).standard_normal((64, 8), "f")
Y = X[:, :4].argmax(1)
MODEL = zoo.mlp(3, 16, classes=4)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def classify(logits):
    return cross_entropy(logits, Y)


@pytest.fixture(scope="module")
def net():
    return jinit.trace(MODEL, X)


@pytest.fixture(scope="module")
def params(net):
    return jinit.init(jax.random.key(0), net)


@pytest.mark.parametrize(
    ("x", "loss", "cause"),
    [
        (np.where(X > 2, np.nan, X), classify, "batch holds NaN"),
        (np.vstack([X, X[:1] * np.nan]), lambda logits: classify(logits[:-1]), "batch holds NaN"),
        (X[:0], lambda logits: cross_entropy(logits, Y[:0]), "batch is empty"),
        (X, lambda logits: cross_entropy(logits, Y + 1), "labels outside"),
        (X, lambda logits: jnp.sqrt(logits - logits), "gradient is not finite"),
        (X, lambda logits: 1.0 * (logits.argmax(1) != Y), "no gradient"),
    ],
)
def test_the_cause_is_named(x, loss, cause, net, params):
    with pytest.raises(ValueError, match=cause):
        jinit.probe_rates(net, params, x, loss=loss)


def test_weights_that_are_not_finite_are_named_and_an_overflow_is_their_scale(net, params):
    with pytest.raises(ValueError, match="Dense_0/bias holds NaN"):
        jinit.probe_rates(net, jax.tree.map(lambda x: x * np.nan, params), X, loss=classify)
    huge = jax.tree.map(lambda x: x * 1e10, params)
    assert "too large" in jinit.probe_rates(net, huge, X, loss=jnp.square).advice


@pytest.mark.parametrize(
    "loss",
    [classify, lambda y: (y - 3 * X[:, :4]) ** 2, lambda y: X[:, 0] * classify(y)],
    ids=["cross-entropy", "squares", "no floor"],
)
def test_a_constant_in_the_loss_changes_nothing(loss, net, params):
    def probe(constant):
        found = jinit.probe_rates(net, params, X, loss=lambda y: loss(y) + constant)
        return found.rate, [trial.verdict for trial in found.trials]

    rate, verdicts = probe(0)
    assert (rate is not None, verdicts[0]) == (True, "stalled")
    assert probe(100) == probe(-float(loss(MODEL.apply(params, X)).mean())) == (rate, verdicts)


@pytest.mark.parametrize("collection", [False, True])
def test_a_masked_optimizer(collection, net, params):
    frozen = {"Dense_0": True, "Dense_1": True, "Dense_2": False}
    mask = {"params": frozen} if collection else frozen

    def optimizer(rate):
        return optax.chain(optax.sgd(rate), optax.masked(optax.set_to_zero(), mask))

    def loss_with(head):
        return classify(MODEL.apply({"params": params["params"] | {"Dense_2": head}}, X)).mean()

    head = params["params"]["Dense_2"]
    stepped = jax.tree.map(lambda w, g: w - 0.1 * g, head, jax.grad(loss_with)(head))
    probe = jinit.probe_rates(net, params, X, loss=classify, optimizer=optimizer, rates=[0.1])
    assert probe.trials[0].losses[1] == pytest.approx(float(loss_with(stepped)), 1e-5)
