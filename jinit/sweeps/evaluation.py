"""Cut the test set into batches like training's, and average the measures over them.

A loss may look across its batch, as a masked mean or a contrastive loss does. So no batch is
padded, and none is much smaller than a training batch.
"""

import functools
import itertools
import logging

import jax
import numpy as np
from jax import numpy as jnp

from jinit.graph.losses import stand_in_for
from jinit.sweeps.data import Split
from jinit.sweeps.training import Trainer

_LOG = logging.getLogger("jinit")


def cut_into_batches(examples: int, batch_size: int) -> list[range]:
    """The last batch also takes what is left over. Up to two batches' worth are not cut at all.

    >>> cut_into_batches(100, 32), cut_into_batches(64, 32)
    ([range(0, 32), range(32, 64), range(64, 100)], [range(0, 64)])
    """
    count = 1 if examples <= 2 * batch_size else examples // batch_size
    starts = [number * batch_size for number in range(count)]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], examples], strict=True)]


class Evaluation:
    def __init__(self, trainer: Trainer, test: Split, batch_size: int) -> None:
        self.batches = cut_into_batches(test.size, batch_size)
        self._trainer = trainer
        self._test = test

    @functools.cached_property
    def firsts_by_size(self) -> dict[int, np.ndarray]:
        """The first example of each batch, in order, for each of the one or two sizes."""
        groups = itertools.groupby(self.batches, len)
        return {
            size: np.array([batch.start for batch in alike], np.int32) for size, alike in groups
        }

    def average(self, values: np.ndarray) -> np.ndarray:
        """From `[batch, run, measure]` to `[run, measure]`. Each batch counts by its size."""
        sizes = np.array([len(batch) for batch in self.batches])
        weights = np.broadcast_to(sizes[:, None, None], values.shape)
        is_nan = np.isnan(values)
        in_some_only = is_nan & ~is_nan.all(axis=0)
        if in_some_only.any():
            weights = np.where(in_some_only & self._undefined[:, None], 0, weights)
        with np.errstate(invalid="ignore"):  # A run that has diverged may hold both infinities.
            return np.average(np.where(weights > 0, values, 0), axis=0, weights=weights)

    @functools.cached_property
    def _undefined(self) -> np.ndarray:
        """`[batch, measure]`: whether it is NaN for any outputs, as a mean of no examples is."""

        @jax.jit
        def is_nan(batch: Split) -> jax.Array:
            forward = functools.partial(self._trainer.forward, training=False)
            shapes = self._trainer.model.shapes
            outputs, _ = jax.eval_shape(forward, shapes, jax.random.key(0), batch.inputs)
            stand_ins = jax.tree.map(stand_in_for, outputs)
            return jnp.isnan(self._trainer.measure(stand_ins, batch.targets))

        undefined = np.array([is_nan(self._test.take(np.array(rows))) for rows in self.batches])
        for name, column in zip(self._trainer.measures, undefined.T, strict=True):
            if column.any():
                first = self.batches[column.argmax()]
                _LOG.warning(
                    f"test_{name} leaves out {column.sum()} of {column.size} batches, in which it "
                    f"is NaN whatever the model says. The first is examples {first[0]} to "
                    f"{first[-1]}: are their labels all masked, or out of range?"
                )
        return undefined
