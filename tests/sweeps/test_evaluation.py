"""What a sweep reports for the test set, against the same figures worked out by hand."""

import itertools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from jax import numpy as jnp

import jinit
from jinit.sweeps.data import batches
from tests import zoo

cross_entropy = optax.softmax_cross_entropy_with_integer_labels
DRAW = np.random.default_rng(0)
X, W = DRAW.standard_normal((101, 8), "f"), DRAW.standard_normal((8, 4), "f")
Y = X[:, :4].argmax(1)
CLASS_WEIGHTS = np.float32([10, 1, 1, 1])


def linear(w, x):
    return x @ w


def sweep(targets, model=linear, examples=101, **options):
    """By default at a rate of zero, so that the start is what gets evaluated."""
    test = X[:examples], targets[:examples]
    defaults = {"seeds": 1, "steps": 3, "batch_size": 32, "learning_rates": [0.0]}
    options = defaults | {"devices": jax.devices()[:1], "progress": False} | options
    return jinit.sweep(model, {"": lambda _: W}, options.pop("train", test), test, **options)


def last(result, metric="test_loss"):
    return result.metrics[metric].item(-1)


def masked_mean(logits, y):
    return (cross_entropy(logits, jnp.maximum(y, 0)) * (y >= 0)).sum() / (y >= 0).sum()


def class_weighted(logits, y):
    weights = jnp.asarray(CLASS_WEIGHTS)[y]
    return (weights * cross_entropy(logits, y)).sum() / weights.sum()


def rmse(outputs, y):
    return jnp.sqrt(jnp.mean((outputs - y) ** 2))


def contrastive(outputs, y):
    return cross_entropy(outputs @ y.T, jnp.arange(len(y)))


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (masked_mean, np.where(np.arange(101) % 4, Y, -1)),
        (class_weighted, Y),
        (rmse, X[:, 4:]),
        (contrastive, X[:, 4:]),
    ],
)
@pytest.mark.parametrize("edges", [(0, 32, 64, 101), (0, 64)])
def test_a_loss_that_looks_across_its_batch(loss, targets, edges):
    cuts = [slice(*pair) for pair in itertools.pairwise(edges)]
    losses = [loss(X[cut] @ W, targets[cut]).mean() for cut in cuts]
    result = sweep(targets, loss=loss, examples=edges[-1])
    assert last(result) == pytest.approx(np.average(losses, weights=np.diff(edges)), 1e-5)
    assert not result.diverged.any()


@pytest.mark.parametrize("examples", [1, 31, 65, 96, 101])
def test_every_example_counts_once(examples):
    result = sweep(Y, examples=examples, train=(X, Y))
    logits, y = X[:examples] @ W, Y[:examples]
    assert last(result) == pytest.approx(float(cross_entropy(logits, y).mean()), 1e-5)
    assert last(result, "test_accuracy") == pytest.approx(np.mean(logits.argmax(1) == y))


def test_a_batch_that_is_all_masked_is_no_divergence(caplog):
    result = sweep(np.where(np.arange(101) < 64, Y, -1), loss=masked_mean, train=(X, Y))
    assert last(result) == pytest.approx(float(cross_entropy(X @ W, Y)[:64].mean()), 1e-5)
    assert "leaves out 1 of 3 batches" in caplog.text


def test_outputs_that_are_nan_in_one_batch_are_a_divergence():
    def model(w, x):
        return jnp.where(x[:, :1] == X[-1, 0], jnp.nan, x @ w)

    assert sweep(Y, model, train=(X[:64], Y[:64])).diverged.all()


@pytest.mark.parametrize("compute_dtype", [None, "float32"])
def test_outputs_without_a_batch_axis(compute_dtype):
    def model(w, x):
        return {"logits": x @ w, "penalty": jnp.mean(w**2), "log_std": w[0], "weight": 0.5}

    def loss(out, y):
        return cross_entropy(out["logits"], y) + out["weight"] * out["penalty"]

    expected = cross_entropy(X @ W, Y).mean() + np.mean(W**2) / 2
    result = sweep(Y, model, loss=loss, compute_dtype=compute_dtype)
    assert last(result) == pytest.approx(float(expected), 1e-5)


def test_a_metric_cannot_replace_the_loss():
    with pytest.raises(ValueError, match="cannot have the name 'loss'"):
        sweep(Y, metrics={"loss": rmse})


def one_hot_loss(logits, y):
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(y, logits.shape[-1]))


