"""One forward and backward pass, reduced to summaries of every layer."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.diagnosis.observations import Focus, Measured, Observed
from jinit.diagnosis.statistics import Stack, Watch, reduce_units, summarize
from jinit.diagnosis.taps import as_real, feature_tap, in_execution_order, tap_of
from jinit.graph.convolutions import compile_for_backend
from jinit.graph.losses import Loss
from jinit.graph.program import Value
from jinit.graph.replay import can_tap, loops_of, replay, substitute
from jinit.structure.attention import Attention
from jinit.structure.layer import Layer
from jinit.structure.network import Network

_LARGEST_STACKED = 2**14  # Larger tensors gain nothing from being reduced together.
_MASKED = -1e4  # The weakest mask in common use.


class Instrument:
    """The compiled pass for one network and one loss."""

    def __init__(self, net: Network, loss: Loss | None, *, on_host: bool) -> None:
        """`on_host` reduces in NumPy, which on the CPU copies nothing and compiles nothing."""
        self._net, self._loss, self._on_host = net, loss, on_host
        self._taps = {layer: tap_of(layer) for layer in net.layers}
        self._features = feature_tap(net.layers, net.program.outputs)
        self._attention = {x.scores: x for x in net.analysis.attention if can_tap(x.scores)}
        self._order = in_execution_order(net.layers)
        self._weights = {x.kernel_part.region: x for x in reversed(net.layers)}
        # A large weight that needs no rearranging is read where it lies, while the pass runs.
        self._in_place = {k: x for k, x in self._weights.items() if on_host and _is_plain(x, net)}
        self._stacks: list[Stack] = []
        self._run = compile_for_backend(self._trace, net.program)

    def measure(self, leaves: list[Any], inputs: list[Any], captured: list[Any]) -> Measured:
        results, reduced = self._run(leaves, inputs, captured), []
        with np.errstate(all="ignore"):
            for region, layer in self._in_place.items():
                x = _by_slice(layer, np.asarray(leaves[layer.kernel_part.leaf]))
                stack = Stack(x.shape[1:], Watch(), {(region, "value"): len(x)})
                reduced.append((stack, reduce_units(x, Watch())))
            arrays, entropies, losses = jax.tree.map(np.asarray, results)
            for stack, x in zip(self._stacks, arrays, strict=True):
                reduced.append((stack, reduce_units(x, stack.watch) if self._on_host else x))
            found = summarize(reduced)

        def both(key: Hashable, number: int = 0) -> list[Any]:
            return [found[key, side][number] if key else None for side in ("value", "gradient")]

        layers = [
            Observed(_name(x, i), x, *both(x.kernel_part.region, i), *both(self._taps[x], i))
            for x, i in self._order
        ]
        attention = [
            Focus(tuple(layer.name for layer in x.layers), entropy, even, x.scores.shape[x.axis])
            for x, pairs in zip(self._attention.values(), entropies, strict=True)
            for entropy, even in pairs.reshape(-1, 2).tolist()
        ]
        data = [found[key][0] for key in range(len(inputs)) if key in found]
        features, at_features = both(self._features)
        loss, blank = (None, None) if losses is None else losses.tolist()
        return Measured(self._net, layers, data, features, at_features, attention, loss, blank)

    def _trace(self, leaves: list[Array], inputs: list[Array], captured: list[Any]) -> Any:
        taps = list(filter(None, dict.fromkeys([*self._taps.values(), self._features])))
        values = list(dict.fromkeys(tap.value for tap in taps))
        weights = {x.kernel_part.leaf: leaves[x.kernel_part.leaf] for x in self._net.layers}

        def visit(value: Value, array: Array, zero: Any, state: None) -> tuple[Array, Any, None]:
            if value in self._attention:
                return array, _entropies(array, self._attention[value]), None
            return array + zero, array, None  # The gradient for `zero` is that for the array.

        def objective(weights: dict[int, Array], zeros: list[Array]) -> tuple[Array, Any]:
            arguments = substitute(leaves, weights) + inputs
            extras = dict(zip(values, zeros, strict=True))
            run = replay(self._net.program, arguments, [*values, *self._attention], visit, extras)
            seen = [[run.reports[x] for x in group] for group in (values, self._attention)]
            if self._loss is None:
                return _any_loss(run.outputs), (*seen, None)
            blank = [jnp.full_like(x, x.mean()) for x in run.outputs]
            losses = [self._loss(captured, outputs) for outputs in (run.outputs, blank)]
            return losses[0], (*seen, jnp.stack(losses))

        zeros = [jnp.zeros((*(x.length for x in loops_of(v)), *v.shape), v.dtype) for v in values]
        gradients, (seen, entropies, losses) = jax.grad(objective, (0, 1), True)(weights, zeros)
        tensors: dict[Hashable, tuple[Array, Watch]] = {}
        sides = {"value": (weights, seen), "gradient": gradients}
        for side, (of_weights, of_values) in sides.items():
            by_value = dict(zip(values, of_values, strict=True))
            for region, layer in self._weights.items():
                if side == "gradient" or region not in self._in_place:
                    entries = as_real(layer.kernel_part.slices(of_weights))
                    tensors[region, side] = _by_slice(layer, entries), Watch()
            for tap in taps:
                watch = tap.watch if side == "value" else Watch()
                tensors[tap, side] = tap.arrange(by_value[tap.value]), watch
        for position, x in enumerate(inputs):
            if jnp.issubdtype(x.dtype, jnp.inexact) or x.dtype == jnp.uint8:
                rows = x.reshape(1, len(x) if x.ndim > 1 else 1, -1)
                tensors[position] = as_real(rows), Watch()
        return self._stack(tensors), entropies, losses

    def _stack(self, tensors: dict[Hashable, tuple[Array, Watch]]) -> list[Any]:
        alike: dict[Any, dict[Hashable, Array]] = defaultdict(dict)
        for key, (x, watch) in tensors.items():
            alike[x.shape[1:], watch, key if x.size > _LARGEST_STACKED else None][key] = x
        arrays, self._stacks = [], []
        for (shape, watch, _), members in alike.items():
            self._stacks.append(Stack(shape, watch, {key: len(x) for key, x in members.items()}))
            x = jnp.concatenate(list(members.values()))
            arrays.append(x if self._on_host else reduce_units(x, watch))
        return arrays


def _is_plain(layer: Layer, net: Network) -> bool:
    leaf, view = layer.kernel_part
    is_large = view.size > _LARGEST_STACKED
    return is_large and view.is_plain and net.program.leaves[leaf].dtype == np.float32


def _name(layer: Layer, number: int) -> str:
    return f"{layer.name}:{number}" if layer.site.stacked else layer.name


def _by_slice(layer: Layer, entries: Any) -> Any:
    slices = math.prod(loop.length for loop in layer.site.stacked)
    return entries.reshape(slices, -1, layer.shape[-1])


def _any_loss(outputs: list[Array]) -> Array:
    """Stands in for a loss: it pulls each example's outputs in a random direction."""
    total, generator = jnp.zeros(()), np.random.default_rng(0)
    for x in (x for x in outputs if jnp.issubdtype(x.dtype, jnp.inexact)):
        # A short cycle of signs, so that large outputs need no large constant.
        signs = jnp.resize(generator.choice(np.array([-1, 1], "f"), min(x.size, 4099)), x.shape)
        total += jnp.sum(x.real * signs) * math.sqrt(x.shape[-1] if x.ndim else 1) / x.size
    return total


def _entropies(scores: Array, attention: Attention) -> Array:
    scores = jnp.moveaxis(as_real(jax.lax.stop_gradient(scores)), attention.axis, -1)
    scores -= scores.max(-1, keepdims=True)
    allowed = scores > 0.9 * _MASKED
    scores = jnp.where(allowed, scores, _MASKED)
    shares = jnp.exp(scores)
    total = shares.sum(-1)
    entropy = jnp.log(total) - (shares * scores).sum(-1) / total
    return jnp.stack([entropy.mean(), jnp.log(jnp.maximum(allowed.sum(-1), 1)).mean()])
