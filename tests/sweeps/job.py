"""A sweep as a script: `job.py FOLDER`, or `job.py FOLDER ADDRESS PROCESS` as one of two."""

import os
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jinit

ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
    "PYTHONPATH": str(Path(jinit.__file__).parents[1]),
    "JAX_PLATFORMS": "cpu",
}


def sweep(checkpoints, steps, **options):
    x = np.random.default_rng(0).standard_normal((256, 8), "f")
    data, inits = (x, x[:, :3].argmax(1)), {"He": jinit.he_normal()}
    options = {"seeds": 3, "eval_every": 20, "checkpoint_every": 20, "progress": False} | options
    return jinit.sweep(
        lambda w, x: x @ w,
        inits,
        data,
        data,
        params=np.zeros((8, 3), "f"),
        steps=steps,
        optimizer=optax.adam,
        checkpoint_dir=checkpoints,
        **options,
    )


if __name__ == "__main__":
    folder, *cluster = sys.argv[1:]
    if cluster:
        address, number = cluster
        jax.distributed.initialize(
            address,
            2,
            int(number),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        sweep(Path(folder, "checkpoints"), 40).save(Path(folder, f"{number}.json"))
    else:
        sweep(folder, 200)
