"""What `trace` does not understand is listed, and no fact is derived across it."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from chex import assert_trees_all_equal
from jax import numpy as jnp

import jinit
from jinit import recipes

X = np.abs(np.random.default_rng(0).standard_normal((32, 8), "f"))
PARAMS = {"a": jnp.eye(8), "odd": jnp.eye(8), "z": jnp.eye(8)}


def solve(x, w):
    return jnp.linalg.solve(w, x.T).T


def exponentiate(x, w):
    return x @ jax.scipy.linalg.expm(w - w.T)


def rotate(x, w):
    return x @ (w @ X[:8])


@pytest.mark.parametrize("odd", [solve, exponentiate, rotate])
def test_every_tool_lists_an_unknown_layer(odd, key):
    net = jinit.trace(lambda p, x: odd(nn.relu(x @ p["a"]), p["odd"]), X, params=PARAMS)
    assert [(layer.path, layer.role) for layer in net.layers] == [("a", None)]
    assert net.unplaced["z"] == "is not used"
    params = jinit.init(key, net)
    assert_trees_all_equal(params["odd"], PARAMS["odd"])
    report, (_, info) = jinit.diagnose(net, params, X), jinit.lsuv(net, params, X)
    for shown in (jinit.plan(net), info, report):
        assert "Not examined: odd" in str(shown)
    assert "nothing should stop training" not in str(report)


def test_an_unknown_layer_counts_for_depth_and_residuals():
    def model(p, x):
        x += exponentiate(x, p["odd"])
        return nn.relu(x @ p["a"]) @ p["z"]

    net = jinit.trace(model, X, params=PARAMS)
    assert ([layer.depth for layer in net.layers], net.branches) == ([2, 3], 1)


def test_no_fact_crosses_an_unknown_op():
    net = jinit.trace(lambda p, x: nn.relu(jnp.sort(x @ p["a"])) @ p["z"], X, params=PARAMS)
    assert net.layers[0].activation is None
    assert net.unexamined == ("the signal's way through sort",)
    assert "looks linear" not in str(jinit.plan(net))


def test_a_very_long_formula_is_listed():
    def model(w, x):
        for _ in range(500):
            w = (w * 0.999).T
        return x @ w

    assert list(jinit.trace(model, X, params=jnp.eye(8)).unplaced) == [""]


def test_a_function_that_has_no_gain(key):
    net = jinit.trace(lambda p, x: jnp.log1p(x) @ p["a"], X, params=PARAMS)
    assert "log1p" in net.unexamined[0]
    assert jinit.diagnose(net, jinit.init(key, net), X).ok


def test_transfer_spares_a_head_with_an_unknown_use(key):
    net = jinit.trace(lambda p, x: exponentiate(x, p["a"]) @ p["a"], X, params=PARAMS)
    with pytest.warns(UserWarning, match="would erase its other use"):
        assert_trees_all_equal(jinit.init(key, net, recipes.transfer()), PARAMS)


def test_transfer_names_a_second_head_that_it_cannot_place(key):
    net = jinit.trace(lambda p, x: (x @ p["a"], exponentiate(x, p["odd"])), X, params=PARAMS)
    with pytest.warns(UserWarning, match="odd was not reset"):
        jinit.init(key, net, recipes.transfer())


def test_a_declared_layer_takes_its_place_in_the_graph():
    net = jinit.trace(lambda p, x: exponentiate(nn.relu(x @ p["a"]), p["odd"]), X, params=PARAMS)
    net = net.override("odd", kind="dense")
    declared = net.layers[1]
    assert (declared.role, declared.depth, declared.input_activation) == ("head", 2, "relu")
    assert net.unexamined == ()


def test_an_override_updates_what_follows_from_it():
    net = jinit.trace(lambda p, x: jnp.sort(x @ p["a"]) @ p["z"] @ p["a"], X, params=PARAMS)
    assert net.override("a", activation="tanh").layers[1].input_activation == "tanh"
    assert net.override("a", role="query").layers[0].ties == ("dense (query)",)
    assert net.override("z", kind="scale").layers[2].depth == 2
    assert net.override("z", closes_residual=True).branches == 1

    residual = jinit.trace(lambda p, x: x + nn.relu(x @ p["a"]) @ p["z"], X, params=PARAMS)
    assert residual.override("a", activation=None).layers[1].input_activation is None
    denied = residual.override("z", closes_residual=False)
    assert (denied.branches, denied.layers[0].branch_depth, denied.layers[1].role) == (0, 0, "head")


def test_a_layer_is_frozen():
    layer = jinit.trace(nn.Dense(2), X).layers[0]
    with pytest.raises(AttributeError):
        layer.role = None
