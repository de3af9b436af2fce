"""The sweep in `version_N.zip`. `make.py ARCHIVE` stores it with whichever jinit is installed.

All were written with jax 0.10.2, and version 1 at commit cd1e4f6. Each holds `result.json` and
three checkpoint folders: `finished`, `killed`, and a finished one named `lrs=[0.01]`.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import optax

import jinit
from jinit.sweeps.checkpoints import Checkpoints

X = np.cos(np.arange(170 * 6) ** 2.0).reshape(170, 6).astype("f")
Y = X[:, :3].argmax(1)


class Net(nn.Module):
    dilation: int = 1

    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Conv(2, (2,), kernel_dilation=self.dilation)(x[..., None]))
        return nn.Dense(3)(x.reshape(len(x), -1))


def optimizer(rate, momentum=0.9, slows_at=25):
    schedule = optax.piecewise_constant_schedule(rate, {slows_at: 0.1})
    return optax.apply_if_finite(optax.sgd(schedule, momentum), 3)


def starts(bias=0.5):
    biased = jinit.recipes.rule(jinit.xavier_uniform(), bias=jinit.constant(bias))
    return {"He": jinit.he_normal(), "biased": biased}


def sweep(folder, **changes):
    arguments = {
        "model": Net(),
        "inits": starts(),
        "train": (X[:128], Y[:128]),
        "test": (X[128:], Y[128:]),
        "seeds": 2,
        "learning_rates": [0.05],
        "optimizer": optimizer,
        "steps": 30,
        "batch_size": 16,
        "eval_every": 10,
        "checkpoint_every": 5,
        "devices": jax.devices()[:1],
        "runs_at_once": 1,
        "progress": False,
    }
    return jinit.sweep(**arguments | changes, checkpoint_dir=folder)


def killed(folder):
    """Leaves the four runs at steps 30, 15, 5 and 0."""
    save, last = Checkpoints.save, [30, 15, 5, 0]

    def save_early_steps(self, runs, step, *rest):
        if step <= last[runs[0]]:
            save(self, runs, step, *rest)

    with mock.patch.object(Checkpoints, "save", save_early_steps):
        sweep(folder)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(scratch):
            sweep("finished").save("result.json")
            sweep("lrs=[0.01]", seeds=1)
            killed("killed")
        for note in Path(scratch).rglob("commit_success.txt"):  # Orbax notes its own path there.
            note.write_text("")
        shutil.make_archive(archive.with_suffix(""), "zip", scratch)
