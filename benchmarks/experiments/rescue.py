"""Repair a start from data."""

from typing import Any

import optax

import jinit
from benchmarks.models import MLP
from benchmarks.options import DEFAULTS, Shared
from benchmarks.starts import lsuv_start


def rescue(options: Shared = DEFAULTS, depth: int = 30, steps: int = 500) -> None:
    """Rescue a deep relu MLP from weights that are too small or too large, with GradInit and LSUV.

    Args:
        depth: Dense layers of width 128.
        steps: Of training, for each run.
    """
    (data, output), iterations = options.open("rescue"), 300
    settings: list[Any] = [("sgd", 0.01, 0.5), ("sgd", 0.01, 1.5), ("adam", 3e-4, 0.25)]
    if options.quick:
        depth, steps, iterations, settings = 3, 10, 5, settings[:1]
    model, (x, y) = MLP(depth, 128), data.train
    net = jinit.trace(model, x[:128])
    for optimizer, rate, gain in settings:
        given = jinit.he_normal(gain=gain)

        def gradinit(key: Any, given: Any = given, **options: Any) -> Any:
            params = jinit.init(key, net, given)
            return jinit.gradinit(net, params, x, targets=y, steps=iterations, **options)[0]

        starts = {
            repr(given): given,
            "GradInit": lambda k, o=optimizer, r=rate, f=gradinit: f(
                k, optimizer=o, learning_rate=r
            ),
            "LSUV": lsuv_start(net, x[:128], given),
        }
        result = jinit.sweep(
            model,
            starts,
            *data,
            seeds=options.runs,
            optimizer=getattr(optax, optimizer),
            learning_rates=[rate],
            steps=steps,
            eval_every=-(-steps // 10),
        )
        output.sweep(f"{optimizer}-{gain:g}", result)
