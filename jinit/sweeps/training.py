"""One run's training step and evaluation, as pure functions. They know nothing of the grid."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import optax
from flax.training.dynamic_scale import DynamicScale
from jax import Array, lax, numpy as jnp
from jax.typing import DTypeLike

from jinit.common.types import Function, Leaf, PyTree, Scale
from jinit.sweeps.data import Split
from jinit.sweeps.models import FlatModel
from jinit.sweeps.objectives import Measure
from jinit.sweeps.optimizers import CONVENTIONS, evaluation_params, extra_arguments

Optimizer = Callable[[Scale], optax.GradientTransformation]


class State(NamedTuple):
    leaves: list[Array]
    optimizer: PyTree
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
    model: FlatModel
    optimizer: Optimizer
    learning_rates: Sequence[float]
    measures: Mapping[str, Measure]
    augment: Function | None = None
    compute_dtype: DTypeLike | None = None
    extras: tuple[str, ...] = CONVENTIONS[0]
    """The keywords for the optimizer's `update`."""

    def with_fitting_extras(self) -> "Trainer":
        """A trainer that gives the optimizer what it asks for, or an error if none can."""
        errors = []
        for extras in CONVENTIONS:
            trainer = dataclasses.replace(self, extras=extras)
            try:
                jax.eval_shape(trainer.trial_update, self.model.shapes)
            except Exception as error:
                errors.append(error)
            else:
                return trainer
        raise ValueError(
            f"sweep cannot use this optimizer, which fails with {errors[0]!r}. It must take the "
            "model's own tree of parameters: a mask must fit that tree, and an optimizer that "
            "wraps the parameters, as optax.lookahead does, needs a training loop of your own."
        ) from errors[0]

    def start(self, leaves: list[Array], seed: Array, rate: Array) -> State:
        params = self.model.trainable.tree(leaves)
        optimizer = self._at_rate(rate, lambda transformation: transformation.init(params))
        zero, count = jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32)
        # Gradients underflow in float16 unless the loss is scaled up first.
        scaled = self.compute_dtype is not None and jnp.dtype(self.compute_dtype) == jnp.float16
        scale = DynamicScale(fin_steps=count, scale=zero + 2**12) if scaled else None  # type: ignore[arg-type]
        return State(
            leaves=leaves,
            optimizer=optimizer,
            loss_scale=scale,
            seed=seed,
            rate=rate,
            step=count,
            last_loss=zero,
            totals=jnp.zeros(2, jnp.float32),
        )

    def step(self, state: State, indices: Array, train: Split) -> State:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(state.seed), 1), state.step)
        model_key, augment_key = jax.random.split(key)
        batch = self.augmented(augment_key, train.take(indices))

        def objective(params: PyTree) -> tuple[Array, list[Array]]:
            leaves = self.model.trainable.merge(params, state.leaves)
            outputs, leaves = self.forward(leaves, model_key, batch.inputs, training=True)
            return jnp.mean(self.measures["loss"](outputs, batch.targets)), leaves

        params, scale = self.model.trainable.tree(state.leaves), state.loss_scale
        if scale is None:
            (loss, leaves), grads = jax.value_and_grad(objective, has_aux=True)(params)
        else:
            scale, finite, (loss, leaves), grads = scale.value_and_grad(objective, 0, True)(params)
        updates, optimizer = self._update(state, grads, loss, lambda p: objective(p)[0])
        new = self.model.trainable.merge(optax.apply_updates(params, updates), leaves), optimizer
        old = state.leaves, state.optimizer
        new = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), new, old)
        if scale is not None:
            new = optax.tree.where(finite, new, old)
        loss = loss.astype(jnp.float32)
        change = jnp.where(state.step > 0, jnp.abs(loss - state.last_loss), 0)
        totals = state.totals + jnp.stack([loss, change])
        leaves, optimizer = new
        return state._replace(
            leaves=leaves,
            optimizer=optimizer,
            loss_scale=scale,
            step=state.step + 1,
            last_loss=loss,
            totals=totals,
        )

    def augmented(self, key: Array, batch: Split) -> Split:
        if self.augment is None:
            return batch
        inputs = self.augment(key, *batch.inputs)
        return Split(inputs if isinstance(inputs, tuple) else (inputs,), batch.targets)

    def evaluate(self, state: State, test: Split, first: Array, size: int) -> Array:
        """Each measure of the `size` test examples from `first`, as one batch."""
        batch = test.take(first + jnp.arange(size))
        params = evaluation_params(state.optimizer, self.model.trainable.tree(state.leaves))
        leaves = self.model.trainable.merge(params, state.leaves)
        outputs, _ = self.forward(leaves, jax.random.key(0), batch.inputs, training=False)
        return self.measure(outputs, batch.targets)

    def measure(self, outputs: PyTree, targets: PyTree) -> Array:
        values = [jnp.mean(f(outputs, targets), dtype=float) for f in self.measures.values()]
        return jnp.stack(values)

    def trial_update(self, leaves: list[Array]) -> PyTree:
        """All that the optimizer does, with a stand-in for the model and the loss."""

        def loss_at(params: PyTree) -> Array:
            return optax.tree.norm(params, squared=True).astype(jnp.float32)

        state = self.start(leaves, jnp.int32(0), jnp.int32(0))
        params = self.model.trainable.tree(leaves)
        grads = jax.tree.map(jnp.sin, params)
        updates, optimizer = self._update(state, grads, jnp.float32(0), loss_at)
        params = evaluation_params(optimizer, optax.apply_updates(params, updates))
        return params, optimizer

    def forward(
        self, leaves: list[Array], key: Array, inputs: PyTree, training: bool
    ) -> tuple[PyTree, list[Array]]:
        if self.compute_dtype is None:
            return self.model.apply(leaves, key, inputs, training)
        params, inputs = _cast((self.model.trainable.tree(leaves), inputs), self.compute_dtype)
        outputs, leaves = self.model.apply(
            self.model.trainable.merge(params, leaves), key, inputs, training
        )
        return _cast(outputs, jnp.float32), leaves

    def _update(
        self, state: State, grads: PyTree, loss: Array, loss_at: Callable[[PyTree], PyTree]
    ) -> PyTree:
        """The optimizer's updates and its new state."""
        params = self.model.trainable.tree(state.leaves)
        grads = jax.tree.map(jnp.conj, grads)
        extras = extra_arguments(self.extras, loss, grads, loss_at)
        return self._at_rate(
            state.rate, lambda t: t.update(grads, state.optimizer, params, **extras)
        )

    def _at_rate(
        self, index: Array, use: Callable[[optax.GradientTransformationExtraArgs], PyTree]
    ) -> PyTree:
        def at(rate: Scale) -> PyTree:
            return use(optax.with_extra_args_support(self.optimizer(rate)))

        try:
            return at(jnp.asarray(self.learning_rates, jnp.float32)[index])
        except jax.errors.ConcretizationTypeError:  # Some optax schedules branch on their peak.
            return lax.switch(index, [lambda rate=rate: at(rate) for rate in self.learning_rates])


def repeat(
    step: Callable[..., State], state: State, indices: Array, data: Split, count: Array
) -> State:
    """The first `count` steps. It is traced, so stretches of any length share one program."""
    return lax.fori_loop(0, count, lambda i, state: step(state, indices[i], data), state)


def for_each_batch(
    evaluate: Callable[..., Array], state: State, test: Split, firsts: Array
) -> Array:
    return lax.map(lambda first: evaluate(state, test, first), firsts)


def _cast(tree: PyTree, dtype: DTypeLike) -> PyTree:
    def cast(leaf: Leaf) -> Leaf:
        is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(dtype) if is_float else leaf

    return jax.tree.map(cast, tree)
