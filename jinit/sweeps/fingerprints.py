"""Describe what a sweep computes, so that a checkpoint folder can tell it from another."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jinit.network import jaxprs


def of_arrays(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8))
    return digest.hexdigest()


def of_function(function: Callable[..., Any], *arguments: Any) -> str:
    """A hash of the ops and constants. Unlike source text, it sees what a closure holds."""
    program = jaxprs.flatten(jax.make_jaxpr(function)(*arguments), 0)
    words, constants = [], []
    for op in program.ops:
        settings = [value for value in op.params.values() if isinstance(value, int | float)]
        words.append(f"{op.name}{settings}{[x.shape for x in op.outputs]}")
        constants += [jaxprs.as_numbers(x.constant) for x in op.inputs if x.constant is not None]
    return of_arrays([np.frombuffer(" ".join(words).encode(), np.uint8), *constants])


def of_weights(leaves: Iterable[Any]) -> list[float]:
    """Sums that tell starts apart, to be compared up to the rounding of other hardware."""
    sums = np.zeros(2)
    for position, leaf in enumerate(leaves):
        sample = np.abs(np.asarray(leaf).reshape(-1)[:4096].astype(complex))
        sample = sample[np.isfinite(sample)] if np.asarray(leaf).dtype.kind != "u" else sample[:0]
        sums += sample.sum(), sample @ np.cos(position + np.arange(sample.size))
    return sums.tolist()
