"""Checks of the forward pass. `python -m benchmarks diagnosis` tests their thresholds."""

import math
from collections.abc import Iterator

from jinit.diagnosis.finding import RESTART, Finding, Levels, finding, fix_for_scale
from jinit.diagnosis.observations import Measured, Observed
from jinit.diagnosis.statistics import Summary

_SMALL_SIGNAL = Levels(advice=0.02, error=0.002)
_LARGE_SIGNAL = Levels(advice=10.0, error=40.0)
_VARIATION_PER_LAYER = Levels(advice=2e-3, error=1.3e-3)
_DEAD = Levels(advice=0.8, error=0.95)
_SATURATED = Levels(advice=0.4, error=0.7)
_ENTROPY = Levels(advice=0.4, error=0.15)
_LOSS = Levels(advice=2.5, error=10.0)
_DEEP = 40


def non_finite(measured: Measured) -> Iterator[Finding]:
    layers, fix = measured.layers, RESTART
    bad_weights = [seen for seen in layers if _is_bad(seen.weights)]
    bad_activations = [seen for seen in layers if _is_bad(seen.activations)]
    bad_gradients = [seen for seen in layers if _is_bad(seen.weight_gradients)]
    if bad_weights:
        what, where = "A weight", bad_weights
    elif bad_activations and any(map(_is_bad, measured.inputs)):  # Alone, a mask is harmless.
        what, where = "The input", bad_activations[:1]
        fix = "x = jax.numpy.nan_to_num(x, posinf=0, neginf=0)"
    elif bad_activations:
        what, where = "An activation", bad_activations[:1]
    elif measured.loss is not None and not math.isfinite(measured.loss):
        what, where = "The loss", layers[-1:]
    elif bad_gradients:
        what, where = "A gradient", bad_gradients[-1:]
    else:
        return
    message = f"{what} holds NaN or infinity."
    yield finding("non-finite", message, where=where, figure=len(where), is_error=True, fix=fix)


def unnormalized_input(measured: Measured) -> Iterator[Finding]:
    if not measured.input_readers:
        return
    mean, std, _ = measured.inputs[0].statistics
    rms = measured.input_rms
    if not 0.03 < rms < 5 or abs(mean) > 3 * std > 0:
        yield finding(
            "unnormalized-input",
            f"The input has mean {mean:.3g} and std {std:.3g}, but starts assume 0 and 1.",
            where=measured.input_readers,
            figure=rms,
            is_error=rms == 0,
            fix="x = (x - x.mean()) / x.std()" if std else "x = ...  # A batch of real data.",
        )


def exploding_signal(measured: Measured) -> Iterator[Finding]:
    if measured.features is None:
        return
    sizes = _hidden_sizes(measured)
    scale = max(1.0, measured.input_rms)
    final = measured.features.rms
    if not math.isfinite(final):  # An overflow, if large values came first.
        final = max((rms for _, rms in sizes if math.isfinite(rms)), default=0.0)
    limit = scale * _LARGE_SIGNAL.advice
    if final > limit:
        yield finding(
            "exploding-signal",
            f"The signal grows to an rms of {final:.2g}{_growth_per_layer(measured, final)}.",
            where=[seen for seen, rms in sizes if rms > limit or math.isnan(rms)]
            or measured.layers,
            figure=final,
            is_error=final > scale * _LARGE_SIGNAL.error,
            fix=fix_for_scale(measured),
        )


def vanishing_signal(measured: Measured) -> Iterator[Finding]:
    features = measured.features
    if features is None:
        return
    scale = min(1.0, measured.input_rms)
    limit = scale * _SMALL_SIGNAL.advice
    trunk = [(seen, rms) for seen, rms in _hidden_sizes(measured) if not seen.layer.branch_depth]
    # A signal that is exactly zero has underflowed only if it was tiny first.
    tiny = [rms for _, rms in trunk if 0 < rms < min(limit, 1e-10)]
    final = features.rms or min(tiny, default=math.inf)
    if final < limit:
        yield finding(
            "vanishing-signal",
            f"The signal shrinks to an rms of {final:.2g}{_growth_per_layer(measured, final)}.",
            where=[seen for seen, rms in trunk if rms < limit] or measured.layers,
            figure=final,
            is_error=final < scale * _SMALL_SIGNAL.error,
            fix=fix_for_scale(measured),
        )
    elif features.rms:
        yield from _collapse(measured, features.variation)


