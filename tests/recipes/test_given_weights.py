"""Trained weights come back whole, or there is an error."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from chex import assert_trees_all_close, assert_trees_all_equal
from jax import NamedSharding, P, numpy as jnp

import jinit
from jinit import recipes
from tests import zoo

X = np.random.default_rng(0).standard_normal((32, 8), "f")
MODEL = zoo.mlp(3, 8)


@pytest.fixture
def trained(key):
    return jax.tree.map(lambda leaf: leaf + 1, MODEL.init(key, X))


def test_without_a_recipe_only_the_rest_is_started(trained, key):
    net = jinit.trace(MODEL, X)
    assert_trees_all_equal(jinit.init(key, net, params=trained), trained)
    del trained["params"]["Dense_2"]
    expected = jinit.init(key, net)["params"] | trained["params"]
    assert_trees_all_equal(jinit.init(key, net, params=trained)["params"], expected)
    plan = jinit.plan(net, params=trained)
    assert (len(plan.kept), str(plan).count("given")) == (4, 4)


def test_an_empty_tree_is_not_taken_for_trained_weights(key):
    with pytest.raises(ValueError, match="holds no values"):
        jinit.init(key, jinit.trace(MODEL, X), params={"params": {}})


@pytest.mark.parametrize("convert", [lambda bias: 0.5, memoryview])
def test_what_is_no_array_is_not_passed_over(convert, trained, key):
    trained["params"]["Dense_0"]["bias"] = convert(np.ones(8, "f"))
    with pytest.raises(TypeError, match="at 'params/Dense_0/bias', where the model has an array"):
        jinit.init(key, jinit.trace(MODEL, X), params=trained)


def test_a_head_of_another_size_needs_a_recipe_that_resets_it(trained, key):
    net = jinit.trace(zoo.mlp(3, 8, classes=3), X)
    with pytest.raises(ValueError, match=r"Dense_2/bias has shape \(10,\).*remove it from params"):
        jinit.init(key, net, params=trained)
    params = jinit.init(key, net, recipes.transfer(), params=trained)["params"]
    assert params["Dense_2"]["kernel"].shape == (8, 3)
    assert_trees_all_equal(params["Dense_1"], trained["params"]["Dense_1"])


@pytest.mark.parametrize(
    "use",
    [
        lambda net, p: jinit.init(jax.random.key(0), net, params=p),
        lambda net, p: jinit.init(jax.random.key(0), net, recipes.transfer(), params=p),
        lambda net, p: jinit.plan(net, params=p),
        lambda net, p: jinit.trace(MODEL, X, params=p),
        lambda net, p: jinit.diagnose(net, p, X),
        lambda net, p: jinit.lsuv(net, p, X),
    ],
)
def test_a_renamed_layer_is_an_error_with_both_names(use, trained):
    trained["params"]["Dense_one"] = trained["params"].pop("Dense_1")
    with pytest.raises(ValueError, match=r"(?s)Dense_one/kernel' \(did you mean '.*Dense_1/kernel"):
        use(jinit.trace(MODEL, X), trained)


def test_a_layer_that_lora_moved(nnx, key):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 2, rngs=rngs))
    trained = nnx.state(model)
    model.layers[0] = nnx.LoRA(8, 2, 8, base_module=model.layers[0], rngs=rngs)
    with pytest.raises(ValueError, match=r"'layers/0/kernel' \(did you mean '[^']*base_module/ker"):
        jinit.init(key, jinit.trace(model, X), params=trained)


@pytest.mark.parametrize(
    "make",
    [
        lambda key, net, p: jinit.init(key, net, recipes.transfer()),
        lambda key, net, p: jinit.init(key, net, params=p),
        lambda key, net, p: jax.jit(lambda p: jinit.init(key, net, params=p))(p),
        lambda key, net, p: jinit.lsuv(net, p, X, path="Dense_1")[0],
        lambda key, net, p: jinit.gradinit(net, p, X, targets=np.zeros(32, int), steps=1)[0],
    ],
)
def test_donating_a_result_takes_nothing_from_the_user(make, trained, key):
    result = make(key, jinit.trace(MODEL, X, params=trained), trained)
    jax.jit(lambda p: jax.tree.map(jnp.sin, p), donate_argnums=0)(result)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(result))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(trained))


def test_numpy_weights_are_copied(key):
    weights = np.ones((8, 64), "f")
    result = jinit.init(key, jinit.trace(lambda w, x: x @ w, X, params=weights), params=weights)
    weights[...] = 0
    assert np.all(result == 1)


def test_weights_that_the_user_donated_are_named(trained, key):
    net = jinit.trace(MODEL, X, params=trained)
    trained["params"]["Dense_0"]["kernel"].delete()
    with pytest.raises(ValueError, match="Dense_0/kernel was donated"):
        jinit.init(key, net, recipes.transfer())


@pytest.mark.parametrize(
    "head",
    [
        lambda h, w: h @ jnp.linalg.qr(w)[0],
        lambda h, w: -jnp.square(h[:, :, None] - w).sum(1),
        lambda h, w: (h * jnp.tanh(w[:, 0])).sum(1),
    ],
    ids=["orthogonalized", "prototypes", "product and sum"],
)
def test_the_layer_before_an_unplaced_head_is_no_head(head, key):
    params = {"hidden": jnp.ones((8, 8)), "last": jnp.ones((8, 3))}
    net = jinit.trace(lambda p, x: head(nn.relu(x @ p["hidden"]), p["last"]), X, params=params)
    with pytest.raises(ValueError, match=r"found no head\. It could not place last"):
        jinit.init(key, net, recipes.transfer())
    reset = jinit.init(key, net, recipes.transfer("last"))
    assert (np.all(reset["hidden"] == 1), np.abs(reset["last"]).max() < 0.01) == (True, True)


def test_a_temperature_does_not_hide_the_head():
    params = {"w": jnp.ones((8, 3)), "t": jnp.ones(())}
    net = jinit.trace(lambda p, x: nn.log_softmax(x @ p["w"] * jnp.exp(p["t"])), X, params=params)
    assert net.layers[0].role == "head"


def test_a_head_that_is_part_of_the_embedding_is_kept(key):
    table = jnp.ones((6, 4))
    net = jinit.trace(lambda e, tokens: e[tokens] @ e[:5].T, np.arange(3), params=table)
    with pytest.warns(UserWarning, match="tied to embedding"):
        assert np.all(jinit.init(key, net, recipes.transfer()) == 1)


@pytest.mark.parametrize("start", [jinit.orthogonal(), jinit.he_normal()], ids=repr)
@pytest.mark.parametrize("stop", [10, 12])
def test_overlapping_slices_leave_the_other_columns(start, stop, key):
    net = jinit.trace(
        lambda w, x: (x @ w[:, :8], x @ w[:, 2:stop]), X, params=jnp.full((8, 12), 7.0)
    )
    is_kept = np.all(jinit.init(key, net, start) == 7, axis=0)
    assert is_kept.tolist() == [False] * stop + [True] * (12 - stop)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: jinit.masked(x, True)])
def test_a_scaled_mask_lies_like_its_transposed_leaf(wrap, key):
    mask = np.tri(5, 8) > 0
    net = jinit.trace(lambda w, x: x @ w.T, X, params=jnp.ones((5, 8)))
    start = wrap(jinit.masked(jinit.he_normal(), mask))
    plain, halved = (jinit.init(key, net, x) for x in (start, recipes.scaled(start, input=0.5)))
    np.testing.assert_array_equal(halved != 0, mask)
    np.testing.assert_allclose(halved, plain / 2, 1e-6)


@pytest.mark.parametrize("recipe", [None, jinit.identity(), recipes.transfer()], ids=repr)
def test_all_leaves_follow_a_key_that_was_put_on_a_device(recipe, key):
    device, x = jax.devices("cpu")[2], jnp.ones(zoo.IMAGES)
    net = jinit.trace(zoo.vit, x)
    kept = {"params": {"Dense_0": jinit.init(key, net)["params"]["Dense_0"]}}
    params = jinit.init(jax.device_put(key, device), net, recipe, params=kept)
    assert {each for leaf in jax.tree.leaves(params) for each in leaf.devices()} == {device}
    expected = jinit.init(key, net, recipe, params=kept)
    assert_trees_all_close(*jax.device_get((params, expected)), atol=1e-5)


def test_shardings_for_a_tree_with_functions_and_gaps(key):
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(8, 8, 8, 1, use_final_bias=False, key=key)
    net = jinit.trace(lambda model, x: jax.vmap(model)(x), X, params=model)
    rows = NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), P("x"))
    arrays = eqx.filter(model, eqx.is_array)
    for shardings in (rows, *(jax.tree.map(lambda _: rows, tree) for tree in (model, arrays))):
        result = eqx.filter(
            jinit.init(key, net, jinit.he_normal(), shardings=shardings), eqx.is_array
        )
        assert [leaf.sharding for leaf in jax.tree.leaves(result)] == [rows] * 3
    with pytest.raises(ValueError, match="entry for 'layer'"):
        jinit.init(key, net, shardings={"layer": rows})


def test_an_abstract_nnx_model_gets_its_state(nnx, key):
    def make():
        rngs = nnx.Rngs(0)
        drops = nnx.Dropout(0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        return nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), *drops)

    abstract, concrete = nnx.eval_shape(make), make()
    model = nnx.merge(nnx.graphdef(abstract), jinit.init(key, jinit.trace(abstract, X)))
    everywhere = NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), P())
    spread = jinit.init(key, jinit.trace(abstract, X), shardings=everywhere)
    assert {len(leaf.devices()) for leaf in jax.tree.leaves(spread)} == {8}
    state = (nnx.BatchStat, nnx.RngCount)
    assert_trees_all_equal(nnx.state(model, state), nnx.state(concrete, state))
    kept = np.mean(model(X) != 0)  # A half, if the two dropouts had one key.
    assert kept == pytest.approx(0.25, abs=5 * (0.25 * 0.75 / X.size) ** 0.5)
