"""A sweep's curves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jinit.common.arguments import check_choice
from jinit.common.extras import new_figure, plain_legend
from jinit.sweeps.intervals import interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_curves(result: Any, metrics: Sequence[str], log_steps: bool) -> "Figure":
    """A column for each metric, a row for each optimizer and rate, a colour for each start."""
    for metric in metrics:
        check_choice("metric", metric, result.metrics)
    rows = list(dict.fromkeys(index[1:] for index, _ in result.settings()))
    figure, axes = new_figure(len(rows), len(metrics))
    lines = {}
    begun = result.reached[..., 0]
    for index, labels in result.settings():
        if not begun[index].any():
            continue
        style = {"color": f"C{index[0] % 10}", "linestyle": ("-", "--", ":")[index[0] // 10 % 3]}
        for axis, metric in zip(axes[rows.index(index[1:])], metrics, strict=True):
            curves = result.metrics[metric][index][begun[index]]
            mean, half = interval(curves)
            marker = "o" if np.isfinite(mean).sum() == 1 else None
            (lines[labels["init"]],) = axis.plot(result.steps, mean, marker=marker, **style)
            low, high = mean - half, mean + half
            if metric == "test_accuracy":
                low, high = low.clip(0, 1), high.clip(0, 1)
            elif metric.endswith("loss") and np.any(mean > 0) and not np.any(mean <= 0):
                low = np.maximum(low, curves.min(0))
                axis.set_yscale("log")
            axis.fill_between(result.steps, low, high, color=style["color"], alpha=0.15, lw=0)
            title = ", ".join([*list(labels.values())[1:-1], f"rate {labels['rate']:g}"])
            axis.set_title(title, parse_math=False, fontsize="medium")
            axis.set_ylabel(metric.replace("_", " "), parse_math=False)
            axis.set(xlabel="step", xscale="log" if log_steps else "linear")
    plain_legend(figure, lines)
    return figure
