"""The classic comparison: four starts for a 5-layer MLP."""

import jinit
from benchmarks.models import MLP
from benchmarks.options import DEFAULTS, Shared
from benchmarks.starts import assert_start

STARTS = {
    "zeros": jinit.zeros,
    "normal, std 0.1": jinit.normal(0.1),
    "Xavier uniform": jinit.xavier_uniform(),
    "He normal": jinit.he_normal(),
}


def mlp(options: Shared = DEFAULTS, epochs: int = 40) -> None:
    """Compare zeros, a plain normal, Xavier and He on a 5-layer MLP, with SGD at 0.01.

    Args:
        epochs: For each run.
    """
    (data, output), model = options.open("mlp"), MLP()
    for start in STARTS.values():
        assert_start(jinit.trace(model, data.train[0][:1]), start)
    epochs, per_epoch = 2 if options.quick else epochs, len(data.train[0]) // 64
    # On MNIST, 90% comes within the first epoch.
    marks = [*range(20, min(per_epoch, 620), 20), *range(per_epoch, epochs * per_epoch, per_epoch)]
    result = jinit.sweep(model, STARTS, *data, seeds=options.runs, epochs=epochs, eval_every=marks)
    output.sweep("mlp", result)
