"""Checks of the weights and the model's structure."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from jinit.diagnosis.finding import Finding, found, restart
from jinit.diagnosis.observations import Measured, Observed
from jinit.diagnosis.statistics import Summary


def symmetric(measured: Measured) -> Iterator[Finding]:
    """Equal units stay equal only if they also get equal gradients."""
    layers = measured.net.layers
    equal = [x for x in measured.layers if x.layer.is_kernel and _has_equal_units(x.weights)]
    read_alike = {layers[source] for x in equal for source in x.layer.sources}
    stuck = [
        x
        for x in equal
        if x.layer.role != "head" and (x.activations is None or _has_equal_units(x.activations))
        if x.layer in read_alike
        or (x.weight_gradients.rms and _has_equal_units(x.weight_gradients))
    ]
    if stuck:
        units = len(stuck[0].weights.unit_means)
        message = f"All {units} units start alike and learn alike, so the layer acts as one unit."
        yield found("symmetric", True, stuck, units, message, restart())


def biased_weights(measured: Measured) -> Iterator[Finding]:
    def is_biased(x: Observed) -> bool:
        mean, std, _ = x.weights.statistics
        # A mean adds up over the fan-in, and a spread only over its root.
        matters = abs(mean) * x.layer.fan_in**0.5 > 2 * std
        return matters and abs(mean) * x.weights.size**0.5 > 6 * std > 0

    if biased := [x for x in measured.layers if x.layer.is_kernel and is_biased(x)]:
        ratio = max(abs(x.weights.statistics.mean) / x.weights.statistics.std for x in biased)
        message = f"The weights' mean is {ratio:.2g} stds from zero, so all units move together."
        yield found("biased-weights", False, biased, ratio, message, restart())


def duplicate_weights(measured: Measured) -> Iterator[Finding]:
    alike: dict[object, dict[int, Observed]] = defaultdict(dict)
    for x in measured.layers:  # Tied layers share one summary, and so count once.
        alike[x.weights.statistics[:2], x.weights.size].setdefault(id(x.weights), x)
    twins = [
        x
        for first, *others in (group.values() for group in alike.values())
        for other in others
        if np.array_equal(first.weights.sample, other.weights.sample)
        if len(np.unique(first.weights.sample)) > 3  # Not constants or identities.
        for x in (first, other)
    ]
    if twins:
        count = len({x.name for x in twins})
        message = f"{count} separate weights are copies of each other, as if drawn with one key."
        yield found("duplicate-weights", False, twins, count, message, restart())


def redundant_bias(measured: Measured) -> Iterator[Finding]:
    cancelled = [
        x.bias for x in measured.net.layers if x.is_kernel and x.norm == "batch" and x.bias
    ]
    if cancelled:
        message = f"A batch norm subtracts the bias of {len(cancelled)} of the layers at once."
        yield found("redundant-bias", False, cancelled, len(cancelled), message, "use_bias=False")


def _has_equal_units(summary: Summary) -> bool:
    means = summary.unit_means
    tolerance = 1e-5 * summary.rms
    if len(means) < 2 or abs(means[0] - means[-1]) > tolerance:  # Nearly always decides.
        return False
    return bool(np.ptp(means) <= tolerance)
