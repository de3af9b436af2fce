"""Plain chains of layers, and the start under which they look linear."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jinit.initializers.activations import Activation
from jinit.initializers.base import Initializer
from jinit.initializers.mirrored import mirrored
from jinit.structure.layer import Layer


class Link(NamedTuple):
    """A layer in a chain of kernels and activations."""

    layer: Layer
    source: Layer | None
    """The link before it."""
    length: int
    """Of the whole chain."""
    paired_inputs: bool
    paired_outputs: bool

    @property
    def follows_global_pooling(self) -> bool:
        if self.source is None or self.source.shape[-1] != self.layer.fan_in:
            return False
        return self.source.site.grouped[0] > self.layer.site.grouped[0]

    def initializer(self, factor: float) -> Initializer:
        """An orthogonal map that multiplies a small signal's mean square by `factor²`."""
        *window, inputs, outputs = self.layer.shape
        if self.source is None:
            rows = inputs * math.prod(window)
        else:
            rows = inputs // (1 + self.paired_inputs)
            factor *= (2 - self.paired_inputs) / abs(_odd_slope(self.source.activation))
        factor *= max(1, outputs // (1 + self.paired_outputs) / rows) ** 0.5
        sides: dict[str, Any] = {"inputs": self.paired_inputs, "outputs": self.paired_outputs}
        choice = mirrored(float(f"{factor:.6g}"), **sides, centred=self.source is not None)
        if self.source and self.paired_inputs:
            return dataclasses.replace(choice, positions=inputs // self.source.shape[-1])  # type: ignore[call-arg]
        return choice


def find_links(layers: Sequence[Layer]) -> Iterator[Link]:
    """The links of every chain of two or more layers outside the residual branches."""
    plain = {
        x
        for x in layers
        if x.is_kernel and x.role in (None, "head") and x.groups == 1
        if not (x.branch_depth or x.transposed or x.ties)
    }
    sources = {x: [layers[i] for i in x.sources] for x in layers if x in plain}
    sources = {
        x: found if all(y in plain and abs(_odd_slope(y.activation)) > 0.1 for y in found) else []
        for x, found in sources.items()
    }
    # A stack that no link feeds cannot pair the inputs of its first slice.
    sources = {x: found for x, found in sources.items() if found or not x.site.op.loops}
    sources = {x: found if sources.keys() >= set(found) else [] for x, found in sources.items()}
    first: dict[Layer, Layer] = {}
    lengths: Counter[Layer] = Counter()
    for layer, found in sources.items():
        first[layer] = first.get(found[0], layer) if found else layer
        lengths[first[layer]] += layer.site.op.repeats
    paired = {x for found in sources.values() for x in found if _needs_pairs(x)}
    for layer, found in sources.items():
        if (length := lengths[first[layer]]) > 1:
            reads_pairs = bool(found) and paired.issuperset(found)
            yield Link(layer, next(iter(found), None), length, reads_pairs, layer in paired)


def _odd_slope(f: Activation | None) -> float:
    """The slope of `f(x) - f(-x)` near zero."""
    return 2.0 if f is None else float(np.diff(f(np.array([-0.01, 0.01])))[0]) / 0.01


def _needs_pairs(layer: Layer) -> bool:
    """Pairs cancel an activation's even part, at the price of half the width, if it is large."""
    if layer.activation is None or layer.shape[-1] < 2:
        return False
    left, right = layer.activation(np.array([-1.0, 1.0]))
    return bool(abs(right + left) > 0.35 * abs(right - left))
