"""Describe what a sweep computes, so that a checkpoint folder can tell it from another."""

from collections.abc import Sequence
from functools import partial

import flax
import jax
import numpy as np
import optax

from jinit.graph.identity import ComputationIdentity, digest_of_arrays, identify
from jinit.sweeps.data import Split
from jinit.sweeps.description import Description, Grid
from jinit.sweeps.starts import Starts
from jinit.sweeps.training import Trainer


def describe(
    grid: Grid,
    trainers: Sequence[Trainer],
    starts: Starts,
    splits: tuple[Split, Split],
    batch_size: int,
) -> Description:
    identities = _identify_functions(trainers, splits, batch_size)
    dtype = trainers[0].compute_dtype
    return Description(
        grid=grid,
        batch_size=batch_size,
        compute_dtype=None if dtype is None else np.dtype(dtype).name,
        data=digest_of_arrays(jax.tree.leaves(splits)),
        sketches={name: [starts.sketch(name, seed) for seed in grid.seeds] for name in grid.inits},
        functions={name: [one.digest for one in each] for name, each in identities.items()},
        libraries={library.__name__: library.__version__ for library in (jax, flax, optax)},
        is_complete=not any(one.opaque for each in identities.values() for one in each),
    )


def _identify_functions(
    trainers: Sequence[Trainer], splits: tuple[Split, Split], batch_size: int
) -> dict[str, list[ComputationIdentity]]:
    """What each of a sweep's functions computes, under the name of its argument."""
    first, key = trainers[0], jax.random.key(0)
    leaves = first.model.shapes
    train, test = (split.take(slice(batch_size)) for split in splits)
    found = {
        "model": [],
        "optimizer": [identify(trainer.trial_update, leaves) for trainer in trainers],
        "loss or metrics": [],
        "augment": [identify(first.augmented, key, train)],
    }
    for training, batch in ((True, jax.eval_shape(first.augmented, key, train)), (False, test)):
        forward = partial(first.forward, training=training)
        found["model"].append(identify(forward, leaves, key, batch.inputs))
        outputs, _ = jax.eval_shape(forward, leaves, key, batch.inputs)
        measures = [first.measures["loss"]] if training else list(first.measures.values())
        found["loss or metrics"] += [identify(f, outputs, batch.targets) for f in measures]
    return found
