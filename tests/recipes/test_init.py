"""What `init` promises, whatever the recipe."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from chex import (
    assert_trees_all_close,
    assert_trees_all_equal,
    assert_trees_all_equal_shapes_and_dtypes,
)
from jax import NamedSharding, P, numpy as jnp
from jax.sharding import AxisType

import jinit
from jinit import recipes
from jinit.testing import assert_variance
from tests import zoo

X = jnp.ones((2, 16))


@pytest.mark.parametrize("name", zoo.ALL)
def test_the_tree_is_the_models_own(name, key):
    model, inputs = zoo.ALL[name]
    ours = jinit.init(key, jinit.trace(model, *inputs), jinit.he_normal())
    assert_trees_all_equal_shapes_and_dtypes(ours, jax.eval_shape(model.init, key, *inputs))


def test_unclaimed_leaves_get_their_own_initializer_or_keep_their_value(key):
    x = jnp.ones(zoo.IMAGES)
    net, own = jinit.trace(zoo.vit, x), jax.jit(zoo.vit.init)(key, x)
    assert_trees_all_close(
        jinit.init(key, net)["params"]["token"], own["params"]["token"], atol=1e-6
    )
    own["params"]["token"] += 1
    assert_trees_all_equal(
        jinit.init(key, net, params=own)["params"]["token"], own["params"]["token"]
    )


def test_a_leafs_weights_depend_only_on_its_path(key):
    short, long = (
        jinit.init(key, jinit.trace(zoo.mlp(n), X), jinit.he_normal())["params"] for n in (3, 5)
    )
    assert_trees_all_equal(short["Dense_1"], long["Dense_1"])
    assert not np.allclose(long["Dense_1"]["kernel"], long["Dense_2"]["kernel"])


def test_each_slice_of_a_stack_has_its_own_fans(key):
    net = jinit.trace(zoo.scanned_mlp(), X)
    (stack,) = (x for x in jax.tree.leaves(jinit.init(key, net, jinit.he_normal())) if x.ndim == 3)
    for kernel in stack:
        assert_variance(kernel, 2 / 32)
    assert not np.allclose(stack[0], stack[1])


@pytest.mark.parametrize(("cell", "gates"), [("GRUCell", 3), ("OptimizedLSTMCell", 4)])
def test_each_fused_gate_is_orthogonal(cell, gates, nnx, key):
    model = nnx.RNN(getattr(nnx, cell)(12, 16, rngs=nnx.Rngs(0)))
    nnx.update(
        model, jinit.init(key, jinit.trace(model, jnp.ones(zoo.SEQUENCES)), jinit.orthogonal())
    )
    for block in np.split(model.cell.dense_h.kernel[...], gates, axis=1):
        np.testing.assert_allclose(block.T @ block, np.eye(16), atol=1e-5)


def test_one_block_of_an_interleaved_weight(key):
    net = jinit.trace(zoo.scanned_transformer, jnp.ones(zoo.SEQUENCES))
    params = jinit.init(key, net, [recipes.rule(jinit.zeros, role="query"), jinit.ones])
    (fused,) = (x for x in jax.tree.leaves(params) if x.shape == (4, 32, 96))
    assert np.all(fused.reshape(4, 32, 4, 3, 8) == np.array([1, 0, 1])[:, None])


def test_jit_and_vmap(key):
    net, keys = jinit.trace(zoo.residual_mlp(1), X), jax.random.split(key, 2)
    batched = jax.jit(jax.vmap(lambda key: jinit.init(key, net)))(keys)
    assert_trees_all_close(
        jax.tree.map(lambda x: x[1], batched), jinit.init(keys[1], net), atol=1e-5
    )


def test_boxes_and_shardings(key):
    boxed = nn.with_partitioning(nn.initializers.zeros, (None, "model"))
    model = zoo.mlp(classes=8, kernel_init=boxed, param_dtype=jnp.bfloat16)
    plain = jinit.init(key, jinit.trace(model, X))
    mesh = jax.make_mesh((8,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        sharded = jinit.init(key, jinit.trace(model, X))
    box = sharded["params"]["Dense_1"]["kernel"]
    assert (box.names, box.value.dtype) == ((None, "model"), jnp.bfloat16)
    assert box.value.addressable_shards[0].data.shape == (32, 4)
    assert_trees_all_close(jax.device_get(sharded), jax.device_get(plain), atol=0.01)
    rows = NamedSharding(mesh, P("model"))
    given = jinit.init(key, jinit.trace(model, X), shardings=rows)
    assert all(leaf.sharding == rows for leaf in jax.tree.leaves(given))


@pytest.mark.parametrize(
    ("conditions", "claimed"),
    [
        ({"path": "Dense_[01]"}, [True, True, False]),
        ({"role": "head"}, [False, False, True]),
        ({"kind": "dense", "where": lambda layer: layer.fan_in == 16}, [True, False, False]),
    ],
)
def test_rules_select_and_the_first_opinion_wins(conditions, claimed, key):
    mine = [recipes.rule(jinit.zeros, **conditions), jinit.he_normal()]
    params = jinit.init(key, jinit.trace(zoo.mlp(), X), mine)["params"]
    assert [not layer["kernel"].any() for layer in params.values()] == claimed


def test_another_librarys_initializer_sees_one_slice(key):
    params = jinit.init(key, jinit.trace(zoo.scanned_mlp(), X), nn.initializers.he_normal())
    assert_variance(next(x for x in jax.tree.leaves(params) if x.ndim == 3), 2 / 32)


@pytest.mark.parametrize(
    ("recipe", "error", "message"),
    [
        (recipes.rule(jinit.zeros, path="Dens_2"), ValueError, "Did you mean 'Dense_2'"),
        (recipes.rule(jinit.zeros, role="query"), ValueError, "No layer matches"),
        (recipes.fixup(), ValueError, "no residual branch"),
        (recipes.transformer(), ValueError, "no attention"),
        (recipes.auto, TypeError, r"Call it: auto\(\)"),
        (jinit.he_normal, TypeError, r"Call it: he_normal\(\)"),
        ("he", TypeError, "must be an initializer"),
    ],
)
def test_what_does_not_fit_is_refused(recipe, error, message, key):
    with pytest.raises(error, match=message):
        jinit.init(key, jinit.trace(zoo.mlp(), X), recipe)


def test_the_plan_says_what_and_why():
    text = str(jinit.plan(jinit.trace(zoo.gpt(1), zoo.TOKENS), recipes.gpt2()))
    assert "ends one of 2 branches" in text
    assert "dense (head)" in text
