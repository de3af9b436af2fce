"""The loss and the test metrics, by default those of a classifier."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.common.types import PyTree
from jinit.sweeps.data import Split

Measure = Callable[[PyTree, PyTree], Array]
"""`(outputs, targets) -> values`, which are averaged."""


def measures(
    outputs: PyTree, train: Split, test: Split, loss: Measure | None, extra: Mapping[str, Measure]
) -> dict[str, Measure]:
    """The loss, the accuracy if the targets are classes, and the user's own metrics."""
    if "loss" in extra:
        raise ValueError(
            "metrics cannot have the name 'loss', which is the objective's. To train on that "
            "function, pass it as loss=; to watch it, give it another name."
        )
    found = {"loss": loss or cross_entropy}
    are_classes = _are_classes(outputs, train.targets) and _are_classes(outputs, test.targets)
    if are_classes:
        if loss is None and train.targets.ndim < outputs.ndim:
            _check_labels(outputs.shape[-1], train.targets, test.targets)
        found["accuracy"] = accuracy
    elif loss is None:
        shapes = jax.tree.map(
            lambda array: f"{array.dtype}{list(array.shape[1:])}", (outputs, train.targets)
        )
        raise ValueError(
            f"The default loss needs logits and integer or one-hot labels, but each example gives "
            f"{shapes[0]} and has the target {shapes[1]}. Pass loss=f(outputs, targets)."
        )
    found |= extra
    if are_classes and not all(
        _can_count(split.targets, outputs.shape[-1]) for split in (train, test)
    ):
        return {name: _with_wide_labels(measure) for name, measure in found.items()}
    return found


def cross_entropy(logits: Array, labels: Array) -> Array:
    if labels.ndim < logits.ndim:
        labels = jax.nn.one_hot(labels.astype(jnp.int32), logits.shape[-1], dtype=logits.dtype)
    return -jnp.sum(jnp.where(labels != 0, labels * jax.nn.log_softmax(logits), 0), axis=-1)


def accuracy(logits: Array, labels: Array) -> Array:
    return logits.argmax(-1) == (labels if labels.ndim < logits.ndim else labels.argmax(-1))


def _can_count(labels: np.ndarray, classes: int) -> bool:
    """JAX numbers the classes in the labels' own dtype, so 256 would pass for 0 in uint8."""
    return labels.dtype.kind not in "iu" or classes <= np.iinfo(labels.dtype).max


def _with_wide_labels(measure: Measure) -> Measure:
    return lambda outputs, labels: measure(outputs, labels.astype(jnp.int32))


def _are_classes(outputs: PyTree, targets: PyTree) -> bool:
    if not (hasattr(outputs, "shape") and isinstance(targets, np.ndarray)):
        return False
    if outputs.ndim < 2 or outputs.shape[-1] < 2:
        return False
    if targets.shape[1:] == outputs.shape[1:] and targets.ndim > 1:
        return bool(np.isin(targets, (0, 1)).all() and (targets.sum(-1) == 1).all())
    return targets.dtype.kind in "biu" and targets.shape[1:] == outputs.shape[1:-1]


def _check_labels(classes: int, *labels: np.ndarray) -> None:
    low = min(array.min() for array in labels)
    high = max(array.max() for array in labels)
    if low < 0 or high >= classes:
        raise ValueError(
            f"The labels run from {low} to {high}, but the model has {classes} outputs. "
            f"Number the classes from 0 to {classes - 1}."
        )
