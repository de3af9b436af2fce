"""Swap some of a function's ops for faster ones that give the same values."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jinit.common.types import Function, Leaf, PyTree
from jinit.graph.flattening import flatten
from jinit.graph.program import Op
from jinit.graph.replay import evaluate
from jinit.initializers import threefry

Replacement = Callable[..., Sequence[Leaf]]


def rewrite(function: Function, replace: Callable[[Op], Replacement | None]) -> Function:
    """The function, with each op run by what `replace` gives for it, if anything."""

    def rewritten(*arguments: PyTree) -> PyTree:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        program = flatten(jaxpr, leaves=0)
        for op in program.ops:
            op.run = replace(op) or op.run
        outputs = evaluate(program, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten


def fused_bits(op: Op) -> Replacement | None:
    """Lets other libraries' initializers use jinit's sampler."""
    if op.name == "random_bits" and op.output.dtype == np.uint32 and not op.inputs[0].shape:
        return lambda key: [threefry.random_bits(key, op.output.shape, np.uint32)]
    return None
