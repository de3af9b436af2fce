"""Checks of the forward pass. `python -m benchmarks diagnosis` tests their thresholds."""

import math
from collections.abc import Iterator

from jinit.diagnosis.finding import Finding, found, rescale, restart
from jinit.diagnosis.observations import Measured, Observed

# Each pair is the level for advice, and the level for an error.
_SMALL_SIGNAL = 0.02, 0.002
_LARGE_SIGNAL = 10.0, 40.0
_VARIATION_PER_LAYER = 2e-3, 1.3e-3
_DEEP = 40
_DEAD = 0.8, 0.95
_SATURATED = 0.4, 0.7
_ENTROPY = 0.4, 0.15
_LOSS = 2.5, 10.0


def non_finite(measured: Measured) -> Iterator[Finding]:
    layers, fix = measured.layers, restart()
    if where := [x for x in layers if not math.isfinite(x.weights.rms)]:
        what = "A weight"
    elif where := [x for x in layers if x.activations and not math.isfinite(x.activations.rms)][:1]:
        what = "An activation"
        if not all(math.isfinite(x.rms) for x in measured.inputs):  # Harmless in a mask.
            what, fix = "The input", "x = jax.numpy.nan_to_num(x, posinf=0, neginf=0)"
    elif not math.isfinite(measured.loss or 0):
        what, where = "The loss", layers[-1:]
    elif where := [x for x in layers if not math.isfinite(x.weight_gradients.rms)][-1:]:
        what = "A gradient"
    else:
        return
    yield found("non-finite", True, where, len(where), f"{what} holds NaN or infinity.", fix)


def unnormalized_input(measured: Measured) -> Iterator[Finding]:
    if not (readers := measured.input_readers):
        return
    (mean, std, _), rms = measured.inputs[0].statistics, measured.input_rms
    if not 0.03 < rms < 5 or abs(mean) > 3 * std > 0:
        message = f"The input has mean {mean:.3g} and std {std:.3g}, but starts assume 0 and 1."
        fix = "x = (x - x.mean()) / x.std()" if std else "x = ...  # A batch of real data."
        yield found("unnormalized-input", rms == 0, readers, rms, message, fix)


def exploding_signal(measured: Measured) -> Iterator[Finding]:
    if measured.features is None:
        return
    sizes, scale = _sizes(measured), max(1.0, measured.input_rms)
    final = measured.features.rms
    if not math.isfinite(final):  # An overflow, if large values came first.
        final = max((rms for _, rms in sizes if math.isfinite(rms)), default=0.0)
    if final > scale * _LARGE_SIGNAL[0]:
        where = [x for x, rms in sizes if not rms <= scale * _LARGE_SIGNAL[0]] or measured.layers
        message = f"The signal grows to an rms of {final:.2g}{_rate(measured, final)}."
        is_error = final > scale * _LARGE_SIGNAL[1]
        yield found("exploding-signal", is_error, where, final, message, rescale(measured))


def vanishing_signal(measured: Measured) -> Iterator[Finding]:
    if (features := measured.features) is None:
        return
    scale = min(1.0, measured.input_rms)
    trunk = [(x, rms) for x, rms in _sizes(measured) if not x.layer.branch_depth]
    small = [(x, rms) for x, rms in trunk if rms < scale * _SMALL_SIGNAL[0]]
    # A signal that is exactly zero has underflowed only if it was tiny first.
    final = features.rms or min((rms for _, rms in small if 0 < rms < 1e-10), default=math.inf)
    if final < scale * _SMALL_SIGNAL[0]:
        message = f"The signal shrinks to an rms of {final:.2g}{_rate(measured, final)}."
        where, is_error = [x for x, _ in small] or measured.layers, final < scale * _SMALL_SIGNAL[1]
        yield found("vanishing-signal", is_error, where, final, message, rescale(measured))
    elif features.rms:
        yield from _collapse(measured, features.variation)


