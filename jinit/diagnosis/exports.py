"""Log reports to experiment trackers, under the same names in each."""

import math
import os
import textwrap
import time
from collections.abc import Iterator
from typing import Any

from jinit.common.extras import require
from jinit.diagnosis.statistics import Statistics

_TENSORS = ("weights", "activations", "weight_gradients", "activation_gradients")


def log_tensorboard(report: Any, writer: Any, step: int) -> None:
    if isinstance(writer, str | os.PathLike):
        # The suffix keeps the files of calls within one second apart, and in order.
        suffix, module = f".{time.time_ns()}", require("tensorboardX", "tensorboard")
        with module.SummaryWriter(os.path.expanduser(writer), filename_suffix=suffix) as own:
            return log_tensorboard(report, own, step)
    for name, value in _scalars(report):
        writer.add_scalar(name, value, step)
    for name, x in _histograms(report):
        (counts, low, high), count = x.histogram, int(x.histogram.counts.sum())
        sums = count, count * x.mean, count * x.rms**2
        buckets = x.histogram.edges[1:].tolist(), counts.tolist()
        writer.add_histogram_raw(name, low, high, *sums, *buckets, step)
    text = "\n\n".join(map(str, report.findings)) or "No findings."
    writer.add_text("jinit/findings", textwrap.indent(text, "    "), step)  # Not read as Markdown.


def log_wandb(report: Any, run: Any, step: int | None) -> None:
    wandb = require("wandb", "wandb")
    record: dict[str, Any] = dict(_scalars(report))
    for name, x in _histograms(report):
        record[name] = wandb.Histogram(np_histogram=(x.histogram.counts, x.histogram.edges))
    rows = [[x.code, x.severity, ", ".join(x.layers), x.message, x.fix] for x in report.findings]
    record["jinit/findings"] = wandb.Table(["code", "severity", "layers", "message", "fix"], rows)
    run.log(record, step=step)


def _tensors(report: Any) -> Iterator[tuple[str, str, Statistics]]:
    for layer in report.layers:
        for tensor in _TENSORS:
            if statistics := getattr(layer, tensor):
                yield tensor, layer.name, statistics


def _scalars(report: Any) -> Iterator[tuple[str, float]]:
    yield "jinit/ok", float(report.ok)
    if report.loss is not None:
        yield "jinit/loss", report.loss
    for tensor, layer, statistics in _tensors(report):
        yield f"{tensor}_mean/{layer}", statistics.mean
        yield f"{tensor}_std/{layer}", statistics.std
    for layer in report.layers:
        for figure in ("weight_ratio", "dead", "saturated"):
            if (value := getattr(layer, figure)) is not None:
                yield f"{figure}/{layer.name}", value


def _histograms(report: Any) -> Iterator[tuple[str, Statistics]]:
    for tensor, layer, statistics in _tensors(report):
        if math.isfinite(statistics.rms):
            yield f"{tensor}/{layer}", statistics
