"""Describe what a sweep computes, so that a checkpoint folder can tell it from another."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jinit.network import jaxprs
from jinit.network.trees import as_numbers
from jinit.sweeps.data import Split

if TYPE_CHECKING:
    from jinit.sweeps.training import Trainer


def of_sweep(
    trainers: Sequence["Trainer"],
    inits: list[str],
    seed: int,
    leaves: Any,
    batch: Split,
    outputs: Any,
) -> dict[str, Any]:
    """What each of a sweep's functions computes, under the name of its argument."""
    first, key = trainers[0], jax.random.key(seed)
    model, params = first.model, first.model.trainable_tree(leaves)

    def update(trainer: "Trainer", params: Any) -> Any:
        state = trainer.start(model.merge(params, leaves), np.int32(0), np.int32(0))
        return trainer.update(state, params, params, np.float32(0), lambda _: np.float32(0))

    modes = [partial(model.apply, training=mode) for mode in (True, False)]
    measures = first.measures.items()
    return {
        "inits": {name: of_weights(model.start(name, key)) for name in inits},
        "model": [of_function(apply, leaves, key, batch.inputs) for apply in modes],
        "optimizer": [of_function(partial(update, trainer), params) for trainer in trainers],
        "loss or metrics": [[k, of_function(f, outputs, batch.targets)] for k, f in measures],
        "augment": first.augment and of_function(first.augment, key, *batch.inputs),
        "compute_dtype": first.compute_dtype and np.dtype(first.compute_dtype).name,
    }


def of_arrays(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def of_function(function: Callable[..., Any], *arguments: Any) -> str:
    """A hash of the ops and constants. Unlike source text, it sees what a closure holds."""
    program = jaxprs.flatten(jax.make_jaxpr(function)(*arguments), 0)
    words, constants = [], []
    for op in program.ops:
        settings = [value for value in op.params.values() if isinstance(value, int | float)]
        words.append(f"{op.name}{settings}{[x.shape for x in op.outputs]}")
        constants += [as_numbers(x.constant) for x in op.inputs if x.constant is not None]
    return of_arrays([np.frombuffer(" ".join(words).encode(), np.uint8), *constants])


def of_weights(leaves: Iterable[Any]) -> list[float]:
    """Sums that tell starts apart, to be compared up to the rounding of other hardware."""
    sums = np.zeros(2)
    for position, leaf in enumerate(leaves):
        sample = np.abs(np.asarray(leaf).reshape(-1)[:4096].astype(complex))
        sample = sample[np.isfinite(sample)] if np.asarray(leaf).dtype.kind != "u" else sample[:0]
        sums += sample.sum(), sample @ np.cos(position + np.arange(sample.size))
    return sums.tolist()
