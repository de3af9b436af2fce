"""Pictures of reports. Each stays readable at a hundred layers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jinit.common.extras import new_figure, require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS = 12
_GRID = np.linspace(-4.05, 4.05, 82)
_CELLS = {"aspect": "auto", "interpolation": "nearest"}


def plot_depth(report: Any) -> "Figure":
    figure, ((left, right),) = new_figure(1, 2, height=4.2)
    panels = (
        (left, "signal", ["activations"]),
        (right, "gradient", ["activation_gradients", "weight_gradients"]),
    )
    for axis, title, tensors in panels:
        curves = [_stds(report, tensor) for tensor in tensors]
        for tensor, stds in zip(tensors, curves, strict=True):
            axis.plot(stds, marker=".", label=tensor.replace("_", " "))
        if np.isfinite(curves).any():
            low, high = np.nanmin(curves), np.nanmax(curves)
            axis.set(yscale="log", ylim=(low / 3, high * 3))
        axis.set(title=title, ylabel="std (zeros are left out)")
        axis.legend()
        _name_layers(axis.xaxis, report)
    return figure


def plot_histograms(report: Any) -> "Figure":
    tensors = "weights", "activations", "weight_gradients"
    figure, (axes,) = new_figure(1, len(tensors), height=4.2)
    extent = -0.5, len(report.layers) - 0.5, _GRID[0], _GRID[-1]
    for axis, tensor in zip(axes, tensors, strict=True):
        columns = np.transpose([_density(getattr(layer, tensor)) for layer in report.layers])
        image = axis.imshow(
            columns, "Blues", extent=extent, origin="lower", vmin=0, vmax=1, **_CELLS
        )
        axis.set(title=tensor.replace("_", " "), ylabel="value / the layer's rms")
        _name_layers(axis.xaxis, report)
    figure.colorbar(image, label="√(count / the layer's largest count)")
    return figure


def plot_gradients(reports: Mapping[int, Any] | Sequence[Any]) -> "Figure":
    """A heat map of the weight gradients' std, over layers and training steps.

    Args:
        reports: Reports of one network by step, or a list of them.

    >>> net = jinit.trace(nn.Dense(2), x := jnp.eye(4))
    >>> report = jinit.diagnose(net, jinit.init(jax.random.key(0), net), x)
    >>> jinit.plot_gradients({0: report, 100: report}).axes[0].get_xlabel()
    'step'
    """
    by_step = dict(sorted(reports.items()) if isinstance(reports, Mapping) else enumerate(reports))
    if len({tuple(x.name for x in report.layers) for report in by_step.values()}) != 1:
        raise ValueError("reports must hold one or more reports, all of the same network.")
    stds = np.transpose([_stds(report, "weight_gradients") for report in by_step.values()])
    figure, ((axis,),) = new_figure(1, 1, height=4.2)
    scale = require("matplotlib.colors", "plot").LogNorm() if np.isfinite(stds).any() else None
    image = axis.imshow(stds, norm=scale, **_CELLS)
    figure.colorbar(image, label="std of the weight gradient (white: zero)")
    marks = _marks(len(by_step), most=8)
    axis.set_xticks(marks, np.array(list(by_step))[marks])
    axis.set_xlabel("step")
    _name_layers(axis.yaxis, next(iter(by_step.values())))
    return figure


def _density(x: Any) -> np.ndarray:
    """In units of the layer's own size, because sizes can differ by many powers of ten."""
    if x is None or not np.isfinite(x.rms):
        return np.zeros(len(_GRID) - 1)
    below = np.concatenate([[0], x.histogram.counts.cumsum()])
    counts = np.diff(np.interp(_GRID * (x.rms or 1), x.histogram.edges, below))
    return np.sqrt(counts / (counts.max() or 1))


def _stds(report: Any, tensor: str) -> np.ndarray:
    stds = np.array([getattr(getattr(x, tensor), "std", np.nan) for x in report.layers])
    return np.where((stds > 0) & np.isfinite(stds), stds, np.nan)


def _marks(count: int, most: int = _MOST_LABELS) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))


def _name_layers(axis: Any, report: Any) -> None:
    marks = _marks(len(report.layers))
    names = (report.layers[i].name.removeprefix("params/").removesuffix("/kernel") for i in marks)
    labels = [name if len(name) <= 24 else f"…{name[-23:]}" for name in names]
    slant = (
        {"rotation": 60, "ha": "right", "rotation_mode": "anchor"} if axis.axis_name == "x" else {}
    )
    axis.set_ticks(marks, labels, parse_math=False, fontsize="small", **slant)
