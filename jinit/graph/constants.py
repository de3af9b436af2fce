"""Compute what depends on neither inputs nor parameters, such as `sqrt(depth)` or a mask."""

from collections.abc import Sequence

import jax
import numpy as np

from jinit.common.types import Leaf
from jinit.graph.primitives import IN_NUMPY, KEEPS_ENTRIES, Effect
from jinit.graph.program import Op, Value, ancestors


def number_in(constant: Leaf) -> float | None:
    """The constant's only entry, if it is a real number that is known now."""
    if isinstance(constant, bool | int | float):
        return constant
    if isinstance(constant, jax.core.Tracer) or getattr(constant, "size", 0) != 1:
        return None
    is_real = getattr(constant.dtype, "kind", "c") in "biufV"
    return np.asarray(constant).item() if is_real else None


def number_from(op: Op) -> float | None:
    """What all entries of the op's output are, if its operands are known numbers."""
    if not op.inputs or op.variables or getattr(op.output.dtype, "kind", "c") == "c":
        return None
    operands = [np.asarray(operand.number, operand.dtype) for operand in op.inputs]
    with np.errstate(all="ignore"):
        if op.name in IN_NUMPY:
            return run_in_numpy(op, operands).astype(op.output.dtype).item()
        if op.effect in KEEPS_ENTRIES or op.effect is Effect.SLICE:
            return operands[0].astype(op.output.dtype).item()
    return None


def run_in_numpy(op: Op, operands: Sequence[np.ndarray]) -> np.ndarray:
    """For a primitive in `IN_NUMPY`."""
    if op.name == "integer_pow":
        return np.asarray(np.power(operands[0], op.params["y"]))
    return np.asarray(IN_NUMPY[op.name](*operands))


def entries_of(value: Value) -> np.ndarray | None:
    """The value's entries, unless it depends on something that tracing does not know."""
    known: dict[Value, Leaf] = {}
    for ancestor in sorted(ancestors([value]), key=lambda ancestor: ancestor.index):
        op = ancestor.producer
        if op is None:
            if ancestor.constant is None or isinstance(ancestor.constant, jax.core.Tracer):
                return None
            known[ancestor] = ancestor.constant
        elif op.name == "copy":
            known[ancestor] = known[op.inputs[0]]
        elif op.run is None or op.name.startswith("random_"):
            return None
        else:
            with jax.core.eval_context():
                results = op.run(*[known[operand] for operand in op.inputs])
            known.update(zip(op.outputs, results, strict=True))
    return np.asarray(known[value])