@pytest.mark.parametrize(
    ("dtype", "loss"), [("uint8", None), ("int8", None), ("uint8", one_hot_loss), (bool, None)]
)
def test_labels_of_a_narrow_dtype(dtype, loss):
    labels = Y.astype(dtype)
    result = sweep(labels, lambda w, x: jnp.tile(x @ w, 75), loss=loss)
    expected = cross_entropy(np.tile(X @ W, 75), labels.astype(int)).mean()
    assert last(result) == pytest.approx(float(expected), 1e-5)


@pytest.mark.parametrize("value", [np.int64(2**31), np.uint64(2**32), np.float64(1e39)])
def test_values_that_jax_would_wrap_are_refused(value):
    with pytest.raises(ValueError, match=r"do not fit the \w+32"):
        sweep(Y, train=(np.full((101, 8), value), Y))


def train_by_hand(optimizer, steps, extras=lambda loss_at: {}):
    @jax.jit
    def step(w, state, x, y):
        def loss_at(w):
            return cross_entropy(x @ w, y).mean()

        updates, state = optimizer.update(jax.grad(loss_at)(w), state, w, **extras(loss_at))
        return optax.apply_updates(w, updates), state

    w, state = W, optimizer.init(W)
    for batch in batches(0, 0, steps, len(X), 32):
        w, state = step(w, state, X[batch], Y[batch])
    return w, state


def assert_evaluated_at(w, optimizer, steps=7):
    result = sweep(Y, optimizer=optimizer, learning_rates=[0.1], steps=steps)
    assert last(result) == pytest.approx(float(cross_entropy(X @ w, Y).mean()), 1e-4)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: optax.chain(optax.identity(), x)])
def test_schedule_free_is_evaluated_at_its_average(wrap):
    w, state = train_by_hand(optax.contrib.schedule_free_adamw(0.1, b1=0.5), 7)
    average = optax.contrib.schedule_free_eval_params(state, w)
    assert_evaluated_at(average, lambda rate: wrap(optax.contrib.schedule_free_adamw(rate, b1=0.5)))


def test_sophia():
    w, _ = train_by_hand(optax.contrib.sophia(0.1), 7, lambda loss_at: {"obj_fn": loss_at})
    assert_evaluated_at(w, optax.contrib.sophia)


@pytest.mark.parametrize(("opaque", "steps"), [(True, 7), (False, 6)])
def test_sam_is_evaluated_without_its_perturbation(opaque, steps):
    def sam(rate):
        return optax.contrib.sam(optax.sgd(rate), optax.sgd(1.0), opaque_mode=opaque)

    w, _ = train_by_hand(sam(0.1), steps, lambda f: {"grad_fn": lambda w, _: jax.grad(f)(w)})
    assert_evaluated_at(w, sam)


def test_an_optimizer_that_cannot_work_is_refused_before_any_other_trains(steps_trained):
    optimizers = {"sgd": optax.sgd, "ahead": lambda rate: optax.lookahead(optax.sgd(rate), 2, 0.5)}
    with pytest.raises(ValueError, match=r"cannot use this optimizer.*lookahead"):
        sweep(Y, optimizer=optimizers)
    assert not steps_trained


def dropping(x, train=False):
    return nn.Dense(10)(nn.Dropout(0.5)(x, not train))


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x, **kwargs: dropping(x, **kwargs),
        lambda _, x, **kwargs: dropping(x, not kwargs.get("deterministic", True)),
        lambda _, x, **kwargs: dropping(x, kwargs["is_training"]),
    ],
)
def test_a_mode_that_goes_through_kwargs(function, run):
    explicit = zoo.module(lambda _, x, train: dropping(x, train))
    expected = run(explicit, train_kwargs={"train": True}, eval_kwargs={"train": False})
    np.testing.assert_equal(run(zoo.module(function)).metrics, expected.metrics)


def test_the_result_says_which_starts_ignore_the_seed(run, nnx):
    def make(key):
        return nnx.Linear(64, 10, rngs=nnx.Rngs(key))

    result = run(make(0), {"own": [], "made anew": make, "He": jinit.he_normal()}, seeds=3)
    assert result.fixed_starts == ("own",)
    assert "'own' is the same for every seed" in str(result)


@pytest.mark.parametrize(
    ("second", "message"),
    [({"w": W, "t": 2.0}, "has 2.0 at t"), ({"w": W, "t": 1.0, "v": W}, "would be lost:\n  'v'")],
)
def test_nothing_of_a_start_is_ignored(second, message, run):
    inits = {"first": lambda _: {"w": W, "t": 1.0}, "second": lambda _: second}
    with pytest.raises(ValueError, match=message):
        run(lambda p, x: x @ p["w"] / p["t"], inits, (X, Y), (X, Y))
