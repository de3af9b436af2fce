"""A diagnosis as plain data, and the ways to see it."""

import dataclasses
import json
import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jinit.common.files import write_new
from jinit.common.tables import Section, Tabular, table
from jinit.common.types import PyTree
from jinit.diagnosis import exports, plots
from jinit.diagnosis.finding import Finding
from jinit.diagnosis.layer_report import LayerReport
from jinit.diagnosis.statistics import Statistics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADERS = (
    "layer",
    *("weight\nmean", "\nstd", "\nratio"),
    *("activation\nmean", "\nstd", "\ndead", "\nsaturated"),
    *("weight grad\nmean", "\nstd"),
    *("activation grad\nmean", "\nstd"),
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(Tabular):
    """What `diagnose` found. Printing it gives the table of layers, and then the findings.

    >>> x = jnp.eye(4)
    >>> net = jinit.trace(nn.Dense(2), x)
    >>> report = jinit.diagnose(net, jinit.init(jax.random.key(0), net), x)
    >>> report.ok, report.findings
    (True, ())
    """

    layers: tuple[LayerReport, ...]
    """In execution order."""
    findings: tuple[Finding, ...]
    loss: float | None
    attention_entropy: tuple[float, ...]
    """Of each attention, in nats."""
    unexamined: tuple[str, ...] = ()
    """What the diagnosis could not look into. The verdict says nothing about these."""

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def sections(self) -> Iterator[Section]:
        yield table(_HEADERS, map(_row, self.layers))
        for finding in self.findings:
            yield f"\n{finding}"
        if self.unexamined:
            yield "".join(f"\nNot examined: {sentence}." for sentence in self.unexamined)
        if not self.ok:
            yield "\nNot ok."
        elif self.unexamined:
            yield "\nok, as far as it was examined."
        else:
            yield "\nok: nothing should stop training."

    def to_json(self) -> str:
        """Everything in the report. A number that is not finite becomes null."""
        record = {"format": "jinit.report", "version": 1, "ok": self.ok, **vars(self)}
        return json.dumps(_plain(record), allow_nan=False)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write `to_json` to a file."""
        write_new(path, self.to_json(), overwrite)

    def plot(self) -> "Figure":
        """The signal and the gradients against depth."""
        return plots.plot_depth(self.layers)

    def plot_histograms(self) -> "Figure":
        """The histograms of weights, activations and gradients, side by side for all layers."""
        return plots.plot_histograms(self.layers)

    def log_tensorboard(
        self, writer: exports.SummaryWriter | str | os.PathLike[str], step: int = 0
    ) -> None:
        """Log scalars, histograms and findings to a `SummaryWriter`, or to a folder."""
        exports.log_tensorboard(self, writer, step)

    def log_wandb(self, run: exports.WandbRun, step: int | None = None) -> None:
        """Log scalars, histograms and findings to the run that `wandb.init` returned."""
        exports.log_wandb(self, run, step)


def _row(layer: LayerReport) -> list[str | None]:
    return [
        layer.name,
        *_mean_and_std(layer.weights),
        _cell(layer.weight_ratio, ".2f"),
        *_mean_and_std(layer.activations),
        _cell(layer.dead, ".0%"),
        _cell(layer.saturated, ".0%"),
        *_mean_and_std(layer.weight_gradients),
        *_mean_and_std(layer.activation_gradients),
    ]


def _mean_and_std(statistics: Statistics | None) -> list[str | None]:
    if statistics is None:
        return [None, None]
    return [f"{statistics.mean:.2g}", f"{statistics.std:.2g}"]


def _cell(number: float | None, style: str) -> str | None:
    return None if number is None else format(number, style)


def _plain(value: PyTree) -> PyTree:
    """In the types that JSON has."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.tolist() if isinstance(value, np.ndarray) else value
