"""Users' closures as values, so that a new lambda with new labels needs no new compilation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, numpy as jnp

from jinit.graph import jaxprs
from jinit.graph.identity import Identity, identify_jaxpr


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss without the arrays and numbers that it closed over. Equal losses compute the same."""

    identity: Identity
    function: jaxprs.Hoisted = dataclasses.field(compare=False)

    def __call__(self, captured: list[Any], outputs: list[Array]) -> Array:
        return self.function(*captured, *outputs)[0]


def hoist_loss(loss: Callable[[Any], Any], tree: Any, outputs: list[Any]) -> tuple[Loss, list[Any]]:
    """`loss(outputs)`, averaged, and the values that it closes over right now."""
    if not callable(loss):
        raise TypeError(f"loss must be a function of the model's outputs, got {loss!r}.")

    def mean(*outputs: Array) -> Array:
        value = loss(jax.tree.unflatten(tree, outputs))
        if not (hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)):
            raise TypeError(f"loss must return real numbers in one array, but gave {value!r}.")
        return jnp.mean(value, dtype=jnp.result_type(float, value))

    jaxpr = jax.make_jaxpr(mean)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs))
    function, captured = jaxprs.hoist_constants(jaxpr)
    return Loss(identify_jaxpr(function), function), captured


def stand_in_for(output: Array) -> Array:
    """Outputs that a loss should accept whether it expects logits or probabilities.

    If a loss is not finite even for these, the model is not to blame.
    """
    if not jnp.issubdtype(output.dtype, jnp.inexact):
        return output
    values = 0.5 + 0.25 * jnp.cos(jnp.arange(output.size))
    return values.reshape(output.shape).astype(output.dtype)
