"""Try a few steps at many learning rates."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.common.arguments import as_count, as_scale
from jinit.common.rounding import significant
from jinit.common.tables import Section, Tabular, table
from jinit.common.types import Argument, Function, PyTree, Scale
from jinit.diagnosis.finding import RESTART
from jinit.diagnosis.loss_scale import check_loss, room_to_fall
from jinit.frameworks.trainable import Trainable
from jinit.frameworks.trees import Flat
from jinit.graph.convolutions import compile_for_backend
from jinit.graph.losses import hoist_loss
from jinit.graph.replay import evaluate
from jinit.structure.network import Bound, Network, check_network

if TYPE_CHECKING:
    from optax import GradientTransformation

_LOWEST_RATE = 1e-4
_HIGHEST_RATE = 3.0
# In units of the first loss's room to fall.
_PROGRESS = 0.02
_SETBACK = 0.5
_EXPLOSION = 4.0

Verdict: TypeAlias = Literal["stalled", "learning", "exploding"]


class _Data(NamedTuple):
    """What stays the same from step to step."""

    leaves: list[Array]
    inputs: list[Array]
    captured: list[Array]


class Trial(NamedTuple):
    rate: float
    losses: tuple[float, ...]
    """Before the first step, and after each."""
    verdict: Verdict


@dataclasses.dataclass(frozen=True, repr=False)
class RateProbe(Tabular):
    """What each learning rate did, and what to do about it.

    >>> x = jnp.eye(2)
    >>> net = jinit.trace(lambda w, x: x @ w, x, params=jnp.eye(2))
    >>> probe = jinit.probe_rates(net, jnp.eye(2), x, loss=jnp.square, rates=[1e-4, 0.1, 9.0])
    >>> [trial.verdict for trial in probe.trials]
    ['stalled', 'learning', 'exploding']
    """

    trials: tuple[Trial, ...]
    rate: float | None
    """The recommended rate, or None if the start must change first."""
    advice: str

    def sections(self) -> Iterator[Section]:
        rows = (
            (f"{rate:.2g}", f"{losses[0]:.4g}", f"{losses[-1]:.4g}", verdict)
            for rate, losses, verdict in self.trials
        )
        yield table(("rate", "first loss", "last loss", "verdict"), rows)
        yield self.advice


def probe_rates(
    net: Network,
    params: PyTree,
    *inputs: PyTree,
    loss: Function,
    optimizer: Callable[[Scale], "GradientTransformation"] | None = None,
    rates: Sequence[float] | None = None,
    steps: int = 20,
    **kwargs: Argument,
) -> RateProbe:
    """Take a few steps on one batch at each rate, and recommend a rate or a change of scale.

    Args:
        net: From `jinit.trace`.
        params: The start.
        *inputs: A batch of real data.
        loss: `outputs -> losses`.
        optimizer: A function from a rate to an optax optimizer. The default is `optax.sgd`. It
            sees the model's own tree of parameters, so masks work.
        rates: The default is 1e-4, and half-decades through `0.1 / √fan_in` up to about 3.
        steps: At each rate.
        **kwargs: Passed on to the model.

    >>> x = jnp.eye(2)
    >>> net = jinit.trace(lambda w, x: x @ w, x, params=jnp.eye(2))
    >>> jinit.probe_rates(net, jnp.eye(2), x, loss=jnp.square, rates=[0.01, 0.1]).rate
    0.1
    """
    import optax

    bound = check_network(net).bind(params, inputs, kwargs)
    net = bound.net
    make = optimizer or optax.sgd
    steps = as_count("steps", steps)
    batch = Flat.of(inputs).arrays
    if batch and batch[0].size == 0:
        raise ValueError("The batch is empty. Pass one or more real examples.")
    hoisted, captured = hoist_loss(loss, net.output_tree, net.program.outputs)
    if rates is None:
        rates = _usual_rates(net)
    rates = sorted(as_scale("A rate", rate) for rate in rates)
    if not rates:
        raise ValueError("rates is empty. Leave it out to try the usual ones.")
    data = jax.tree.map(jnp.asarray, _Data(bound.leaves, bound.inputs, captured))
    trainable = _in_optimizers_tree(net, make(rates[0]))

    def step(
        weights: PyTree, state: PyTree, rate: Array, data: _Data
    ) -> tuple[Array, PyTree, PyTree, PyTree]:
        def objective(weights: PyTree) -> tuple[Array, list[Array]]:
            outputs = evaluate(net.program, trainable.merge(weights, data.leaves) + data.inputs)
            return hoisted(data.captured, outputs), outputs

        (value, outputs), gradients = jax.value_and_grad(objective, has_aux=True)(weights)
        updates, state = make(rate).update(jax.tree.map(jnp.conj, gradients), state, weights)
        return value, outputs, optax.apply_updates(weights, updates), state

    compiled = compile_for_backend(step, net.program)
    start = trainable.tree(data.leaves)

    def train(rate: float) -> tuple[float, ...]:
        weights, state, losses = start, make(rate).init(start), []
        for _ in range(steps + 1):
            value, _, weights, state = compiled(weights, state, np.float32(rate), data)
            losses.append(float(value))
            if not math.isfinite(losses[-1]):
                break
        return tuple(losses)

    curves = [train(rate) for rate in rates]
    _, outputs, *_ = compiled(start, make(rates[0]).init(start), np.float32(rates[0]), data)
    room = room_to_fall(hoisted, captured, outputs)
    # Before the weights' scale is blamed, rule out the other causes.
    around_gentlest_step = curves[0][:2]
    if not np.isfinite(around_gentlest_step).all():
        _check_finite(bound)
    if room == 0:
        check_loss(hoisted, captured, outputs)

    trials = [
        Trial(rate=rate, losses=losses, verdict=_verdict(losses, room))
        for rate, losses in zip(rates, curves, strict=True)
    ]
    rate, advice = _recommend(trials)
    return RateProbe(trials=tuple(trials), rate=rate, advice=advice)


def _in_optimizers_tree(net: Network, optimizer: "GradientTransformation") -> Trainable:
    """The trained part of the parameters, unless the optimizer's masks are for the whole tree."""
    part = Trainable(net.adapter, net.template)
    try:
        jax.eval_shape(optimizer.init, part.tree(net.template.arrays))
    except (ValueError, KeyError):
        whole = dataclasses.replace(net.adapter, trained_part=lambda tree: tree)
        return Trainable(whole, net.template)
    return part


