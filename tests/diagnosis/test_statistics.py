"""A report's figures against a forward and backward pass that is written out by hand."""

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import jinit
from jinit.diagnosis.measurement import Instrument
from tests import zoo

DRAW = np.random.default_rng(0)
X, TARGET = DRAW.standard_normal((3000, 6), "f"), DRAW.standard_normal((3000, 40), "f")
WEIGHTS = [DRAW.standard_normal((6, 40), "f"), DRAW.standard_normal((40, 40), "f")]
BIAS = np.float32([-100] * 10 + [0] * 30)


def model(w, x):
    return jnp.tanh(jax.nn.relu(x @ w[0] + BIAS) @ w[1])


def test_every_figure():
    net = jinit.trace(model, X[:1], params=WEIGHTS)
    first, second = jinit.diagnose(net, WEIGHTS, X, loss=lambda y: y * TARGET).layers
    hidden = np.maximum(X @ WEIGHTS[0] + BIAS, 0)
    output, at_output = np.tanh(hidden @ WEIGHTS[1]), TARGET / TARGET.size
    at_hidden = (at_sum := at_output * (1 - output**2)) @ WEIGHTS[1].T
    pairs = [
        (first.weights, WEIGHTS[0]),
        (first.activations, hidden),
        (first.activation_gradients, at_hidden),
        (first.weight_gradients, X.T @ (at_hidden * (hidden > 0))),
        (second.activations, output),
        (second.activation_gradients, at_output),
        (second.weight_gradients, hidden.T @ at_sum),
    ]
    for statistics, values in pairs:
        np.testing.assert_allclose(
            statistics[:2], (values.mean(), values.std()), atol=1e-3 * values.std()
        )
        counts, edges = statistics.histogram.counts, statistics.histogram.edges
        below = np.mean(values.ravel()[:, None] <= edges[1:] + 1e-12, axis=0)
        np.testing.assert_allclose(counts.cumsum() / counts.sum(), below, atol=5 * 0.5 / 32)
    assert first.weight_ratio == pytest.approx(WEIGHTS[0].std() / (2 / 6) ** 0.5, 1e-4)
    assert (first.dead, second.dead) == (0.25, None)
    assert second.saturated == pytest.approx(np.mean(np.abs(output) > 0.99), abs=1e-3)


def test_accelerators_reduce_to_the_same_figures():
    net = jinit.trace(model, X, params=WEIGHTS)
    both = (
        Instrument(net, None, on_host=mode).measure(WEIGHTS, [X], []).layers
        for mode in (True, False)
    )
    for host, device in zip(*both, strict=True):
        for a, b in zip(host[2:], device[2:], strict=True):
            figures = ([x.rms, x.dead or 0, x.saturated or 0] for x in (a, b))
            np.testing.assert_allclose(*figures, rtol=1e-3)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_gives_what_its_unrolled_form_does(reverse):
    def step(x, p):
        return jnp.tanh(x @ p[0]) @ p[1], None

    def unrolled(params, x):
        for p in params:
            x, _ = step(x, p)
        return x

    stack = list(DRAW.standard_normal((2, 3, 6, 6), "f"))
    listed = list(zip(*stack, strict=True))[:: -1 if reverse else 1]
    forms = (lambda p, x: jax.lax.scan(step, x, p, reverse=reverse)[0], stack), (unrolled, listed)
    reports = [jinit.diagnose(jinit.trace(f, X, params=p), p, X) for f, p in forms]
    stds = [
        [(x.activations.std, x.weight_gradients.std, x.activation_gradients.std) for x in r.layers]
        for r in reports
    ]
    np.testing.assert_allclose(*stds, rtol=1e-3)


def test_a_loss_that_closes_over_new_labels_is_not_stale_and_not_compiled_again(key):
    net = jinit.trace(zoo.mlp(classes=40), X)
    params = jinit.init(key, net, jinit.zeros)
    for offset in (0, 3):
        labels = TARGET + offset
        report = jinit.diagnose(net, params, X, loss=lambda y: (y - labels) ** 2)  # noqa: B023
        assert report.loss == pytest.approx(np.mean(labels**2), 1e-4)
    assert sum(name[0] == "diagnose" for name in net.cache) == 1


def test_nnx_in_bfloat16(nnx):
    layer = nnx.Linear(6, 8, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    report = jinit.diagnose(jinit.trace(layer, X), nnx.state(layer), X)
    assert report.layers[0].activations.std == pytest.approx(np.float32(layer(X)).std(), 1e-2)
