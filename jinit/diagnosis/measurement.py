"""One forward and backward pass, reduced to summaries of every layer.

The pass adds a zero to each value that it taps. The gradient for that zero is the value's own.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.common.types import Leaf, PyTree
from jinit.diagnosis.observations import AttentionEntropy, Measured, Observed
from jinit.diagnosis.statistics import Bundle, FlatRegions, Summary, Sums, reduce_units, summarize
from jinit.diagnosis.taps import feature_tap, in_execution_order, real_valued, tap_of
from jinit.graph.convolutions import compile_for_backend
from jinit.graph.losses import Loss
from jinit.graph.program import Value
from jinit.graph.replay import Visited, loops_of, replay, substitute
from jinit.structure.layer import Layer
from jinit.structure.network import Network
from jinit.structure.parts import Region
from jinit.structure.passes.attention import Scores
from jinit.structure.weights.forms import PLAIN

_LARGEST_BUNDLED = 2**14  # Larger tensors gain nothing from being reduced together.
_MASKED = -1e4  # The weakest mask in common use.
_SIGN_CYCLE = 4099  # So that large outputs need no large constant.

_Side: TypeAlias = Literal["value", "gradient"]
_Summaries: TypeAlias = dict[Hashable, list[Summary]]


class _Entries(NamedTuple):
    entries: Array
    """As `[slice, row, unit]`."""
    flat: FlatRegions = FlatRegions()


class _Forward(NamedTuple):
    tapped: list[Array]
    entropies: list[Array]
    losses: Array | None
    """The loss, and what it would be if all outputs were equal."""


class _Pass(NamedTuple):
    bundles: list[tuple[Bundle, Array | Sums]]
    entropies: list[Array]
    losses: Array | None


class Instrument:
    """The compiled pass for one network and one loss."""

    def __init__(self, net: Network, loss: Loss | None, *, on_host: bool) -> None:
        """`on_host` reduces in NumPy, which on the CPU copies nothing and compiles nothing."""
        self._net = net
        self._loss = loss
        self._on_host = on_host
        layers = [layer for layer in net.layers if layer.is_main]
        self._order = in_execution_order(layers)
        self._tap_of = {layer: tap_of(layer) for layer in layers}
        self._features = feature_tap(layers, net.program.outputs)
        self._taps = [tap for tap in dict.fromkeys([*self._tap_of.values(), self._features]) if tap]
        self._values = list(dict.fromkeys(tap.value for tap in self._taps))
        self._attention = {each.scores: each for each in net.analysis.attention if each.scores}
        self._weights = {layer.kernel_part.region: layer for layer in reversed(layers)}
        # A large weight that needs no rearranging is read where it lies, while the pass runs.
        self._read_in_place = {
            region for region, layer in self._weights.items() if on_host and _is_plain(layer, net)
        }
        self._run = compile_for_backend(self._both_passes, net.program)

    def measure(self, leaves: list[Leaf], inputs: list[Leaf], captured: list[Leaf]) -> Measured:
        running = self._run(leaves, inputs, captured)
        with np.errstate(all="ignore"):
            reduced = [self._reduce_in_place(region, leaves) for region in self._read_in_place]
            result: _Pass = jax.tree.map(np.asarray, running)
            for bundle, entries in result.bundles:
                sums = entries if isinstance(entries, Sums) else reduce_units(entries, bundle.flat)
                reduced.append((bundle, sums))
            summaries = summarize(reduced)

        loss, blank_loss = (None, None) if result.losses is None else result.losses.tolist()
        return Measured(
            net=self._net,
            layers=[self._observed(layer, number, summaries) for layer, number in self._order],
            inputs=[
                summaries[position][0] for position in range(len(inputs)) if position in summaries
            ],
            features=summaries[self._features, "value"][0] if self._features else None,
            feature_gradients=summaries[self._features, "gradient"][0] if self._features else None,
            attention=self._attention_entropies(result.entropies),
            loss=loss,
            blank_loss=blank_loss,
        )

    def _reduce_in_place(self, region: Region, leaves: list[Leaf]) -> tuple[Bundle, Sums]:
        layer = self._weights[region]
        entries = _by_slice(layer, np.asarray(leaves[layer.kernel_part.leaf]))
        members = (((region, "value"), len(entries)),)
        bundle = Bundle(shape=entries.shape[1:], flat=FlatRegions(), members=members)
        return bundle, reduce_units(entries, bundle.flat)

    def _observed(self, layer: Layer, number: int, summaries: _Summaries) -> Observed:
        region, tap = layer.kernel_part.region, self._tap_of[layer]
        return Observed(
            name=f"{layer.name}:{number}" if layer.site.stacked else layer.name,
            layer=layer,
            weights=summaries[region, "value"][number],
            weight_gradients=summaries[region, "gradient"][number],
            activations=summaries[tap, "value"][number] if tap else None,
            activation_gradients=summaries[tap, "gradient"][number] if tap else None,
        )

    def _attention_entropies(self, entropies: list[Array]) -> list[AttentionEntropy]:
        found = []
        for (scores, attention), pairs in zip(self._attention.items(), entropies, strict=True):
            names = tuple(layer.name for layer in attention.queries + attention.keys)
            keys = scores.value.shape[scores.axis]
            for entropy, even in pairs.reshape(-1, 2).tolist():
                found.append(AttentionEntropy(layers=names, entropy=entropy, even=even, keys=keys))
        return found

    def _both_passes(self, leaves: list[Array], inputs: list[Array], captured: list[Leaf]) -> _Pass:
        def objective(weights: dict[int, Array], zeros: list[Array]) -> tuple[Array, _Forward]:
            return self._forward(substitute(leaves, weights) + inputs, zeros, captured)

        weights = {leaf: leaves[leaf] for leaf, _ in self._weights}
        zeros = [_zeros_for(value) for value in self._values]
        gradient = jax.grad(objective, argnums=(0, 1), has_aux=True)
        (weight_gradients, tapped_gradients), forward = gradient(weights, zeros)

        tensors: dict[Hashable, _Entries] = {}
        for region, layer in self._weights.items():
            if region not in self._read_in_place:
                applied = layer.form.applied(layer.kernel_part, leaves)
                tensors[region, "value"] = _Entries(_by_slice(layer, real_valued(applied)))
            gradients = layer.kernel_part.read(weight_gradients)
            tensors[region, "gradient"] = _Entries(_by_slice(layer, real_valued(gradients)))
        tensors |= self._tapped_tensors(forward.tapped, "value")
        tensors |= self._tapped_tensors(tapped_gradients, "gradient")
        for position, array in enumerate(inputs):
            if jnp.issubdtype(array.dtype, jnp.inexact) or array.dtype == jnp.uint8:
                rows = len(array) if array.ndim > 1 else 1
                tensors[position] = _Entries(real_valued(array.reshape(1, rows, -1)))
        return _Pass(self._bundled(tensors), entropies=forward.entropies, losses=forward.losses)

    def _forward(
        self, arguments: list[Array], zeros: list[Array], captured: list[Leaf]
    ) -> tuple[Array, _Forward]:
        scores_at = {scores.value: scores for scores in self._attention}

        def visit(value: Value, array: Array, zero: PyTree, state: None) -> Visited:
            entropies = _entropies(array, scores_at[value]) if value in scores_at else None
            if zero is None:
                return Visited(array, report=(None, entropies))
            return Visited(array + zero, report=(array, entropies))

        extras = dict(zip(self._values, zeros, strict=True))
        run = replay(self._net.program, arguments, [*extras, *scores_at], visit, extras)
        forward = _Forward(
            tapped=[run.reports[value][0] for value in self._values],
            entropies=[run.reports[scores.value][1] for scores in self._attention],
            losses=None,
        )
        if self._loss is None:
            return _any_loss(run.outputs), forward
        loss = self._loss(captured, run.outputs)
        blank = [jnp.full_like(output, output.mean()) for output in run.outputs]
        return loss, forward._replace(losses=jnp.stack([loss, self._loss(captured, blank)]))

    def _tapped_tensors(self, arrays: list[Array], side: _Side) -> dict[Hashable, _Entries]:
        by_value = dict(zip(self._values, arrays, strict=True))
        tensors: dict[Hashable, _Entries] = {}
        for tap in self._taps:
            flat = tap.flat if side == "value" else FlatRegions()
            tensors[tap, side] = _Entries(tap.arrange(by_value[tap.value]), flat)
        return tensors

    def _bundled(self, tensors: dict[Hashable, _Entries]) -> list[tuple[Bundle, Array | Sums]]:
        alike: dict[Hashable, list[Hashable]] = defaultdict(list)
        for name, (entries, flat) in tensors.items():
            alone = name if entries.size > _LARGEST_BUNDLED else None
            alike[entries.shape[1:], flat, alone].append(name)
        bundles: list[tuple[Bundle, Array | Sums]] = []
        for names in alike.values():
            entries = jnp.concatenate([tensors[name].entries for name in names])
            members = tuple((name, len(tensors[name].entries)) for name in names)
            bundle = Bundle(shape=entries.shape[1:], flat=tensors[names[0]].flat, members=members)
            bundles.append(
                (bundle, entries if self._on_host else reduce_units(entries, bundle.flat))
            )
        return bundles


def _is_plain(layer: Layer, net: Network) -> bool:
    leaf, view = layer.kernel_part
    is_as_stored = view.is_plain and layer.form == PLAIN
    is_float32 = net.program.leaves[leaf].dtype == np.float32
    return view.size > _LARGEST_BUNDLED and is_as_stored and is_float32


def _by_slice(layer: Layer, entries: Leaf) -> Leaf:
    slices = math.prod(loop.length for loop in layer.site.stacked)
    return entries.reshape(slices, -1, layer.shape[-1])


def _zeros_for(value: Value) -> Array:
    iterations = [loop.length for loop in loops_of(value)]
    return jnp.zeros((*iterations, *value.shape), value.dtype)


def _any_loss(outputs: list[Array]) -> Array:
    """Stands in for a loss: it pulls each example's outputs in a random direction."""
    total = jnp.zeros(())
    generator = np.random.default_rng(0)
    for output in outputs:
        if jnp.issubdtype(output.dtype, jnp.inexact):
            cycle = generator.choice(np.array([-1, 1], "f"), min(output.size, _SIGN_CYCLE))
            pull = jnp.sum(output.real * jnp.resize(cycle, output.shape))
            total += pull * math.sqrt(output.shape[-1] if output.ndim else 1) / output.size
    return total


def _entropies(array: Array, scores: Scores) -> Array:
    """The softmax's mean entropy, and what even attention over the unmasked keys would have."""
    logits = jnp.moveaxis(real_valued(jax.lax.stop_gradient(array)), scores.axis, -1)
    logits -= logits.max(-1, keepdims=True)
    allowed = logits > 0.9 * _MASKED
    logits = jnp.where(allowed, logits, _MASKED)
    shares = jnp.exp(logits)
    total = shares.sum(-1)
    entropy = jnp.log(total) - (shares * logits).sum(-1) / total
    even = jnp.log(jnp.maximum(allowed.sum(-1), 1))
    return jnp.stack([entropy.mean(), even.mean()])