def _check_finite(bound: Bound) -> None:
    def check(name: str, array: Array, is_bad: Callable[[Array], Array]) -> None:
        if jnp.issubdtype(array.dtype, jnp.inexact) and is_bad(array).any():
            raise ValueError(f"{name} holds NaN or infinity, so no rate can learn. Replace those.")

    def is_not_finite(array: Array) -> Array:
        return ~jnp.isfinite(array)

    for position, array in enumerate(bound.inputs):
        # A later input may be a mask, in which an infinity is harmless.
        check("The batch", array, is_not_finite if position == 0 else jnp.isnan)
    for path, leaf in zip(bound.net.template.paths, bound.leaves, strict=True):
        check(path, leaf, is_not_finite)


def _usual_rates(net: Network) -> list[float]:
    fan_in = statistics.median([layer.fan_in for layer in net.layers if layer.is_kernel] or [1])
    centre = 0.1 / fan_in**0.5
    ladder = [significant(centre * 10 ** (step / 2), digits=2) for step in range(-8, 12)]
    return [_LOWEST_RATE, *(rate for rate in ladder if 1.5 * _LOWEST_RATE < rate <= _HIGHEST_RATE)]


def _verdict(losses: Sequence[float], room: float) -> Verdict:
    first = losses[0]
    if not np.isfinite(losses).all() or max(losses) > first + _EXPLOSION * room:
        return "exploding"
    if losses[-1] < first - _PROGRESS * room:
        return "learning"
    return "exploding" if max(losses) > first + _SETBACK * room else "stalled"


def _recommend(trials: Sequence[Trial]) -> tuple[float | None, str]:
    verdicts = [trial.verdict for trial in trials]
    edge = verdicts.index("exploding") if "exploding" in verdicts else len(trials)
    learning = [trial for trial in trials[:edge] if trial.verdict == "learning"]
    if len(learning) > 1 and edge < len(trials) and learning[-1] is trials[edge - 1]:
        learning.pop()  # The rate next to an explosion seldom survives new batches.
    if learning:
        rate = min(learning, key=lambda trial: trial.losses[-1]).rate
        return rate, f"Use a learning rate of about {rate:.2g}."
    cause = "large: even the lowest rate explodes" if edge == 0 else "small: no rate learns"
    return None, f"The weights' scale is too {cause}. Change it:\n  {RESTART}"
