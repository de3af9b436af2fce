"""`sweep`: check its arguments, and turn them into a job."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, get_args

import jax
import numpy as np
from jax.typing import DTypeLike

from jinit.common.arguments import as_count, as_scale, check_choice
from jinit.common.types import Argument, Function, Model, PyTree
from jinit.sweeps.data import as_split
from jinit.sweeps.description import Grid
from jinit.sweeps.models import FlatModel
from jinit.sweeps.objectives import Measure, measures
from jinit.sweeps.placement import Device, Strategy
from jinit.sweeps.result import SweepResult
from jinit.sweeps.schedule import make_schedule
from jinit.sweeps.starts import Starts

if TYPE_CHECKING:
    from jinit.sweeps.training import Optimizer

_MOST_RUNS = 1_000_000


def sweep(
    model: Model,
    inits: Mapping[str, Argument],
    train: tuple[PyTree, PyTree],
    test: tuple[PyTree, PyTree],
    *,
    seeds: int | Sequence[int] = 3,
    learning_rates: Sequence[float] = (0.01,),
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 64,
    optimizer: "Optimizer | Mapping[str, Optimizer] | None" = None,
    loss: Measure | None = None,
    metrics: Mapping[str, Measure] | None = None,
    eval_every: int | Sequence[int] | None = None,
    target_accuracy: float = 0.9,
    augment: Function | None = None,
    compute_dtype: DTypeLike | None = None,
    params: PyTree = None,
    train_kwargs: Mapping[str, Argument] | None = None,
    eval_kwargs: Mapping[str, Argument] | None = None,
    strategy: Strategy = "auto",
    devices: Sequence[Device] | None = None,
    runs_at_once: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    progress: bool = True,
) -> SweepResult:
    """Train every combination of start, optimizer, learning rate and seed.

    Runs with one seed get the same key for their start, the same batches and the same dropout.

    Args:
        model: A linen or NNX module, or a function `f(params, x)`.
        inits: The starts by name: initializers, recipes, or functions `key -> params`.
        train: `(x, y)`. A tuple x is several inputs. Each epoch drops its last, partial batch.
        test: `(x, y)`. Each evaluation goes through it in batches of about `batch_size`.
        seeds: How many, or which.
        learning_rates: Each is passed to the optimizer.
        epochs: How long to train. The default is one epoch.
        steps: How long to train, in place of `epochs`.
        batch_size: Examples in each step.
        optimizer: A function from a learning rate to an optax optimizer, such as `optax.adam`; the
            default is `optax.sgd`. A dict of them adds an axis to the result, after the starts.
        loss: `(outputs, y) -> losses`. The default is cross-entropy on logits.
        metrics: More such functions by name, to be averaged over the test batches.
        eval_every: Steps between evaluations, or a list of the steps to evaluate at. The default is
            each epoch. The last step is always evaluated.
        target_accuracy: The table counts the steps to this test accuracy.
        augment: `(key, x) -> x`, applied on the device to each training batch.
        compute_dtype: For mixed precision. Parameters and the optimizer keep their own dtype.
        params: A function's parameters, which initializers and recipes need for tracing it.
        train_kwargs: Keywords for the model in training. `train`, `training`, `is_training`,
            `deterministic` and `use_running_average` are set for you, also through `**kwargs`, as
            is an NNX module's mode.
        eval_kwargs: Likewise in evaluation.
        strategy: `"vmap"` batches runs; `"scan"` compiles one run's loop; `"loop"` compiles one
            step. The default picks for the back end and the model.
        devices: The default is all, on all hosts.
        runs_at_once: The most runs in memory together. The default is what is estimated to fit.
        checkpoint_dir: Where to save progress. The same call resumes from it, and
            `SweepResult.load` reads it at any time. It may be a URL such as `gs://bucket/name`.
        checkpoint_every: Steps between checkpoints. The default is each epoch.
        progress: Whether to show a progress bar.

    >>> x, y = jnp.eye(4), jnp.arange(4)
    >>> inits = {"zeros": jinit.zeros, "He": jinit.he_normal()}
    >>> result = jinit.sweep(nn.Dense(4), inits, (x, y), (x, y), seeds=2, epochs=3, batch_size=4)
    >>> result.metrics["test_accuracy"].shape
    (2, 1, 2, 3)
    """
    # Imported here, because optax, flax and rich would triple the time of `import jinit`.
    import optax

    from jinit.sweeps.job import Job
    from jinit.sweeps.training import Trainer

    inits = _named("inits", inits)
    several = isinstance(optimizer, Mapping)
    optimizers = _named("optimizer", optimizer if several else {"": optimizer or optax.sgd})
    if not all(map(callable, optimizers.values())):
        raise TypeError(
            "optimizer must be a function of the learning rate. Pass optax.adam, not "
            "optax.adam(1e-3), or for example lambda rate: optax.sgd(rate, momentum=0.9)."
        )
    rates = tuple(as_scale("A learning rate", rate) for rate in np.ravel(learning_rates).tolist())
    seeds = _as_seeds(seeds)
    shape = len(inits), len(optimizers), len(rates), len(seeds)
    if not 0 < math.prod(shape) <= _MOST_RUNS:
        raise ValueError(f"The grid must have 1 to {_MOST_RUNS} runs, but its shape is {shape}.")
    if not 0 <= target_accuracy <= 1:
        raise ValueError(f"target_accuracy must be from 0 to 1, got {target_accuracy}.")
    check_choice("strategy", strategy, get_args(Strategy))
    if runs_at_once is not None:
        runs_at_once = as_count("runs_at_once", runs_at_once)
    splits = as_split("train", train), as_split("test", test)
    schedule = make_schedule(
        examples=splits[0].size,
        batch_size=batch_size,
        epochs=epochs,
        steps=steps,
        eval_every=eval_every,
        checkpoint_every=checkpoint_every,
    )

    batch = splits[0].take(slice(batch_size))
    wrapped = FlatModel(
        model,
        inits,
        batch.inputs,
        params,
        kwargs={True: train_kwargs or {}, False: eval_kwargs or {}},
    )
    starts = Starts(wrapped, seeds)
    starts.leaves(next(iter(inits)), seeds[0])  # A bad start is reported before what it causes.
    outputs = jax.eval_shape(
        lambda leaves: wrapped.apply(leaves, jax.random.key(0), batch.inputs, training=False)[0],
        wrapped.shapes,
    )
    measured = measures(outputs, *splits, loss, _named("metrics", metrics) if metrics else {})
    trainers = [
        Trainer(
            model=wrapped,
            optimizer=each,
            learning_rates=rates,
            measures=measured,
            augment=augment,
            compute_dtype=compute_dtype,
        ).with_fitting_extras()
        for each in optimizers.values()
    ]
    grid = Grid(
        inits=tuple(inits),
        optimizers=tuple(optimizers) if several else None,
        learning_rates=rates,
        seeds=seeds,
        steps=schedule.evaluations,
        steps_per_epoch=schedule.steps_per_epoch,
        measures=tuple(measured),
        target_accuracy=float(target_accuracy),
    )
    job = Job(
        grid=grid,
        trainers=trainers,
        starts=starts,
        schedule=schedule,
        splits=splits,
        strategy=strategy,
        devices=list(devices or jax.devices()),
        runs_at_once=runs_at_once,
        shows_progress=progress and jax.process_index() == 0,
    )
    runs = job.train() if checkpoint_dir is None else job.resume(checkpoint_dir)
    return SweepResult.gather(grid, runs, fixed_starts=starts.fixed(inits))


def _named(name: str, given: Argument) -> dict[str, Argument]:
    if not isinstance(given, Mapping) or not given:
        raise TypeError(f"{name} must be a dict from names to choices, with one or more entries.")
    named = {str(key): value for key, value in given.items()}
    if len(named) < len(given):
        raise ValueError(f"The names in {name} must differ as text, got {list(given)}.")
    return named


def _as_seeds(seeds: Argument) -> tuple[int, ...]:
    if not hasattr(seeds, "__iter__"):
        return tuple(range(min(as_count("seeds", seeds), _MOST_RUNS + 1)))
    seeds = tuple(seeds)
    whole = all(isinstance(seed, int | np.integer) and 0 <= seed < 2**31 for seed in seeds)
    if not whole or len(set(seeds)) < len(seeds):
        raise ValueError(f"seeds must be different whole numbers below 2**31, got {seeds}.")
    return tuple(map(int, seeds))
