"""Learn one scale for each tensor, so that the optimizer's first step does the most good."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.calibration.regions import rescale
from jinit.initializers.arguments import as_count, as_scale, check_choice
from jinit.network.convolutions import compile_for_backend
from jinit.network.network import Network, check_network
from jinit.network.replay import evaluate
from jinit.tables import Tabular, table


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

    While the gradient's norm exceeds `gamma`, the scales learn to reduce it. Otherwise they learn to
    reduce the loss after one simulated step, on a batch that is half new.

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
    data = jax.tree.map(np.asarray, (inputs, targets))
    if len(lengths := {x.shape[:1] for x in jax.tree.leaves(data)}) != 1 or min(lengths) < (1,):
        raise ValueError(f"The inputs and targets need one length above zero, but have {lengths}.")
    size = min(as_count("batch_size", batch_size), examples := min(lengths)[0])
    first = jax.tree.map(lambda x: x[:size], data[0])
    bound = check_network(net).bind(params, first, kwargs)
    net, measure = bound.net, loss or optax.softmax_cross_entropy_with_integer_labels
    parts = {
        part.region: (name if layer.block is None else f"{name}[{layer.block}]", part)
        for layer in net.layers
        for name, part in ((layer.path, layer.kernel_part), (layer.bias, layer.bias_part))
        if part
    }.values()
    edges = np.cumsum([0, *(part.view.shape[0] for _, part in parts)])

    def scaled(logs: Array, leaves: list[Array]) -> list[Array]:
        factors = jnp.split(jnp.exp(logs), edges[1:-1].tolist())
        return rescale(leaves, zip((part for _, part in parts), factors, strict=True))

    def loss_at(leaves: list[Array], batch: Any) -> Array:
        arrays = jax.tree.leaves(batch[0])  # The keywords' arrays follow them.
        outputs = evaluate(net.program, [*leaves, *arrays, *bound.inputs[len(arrays) :]])
        return jnp.mean(measure(jax.tree.unflatten(net.output_tree, outputs), batch[1]))

    def gradient(logs: Array, leaves: list[Array], batch: Any) -> tuple[Array, Any]:
        leaves = scaled(logs, leaves)
        value, grads = jax.value_and_grad(
            lambda w: loss_at([w.get(i, x) for i, x in enumerate(leaves)], batch)
        )({i: leaves[i] for i in net.analysis.trainable})
        return _log_norm(list(grads.values()), is_sgd), (value, grads)

    def after_step(
        logs: Array, leaves: list[Array], grads: Any, log_norm: Array, batch: Any
    ) -> Array:
        leaves = scaled(logs, leaves)
        for i, g in grads.items():
            move = gamma * g * jnp.exp(-log_norm) if is_sgd else jnp.sign(g)
            leaves[i] -= (rate * move).astype(g.dtype)
        return loss_at(leaves, batch)

    adam = optax.adam(optax.cosine_decay_schedule(as_scale("scale_rate", scale_rate), steps))

    @jax.jit
    def update(logs: Array, state: Any, slope: Array) -> tuple[Array, Any]:
        # Only the direction counts: a bad start's slopes can be 1e-20 or 1e+20.
        change, state = adam.update(slope / jnp.maximum(jnp.abs(slope).max(), 1e-37), state)
        return jnp.maximum(logs + change, floor), state

    functions = gradient, jax.grad(gradient, has_aux=True), jax.grad(after_step)
    observe, norm_slope, loss_slope = (compile_for_backend(f, net.program) for f in functions)
    logs, leaves = jnp.zeros(edges[-1]), list(map(jnp.asarray, bound.leaves))
    state, history, generator = adam.init(logs), [], np.random.default_rng(seed)
    for step in range(steps):
        drawn = np.resize(
            generator.choice(examples, min(examples, size + size // 2), False), 2 * size
        )
        now, later = (
            jax.tree.map(lambda x, i=i: x[i], data)
            for i in (drawn[:size], drawn[size // 2 :][:size])
        )
        log_norm, (value, grads) = observe(logs, leaves, now)
        if np.exp(log_norm := np.float32(log_norm), dtype=float) > gamma:
            slope = norm_slope(logs, leaves, now)[0]
        else:
            slope = loss_slope(logs, leaves, grads, log_norm, later)
        if not np.isfinite([value, *np.asarray(slope)]).all():
            raise ValueError(
                f"gradinit met a loss or gradient that is not finite at iteration {step}. Look for "
                "NaN in the data, or tame the start first with jinit.lsuv."
            )
        logs, state = update(logs, state, slope)
        history.append((float(value), math.exp(log_norm)))
    factors = np.split(np.exp(np.asarray(logs)), edges[1:-1])
    named = {name: x.squeeze() for (name, _), x in zip(parts, factors, strict=True)}
    return bound.as_params(jax.jit(scaled)(logs, leaves)), GradInitInfo(
        named, *np.transpose(history)
    )


def _log_norm(arrays: list[Array], euclidean: bool) -> Array:
    """Scaled by the largest entry, so that squares neither overflow nor underflow."""
    flat = jnp.concatenate([x.ravel().astype(jnp.result_type(float, x)) for x in arrays])
    largest = jnp.maximum(jax.lax.stop_gradient(jnp.abs(flat).max()), 1e-37)
    return jnp.log(largest) + jnp.log(
        jnp.maximum(jnp.linalg.norm(flat / largest, 1 + euclidean), 1)
    )
