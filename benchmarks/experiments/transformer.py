"""Recipes for a small Transformer that predicts an image's next pixel."""

from typing import Any

import jax
import numpy as np
import optax

import jinit
from benchmarks.datasets import as_tokens
from benchmarks.models import Transformer
from benchmarks.options import DEFAULTS, Shared
from benchmarks.starts import cross_entropy_for
from jinit import recipes


def transformer(
    options: Shared = DEFAULTS,
    blocks: int = 4,
    width: int = 32,
    steps: int = 400,
    tied: bool = True,
) -> None:
    """Compare Flax's default and four recipes on a small Transformer, with Adam at 0.002.

    Args:
        blocks: Each has an attention and a feed-forward branch.
        width: Of the residual stream.
        steps: For each run.
        tied: Whether the head is the embedding table.
    """
    if options.quick:
        blocks, width, steps = 1, 16, 10
    images, output = options.open("transformer")
    data, model = as_tokens(images), Transformer(blocks, width, tied=tied)
    x, y = (array[:64] for array in data.train)
    net = jinit.trace(model, x)
    starts: dict[str, Any] = {"Flax's default": []}  # No opinion leaves the model's own start.
    starts |= {
        f.__name__: f() for f in (recipes.transformer, recipes.nlp, recipes.gpt2, recipes.auto)
    }
    result = jinit.sweep(
        model,
        starts,
        *data,
        seeds=options.runs,
        optimizer=optax.adam,
        learning_rates=[2e-3],
        steps=steps,
        batch_size=16,
        eval_every=-(-steps // 8),
        target_accuracy=0.53,
    )
    output.sweep("transformer", result, "train_loss", "test_loss")

    rows = []
    for name, start in starts.items():
        weights = (jinit.init(jax.random.key(seed), net, start) for seed in result.seeds)
        reports = [jinit.diagnose(net, w, x, loss=cross_entropy_for(y)) for w in weights]
        figures = np.array([(r.loss, np.mean(r.attention_entropy)) for r in reports]).T
        loss, entropy = (jinit.format_interval(each, ".3f") for each in figures)
        rows.append({"start": name, "first loss": loss, "attention entropy": entropy})
    even = np.log(np.arange(1, x.shape[1] + 1)).mean()
    blank = np.log(model.vocabulary)
    output.say(f"At the start. ln(classes) is {blank:.3f}; even attention has {even:.3f}.")
    output.table(rows)
