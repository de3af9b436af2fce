"""Checks of the backward pass. `python -m benchmarks diagnosis` tests their thresholds."""

import math
from collections.abc import Iterator

from jinit.diagnosis.finding import Finding, Levels, finding
from jinit.diagnosis.observations import Measured, Observed
from jinit.diagnosis.statistics import Summary

_SMALL_GRADIENT = Levels(advice=0.01, error=0.003)
_LARGE_GRADIENT = Levels(advice=20.0, error=60.0)
_MILD_LOSS = 0.25


def no_gradient(measured: Measured) -> Iterator[Finding]:
    """A zero weight that has a gradient is deliberate: after one step it wakes those before it."""
    stuck: list[Observed] = []
    for seen in measured.layers:
        if seen.weight_gradients.rms == 0:
            stuck.append(seen)
        elif seen.weights.rms == 0:
            stuck.clear()
    if any(_wakes_earlier_layers(seen) for seen in measured.layers):
        stuck = [seen for seen in stuck if not seen.layer.branch_depth or seen.weights.rms == 0]
    if stuck:
        has_zeros = any(seen.weights.rms == 0 for seen in stuck)
        cause = "zero weights block it" if has_zeros else "the loss does not depend on them"
        yield finding(
            "no-gradient",
            f"{len(stuck)} of {len(measured.layers)} layers get no gradient, because {cause}.",
            where=stuck,
            figure=len(stuck),
            is_error=has_zeros or len(stuck) == len(measured.layers),
        )


def _wakes_earlier_layers(seen: Observed) -> bool:
    """A zero gate that a condition sets runs before the branch that it silences."""
    is_gate = seen.layer.closes_residual and not seen.layer.branch_depth
    return is_gate and seen.weights.rms == 0 and seen.weight_gradients.rms > 0


def gradient_flow(measured: Measured) -> Iterator[Finding]:
    """Compares the loss's response to a relative change at the start and at the end."""
    last = _response(measured.features, measured.feature_gradients)
    if measured.features is None or not 0 < last < math.inf:
        return
    trunk = [
        (seen, _response(seen.activations, seen.activation_gradients) / last)
        for seen in measured.layers
        if seen.activations and _is_on_trunk(seen)
    ]
    shallowest = min((seen.layer.depth for seen, _ in trunk), default=0)
    # Of a stack, only the first slice counts.
    firsts = {seen.layer: each for seen, each in reversed(trunk) if seen.layer.depth == shallowest}
    ratio = max(firsts.values(), default=1.0)
    message = f"On its way back to the first layer, the gradient is multiplied by {ratio:.2g}."

    # A gradient that is exactly zero has underflowed only if it was tiny first.
    is_real = ratio > 0 or any(0 < each < 1e-10 for _, each in trunk)
    # Averaging over positions thins the gradient, but a shared kernel adds it up again.
    positions = max((layer.site.grouping.rows for layer in firsts), default=1)
    unpooled = ratio * max(1, positions / measured.features.rows) ** 0.5
    is_error = unpooled < _SMALL_GRADIENT.error or _is_stalled(measured, unpooled)
    if is_real and (is_error or unpooled < _SMALL_GRADIENT.advice):
        where = [seen for seen, each in trunk if each <= max(ratio, _SMALL_GRADIENT.advice)]
        yield finding("vanishing-gradient", message, where=where, figure=ratio, is_error=is_error)
    elif ratio > _LARGE_GRADIENT.advice:
        where = [seen for seen, each in trunk if each > _LARGE_GRADIENT.advice]
        is_error = ratio > _LARGE_GRADIENT.error
        yield finding("exploding-gradient", message, where=where, figure=ratio, is_error=is_error)


def _is_on_trunk(seen: Observed) -> bool:
    return not seen.layer.branch_depth and seen.layer.role in (None, "shortcut", "position")


def _is_stalled(measured: Measured, ratio: float) -> bool:
    """A mild loss of gradient is enough if the head, too, can hardly tell examples apart."""
    features = measured.features
    if ratio > _MILD_LOSS or not (features and measured.has_variety):
        return False
    return ratio * features.rms * features.variation**0.5 < _SMALL_GRADIENT.error


def _response(values: Summary | None, gradients: Summary | None) -> float:
    """Unlike the gradient alone, this does not change if the signal is only scaled."""
    if values is None or gradients is None:
        return 0.0
    return values.rms * gradients.rms * math.sqrt(gradients.size)
