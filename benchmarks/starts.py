"""What the experiments share about their starts."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import optax
from flax.traverse_util import flatten_dict

import jinit


def assert_start(net: jinit.Network, recipe: Any) -> None:
    """Check that each weight has the mean, variance and bounds that its initializer promises."""
    leaves = flatten_dict(jinit.init(jax.random.key(0), net, recipe), sep="/")
    for path, assignments in jinit.plan(net, recipe).items():
        for each in assignments:
            assert each.initializer is not None
            jinit.testing.assert_initialized(leaves[path].reshape(each.shape), each.initializer)


def lsuv_start(net: jinit.Network, batch: Any, recipe: Any = None) -> Callable[[jax.Array], Any]:
    """LSUV from the recipe or an orthogonal start, checked to give every layer unit variance."""

    def start(key: jax.Array) -> Any:
        return jinit.lsuv(net, jinit.init(key, net, recipe or jinit.orthogonal()), batch)[0]

    stds = list(jinit.lsuv(net, start(jax.random.key(0)), batch)[1].stds.values())
    chex.assert_trees_all_close(stds, [1.0] * len(stds), atol=1e-3)
    return start


def cross_entropy_for(labels: Any) -> Callable[[jax.Array], jax.Array]:
    return lambda logits: optax.softmax_cross_entropy_with_integer_labels(logits, labels)
