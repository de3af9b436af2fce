"""Reduce tensors to a few numbers. Tensors of one shape are reduced together."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jinit.common.types import Leaf

_SAMPLE = 1024
_BINS = 32
_GOLDEN_RATIO = 0.6180339887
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


class FlatRegions(NamedTuple):
    """Where an activation passes no gradient: at zero if it rectifies, and beyond its bounds."""

    rectifies: bool = False
    below: float = -math.inf
    above: float = math.inf

    @property
    def is_bounded(self) -> bool:
        return self.below > -math.inf or self.above < math.inf


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Bundle:
    """Tensors that are reduced together. A jitted function can return it beside their entries."""

    shape: tuple[int, ...]
    """Each one's rows and units."""
    flat: FlatRegions
    members: tuple[tuple[Hashable, int], ...]
    """Their names, and how many slices each has."""


class Sums(NamedTuple):
    """For each tensor and unit. The sums are of differences from `first`, to keep their digits."""

    first: Leaf
    linear: Leaf
    square: Leaf
    firing: Leaf
    saturated: Leaf
    sample: Leaf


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


def reduce_units(entries: Leaf, flat: FlatRegions) -> Sums:
    """Reduce `[tensor, row, unit]` over its rows, in NumPy or in JAX."""
    xp = entries.__array_namespace__()
    count, rows, units = entries.shape
    step = max(8, _CACHED // (count * units)) if xp is np else rows
    first = entries[:, 0] + 0  # A copy, which keeps no large array alive.
    linear = square = firing = saturated = xp.zeros((count, units), float)
    for start in range(0, rows, step):
        block = entries[:, start : start + step]
        shifted = block - first[:, None]
        if xp is np:  # Its einsum makes no temporary array; JAX's would be a slow product.
            linear = linear + np.einsum("nru->nu", shifted)
            square = square + np.einsum("nru,nru->nu", shifted, shifted)
        else:
            linear = linear + shifted.sum(1)
            square = square + (shifted**2).sum(1)
        if flat.rectifies:
            firing = xp.maximum(firing, block.max(1))
        if flat.is_bounded:
            saturated = saturated + ((block < flat.below) | (block > flat.above)).sum(1)
    sample = entries.reshape(count, -1)[:, _spread(rows * units)]
    return Sums(
        first=first, linear=linear, square=square, firing=firing, saturated=saturated, sample=sample
    )


def summarize(reduced: Iterable[tuple[Bundle, Sums]]) -> dict[Hashable, list[Summary]]:
    """One summary for each slice of each tensor."""
    alike: dict[Hashable, list[tuple[Bundle, Sums]]] = defaultdict(list)
    for bundle, sums in reduced:
        alike[bundle.shape, bundle.flat].append((bundle, sums))
    found = {}
    for group in alike.values():
        bundles, parts = zip(*group, strict=True)
        together = Sums(*map(np.concatenate, zip(*parts, strict=True)))
        summaries = _summaries(together, rows=bundles[0].shape[0], flat=bundles[0].flat)
        for bundle in bundles:
            for name, slices in bundle.members:
                found[name] = [next(summaries) for _ in range(slices)]
    return found


def _summaries(sums: Sums, rows: int, flat: FlatRegions) -> Iterator[Summary]:
    offsets = np.asarray(sums.linear, float) / rows
    unit_means = sums.first + offsets
    within = np.maximum(sums.square / rows - offsets**2, 0).mean(1)
    means = unit_means.mean(1)
    variances = within + unit_means.var(1)
    variations = (within / np.maximum(variances + means**2, 1e-300)).tolist()
    dead = (sums.firing <= 0).mean(1).tolist() if flat.rectifies else None
    saturated = (sums.saturated.mean(1) / rows).tolist() if flat.is_bounded else None
    statistics = map(
        Statistics, means.tolist(), np.sqrt(variances).tolist(), _histograms(sums.sample)
    )
    for tensor, own in enumerate(statistics):
        yield Summary(
            statistics=own,
            size=rows * unit_means.shape[1],
            variation=variations[tensor],
            dead=dead[tensor] if dead else None,
            saturated=saturated[tensor] if saturated else None,
            unit_means=unit_means[tensor],
            sample=sums.sample[tensor],
        )


@functools.cache
def _spread(size: int) -> np.ndarray:
    """Places that follow no row or column: an equal step in them would see only some units."""
    if size <= _SAMPLE:
        return np.arange(size)
    places = np.arange(_SAMPLE)
    return ((places + places * _GOLDEN_RATIO % 1) * (size / _SAMPLE)).astype(np.intp)


def _histograms(samples: np.ndarray) -> Iterator[Histogram]:
    finite = np.isfinite(samples)
    all_finite = finite.all()
    if not all_finite:
        samples = np.where(finite, samples, 0)
    low, high = samples.min(1).astype(float), samples.max(1).astype(float)
    margin = np.where(low == high, np.where(low == 0, 1, np.abs(low)) / 100, 0)
    low, high = low - margin, high + margin
    bins = ((samples - low[:, None]) * ((_BINS - 1e-6) / (high - low))[:, None]).astype(np.intp)
    bins += _BINS * np.arange(len(samples))[:, None]
    counted = bins.ravel() if all_finite else bins[finite]
    counts = np.bincount(counted, minlength=_BINS * len(samples))
    return map(Histogram, counts.reshape(-1, _BINS), low.tolist(), high.tolist())
