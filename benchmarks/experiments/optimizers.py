"""Start × optimizer × learning rate."""

import numpy as np
import optax

import jinit
from benchmarks.models import MLP
from benchmarks.options import DEFAULTS, Shared

_WARM_UP = 100
OPTIMIZERS = {
    "SGD": optax.sgd,
    "momentum": lambda rate: optax.sgd(rate, 0.9),
    "momentum, warm-up": lambda rate: optax.sgd(optax.linear_schedule(0, rate, _WARM_UP), 0.9),
    "RMSProp": optax.rmsprop,
    "Adam": optax.adam,
}


def optimizers(options: Shared = DEFAULTS, steps: int = 500) -> None:
    """Measure how much each optimizer minds the start, on a 5-layer MLP of width 128.

    Args:
        steps: For each run.
    """
    data, output = options.open("optimizers")
    gains, rates = [0.1, 0.3, 1.0, 2.0, 3.0], [1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3]
    if options.quick:
        gains, rates, steps = [0.3, 1.0], [1e-3, 0.03], 10
    starts = {f"He × {gain:g}": jinit.he_normal(gain=gain) for gain in gains}
    result = jinit.sweep(
        MLP(2 if options.quick else 5, 128),
        starts,
        *data,
        seeds=options.runs,
        optimizer=OPTIMIZERS,
        learning_rates=rates,
        steps=steps,
    )
    result.save(output.folder / "optimizers.json")
    result.save(output.folder / "optimizers.csv")
    accuracy = 100 * result.metrics["test_accuracy"][..., -1]  # [start, optimizer, rate, seed]
    best, rows = accuracy.mean(-1).argmax(-1), []
    for o, name in enumerate(OPTIMIZERS):
        tuned = accuracy[np.arange(len(gains)), o, best[:, o]]
        cells = (
            f"{jinit.format_interval(x, '.1f')} at {rates[r]:g}"
            for x, r in zip(tuned, best[:, o], strict=True)
        )
        row = {"optimizer": name, **dict(zip(starts, cells, strict=True))}
        rows.append(row | {"best less worst": jinit.format_interval(np.ptp(tuned, axis=0), ".1f")})
    output.say(f"Test accuracy in % after {steps} steps, at the rate with the best mean.")
    output.table(rows)
    output.say("The share of all runs, over starts and rates, that diverged, in %.")
    shares = 100 * result.diverged.mean((0, 2))
    output.table(
        [{k: jinit.format_interval(x, ".1f") for k, x in zip(OPTIMIZERS, shares, strict=True)}]
    )
