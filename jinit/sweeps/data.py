"""Check the user's arrays, and decide which examples each step sees."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jinit.common.types import Argument, Leaf, PyTree


class Split(NamedTuple):
    inputs: tuple[PyTree, ...]
    targets: PyTree

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.targets)[0])

    def take(self, indices: Leaf | slice) -> "Split":
        return jax.tree.map(lambda array: array[indices], self)


def as_split(name: str, pair: Argument) -> Split:
    """`(x, y)` as arrays of one length. A tuple x is several inputs."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair (inputs, targets) of arrays.")
    x, y = pair
    split = Split(x if isinstance(x, tuple) else (x,), y)
    split = jax.tree.map(np.asarray, split, is_leaf=lambda node: isinstance(node, list))
    lengths = [len(array) if array.ndim else 0 for array in jax.tree.leaves(split)]
    if len(set(lengths)) != 1 or not lengths[0]:
        raise ValueError(f"The arrays of {name} need one length above zero, but have {lengths}.")
    for array in jax.tree.leaves(split):
        if array.dtype.kind not in "biufcV":
            raise TypeError(
                f"{name} must hold numbers, not {array.dtype}. Encode labels as 0, 1, …"
            )
        if array.size:
            _check_extremes(name, array)
    return split


def _check_extremes(name: str, array: np.ndarray) -> None:
    """The extremes are enough, and need no mask as large as the data."""
    low, high = array.min(), array.max()
    if not np.isfinite([complex(low), complex(high)]).all():
        raise ValueError(f"{name} holds NaN or infinite values. Drop or fill them first.")
    used = jax.dtypes.canonicalize_dtype(array.dtype)
    if used != array.dtype and used.kind in "iuf":
        limits = np.finfo(used) if used.kind == "f" else np.iinfo(used)
        if low < limits.min or high > limits.max:
            raise ValueError(
                f"{name} holds values from {low} to {high}, which do not fit the {used} that JAX "
                "would use. Rescale or renumber them, or turn on jax_enable_x64."
            )


def batches(seed: int, start: int, stop: int, examples: int, batch_size: int) -> np.ndarray:
    """The examples of steps `start:stop`. They depend on nothing else, so runs can be compared."""
    epochs, within = np.divmod(np.arange(start, stop), examples // batch_size)
    parts = []
    for epoch in np.unique(epochs).tolist():
        parts.append(_epoch(seed, epoch, examples, batch_size)[within[epochs == epoch]])
    return np.concatenate(parts)


@functools.lru_cache(maxsize=32)
def _epoch(seed: int, epoch: int, examples: int, batch_size: int) -> np.ndarray:
    order = np.random.default_rng([seed, epoch]).permutation(examples).astype(np.int32)
    return order[: examples - examples % batch_size].reshape(-1, batch_size)
