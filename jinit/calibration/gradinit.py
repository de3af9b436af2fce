"""Learn one scale for each tensor, so that the optimizer's first step does the most good.

From Zhu et al. 2021, arxiv.org/abs/2102.08098.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.calibration.first_step import Batch, FirstStep
from jinit.common.arguments import as_count, as_scale, check_choice
from jinit.common.tables import Section, Tabular, table
from jinit.common.types import Argument, PyTree
from jinit.graph.convolutions import compile_for_backend
from jinit.structure.network import Network, check_network

# Below this share of gamma, a step does so little that the loss would steer the scales by chance.
_STALLED = 0.1
# Weights for the logarithms of the whole gradient's norm and of the kernels'.
_SHRINK_ALL = np.array([1, 0], np.float32)
_GROW_KERNELS = np.array([0, -1], np.float32)


@dataclasses.dataclass(frozen=True, repr=False)
class GradInitInfo(Tabular):
    """What `gradinit` did.

    >>> x = jnp.eye(2)
    >>> net = jinit.trace(lambda w, x: x @ w, x, params=jnp.eye(2))
    >>> _, info = jinit.gradinit(net, jnp.eye(2), x, targets=jnp.arange(2), steps=5)
    >>> len(info.gradient_norms)
    5
    """

    factors: dict[str, np.ndarray]
    """By weight or bias. A stack has one for each slice."""
    losses: np.ndarray
    """At each iteration, before the simulated step."""
    gradient_norms: np.ndarray

    def sections(self) -> Iterator[Section]:
        rows = [(name, f"{factor.mean():.4g}") for name, factor in self.factors.items()]
        yield table(("tensor", "factor"), rows)
        for name, curve in (("loss", self.losses), ("gradient's norm", self.gradient_norms)):
            yield f"The {name} went from {curve[0]:.3g} to {curve[-1]:.3g}."


def gradinit(
    net: Network,
    params: PyTree,
    *inputs: PyTree,
    targets: PyTree,
    loss: Callable[[PyTree, PyTree], Array] | None = None,
    optimizer: Literal["sgd", "adam"] = "sgd",
    learning_rate: float | None = None,
    gamma: float | None = None,
    steps: int = 200,
    batch_size: int = 128,
    scale_rate: float = 0.03,
    min_scale: float = 0.01,
    seed: int = 0,
    **kwargs: Argument,
) -> tuple[PyTree, GradInitInfo]:
    """Scale each weight and bias for the optimizer that will train them.

    While the gradient's norm exceeds `gamma`, the scales learn to reduce it. Otherwise they learn
    to reduce the loss after one simulated step, on a batch that is half new. Beyond the paper, a
    kernels' gradient below a tenth of `gamma` is first made to grow.

    Args:
        net: From `jinit.trace`.
        params: The start to scale.
        *inputs: Training data, from which batches are drawn along the first axis.
        targets: Their labels.
        loss: `(outputs, targets) -> losses`. The default is cross-entropy with integer labels.
        optimizer: `"sgd"` takes the L2 norm and a normalized step; `"adam"` L1 and a sign step.
        learning_rate: The one that training will use. The default is 0.1, or 0.001 for Adam.
        gamma: The bound on the norm. By default, a step at the bound changes the loss by 0.1.
        steps: Iterations.
        batch_size: Examples in each.
        scale_rate: Adam's first rate for the logarithms of the scales. It falls to zero.
        min_scale: No scale goes below this.
        seed: For the order of the examples.
        **kwargs: Passed on to the model.

    >>> x = jnp.eye(2)
    >>> net = jinit.trace(lambda w, x: x @ w, x, params=jnp.eye(2))
    >>> params, _ = jinit.gradinit(net, jnp.eye(2), x, targets=jnp.arange(2), steps=5)
    >>> bool(params[0, 0] > 1)
    True
    """
    import optax

    check_choice("optimizer", optimizer, ("sgd", "adam"))
    is_sgd = optimizer == "sgd"
    steps = as_count("steps", steps)
    rate = as_scale("learning_rate", learning_rate or (0.1 if is_sgd else 1e-3))
    gamma = as_scale("gamma", gamma or (0.1 / rate) ** (0.5 if is_sgd else 1))
    floor = math.log(as_scale("min_scale", min_scale) or 1e-30)
    batches = _batches(Batch(inputs, targets), as_count("batch_size", batch_size), seed)
    example, _ = next(batches)
    first = FirstStep(
        bound=check_network(net).bind(params, example.inputs, kwargs),
        loss=loss or optax.softmax_cross_entropy_with_integer_labels,
        is_sgd=is_sgd,
        rate=rate,
        gamma=gamma,
    )
    if not first.tensors:
        raise ValueError("There is no weight whose scale can be set. print(net) says why.")
    observe = _slope_finder(first)
    adam = optax.adam(optax.cosine_decay_schedule(as_scale("scale_rate", scale_rate), steps))

    @jax.jit
    def update(logs: Array, state: PyTree, slope: Array) -> tuple[Array, PyTree]:
        # Only the direction counts: a bad start's slopes can be 1e-20 or 1e+20.
        change, state = adam.update(slope / jnp.maximum(jnp.abs(slope).max(), 1e-37), state)
        return jnp.maximum(logs + change, floor), state

    leaves = [jnp.asarray(leaf) for leaf in first.bound.leaves]
    logs = jnp.zeros(first.ends[-1])
    state = adam.init(logs)
    losses, norms = [], []
    for step in range(steps):
        seen = observe(logs, leaves, *next(batches))
        if not (math.isfinite(seen.loss) and np.isfinite(seen.slope).all()):
            raise ValueError(
                f"gradinit met a loss or gradient that is not finite at iteration {step}. Look for "
                "NaN in the data, or tame the start first with jinit.lsuv."
            )
        logs, state = update(logs, state, seen.slope)
        losses.append(seen.loss)
        norms.append(seen.gradient_norm)

    factors = np.split(np.exp(np.asarray(logs)), first.ends[:-1])
    info = GradInitInfo(
        factors=dict(zip(first.tensors, map(np.squeeze, factors), strict=True)),
        losses=np.array(losses),
        gradient_norms=np.array(norms),
    )
    return first.bound.as_params(jax.jit(first.scaled)(logs, leaves)), info


class _Iteration(NamedTuple):
    loss: float
    gradient_norm: float
    slope: Array
    """Of whatever the scales should reduce now, with respect to their logarithms."""


def _slope_finder(first: FirstStep) -> Callable[[Array, list[Array], Batch, Batch], _Iteration]:
    def weighted_log_norms(logs: Array, weights: Array, leaves: list[Array], batch: Batch) -> Array:
        log_norms, _ = first.log_norms(logs, leaves, batch)
        return weights @ log_norms

    program = first.bound.net.program
    measure = compile_for_backend(first.log_norms, program)
    norm_slope = compile_for_backend(jax.grad(weighted_log_norms), program)
    loss_slope = compile_for_backend(jax.grad(first.loss_after), program)

    def observe(logs: Array, leaves: list[Array], now: Batch, later: Batch) -> _Iteration:
        log_norms, (loss, gradients) = measure(logs, leaves, now)
        log_norms = np.asarray(log_norms)
        norm, kernels_norm = np.exp(log_norms, dtype=float)
        if norm > first.gamma:
            slope = norm_slope(logs, _SHRINK_ALL, leaves, now)
        elif kernels_norm < _STALLED * first.gamma:
            slope = norm_slope(logs, _GROW_KERNELS, leaves, now)
        else:
            slope = loss_slope(logs, leaves, later, gradients, log_norms[0])
        return _Iteration(loss=float(loss), gradient_norm=norm, slope=slope)

    return observe


def _batches(data: Batch, size: int, seed: int) -> Iterator[tuple[Batch, Batch]]:
    """Pairs of batches that overlap by half."""
    data = jax.tree.map(np.asarray, data)
    lengths = {array.shape[:1] for array in jax.tree.leaves(data)}
    has_no_examples = () in lengths or (0,) in lengths
    if len(lengths) != 1 or has_no_examples:
        raise ValueError(f"The inputs and targets need one length above zero, but have {lengths}.")
    examples = len(jax.tree.leaves(data)[0])
    size = min(size, examples)
    generator = np.random.default_rng(seed)
    while True:
        drawn = generator.choice(examples, min(examples, size + size // 2), replace=False)
        now = jax.tree.map(operator.itemgetter(drawn[:size]), data)
        later = jax.tree.map(operator.itemgetter(drawn[-size:]), data)
        yield now, later
