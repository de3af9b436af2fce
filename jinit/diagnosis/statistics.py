"""Reduce tensors to a few numbers. Tensors of one shape are reduced together."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

_SAMPLE, _BINS = 1024, 32
_CACHED = 2**16  # Entries that NumPy can pass over several times without leaving the cache.


class Histogram(NamedTuple):
    """Of up to 1,024 evenly spread entries."""

    counts: np.ndarray
    low: float
    high: float

    @property
    def edges(self) -> np.ndarray:
        return np.linspace(self.low, self.high, len(self.counts) + 1)


class Statistics(NamedTuple):
    """Of all entries of one tensor."""

    mean: float
    std: float
    histogram: Histogram

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.std)


class Watch(NamedTuple):
    """How an activation can stop passing gradients."""

    rectifies: bool = False
    flat_below: float = -math.inf
    flat_above: float = math.inf

    @property
    def is_bounded(self) -> bool:
        return self.flat_below > -math.inf or self.flat_above < math.inf


class Stack(NamedTuple):
    """Tensors that are reduced together."""

    shape: tuple[int, ...]
    """Each one's rows and units."""
    watch: Watch
    members: dict[Hashable, int]
    """Their names, and how many slices each has."""


class Sums(NamedTuple):
    """For each tensor and unit. The sums are of differences from `first`, to keep their digits."""

    first: Any
    linear: Any
    square: Any
    firing: Any
    saturated: Any
    sample: Any


class Summary(NamedTuple):
    """What the checks know about one tensor."""

    statistics: Statistics
    size: int
    variation: float
    """The share of the mean square by which examples and positions differ."""
    dead: float | None
    saturated: float | None
    unit_means: np.ndarray
    sample: np.ndarray

    @property
    def rms(self) -> float:
        return self.statistics.rms

    @property
    def rows(self) -> int:
        return self.size // len(self.unit_means)


def reduce_units(x: Any, watch: Watch) -> Sums:
    """Reduce `[tensor, row, unit]` over its rows, in NumPy or in JAX."""
    xp, (count, rows, units) = x.__array_namespace__(), x.shape
    step = max(8, _CACHED // (count * units)) if xp is np else rows
    first = x[:, 0] + 0
    linear = square = firing = saturated = xp.zeros((count, units), float)
    for start in range(0, rows, step):
        block = x[:, start : start + step]
        shifted = block - first[:, None]
        if xp is np:  # Its einsum makes no temporary array; JAX's would be a slow product.
            pair = np.einsum("nru->nu", shifted), np.einsum("nru,nru->nu", shifted, shifted)
        else:
            pair = shifted.sum(1), (shifted**2).sum(1)
        linear, square = linear + pair[0], square + pair[1]
        if watch.rectifies:
            firing = xp.maximum(firing, block.max(1))
        if watch.is_bounded:
            saturated = saturated + ((block < watch.flat_below) | (block > watch.flat_above)).sum(1)
    sample = x.reshape(count, -1)[:, _spread(rows * units)]
    return Sums(first, linear, square, firing, saturated, sample)


def summarize(reduced: Iterable[tuple[Stack, Sums]]) -> dict[Hashable, list[Summary]]:
    """One summary for each slice of each tensor."""
    alike, found = defaultdict(list), dict[Hashable, list[Summary]]()
    for stack, sums in reduced:
        alike[stack.shape, stack.watch].append((stack.members, sums))
    for ((rows, _), watch), pairs in alike.items():
        members, parts = zip(*pairs, strict=True)
        summaries = _summaries(Sums(*map(np.concatenate, zip(*parts, strict=True))), rows, watch)
        for each in members:
            found |= {name: [next(summaries) for _ in range(n)] for name, n in each.items()}
    return found


def _summaries(sums: Sums, rows: int, watch: Watch) -> Iterator[Summary]:
    count, units = sums.first.shape
    offsets = np.asarray(sums.linear, float) / rows
    unit_means = sums.first + offsets
    within = np.maximum(sums.square / rows - offsets**2, 0).mean(1)
    means, variances = unit_means.mean(1), within + unit_means.var(1)
    variation = within / np.maximum(variances + means**2, 1e-300)
    nothing = [None] * count
    dead = (sums.firing <= 0).mean(1).tolist() if watch.rectifies else nothing
    saturated = (sums.saturated.mean(1) / rows).tolist() if watch.is_bounded else nothing
    statistics = map(
        Statistics, means.tolist(), np.sqrt(variances).tolist(), _histograms(sums.sample)
    )
    rest = variation.tolist(), dead, saturated, unit_means, sums.sample
    return map(Summary, statistics, [rows * units] * count, *rest)


@functools.cache
def _spread(size: int) -> np.ndarray:
    """Places that follow no row or column: an equal step in them would see only some units."""
    if size <= _SAMPLE:
        return np.arange(size)
    places = np.arange(_SAMPLE)
    return ((places + places * 0.6180339887 % 1) * (size / _SAMPLE)).astype(np.intp)


def _histograms(samples: np.ndarray) -> Iterator[Histogram]:
    finite = np.isfinite(samples)
    samples = samples if (whole := finite.all()) else np.where(finite, samples, 0)
    low, high = samples.min(1).astype(float), samples.max(1).astype(float)
    margin = np.where(low == high, np.where(low == 0, 1, np.abs(low)) / 100, 0)
    low, high = low - margin, high + margin
    bins = ((samples - low[:, None]) * ((_BINS - 1e-6) / (high - low))[:, None]).astype(np.intp)
    bins += _BINS * np.arange(len(samples))[:, None]
    counts = np.bincount(bins.ravel() if whole else bins[finite], minlength=_BINS * len(samples))
    return map(Histogram, counts.reshape(-1, _BINS), low.tolist(), high.tolist())
