"""Run every check, and keep one finding for each cause."""

from typing import get_args

from jinit.diagnosis import gradient_checks, signal_checks, weight_checks
from jinit.diagnosis.finding import Code, Finding
from jinit.diagnosis.observations import Measured
from jinit.structure.network import Network

_CHECKS = (
    signal_checks.non_finite,
    signal_checks.unnormalized_input,
    signal_checks.exploding_signal,
    signal_checks.vanishing_signal,
    signal_checks.dead_units,
    signal_checks.saturated,
    signal_checks.attention_saturated,
    signal_checks.initial_loss,
    gradient_checks.no_gradient,
    gradient_checks.gradient_flow,
    weight_checks.symmetric,
    weight_checks.biased_weights,
    weight_checks.duplicate_weights,
    weight_checks.redundant_bias,
)

_GRADIENTS: set[Code] = {"vanishing-gradient", "exploding-gradient", "no-gradient"}
_SCALE: set[Code] = {"exploding-signal", "vanishing-signal", "saturated", "initial-loss"}
_SYMPTOMS: set[Code] = _GRADIENTS | _SCALE | {"dead-units"}

# What each cause can explain. An earlier cause has the first claim.
_EXPLAINS: dict[Code, set[Code]] = {
    "exploding-signal": _GRADIENTS | {"non-finite", "initial-loss"},
    "biased-weights": _SYMPTOMS | {"attention-saturated"},
    "symmetric": _SYMPTOMS | {"attention-saturated"},
    "non-finite": _SYMPTOMS | {"attention-saturated", "unnormalized-input"},
    "vanishing-signal": _GRADIENTS | {"dead-units"},
    "unnormalized-input": {"saturated", "initial-loss"},
    "dead-units": _GRADIENTS,
    "saturated": _GRADIENTS | {"initial-loss"},
    "attention-saturated": _GRADIENTS | {"initial-loss"},
    "vanishing-gradient": {"no-gradient"},
}


def find(measured: Measured) -> tuple[Finding, ...]:
    """Errors first, and causes before symptoms."""
    findings = {finding.code: finding for check in _CHECKS for finding in check(measured)}
    if not any(seen.weights.rms or seen.weight_gradients.rms for seen in measured.kernels):
        findings.pop("symmetric", None)  # Where nothing moves, symmetry is beside the point.
    if measured.input_rms == 0:  # Then nothing else can be judged.
        return (findings["unnormalized-input"],)
    if _uses_running_statistics(measured.net):
        for code in _SCALE & findings.keys():
            findings[code] = _only_in_evaluation(findings[code])
    for code, explained in _EXPLAINS.items():
        if code in findings:
            effects = [findings.pop(other) for other in list(findings) if other in explained]
            findings[code] = _explaining(findings[code], effects)
    ordered = [findings[code] for code in get_args(Code) if code in findings]
    return tuple(sorted(ordered, key=lambda finding: finding.severity != "error"))


def _explaining(cause: Finding, effects: list[Finding]) -> Finding:
    severity = "error" if any(effect.severity == "error" for effect in effects) else cause.severity
    codes = tuple(code for effect in effects for code in (effect.code, *effect.effects))
    return cause._replace(severity=severity, effects=codes)


def _uses_running_statistics(net: Network) -> bool:
    trainable = set(net.trainable)
    state = [leaf for position, leaf in enumerate(net.program.leaves) if position not in trainable]
    reads_state = any(leaf.consumers and leaf.shape and not leaf.is_discrete for leaf in state)
    return reads_state and any(layer.norm == "batch" for layer in net.layers)


def _only_in_evaluation(finding: Finding) -> Finding:
    message = f"{finding.message} But batch norm is in evaluation mode, and training would differ."
    fix = "net = jinit.trace(model, x, train=True)  # Or however the model enters training."
    return finding._replace(severity="advice", message=message, fix=fix)
