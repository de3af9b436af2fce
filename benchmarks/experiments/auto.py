"""`recipes.auto` against the textbook starts, on shallow, normalized and very deep models."""

import flax.linen as nn
import numpy as np

import jinit
from benchmarks.models import MLP, ConvStack, LeNet, ResidualMLP
from benchmarks.options import DEFAULTS, Shared

# Each model's learning rate, and its steps as a multiple of the usual number.
_MODELS = {
    "MLP, 2 layers": (MLP(2), 0.01, 8),
    "MLP, 5 layers": (MLP(5), 0.01, 8),
    "MLP, 5 layers, tanh": (MLP(5, 128, nn.tanh), 0.01, 8),
    "MLP, 5 layers, layer norm": (MLP(5, 128, norm=True), 0.01, 8),
    "LeNet": (LeNet(), 0.01, 4),
    "MLP, 50 layers of width 65, elu": (MLP(50, 65, nn.elu), 0.003, 1),
    "MLP, 50 layers of width 65, relu": (MLP(50, 65), 0.003, 1),
    "30 convolutions": (ConvStack(30, 16, stride=4), 0.003, 1),
    "100 residual blocks, no norm": (ResidualMLP(100, 64), 0.01, 1),
}


def auto(options: Shared = DEFAULTS, steps: int = 500) -> None:
    """Compare `auto` with He and Xavier under SGD, in speed and in final accuracy.

    Args:
        steps: For the deep models. The shallow ones get 4 to 8 times as many.
    """
    (data, output), rows = options.open("auto"), []
    starts = {
        "He": jinit.he_normal(),
        "Xavier": jinit.xavier_uniform(),
        "auto": jinit.recipes.auto(),
    }
    models = {"LeNet": (LeNet(), 0.01, 0.02)} if options.quick else _MODELS
    for name, (model, rate, multiple) in models.items():
        total = int(steps * multiple)
        marks = [0, *np.geomspace(40, 1000, 18).astype(int).tolist()]
        result = jinit.sweep(
            model,
            starts,
            *data,
            seeds=options.runs,
            learning_rates=[rate],
            steps=total,
            eval_every=marks,
        )
        for i, start in enumerate(starts):
            loss, accuracy = (result.metrics[k][i, 0] for k in ("test_loss", "test_accuracy"))
            rows.append(
                {
                    "model": f"{name}; {total} steps" if i == 0 else "",
                    "start": start,
                    "first loss": f"{loss[:, 0].mean():.3g}",
                    "steps to 90%": jinit.format_interval(
                        result.steps_to(0.9)[i, 0], ".0f", "never"
                    ),
                    "final accuracy, %": jinit.format_interval(100 * accuracy[:, -1], ".2f"),
                }
            )
    output.table(rows)
