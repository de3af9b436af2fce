"""Log reports to experiment trackers, under the same names in each."""

import math
import os
import textwrap
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

from jinit.common.extras import require
from jinit.diagnosis.layer_report import ReportLike
from jinit.diagnosis.statistics import Statistics

SummaryWriter: TypeAlias = Any
"""tensorboardX's or PyTorch's."""
WandbRun: TypeAlias = Any

_TENSORS = ("weights", "activations", "weight_gradients", "activation_gradients")


def log_tensorboard(report: ReportLike, writer: SummaryWriter, step: int) -> None:
    if isinstance(writer, str | os.PathLike):
        tensorboard = require("tensorboardX", "tensorboard")
        # The suffix keeps the files of calls within one second apart, and in order.
        suffix = f".{time.time_ns()}"
        with tensorboard.SummaryWriter(os.path.expanduser(writer), filename_suffix=suffix) as own:
            return log_tensorboard(report, own, step)
    for name, value in _scalars(report):
        writer.add_scalar(name, value, step)
    for name, statistics in _histograms(report):
        histogram = statistics.histogram
        count = int(histogram.counts.sum())
        writer.add_histogram_raw(
            name,
            min=histogram.low,
            max=histogram.high,
            num=count,
            sum=count * statistics.mean,
            sum_squares=count * statistics.rms**2,
            bucket_limits=histogram.edges[1:].tolist(),
            bucket_counts=histogram.counts.tolist(),
            global_step=step,
        )
    text = "\n\n".join(map(str, report.findings)) or "No findings."
    writer.add_text("jinit/findings", textwrap.indent(text, "    "), step)  # Not read as Markdown.


def log_wandb(report: ReportLike, run: WandbRun, step: int | None) -> None:
    wandb = require("wandb", "wandb")
    record: dict[str, object] = dict(_scalars(report))
    for name, (_, _, histogram) in _histograms(report):
        record[name] = wandb.Histogram(np_histogram=(histogram.counts, histogram.edges))
    rows = [
        [finding.code, finding.severity, ", ".join(finding.layers), finding.message, finding.fix]
        for finding in report.findings
    ]
    record["jinit/findings"] = wandb.Table(["code", "severity", "layers", "message", "fix"], rows)
    run.log(record, step=step)


def _tensors(report: ReportLike) -> Iterator[tuple[str, str, Statistics]]:
    for layer in report.layers:
        for tensor in _TENSORS:
            statistics = getattr(layer, tensor)
            if statistics:
                yield tensor, layer.name, statistics


def _scalars(report: ReportLike) -> Iterator[tuple[str, float]]:
    yield "jinit/ok", float(report.ok)
    if report.loss is not None:
        yield "jinit/loss", report.loss
    for tensor, name, statistics in _tensors(report):
        yield f"{tensor}_mean/{name}", statistics.mean
        yield f"{tensor}_std/{name}", statistics.std
    for layer in report.layers:
        for figure in ("weight_ratio", "dead", "saturated"):
            value = getattr(layer, figure)
            if value is not None:
                yield f"{figure}/{layer.name}", value


def _histograms(report: ReportLike) -> Iterator[tuple[str, Statistics]]:
    for tensor, layer, statistics in _tensors(report):
        if math.isfinite(statistics.rms):
            yield f"{tensor}/{layer}", statistics
