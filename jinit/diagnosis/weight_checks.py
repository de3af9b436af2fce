"""Checks of the weights and the model's structure."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from jinit.diagnosis.finding import Finding, finding
from jinit.diagnosis.observations import Measured, Observed
from jinit.diagnosis.statistics import Summary


def symmetric(measured: Measured) -> Iterator[Finding]:
    """Equal units stay equal only if they also get equal gradients."""
    equal = [seen for seen in measured.kernels if _has_equal_units(seen.weights)]
    feeds = [feed for seen in equal for feed in (seen.layer.feed, seen.layer.later_feed) if feed]
    read_alike = {measured.net.layers[feed.position] for feed in feeds}
    stuck = []
    for seen in equal:
        acts_alike = seen.activations is None or _has_equal_units(seen.activations)
        learns_alike = seen.weight_gradients.rms and _has_equal_units(seen.weight_gradients)
        if seen.layer.role != "head" and acts_alike and (learns_alike or seen.layer in read_alike):
            stuck.append(seen)
    if stuck:
        units = len(stuck[0].weights.unit_means)
        message = f"All {units} units start alike and learn alike, so the layer acts as one unit."
        yield finding("symmetric", message, where=stuck, figure=units, is_error=True)


def biased_weights(measured: Measured) -> Iterator[Finding]:
    ratios = {}
    for seen in measured.kernels:
        mean, std, _ = seen.weights.statistics
        # A mean adds up over the fan-in, and a spread only over its root.
        matters = abs(mean) * seen.layer.fan_in**0.5 > 2 * std
        is_beyond_chance = abs(mean) * seen.weights.size**0.5 > 6 * std > 0
        if matters and is_beyond_chance:
            ratios[seen.name] = abs(mean) / std
    if ratios:
        ratio = max(ratios.values())
        message = f"The weights' mean is {ratio:.2g} stds from zero, so all units move together."
        yield finding("biased-weights", message, where=ratios, figure=ratio, is_error=False)


def duplicate_weights(measured: Measured) -> Iterator[Finding]:
    alike: dict[Hashable, dict[int, Observed]] = defaultdict(dict)
    for seen in measured.layers:  # Tied layers share one summary, and so count once.
        mean, std, _ = seen.weights.statistics
        alike[mean, std, seen.weights.size].setdefault(id(seen.weights), seen)
    twins = []
    for group in alike.values():
        first, *others = group.values()
        for other in others:
            if _are_copies(first.weights, other.weights):
                twins += [first, other]
    if twins:
        count = len({seen.name for seen in twins})
        message = f"{count} separate weights are copies of each other, as if drawn with one key."
        yield finding("duplicate-weights", message, where=twins, figure=count, is_error=False)


def redundant_bias(measured: Measured) -> Iterator[Finding]:
    before_norms = [layer for layer in measured.net.layers if layer.norm == "batch"]
    cancelled = [layer.bias for layer in before_norms if layer.is_kernel and layer.bias]
    if cancelled:
        yield finding(
            "redundant-bias",
            f"A batch norm subtracts the bias of {len(cancelled)} of the layers at once.",
            where=cancelled,
            figure=len(cancelled),
            is_error=False,
            fix="use_bias=False",
        )


def _are_copies(first: Summary, second: Summary) -> bool:
    """Constants and identities are equal on purpose, and do not count."""
    return np.array_equal(first.sample, second.sample) and len(np.unique(first.sample)) > 3


def _has_equal_units(summary: Summary) -> bool:
    means = summary.unit_means
    tolerance = 1e-5 * summary.rms
    if len(means) < 2 or abs(means[0] - means[-1]) > tolerance:  # Nearly always decides.
        return False
    return bool(np.ptp(means) <= tolerance)
