"""Plain chains of layers, and the start under which they look linear.

If one layer's units come in opposite pairs, and the next subtracts each pair, then the activation
between them acts as `f(x) - f(-x)`, which is linear for relu and its kin (Balduzzi et al. 2017,
arxiv.org/abs/1702.08591).
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jinit.common.rounding import significant
from jinit.initializers.activations import Activation
from jinit.initializers.base import Initializer
from jinit.initializers.mirrored import Mirrored, mirrored
from jinit.recipes.stacks import is_scanned, iterations
from jinit.structure.layer import Feed, Layer
from jinit.structure.parts import Part

_FLATTEST_SLOPE = 0.1
_LARGEST_EVEN_PART = 0.35


class Link(NamedTuple):
    """A layer in a chain of kernels and activations."""

    layer: Layer
    """As it is drawn: perhaps only some slices of a stack, or with its inputs in another order."""
    original: Layer
    source: Layer | None
    """The layer before it in the chain."""
    length: int = 0
    """Of the whole chain."""
    paired_outputs: bool = False
    start: int = 0
    """For some slices of a scanned stack, the iteration that uses the first of them."""

    @property
    def paired_inputs(self) -> bool:
        return self.source is not None and _needs_pairs(self.source)

    @property
    def follows_global_pooling(self) -> bool:
        if self.source is None or self.source.shape[-1] != self.layer.fan_in:
            return False
        return self.source.rows > self.layer.rows

    def initializer(self, factor: float) -> Initializer:
        """An orthogonal map that multiplies a small signal's mean square by `factor²`."""
        *window, inputs, outputs = self.layer.shape
        rows = inputs // 2 if self.paired_inputs else inputs
        columns = outputs // 2 if self.paired_outputs else outputs
        if self.source is None:
            rows *= math.prod(window)
        else:  # A pair has the slope of f(x) - f(-x), and a single unit half of that.
            factor *= (1 if self.paired_inputs else 2) / abs(_odd_slope(self.source.activation))
        factor *= max(1, columns / rows) ** 0.5
        choice = mirrored(
            significant(factor, digits=6),
            inputs=self.paired_inputs,
            outputs=self.paired_outputs,
            centred=self.source is not None,
        )
        if self.source and self.paired_inputs:
            assert isinstance(choice, Mirrored)
            return dataclasses.replace(choice, positions=inputs // self.source.shape[-1])
        return choice


def find_links(layers: Sequence[Layer]) -> list[Link]:
    """The links of every chain of two or more layers outside the residual branches."""
    links = [link for layer in layers if _is_plain(layer) for link in _links_of(layer, layers)]
    linked = {link.original for link in links}
    links = [link if link.source in linked else link._replace(source=None) for link in links]

    chain_of: dict[Layer, Layer] = {}  # A chain is known by its first layer.
    lengths: Counter[Layer] = Counter()
    for link in links:
        own = link.original
        chain_of.setdefault(own, chain_of.get(link.source, own) if link.source else own)
        lengths[chain_of[own]] += link.layer.repeats

    feeding_onward = {_source(layer.feed, layers) for layer in linked}
    feeding_back = {_source(layer.later_feed, layers) for layer in linked}
    found = []
    for link in links:
        own, length = link.original, lengths[chain_of[link.original]]
        is_paired = _needs_pairs(own) and (own in feeding_onward or own in feeding_back)
        link = link._replace(length=length, paired_outputs=is_paired)
        if length > 1 and is_paired and own not in feeding_onward:
            found += _ending_unpaired(link)
        elif length > 1:
            found.append(link)
    return found


def _is_plain(layer: Layer) -> bool:
    if not layer.is_kernel or layer.role not in (None, "head") or layer.branch_depth or layer.ties:
        return False
    is_full = layer.groups == 1 and layer.form.mask_rms is None
    upsamples = layer.transposed and layer.fan_in != math.prod(layer.shape[:-1])
    return is_full and not upsamples and layer.form.obstacle is None


def _source(feed: Feed | None, layers: Sequence[Layer]) -> Layer | None:
    if feed is None:
        return None
    layer = layers[feed.position]
    is_usable = _is_plain(layer) and abs(_odd_slope(layer.activation)) > _FLATTEST_SLOPE
    return layer if is_usable else None


def _links_of(layer: Layer, layers: Sequence[Layer]) -> list[Link]:
    """One link, or two for a scanned stack whose first slice is fed in another way."""
    source = _source(layer.feed, layers)
    drawn = _with_units_last(layer, layers[layer.feed.position]) if source and layer.feed else layer
    if layer.later_feed is None:
        return [Link(drawn, layer, source)] if source or layer.repeats == 1 else []

    later = _source(layer.later_feed, layers)
    if later is None:
        return []
    if source and source.activation == later.activation:
        return [Link(drawn, layer, source)]
    if not is_scanned(layer):
        return []
    first, rest = iterations(layer, 0, 1), iterations(layer, 1, layer.repeats)
    return [Link(first, layer, source), Link(rest, layer, later, start=1)]


def _ending_unpaired(link: Link) -> list[Link]:
    """For a scanned stack that ends its chain, so that nothing subtracts its last slice's pairs."""
    own, last = link.original, link.original.repeats - 1
    if not is_scanned(own) or link.start + link.layer.repeats <= last:
        return [link]
    ending = link._replace(layer=iterations(own, last, last + 1), paired_outputs=False, start=last)
    if link.start == last:
        return [ending]
    return [link._replace(layer=iterations(own, link.start, last)), ending]


def _with_units_last(layer: Layer, source: Layer) -> Layer:
    """The layer with its inputs ordered as flattening channels last would give them."""
    if layer.feed is None or layer.feed.spacing == 1:
        return layer
    leaf, view = layer.kernel_part
    *leading, inputs, outputs = view.shape
    units, spacing = source.shape[-1], layer.feed.spacing
    split = view.reshape((*leading, inputs // (units * spacing), units, spacing, outputs))
    *axes, outer, channel, position, columns = split.axes
    reordered = split.with_axes((*axes, outer + position + channel, columns))
    return dataclasses.replace(layer, kernel_part=Part(leaf, reordered))


def _odd_slope(activation: Activation | None) -> float:
    """The slope of `f(x) - f(-x)` near zero."""
    if activation is None:
        return 2.0
    left, right = activation(np.array([-0.01, 0.01]))
    return float(right - left) / 0.01


def _needs_pairs(layer: Layer) -> bool:
    """Pairs cancel an activation's even part, at the price of half the width, if it is large."""
    if layer.activation is None or layer.shape[-1] < 2:
        return False
    left, right = layer.activation(np.array([-1.0, 1.0]))
    return bool(abs(right + left) > _LARGEST_EVEN_PART * abs(right - left))
