"""Users' closures as values, so that a new lambda with new labels needs no new compilation."""

import dataclasses

import jax
from jax import Array, numpy as jnp

from jinit.common.types import Function, Leaf
from jinit.graph import jaxprs
from jinit.graph.identity import ComputationIdentity, identify_jaxpr


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss without the arrays and numbers that it closed over. Equal losses compute the same."""

    identity: ComputationIdentity
    function: jaxprs.Hoisted = dataclasses.field(compare=False)

    def __call__(self, captured: list[Leaf], outputs: list[Array]) -> Array:
        return self.function(*captured, *outputs)[0]


def hoist_loss(
    loss: Function, tree: jax.tree_util.PyTreeDef, outputs: list[Leaf]
) -> tuple[Loss, list[Leaf]]:
    """`loss(outputs)`, averaged, and the values that it closes over right now."""
    if not callable(loss):
        raise TypeError(f"loss must be a function of the model's outputs, got {loss!r}.")

    def mean(*outputs: Array) -> Array:
        value = loss(jax.tree.unflatten(tree, outputs))
        if not (hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)):
            raise TypeError(f"loss must return real numbers in one array, but gave {value!r}.")
        return jnp.mean(value, dtype=jnp.result_type(float, value))

    jaxpr = jax.make_jaxpr(mean)(
        *(jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs)
    )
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
