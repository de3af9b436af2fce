"""Checks of the backward pass. `python -m benchmarks diagnosis` tests their thresholds."""

import math
from collections.abc import Iterator

from jinit.diagnosis.finding import Finding, found, restart
from jinit.diagnosis.observations import Measured, Observed
from jinit.diagnosis.statistics import Summary

# Each pair is the level for advice, and the level for an error.
_SMALL_GRADIENT = 0.01, 0.003
_LARGE_GRADIENT = 20.0, 60.0
_MILD_LOSS = 0.25


def no_gradient(measured: Measured) -> Iterator[Finding]:
    """A zero weight that has a gradient is deliberate: after one step it wakes those before it."""
    stuck: list[Observed] = []
    for x in measured.layers:
        if x.weight_gradients.rms == 0:
            stuck.append(x)
        elif x.weights.rms == 0:
            stuck.clear()
    if stuck:
        has_zeros = any(x.weights.rms == 0 for x in stuck)
        cause = "zero weights block it" if has_zeros else "the loss does not depend on them"
        message = f"{len(stuck)} of {len(measured.layers)} layers get no gradient, because {cause}."
        is_error = has_zeros or len(stuck) == len(measured.layers)
        yield found("no-gradient", is_error, stuck, len(stuck), message, restart())


def gradient_flow(measured: Measured) -> Iterator[Finding]:
    """Compares the loss's response to a relative change at the start and at the end."""
    last = _response(measured.features, measured.feature_gradients)
    if measured.features is None or not 0 < last < math.inf:
        return
    ratios = [
        (x, _response(x.activations, x.activation_gradients) / last)
        for x in measured.layers
        if x.activations and not x.layer.branch_depth and x.layer.role in (None, "shortcut")
    ]
    shallowest = min((x.layer.depth for x, _ in ratios), default=0)
    firsts = {x.layer: ratio for x, ratio in reversed(ratios) if x.layer.depth == shallowest}
    ratio = max(firsts.values(), default=1.0)
    message = f"On its way back to the first layer, the gradient is multiplied by {ratio:.2g}."
    # A gradient that is exactly zero has underflowed only if it was tiny first.
    is_real = ratio > 0 or any(0 < each < 1e-10 for _, each in ratios)
    # Averaging over positions thins the gradient, but a shared kernel adds it up again.
    positions = max((layer.site.grouped[0] for layer in firsts), default=1)
    unpooled = ratio * max(1, positions / measured.features.rows) ** 0.5
    is_error = unpooled < _SMALL_GRADIENT[1] or _is_stalled(measured, unpooled)
    if is_real and (is_error or unpooled < _SMALL_GRADIENT[0]):
        where = [x for x, each in ratios if each <= max(ratio, _SMALL_GRADIENT[0])]
        yield found("vanishing-gradient", is_error, where, ratio, message, restart())
    elif ratio > _LARGE_GRADIENT[0]:
        where = [x for x, ratio in ratios if ratio > _LARGE_GRADIENT[0]]
        is_error = ratio > _LARGE_GRADIENT[1]
        yield found("exploding-gradient", is_error, where, ratio, message, restart())


def _is_stalled(measured: Measured, ratio: float) -> bool:
    """A mild loss of gradient is enough if the head, too, can hardly tell examples apart."""
    if ratio > _MILD_LOSS or not (measured.features and measured.has_variety):
        return False
    return ratio * measured.features.rms * measured.features.variation**0.5 < _SMALL_GRADIENT[1]


def _response(values: Summary | None, gradients: Summary | None) -> float:
    """Unlike the gradient alone, this does not change if the signal is only scaled."""
    return values.rms * gradients.rms * math.sqrt(gradients.size) if values and gradients else 0.0
