"""One run's training step and evaluation, as pure functions. They know nothing of the grid."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import optax
from flax.training.dynamic_scale import DynamicScale
from jax import Array, lax, numpy as jnp

from jinit.sweeps.data import Split
from jinit.sweeps.models import Model
from jinit.sweeps.objectives import Measure

Optimizer = Callable[[Any], optax.GradientTransformation]


class State(NamedTuple):
    leaves: list[Array]
    optimizer: Any
    loss_scale: DynamicScale | None
    seed: Array
    rate: Array
    """An index into the learning rates."""
    step: Array
    last_loss: Array
    totals: Array
    """Since the last evaluation: the sum of the losses, and of their changes from step to step."""


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    model: Model
    optimizer: Optimizer
    learning_rates: Sequence[float]
    measures: Mapping[str, Measure]
    augment: Callable[..., Any] | None = None
    compute_dtype: Any = None

    def start(self, leaves: list[Array], seed: Any, rate: Any) -> State:
        params = self.model.trainable_tree(leaves)
        optimizer = self._at_rate(rate, lambda transformation: transformation.init(params))
        zero, count = jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32)
        # Gradients underflow in float16 unless the loss is scaled up first.
        scaled = self.compute_dtype is not None and jnp.dtype(self.compute_dtype) == jnp.float16
        scale = DynamicScale(fin_steps=count, scale=zero + 2**12) if scaled else None  # type: ignore[arg-type]
        return State(leaves, optimizer, scale, seed, rate, count, zero, jnp.zeros(2, jnp.float32))

    def step(self, state: State, indices: Array, train: Split) -> State:
        batch = train.take(indices)
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(state.seed), 1), state.step)
        model_key, augment_key = jax.random.split(key)
        if self.augment:
            inputs = self.augment(augment_key, *batch.inputs)
            batch = Split(inputs if isinstance(inputs, tuple) else (inputs,), batch.targets)

        def objective(params: Any) -> tuple[Array, list[Array]]:
            leaves = self.model.merge(params, state.leaves)
            outputs, leaves = self._forward(leaves, model_key, batch.inputs, training=True)
            return jnp.mean(self.measures["loss"](outputs, batch.targets)), leaves

        params, scale = self.model.trainable_tree(state.leaves), state.loss_scale
        if scale is None:
            (loss, leaves), grads = jax.value_and_grad(objective, has_aux=True)(params)
        else:
            scale, finite, (loss, leaves), grads = scale.value_and_grad(objective, 0, True)(params)
        updates, optimizer = self.update(state, params, grads, loss, lambda p: objective(p)[0])
        new = self.model.merge(optax.apply_updates(params, updates), leaves), optimizer
        old = state.leaves, state.optimizer
        new = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), new, old)
        if scale is not None:
            new = optax.tree.where(finite, new, old)
        loss = loss.astype(jnp.float32)
        change = jnp.where(state.step > 0, jnp.abs(loss - state.last_loss), 0)
        totals = state.totals + jnp.stack([loss, change])
        return State(new[0], new[1], scale, state.seed, state.rate, state.step + 1, loss, totals)

    def update(self, state: State, params: Any, grads: Any, loss: Any, loss_at: Any) -> Any:
        """The optimizer's updates and new state. Line searches and plateaus get their extras."""
        grads = jax.tree.map(jnp.conj, grads)
        extras = {"value": loss, "grad": grads, "value_fn": loss_at}
        return self._at_rate(
            state.rate, lambda t: t.update(grads, state.optimizer, params, **extras)
        )

    def evaluate(self, state: State, test: Split, first: Array, size: int) -> Array:
        """The sum of each measure over `size` examples from `first`, or as many as are left."""
        indices = first + jnp.arange(size)
        batch = test.take(indices % test.size)
        outputs, _ = self._forward(state.leaves, jax.random.key(0), batch.inputs, training=False)

        def of_example(*example: Any) -> Array:
            alone = jax.tree.map(lambda x: x[None], example)
            return jnp.stack([jnp.mean(f(*alone), dtype=float) for f in self.measures.values()])

        values = jax.vmap(of_example)(outputs, batch.targets)
        return jnp.where((indices < test.size)[:, None], values, 0).sum(0)

    def _forward(
        self, leaves: list[Array], key: Array, inputs: Any, training: bool
    ) -> tuple[Any, list[Array]]:
        if self.compute_dtype is None:
            return self.model.apply(leaves, key, inputs, training)
        params, inputs = _cast((self.model.trainable_tree(leaves), inputs), self.compute_dtype)
        outputs, leaves = self.model.apply(self.model.merge(params, leaves), key, inputs, training)
        return _cast(outputs, jnp.float32), leaves

    def _at_rate(self, index: Array, use: Callable[[Any], Any]) -> Any:
        def at(rate: Any) -> Any:
            return use(optax.with_extra_args_support(self.optimizer(rate)))

        try:
            return at(jnp.asarray(self.learning_rates, jnp.float32)[index])
        except jax.errors.ConcretizationTypeError:  # Some optax schedules branch on their peak.
            return lax.switch(index, [lambda rate=rate: at(rate) for rate in self.learning_rates])


def repeat(
    step: Callable[..., State], state: State, indices: Array, data: Split, count: Any
) -> State:
    """The first `count` steps. It is traced, so stretches of any length share one program."""
    return lax.fori_loop(0, count, lambda i, state: step(state, indices[i], data), state)


def _cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )
