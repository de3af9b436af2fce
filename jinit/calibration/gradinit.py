"""Learn one scale for each tensor, so that the optimizer's first step does the most good."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.calibration.first_step import FirstStep
from jinit.common.arguments import as_count, as_scale, check_choice
from jinit.common.tables import Tabular, table
from jinit.graph.convolutions import compile_for_backend
from jinit.structure.network import Network, check_network

# Below this share of gamma, a step does so little that the loss would steer the scales by chance.
_STALLED = 0.1


@dataclasses.dataclass(frozen=True, repr=False)
class GradInitInfo(Tabular):
    """What `gradinit` did.

    >>> net = jinit.trace(lambda w, x: x @ w, x := jnp.eye(2), params=jnp.eye(2))
    >>> _, info = jinit.gradinit(net, jnp.eye(2), x, targets=jnp.arange(2), steps=5)
    >>> len(info.gradient_norms)
    5
    """

    factors: dict[str, np.ndarray]
    """By weight or bias. A stack has one for each slice."""
    losses: np.ndarray
    """At each iteration, before the simulated step."""
    gradient_norms: np.ndarray

    def sections(self) -> Iterator[Any]:
        yield table(("tensor", "factor"), ((k, f"{x.mean():.4g}") for k, x in self.factors.items()))
        for name, x in (("loss", self.losses), ("gradient's norm", self.gradient_norms)):
            yield f"The {name} went from {x[0]:.3g} to {x[-1]:.3g}."


def gradinit(
    net: Network,
    params: Any,
    *inputs: Any,
    targets: Any,
    loss: Callable[[Any, Any], Array] | None = None,
    optimizer: Literal["sgd", "adam"] = "sgd",
    learning_rate: float | None = None,
    gamma: float | None = None,
    steps: int = 200,
    batch_size: int = 128,
    scale_rate: float = 0.03,
    min_scale: float = 0.01,
    seed: int = 0,
    **kwargs: Any,
) -> tuple[Any, GradInitInfo]:
    """Scale each weight and bias for the optimizer that will train them (Zhu et al. 2021).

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

    >>> net = jinit.trace(lambda w, x: x @ w, x := jnp.eye(2), params=jnp.eye(2))
    >>> params, _ = jinit.gradinit(net, jnp.eye(2), x, targets=jnp.arange(2), steps=5)
    >>> bool(params[0, 0] > 1)
    True
    """
    import optax

    check_choice("optimizer", optimizer, ("sgd", "adam"))
    is_sgd, steps = optimizer == "sgd", as_count("steps", steps)
    rate = as_scale("learning_rate", learning_rate or (0.1 if is_sgd else 1e-3))
    gamma = as_scale("gamma", gamma or (0.1 / rate) ** (0.5 if is_sgd else 1))
    floor = math.log(as_scale("min_scale", min_scale) or 1e-30)
    batches = _batches((inputs, targets), as_count("batch_size", batch_size), seed)
    bound = check_network(net).bind(params, next(batches)[0][0], kwargs)
    loss = loss or optax.softmax_cross_entropy_with_integer_labels
    first = FirstStep(bound, loss, is_sgd, rate, gamma)
    of_norms = jax.grad(lambda logs, pull, *rest: pull @ first.log_norms(logs, *rest)[0])
    functions = first.log_norms, of_norms, jax.grad(first.loss_after)
    observe, norm_slope, loss_slope = (compile_for_backend(f, bound.net.program) for f in functions)
    adam = optax.adam(optax.cosine_decay_schedule(as_scale("scale_rate", scale_rate), steps))

    @jax.jit
    def update(logs: Array, state: Any, slope: Array) -> tuple[Array, Any]:
        # Only the direction counts: a bad start's slopes can be 1e-20 or 1e+20.
        change, state = adam.update(slope / jnp.maximum(jnp.abs(slope).max(), 1e-37), state)
        return jnp.maximum(logs + change, floor), state

    logs, leaves = jnp.zeros(first.edges[-1]), list(map(jnp.asarray, bound.leaves))
    state, history = adam.init(logs), []
    for step, (now, later) in zip(range(steps), batches, strict=False):
        log_norms, (value, grads) = observe(logs, leaves, now)
        norm, kernels_norm = np.exp(log_norms := np.asarray(log_norms), dtype=float)
        if norm > gamma:
            slope = norm_slope(logs, np.array([1, 0], "f"), leaves, now)
        elif kernels_norm < _STALLED * gamma:
            slope = norm_slope(logs, np.array([0, -1], "f"), leaves, now)
        else:
            slope = loss_slope(logs, leaves, later, grads, log_norms[0])
        if not np.isfinite([value, *np.asarray(slope)]).all():
            raise ValueError(
                f"gradinit met a loss or gradient that is not finite at iteration {step}. Look for "
                "NaN in the data, or tame the start first with jinit.lsuv."
            )
        logs, state = update(logs, state, slope)
        history.append((float(value), norm))
    factors = map(np.squeeze, np.split(np.exp(np.asarray(logs)), first.edges[:-1]))
    info = GradInitInfo(dict(zip(first.parts, factors, strict=True)), *np.transpose(history))
    return bound.as_params(jax.jit(first.scaled)(logs, leaves)), info


def _batches(data: Any, size: int, seed: int) -> Iterator[tuple[Any, Any]]:
    """Pairs of batches that overlap by half."""
    data, generator = jax.tree.map(np.asarray, data), np.random.default_rng(seed)
    if len(lengths := {x.shape[:1] for x in jax.tree.leaves(data)}) != 1 or min(lengths) < (1,):
        raise ValueError(f"The inputs and targets need one length above zero, but have {lengths}.")
    size = min(size, examples := min(lengths)[0])
    while True:
        drawn = generator.choice(examples, min(examples, size + size // 2), replace=False)
        now, later = (operator.itemgetter(part) for part in (drawn[:size], drawn[-size:]))
        yield jax.tree.map(now, data), jax.tree.map(later, data)
