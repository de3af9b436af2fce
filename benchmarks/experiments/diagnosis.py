"""Does `report.ok` say whether a start trains, and do the suggested fixes cure it?"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import flax.linen as nn
import jax
import numpy as np

import jinit
from benchmarks.datasets import Dataset
from benchmarks.models import MLP, ConvStack, LeNet, PatchTransformer, ResidualMLP
from benchmarks.options import DEFAULTS, Shared
from benchmarks.starts import cross_entropy_for
from jinit import recipes

_RATES, _STEPS, _ACCURACY = (0.003, 0.01, 0.03), 500, 0.7
_STARTS: dict[str, Any] = {
    "LeCun": jinit.lecun_normal(),
    "Xavier": jinit.xavier_uniform(),
    "He": jinit.he_normal(),
    "auto": recipes.auto(),
    "PyTorch": recipes.pytorch(),
    "std 0.01": jinit.normal(0.01),
    "std 1": jinit.normal(1.0),
    "zeros": jinit.zeros,
    "constant": jinit.constant(0.01),
    "U(0, 0.1)": jinit.uniform(0.1),
    "He, biases -3": recipes.rule(jinit.he_normal(), bias=jinit.constant(-3.0)),
}
_RESIDUAL = {"Fixup": recipes.fixup(), "zeroed closers": recipes.zero_residual()}

# Each model has the factor on its inputs. The thresholds were set on the first group alone.
_MODELS: dict[str, dict[str, tuple[nn.Module, float]]] = {
    "tuning": {
        "relu 4": (MLP(4, 64), 1),
        "relu 4, raw pixels": (MLP(4, 64), 255),
        "relu 12": (MLP(12, 64), 1),
        "relu 30": (MLP(30, 64), 1),
        "relu 80": (MLP(80, 64), 1),
        "gelu 20": (MLP(20, 64, nn.gelu), 1),
        "tanh 5": (MLP(5, 64, nn.tanh), 1),
        "tanh 50": (MLP(50, 64, nn.tanh), 1),
        "sigmoid 3": (MLP(3, 64, nn.sigmoid), 1),
        "sigmoid 10": (MLP(10, 64, nn.sigmoid), 1),
        "layer norm 10": (MLP(10, 64, norm=True), 1),
        "residual 20": (ResidualMLP(20, 32), 1),
        "conv 10": (ConvStack(10, 8, 4), 1),
        "transformer 2": (PatchTransformer(2, 32), 1),
    },
    "held-out": {
        "relu 6": (MLP(6, 96), 1),
        "relu 24": (MLP(24, 96), 1),
        "silu 3, raw pixels": (MLP(3, 96, nn.silu), 255),
        "silu 40": (MLP(40, 48, nn.silu), 1),
        "elu 16": (MLP(16, 48, nn.elu), 1),
        "tanh 20": (MLP(20, 96, nn.tanh), 1),
        "sigmoid 16": (MLP(16, 48, nn.sigmoid), 1),
        "gelu, layer norm 6": (MLP(6, 96, nn.gelu, norm=True), 1),
        "residual 40, gelu": (ResidualMLP(40, 32, nn.gelu), 1),
        "LeNet": (LeNet(4), 1),
    },
}


def diagnosis(
    options: Shared = DEFAULTS, group: Literal["tuning", "held-out"] = "held-out"
) -> None:
    """Check `diagnose` against training: 70% within 500 SGD steps at 0.003, 0.01 or 0.03.

    Args:
        group: The models on which the thresholds were set, or the others.
    """
    (data, output), rows = options.open(f"diagnosis-{group}"), list[dict[str, Any]]()
    models = {"relu 3": (MLP(3, 16), 1.0)} if options.quick else _MODELS[group]
    for name, (model, factor) in models.items():
        scaled = Dataset(*((x * np.float32(factor), y) for x, y in data))
        starts = _STARTS | (_RESIDUAL if isinstance(model, ResidualMLP) else {})
        starts = {k: starts[k] for k in ("He", "zeros")} if options.quick else starts
        rows += ({"model": name} | row for row in _examine(model, starts, scaled))
    output.table(rows)
    agree = sum(row["ok"] == (row["accuracy"] >= _ACCURACY) for row in rows)
    sick = [row for row in rows if not row["ok"] and row["accuracy"] < _ACCURACY]
    cured = sum(row["after the fix"] >= _ACCURACY for row in sick)
    output.say(
        f"ok agrees with training in {agree} of {len(rows)} pairs ({agree / len(rows):.1%})."
    )
    output.say(f"The fixes cure {cured} of the {len(sick)} sick pairs that were found.")


def _examine(
    model: nn.Module, starts: Mapping[str, Any], data: Dataset
) -> Iterator[dict[str, Any]]:
    x, y = (array[:128] for array in data.train)
    net = jinit.trace(model, x)
    weights = {name: jinit.init(jax.random.key(1), net, start) for name, start in starts.items()}
    reports = {k: jinit.diagnose(net, w, x, loss=cross_entropy_for(y)) for k, w in weights.items()}
    fixes = {
        k: tuple(sorted({f.fix for f in r.findings if f.severity == "error" or f.fix[0] == "x"}))
        for k, r in reports.items()
    }
    accuracies, cures = _best_accuracies(model, weights, data), {}
    for name, report in reports.items():
        restarts = any(fix.startswith("params") for fix in fixes[name])
        case = fixes[name], None if restarts else name  # A restart forgets the old weights.
        if not report.ok and case not in cures:
            fixed = [_apply(fixes[name], net, weights[name], x) for x, _ in data]
            cured = Dataset(*((scope["x"], y) for scope, (_, y) in zip(fixed, data, strict=True)))
            (cures[case],) = _best_accuracies(model, {"": fixed[0]["params"]}, cured).values()
        yield {
            "start": name,
            "ok": report.ok,
            "accuracy": accuracies[name],
            "after the fix": "" if report.ok else cures[case],
            "findings": ", ".join(f"{f.code} {f.figure:.2g}" for f in report.findings),
        }


def _apply(fixes: tuple[str, ...], net: jinit.Network, params: Any, x: Any) -> dict[str, Any]:
    scope = {"jax": jax, "jinit": jinit, "net": net, "params": params, "x": x}
    exec("\n".join(fixes), scope)  # Just as a user would paste them.
    return scope


def _best_accuracies(
    model: nn.Module, weights: Mapping[str, Any], data: Dataset
) -> dict[str, float]:
    starts = {name: lambda key, w=w: w for name, w in weights.items()}
    marks = range(100, _STEPS, 100)
    result = jinit.sweep(
        model,
        starts,
        *data,
        seeds=1,
        learning_rates=_RATES,
        steps=_STEPS,
        eval_every=marks,
        progress=False,
    )
    best = result.metrics["test_accuracy"].max((1, 2, 3)).round(3)
    return dict(zip(starts, best.tolist(), strict=True))
