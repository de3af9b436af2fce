"""What some of optax's optimizers need beyond gradients."""

from collections.abc import Callable

import jax
import optax
from jax import Array, numpy as jnp

from jinit.common.types import PyTree

CONVENTIONS = (
    ("value", "grad", "value_fn"),  # Line searches and plateaus. Most others ignore these.
    ("value", "grad", "value_fn", "obj_fn"),  # Sophia
    ("grad_fn",),  # SAM, which refuses any other keyword.
)
"""The sets of keywords that `update` may ask for. A sweep takes the first that works."""


def extra_arguments(
    names: tuple[str, ...], loss: Array, grads: PyTree, loss_at: Callable[[PyTree], Array]
) -> dict[str, object]:
    extras = {
        "value": loss,
        "grad": grads,
        "value_fn": loss_at,
        "obj_fn": loss_at,
        "grad_fn": lambda params, _: jax.tree.map(jnp.conj, jax.grad(loss_at)(params)),
    }
    return {name: extras[name] for name in names}


def evaluation_params(optimizer_state: PyTree, params: PyTree) -> PyTree:
    """The parameters to test. Some optimizers take their gradients at another point."""
    kinds = optax.contrib.ScheduleFreeState, optax.contrib.SAMState
    for state in jax.tree.leaves(optimizer_state, is_leaf=lambda node: isinstance(node, kinds)):
        if isinstance(state, optax.contrib.ScheduleFreeState):
            params = _averaged(state, params)
        elif isinstance(state, optax.contrib.SAMState):
            params = evaluation_params(state.opt_state, _unperturbed(state, params))
    return params


def _averaged(state: optax.contrib.ScheduleFreeState, params: PyTree) -> PyTree:
    def average(z: Array, y: Array) -> Array:
        return optax.contrib.schedule_free_eval_params(state._replace(z=z), y)

    return _where_unmasked(average, state.z, params)


def _unperturbed(state: optax.contrib.SAMState, params: PyTree) -> PyTree:
    if state.cache is None:  # In opaque mode, the perturbation never leaves the optimizer.
        return params
    is_synced = state.steps_since_sync == 0
    return _where_unmasked(lambda old, now: jnp.where(is_synced, now, old), state.cache, params)


def _where_unmasked(
    combine: Callable[[Array, Array], Array], stored: PyTree, params: PyTree
) -> PyTree:
    """Combine the parameters that an optimizer is in charge of with its own copy of them."""

    def is_masked(node: object) -> bool:
        return isinstance(node, optax.MaskedNode)

    def choose(own: PyTree, param: PyTree) -> PyTree:
        return param if is_masked(own) else combine(own, param).astype(param.dtype)

    return jax.tree.map(choose, stored, params, is_leaf=is_masked)
