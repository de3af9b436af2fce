"""The sweep against a plain training loop, and its promises about the grid."""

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


@zoo.module
def normalized(_, x, train):
    x = nn.BatchNorm(not train, momentum=0.5)(nn.Conv(4, (3, 3), 2)(x.reshape(-1, 8, 8, 1)))
    return nn.Dense(10)(nn.relu(x).reshape(len(x), -1))


def test_it_matches_a_plain_loop_with_batch_statistics(run, digits):
    (x, y), (x_test, y_test) = digits
    variables = normalized.init(jax.random.key(3), x[:1], True)
    modes = {"train_kwargs": {"train": True}, "eval_kwargs": {"train": False}}
    result = run(
        normalized, {"own": lambda _: variables}, seeds=[3], optimizer=optax.rmsprop, **modes
    )

    @jax.jit
    def step(params, statistics, state, x, y):
        def objective(params):
            logits, new = normalized.apply(
                statistics | {"params": params}, x, True, mutable="batch_stats"
            )
            return cross_entropy(logits, y).mean(), new

        (loss, statistics), grads = jax.value_and_grad(objective, has_aux=True)(params)
        updates, state = optax.rmsprop(0.01).update(grads, state)
        return optax.apply_updates(params, updates), statistics, state, loss

    carry, losses = (
        (variables["params"], variables, optax.rmsprop(0.01).init(variables["params"])),
        [],
    )
    for batch in batches(3, 0, 6, len(x), 64):
        *carry, loss = step(*carry, x[batch], y[batch])
        losses.append(loss)
    logits = normalized.apply(carry[1] | {"params": carry[0]}, x_test, False)
    found = {name: values.ravel() for name, values in result.metrics.items()}
    np.testing.assert_allclose(found["train_loss"], np.reshape(losses, (2, 3)).mean(1), 1e-3)
    assert found["test_loss"][-1] == pytest.approx(
        float(cross_entropy(logits, y_test).mean()), 1e-3
    )
    assert found["test_accuracy"][-1] == pytest.approx(np.mean(logits.argmax(1) == y_test))


def test_an_epoch_sees_no_example_twice():
    first, second = batches(0, 0, 8, 43, 10).reshape(2, -1)
    assert len(set(first)) == len(set(second)) == 40
    assert not np.array_equal(first, second)


def test_one_seed_means_the_same_batches_and_a_diverged_run_harms_no_other(run):
    inits = {"a": jinit.he_normal(), "b": jinit.he_normal()}
    result = run(inits=inits, learning_rates=[0.01, 1e30], strategy="vmap")
    losses = result.metrics["test_loss"]
    np.testing.assert_allclose(losses[0, 0], losses[1, 0], 1e-6)
    assert np.array_equal(result.diverged, [[[False] * 2, [True] * 2]] * 2)
    assert "2 of 2" in str(result)


def test_tracing_does_not_grow_with_the_grid(run):
    def traces(**grid):
        calls = []
        run(zoo.module(lambda _, x: calls.append(1) or nn.Dense(10)(x)), **grid)
        return len(calls)

    inits = {str(gain): jinit.he_normal(gain=gain) for gain in (1, 2, 3)}
    assert traces() == traces(inits=inits, seeds=4, learning_rates=[0.1, 0.2], steps=300)


def test_optimizers_and_schedules_are_an_axis(run):
    def warm_up(rate):
        return optax.sgd(optax.warmup_cosine_decay_schedule(0, rate, 2, 6))

    rates = {"learning_rates": [0.01, 0.1, 0.2]}
    both = run(optimizer={"sgd": optax.sgd, "warm-up": warm_up}, **rates).metrics["test_loss"]
    assert both.shape == (1, 2, 3, 2, 2)
    alone = run(optimizer=lambda _: warm_up(0.1)).metrics["test_loss"]
    np.testing.assert_allclose(both[:, 1, 1:2], alone, 1e-5)


def test_nnx_with_dropout_and_batch_norm(run, nnx):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(64, 32, rngs=rngs), nnx.BatchNorm(32, momentum=0.5, rngs=rngs), nnx.relu
    model = nnx.Sequential(*layers, nnx.Dropout(0.2, rngs=rngs), nnx.Linear(32, 10, rngs=rngs))
    before = np.array(layers[0].kernel[...])
    result = run(model, steps=200, eval_every=200, learning_rates=[0.1])
    assert result.metrics["test_accuracy"].min() > 0.9
    np.testing.assert_array_equal(layers[0].kernel[...], before)


def test_dropout_and_augmentation_are_fresh_each_step_and_off_in_evaluation(run, digits):
    one = tuple(array[:64] for array in digits.train)
    model = zoo.module(lambda _, x, train: nn.Dense(10)(nn.Dropout(0.5)(x, not train)))
    frozen = {"train": one, "test": one, "learning_rates": [0.0], "eval_every": 1}
    modes = {"train_kwargs": {"train": True}, "eval_kwargs": {"train": False}}
    noisy = {"augment": lambda key, x: x + jax.random.normal(key, x.shape)}
    for result in (run(model, **frozen, **modes), run(**frozen, **noisy)):
        assert np.diff(np.sort(result.metrics["train_loss"])).min() > 1e-5
        assert not np.ptp(result.metrics["test_loss"], axis=-1).any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_mixed_precision(dtype, run, assert_same):
    mixed, full = run(compute_dtype=dtype), run()
    assert_same(mixed, full, 0.02)
    assert not np.array_equal(mixed.metrics["test_loss"], full.metrics["test_loss"])


def test_regression_with_a_plain_function(run, digits):
    x = digits.train[0]
    data = (x, x[:, 10:12] * 2)
    inits = {"zeros": lambda _: jnp.zeros((64, 2))}
    options = {
        "loss": optax.squared_error,
        "steps": 300,
        "eval_every": [0],
        "learning_rates": [0.02],
    }
    result = run(lambda w, x: x @ w, inits, data, data, **options)
    first, last = result.metrics["test_loss"][0, 0, 0]
    assert first == pytest.approx(np.mean(data[1] ** 2), 1e-4)
    assert last < first / 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": optax.sgd(0.1)}, "function of the learning rate"),
        ({"batch_size": 10**6}, "more than the 1437"),
        ({"seeds": 10**9}, "1 to 1000000 runs"),
        ({"train": (np.ones((70, 64)), np.ones(69, int))}, "one length"),
        ({"train": (np.ones((70, 64)), np.full(70, 10))}, "0 to 9"),
        ({"train": (np.full((70, 64), np.nan), np.ones(70, int))}, "NaN"),
        ({"inits": {"a": jinit.he_normal}}, "Call it"),
    ],
)
def test_bad_arguments(options, message, run):
    with pytest.raises((TypeError, ValueError), match=message):
        run(**options)
