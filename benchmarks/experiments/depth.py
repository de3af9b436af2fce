"""Activation × start × depth, for plain MLPs."""

import itertools
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import jinit
from benchmarks.models import MLP
from benchmarks.options import DEFAULTS, Shared
from benchmarks.starts import cross_entropy_for, lsuv_start


def depth(
    options: Shared = DEFAULTS,
    depths: tuple[int, ...] = (10, 30, 100),
    activations: tuple[str, ...] = ("relu", "gelu", "silu", "tanh"),
    width: int = 128,
    steps: int = 500,
) -> None:
    """Train plain MLPs of 10 to 100 layers with SGD at 0.01, or 0.003 beyond 50 layers.

    Args:
        depths: Dense layers, with the head.
        activations: Names in flax.linen.
        width: Of the hidden layers.
        steps: For each run.
    """
    if options.quick:
        depths, activations, width, steps = (10,), ("relu",), 32, 20
    (data, output), rows = options.open("depth"), []
    x, y = (array[:256] for array in data.train)
    for name, layers in itertools.product(activations, depths):
        model = MLP(layers, width, getattr(nn, name))
        net = jinit.trace(model, x)
        recipes: dict[str, Any] = {"LeCun (Flax)": jinit.lecun_normal()}
        recipes |= {"Xavier": jinit.xavier_uniform(), "He": jinit.he_normal()}
        recipes |= {"auto": jinit.recipes.auto()}
        starts: dict[str, Any] = {k: partial(_start, net, r) for k, r in recipes.items()}
        starts["LSUV"] = lsuv_start(net, x)
        rate = 0.01 if layers <= 50 else 0.003
        result = jinit.sweep(
            model, starts, *data, seeds=options.runs, learning_rates=[rate], steps=steps
        )
        result.save(output.folder / f"{name}-{layers}.json")
        accuracy: dict[str, Any] = {"activation": name, "depth": layers}
        ratios = dict(accuracy)
        for (label, start), curves in zip(
            starts.items(), result.metrics["test_accuracy"], strict=True
        ):
            accuracy[label] = jinit.format_interval(100 * curves[0, :, -1], ".1f")
            each = [_log_ratio(net, start(jax.random.key(seed)), x, y) for seed in result.seeds]
            ratios[label] = jinit.format_interval(np.array(each), ".1f")
        rows.append((accuracy, ratios))
    output.say(f"Test accuracy in % after {steps} steps. A run that diverged counts as 0.")
    output.table([accuracy for accuracy, _ in rows])
    output.say(
        "log10 of the gradient's variance at the first hidden layer's output over the last's."
    )
    output.table([ratios for _, ratios in rows])


def _start(net: jinit.Network, recipe: Any, key: jax.Array) -> Any:
    return jinit.init(key, net, recipe)


def _log_ratio(net: jinit.Network, params: Any, x: np.ndarray, y: np.ndarray) -> float:
    layers = jinit.diagnose(net, params, x, loss=cross_entropy_for(y)).layers[:-1]
    stds = [layer.activation_gradients.std for layer in layers if layer.activation_gradients]
    with np.errstate(all="ignore"):
        return 2 * np.log10(np.divide(stds[0], stds[-1]))
