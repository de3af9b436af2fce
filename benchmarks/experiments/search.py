"""A grid search over the factors of `recipes.scaled`."""

import itertools
from typing import Any

import optax

import jinit
from benchmarks.datasets import as_tokens
from benchmarks.models import Transformer
from benchmarks.options import DEFAULTS, Shared
from jinit import recipes

_FACTORS = {
    "input": (0.3, 1, 3),
    "closers": (0.1, 1),
    "attention": (0.5, 1),
    "feed_forward": (0.5, 1),
}


def search(options: Shared = DEFAULTS, blocks: int = 2, steps: int = 200) -> None:
    """Find the best factors for a small Transformer on a validation split, and test them.

    Args:
        blocks: Of the Transformer.
        steps: For each run.
    """
    images, output = options.open("search")
    train, test = as_tokens(images)
    cut = len(train[0]) * 4 // 5
    fit, validation = (train[0][:cut], train[1][:cut]), (train[0][cut:], train[1][cut:])
    grid: list[dict[str, Any]] = [
        dict(zip(_FACTORS, x, strict=True)) for x in itertools.product(*_FACTORS.values())
    ]
    if options.quick:
        grid, blocks, steps = grid[::12], 1, 10
    base = [recipes.rule(jinit.normal(0.2), kind="embedding"), recipes.transformer()]
    starts = {str(factors): recipes.scaled(base, **factors) for factors in grid}

    def run(starts: dict, held_out: tuple, seeds: range) -> jinit.SweepResult:
        return jinit.sweep(
            Transformer(blocks, 32),
            starts,
            fit,
            held_out,
            seeds=seeds,
            optimizer=optax.adam,
            learning_rates=[2e-3],
            steps=steps,
            eval_every=steps,
            batch_size=16,
            target_accuracy=0.53,
        )

    found = run(starts, validation, range(2))
    found.save(output.folder / "validation.csv")
    losses = found.metrics["test_loss"][:, 0, :, -1].mean(1)
    best = found.inits[losses.argsort()[0]]  # Unlike argmin, it puts NaN last.
    output.say(f"The best of {len(starts)} settings on the validation split: {best}")
    # New seeds, so that the winner's luck is not counted twice.
    seeds = range(2, 2 + options.runs)
    output.sweep("test", run({"unscaled": base, "best": starts[best]}, test, seeds), "test_loss")