def _collapse(measured: Measured, share: float) -> Iterator[Finding]:
    """A very deep plain network can keep the signal's size and lose what tells examples apart."""
    depth = max(seen.layer.depth for seen in measured.layers)
    if depth <= _DEEP or measured.net.branches or not measured.has_variety:
        return
    outputs = measured.layers[-1].activations
    if outputs and outputs.variation > 0.3:
        return  # The head cancels the common part, as it does in the mirrored start.
    # With still less difference, the gradient has vanished too, and is reported as the cause.
    if 1e-4 < share < depth * _VARIATION_PER_LAYER.advice:
        yield finding(
            "vanishing-signal",
            f"After {depth} layers, examples differ by only {share:.1%} of the signal.",
            where=measured.layers,
            figure=share,
            is_error=share < depth * _VARIATION_PER_LAYER.error,
        )


def dead_units(measured: Measured) -> Iterator[Finding]:
    """About half of a deep relu layer's units are silent on any one batch, and it still trains."""
    dead: dict[str, float] = {}
    for seen in measured.kernels:
        if seen.activations is None or seen.activations.dead is None:
            continue
        share = seen.activations.dead
        units = len(seen.activations.unit_means)
        by_chance = 0.5 + 2 / math.sqrt(units)  # Four standard errors above a half.
        on_trunk = not seen.layer.branch_depth
        is_too_many = share > max(_DEAD.advice, by_chance) or (share == 1 and on_trunk)
        if seen.weights.rms and is_too_many:
            dead[seen.name] = max(share, dead.get(seen.name, 0))
        if on_trunk and not seen.activations.rms:
            break  # Later layers are silent only because this one is.
    if dead:
        share = max(dead.values())
        message = f"Up to {share:.0%} of a layer's units are active for no example in the batch."
        yield finding("dead-units", message, where=dead, figure=share, is_error=share > _DEAD.error)


def saturated(measured: Measured) -> Iterator[Finding]:
    shares = {}
    for seen in measured.layers:
        share = seen.activations.saturated if seen.activations else None
        if share is not None and share > _SATURATED.advice and seen.layer.role != "head":
            shares[seen.name] = share
    if shares:
        share = max(shares.values())
        yield finding(
            "saturated",
            f"Up to {share:.0%} of a layer's activations lie where their slope is near zero.",
            where=shares,
            figure=share,
            is_error=share > _SATURATED.error,
        )


def attention_saturated(measured: Measured) -> Iterator[Finding]:
    shares: list[float] = []
    where: list[str] = []
    for attention in measured.attention:
        # Scores so far apart that all but one look masked leave an even entropy of 0 too.
        share = attention.entropy / attention.even if attention.even else 0.0
        if attention.keys > 1 and share < _ENTROPY.advice:
            shares.append(share)
            where += attention.layers
    if shares:
        yield finding(
            "attention-saturated",
            f"The softmax has {min(shares):.0%} of the entropy that even attention would have.",
            where=where,
            figure=min(shares),
            is_error=min(shares) < _ENTROPY.error,
        )


def initial_loss(measured: Measured) -> Iterator[Finding]:
    loss, blank = measured.loss, measured.blank_loss
    if loss is None or blank is None:
        return
    expected = max(blank, 1)  # A blank loss near zero says only that the targets are small.
    if loss > _LOSS.advice * expected:
        heads = [seen for seen in measured.layers if seen.layer.role == "head"]
        yield finding(
            "initial-loss",
            f"The loss is {loss:.3g}, but outputs that say nothing would get {blank:.3g}.",
            where=heads or measured.layers[-1:],
            figure=loss,
            is_error=loss > _LOSS.error * expected,
        )


def _is_bad(summary: Summary | None) -> bool:
    return summary is not None and not math.isfinite(summary.rms)


def _hidden_sizes(measured: Measured) -> list[tuple[Observed, float]]:
    hidden = [seen for seen in measured.layers if seen.layer.role not in ("head", "adapter")]
    return [(seen, seen.activations.rms) for seen in hidden if seen.activations]


def _growth_per_layer(measured: Measured, final: float) -> str:
    depth = max((seen.layer.depth for seen, _ in _hidden_sizes(measured)), default=0)
    if depth < 3 or not measured.input_rms:
        return ""
    factor = (final / measured.input_rms) ** (2 / depth)
    return f": each of {depth} layers multiplies its variance by {factor:.2g}"
