"""A diagnosis as plain data, and the ways to see it."""

import dataclasses
import json
import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jinit.common.files import write_new
from jinit.common.tables import Tabular, table
from jinit.diagnosis import exports, plots
from jinit.diagnosis.finding import Finding
from jinit.diagnosis.statistics import Statistics

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class LayerReport(NamedTuple):
    """One layer's statistics. Slice i of a scanned stack is named `path:i`.

    >>> net = jinit.trace(nn.Dense(2), x := jnp.ones((1, 4)))
    >>> params = jinit.init(jax.random.key(0), net, jinit.ones)
    >>> jinit.diagnose(net, params, x).layers[0].activations.mean
    4.0
    """

    name: str
    kind: str
    weights: Statistics
    weight_ratio: float | None
    """A kernel's std over `gain(activation) / √fan_in`."""
    weight_gradients: Statistics
    activations: Statistics | None
    """After the activation that follows the layer, if one does."""
    activation_gradients: Statistics | None
    dead: float | None
    """The share of units that no example activates, for relu and its kin."""
    saturated: float | None
    """The share of activations within 0.5% of their range from a bound."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(Tabular):
    """What `diagnose` found. Printing it gives the table of layers, and then the findings.

    >>> net = jinit.trace(nn.Dense(2), x := jnp.eye(4))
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

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def sections(self) -> Iterator[Any]:
        headers = [
            "layer",
            "weight\nmean",
            "\nstd",
            "\nratio",
            "activation\nmean",
            "\nstd",
            "\ndead",
        ]
        headers += ["\nsaturated", "weight grad\nmean", "\nstd", "activation grad\nmean", "\nstd"]
        yield table(headers, map(_row, self.layers))
        yield from (f"\n{finding}" for finding in self.findings)
        yield "\nok: nothing should stop training." if self.ok else "\nNot ok."

    def to_json(self) -> str:
        """Everything in the report. A number that is not finite becomes null."""
        record = {"format": "jinit.report", "version": 1, "ok": self.ok, **vars(self)}
        return json.dumps(_plain(record), allow_nan=False)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write `to_json` to a file."""
        write_new(path, self.to_json(), overwrite)

    def plot(self) -> "Figure":
        """The signal and the gradients against depth."""
        return plots.plot_depth(self)

    def plot_histograms(self) -> "Figure":
        """The histograms of weights, activations and gradients, side by side for all layers."""
        return plots.plot_histograms(self)

    def log_tensorboard(self, writer: Any, step: int = 0) -> None:
        """Log scalars, histograms and findings to a `SummaryWriter`, or to a folder."""
        exports.log_tensorboard(self, writer, step)

    def log_wandb(self, run: Any, step: int | None = None) -> None:
        """Log scalars, histograms and findings to the run that `wandb.init` returned."""
        exports.log_wandb(self, run, step)


def _row(x: LayerReport) -> list[str | None]:
    def pair(statistics: Statistics | None) -> list[str | None]:
        return [f"{number:.2g}" for number in statistics[:2]] if statistics else [None, None]

    ratio = None if x.weight_ratio is None else f"{x.weight_ratio:.2f}"
    shares = [None if share is None else f"{share:.0%}" for share in (x.dead, x.saturated)]
    gradients = [*pair(x.weight_gradients), *pair(x.activation_gradients)]
    return [x.name, *pair(x.weights), ratio, *pair(x.activations), *shares, *gradients]


def _plain(value: Any) -> Any:
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return {name: _plain(x) for name, x in value.items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.tolist() if isinstance(value, np.ndarray) else value