def _collapse(measured: Measured, share: float) -> Iterator[Finding]:
    """A very deep plain network can keep the signal's size and lose what tells examples apart."""
    depth, outputs = max(x.layer.depth for x in measured.layers), measured.layers[-1].activations
    if depth <= _DEEP or measured.net.branches or not measured.has_variety:
        return
    if outputs and outputs.variation > 0.3:
        return  # The head cancels the common part, as it does in the mirrored start.
    # With still less difference, the gradient has vanished too, and is reported as the cause.
    if 1e-4 < share < depth * _VARIATION_PER_LAYER[0]:
        message = f"After {depth} layers, examples differ by only {share:.1%} of the signal."
        is_error = share < depth * _VARIATION_PER_LAYER[1]
        yield found("vanishing-signal", is_error, measured.layers, share, message, restart())


def dead_units(measured: Measured) -> Iterator[Finding]:
    """About half of a deep relu layer's units are silent on any one batch, and it still trains."""
    dead: dict[str, float] = {}
    is_error = False
    for x in measured.layers:
        if x.activations is None or x.activations.dead is None or not x.layer.is_kernel:
            continue
        share, units = x.activations.dead, len(x.activations.unit_means)
        by_chance = 0.5 + 2 / math.sqrt(units)  # Four standard errors above a half.
        on_trunk = not x.layer.branch_depth
        if x.weights.rms and (share > max(_DEAD[0], by_chance) or (share == 1 and on_trunk)):
            dead[x.name], is_error = share, is_error or share > _DEAD[1]
        if on_trunk and not x.activations.rms:
            break  # Later layers are silent only because this one is.
    if dead:
        share = max(dead.values())
        message = f"Up to {share:.0%} of a layer's units are active for no example in the batch."
        yield found("dead-units", is_error, dead, share, message, restart())


def saturated(measured: Measured) -> Iterator[Finding]:
    shares = {
        x.name: x.activations.saturated
        for x in measured.layers
        if x.activations and x.activations.saturated is not None and x.layer.role != "head"
    }
    if flat := {name: share for name, share in shares.items() if share > _SATURATED[0]}:
        share = max(flat.values())
        message = f"Up to {share:.0%} of a layer's activations lie where their slope is near zero."
        yield found("saturated", share > _SATURATED[1], flat, share, message, restart())


def attention_saturated(measured: Measured) -> Iterator[Finding]:
    # Scores so far apart that all but one look masked leave an even entropy of 0 too.
    shares = [(x, x.entropy / x.even if x.even else 0.0) for x in measured.attention if x.keys > 1]
    if sharp := [(x, share) for x, share in shares if share < _ENTROPY[0]]:
        share = min(share for _, share in sharp)
        message = f"The softmax has {share:.0%} of the entropy that even attention would have."
        where = [name for x, _ in sharp for name in x.layers]
        yield found("attention-saturated", share < _ENTROPY[1], where, share, message, restart())


def initial_loss(measured: Measured) -> Iterator[Finding]:
    loss, blank = measured.loss, measured.blank_loss
    # A blank loss near zero says only that the targets are small.
    if loss is not None and blank is not None and loss > _LOSS[0] * max(blank, 1):
        message = f"The loss is {loss:.3g}, but outputs that say nothing would get {blank:.3g}."
        heads = [x for x in measured.layers if x.layer.role == "head"] or measured.layers[-1:]
        is_error = loss > _LOSS[1] * max(blank, 1)
        yield found("initial-loss", is_error, heads, loss, message, restart())


def _sizes(measured: Measured) -> list[tuple[Observed, float]]:
    hidden = (x for x in measured.layers if x.layer.role != "head")
    return [(x, x.activations.rms) for x in hidden if x.activations]


def _rate(measured: Measured, final: float) -> str:
    depth = max((x.layer.depth for x, _ in _sizes(measured)), default=0)
    if depth < 3 or not measured.input_rms:
        return ""
    factor = (final / measured.input_rms) ** (2 / depth)
    return f": each of {depth} layers multiplies its variance by {factor:.2g}"
