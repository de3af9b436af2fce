"""Pictures of reports. Each stays readable at a hundred layers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jinit.common.extras import new_figure, require
from jinit.diagnosis.layer_report import LayerReport, ReportLike
from jinit.diagnosis.statistics import Statistics

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

_MOST_LABELS = 12
_GRID = np.linspace(-4.05, 4.05, 82)
_CELLS = {"aspect": "auto", "interpolation": "nearest"}


def plot_depth(layers: Sequence[LayerReport]) -> "Figure":
    figure, ((left, right),) = new_figure(1, 2, height=4.2)
    panels = (
        (left, "signal", ["activations"]),
        (right, "gradient", ["activation_gradients", "weight_gradients"]),
    )
    for axis, title, tensors in panels:
        curves = [_stds(layers, tensor) for tensor in tensors]
        for tensor, stds in zip(tensors, curves, strict=True):
            axis.plot(stds, marker=".", label=tensor.replace("_", " "))
        if np.isfinite(curves).any():
            low, high = np.nanmin(curves), np.nanmax(curves)
            axis.set(yscale="log", ylim=(low / 3, high * 3))
        axis.set(title=title, ylabel="std (zeros are left out)")
        axis.legend()
        _name_layers(axis.xaxis, layers)
    return figure


def plot_histograms(layers: Sequence[LayerReport]) -> "Figure":
    tensors = "weights", "activations", "weight_gradients"
    figure, (axes,) = new_figure(1, len(tensors), height=4.2)
    extent = -0.5, len(layers) - 0.5, _GRID[0], _GRID[-1]
    for axis, tensor in zip(axes, tensors, strict=True):
        columns = np.transpose([_density(getattr(layer, tensor)) for layer in layers])
        image = axis.imshow(
            columns, "Blues", extent=extent, origin="lower", vmin=0, vmax=1, **_CELLS
        )
        axis.set(title=tensor.replace("_", " "), ylabel="value / the layer's rms")
        _name_layers(axis.xaxis, layers)
    figure.colorbar(image, label="√(count / the layer's largest count)")
    return figure


def plot_gradients(reports: Mapping[int, ReportLike] | Sequence[ReportLike]) -> "Figure":
    """A heat map of the weight gradients' std, over layers and training steps.

    Args:
        reports: Reports of one network by step, or a list of them.

    >>> x = jnp.eye(4)
    >>> net = jinit.trace(nn.Dense(2), x)
    >>> report = jinit.diagnose(net, jinit.init(jax.random.key(0), net), x)
    >>> jinit.plot_gradients({0: report, 100: report}).axes[0].get_xlabel()
    'step'
    """
    by_step = dict(sorted(reports.items()) if isinstance(reports, Mapping) else enumerate(reports))
    names = {tuple(layer.name for layer in report.layers) for report in by_step.values()}
    if len(names) != 1:
        raise ValueError("reports must hold one or more reports, all of the same network.")
    stds = np.transpose([_stds(report.layers, "weight_gradients") for report in by_step.values()])
    figure, ((axis,),) = new_figure(1, 1, height=4.2)
    scale = require("matplotlib.colors", "plot").LogNorm() if np.isfinite(stds).any() else None
    image = axis.imshow(stds, norm=scale, **_CELLS)
    figure.colorbar(image, label="std of the weight gradient (white: zero)")
    marks = _marks(len(by_step), most=8)
    axis.set_xticks(marks, np.array(list(by_step))[marks])
    axis.set_xlabel("step")
    _name_layers(axis.yaxis, next(iter(by_step.values())).layers)
    return figure


def _density(statistics: Statistics | None) -> np.ndarray:
    """In units of the layer's own size, because sizes can differ by many powers of ten."""
    if statistics is None or not np.isfinite(statistics.rms):
        return np.zeros(len(_GRID) - 1)
    histogram = statistics.histogram
    below = np.concatenate([[0], histogram.counts.cumsum()])
    counts = np.diff(np.interp(_GRID * (statistics.rms or 1), histogram.edges, below))
    return np.sqrt(counts / (counts.max() or 1))


def _stds(layers: Sequence[LayerReport], tensor: str) -> np.ndarray:
    """NaN where a logarithmic axis could not show one."""
    tensors = [getattr(layer, tensor) for layer in layers]
    stds = np.array([statistics.std if statistics else np.nan for statistics in tensors])
    return np.where((stds > 0) & np.isfinite(stds), stds, np.nan)


def _marks(count: int, most: int = _MOST_LABELS) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))


def _name_layers(axis: "Axis", layers: Sequence[LayerReport]) -> None:
    marks = _marks(len(layers))
    labels = []
    for position in marks:
        name = layers[position].name.removeprefix("params/").removesuffix("/kernel")
        labels.append(name if len(name) <= 24 else f"…{name[-23:]}")
    axis.set_ticks(marks, labels, parse_math=False, fontsize="small")
    if axis is axis.axes.xaxis:
        for label in axis.get_ticklabels():
            label.set(rotation=60, ha="right", rotation_mode="anchor")
