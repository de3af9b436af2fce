"""ResNets with and without normalization."""

from pathlib import Path
from typing import Any

import jax
import optax
from jax import Array, lax, numpy as jnp

import jinit
from benchmarks.models import ResNet
from benchmarks.options import Options, Shared
from benchmarks.starts import assert_start, lsuv_start
from jinit import recipes

_DEFAULTS = Options("cifar10", seeds=3)
_EARLY_STEPS = 100


def resnet(
    options: Shared = _DEFAULTS,
    width: int = 64,
    depth: int = 18,
    epochs: int = 30,
    batch_size: int = 128,
    learning_rate: float = 0.05,
    target_accuracy: float = 0.8,
    checkpoint_dir: Path | None = None,
) -> None:
    """Compare starts for a ResNet on CIFAR-10, with and without batch norm.

    Args:
        width: The first stage's channels.
        depth: 10, 18, 26 and so on: four stages of blocks of two layers.
        epochs: For each run.
        batch_size: Examples in each step.
        learning_rate: The peak of SGD's cosine schedule, with momentum 0.9.
        target_accuracy: The table counts the steps to this.
        checkpoint_dir: Save progress here, and resume from it.
    """
    if depth < 10 or depth % 8 != 2:
        raise ValueError(f"--depth must be 10, 18, 26 or another 8n + 2; got {depth}.")
    stages: tuple[int, ...] = (depth // 8,) * 4
    if options.quick:
        width, stages, epochs, batch_size = 4, (1,), 1, 64
    data, output = options.open("resnet")
    per_epoch = len(data.train[0]) // batch_size
    steps, half = epochs * per_epoch, max(1, per_epoch // 2)
    output.say(f"Width {width}, stages {stages}, batch {batch_size}, {epochs} epochs.")

    def optimizer(rate: float) -> optax.GradientTransformation:
        return optax.sgd(optax.cosine_decay_schedule(rate, steps), momentum=0.9)

    for name, norm in (("batch-norm", True), ("no-norm", False)):
        model = ResNet(width, stages, norm)
        result = jinit.sweep(
            model,
            _starts(model, data.train[0][:256]),
            *data,
            seeds=options.runs,
            learning_rates=[learning_rate],
            steps=steps,
            batch_size=batch_size,
            optimizer=optimizer,
            eval_every=[_EARLY_STEPS, 3 * _EARLY_STEPS, *range(half, steps - 1, half)],
            target_accuracy=target_accuracy,
            augment=_shift_and_flip,
            checkpoint_dir=checkpoint_dir and checkpoint_dir / name,
        )
        output.sweep(name, result)
        changes = result.metrics["train_loss_change"][:, 0, :, 0]
        heading = f"mean change of the loss per step, steps 1 to {result.steps[0]}"
        pairs = zip(result.inits, map(jinit.format_interval, changes), strict=True)
        output.table([{"start": start, heading: change} for start, change in pairs])


def _starts(model: ResNet, batch: Any) -> dict[str, Any]:
    net = jinit.trace(model, batch, train=True)
    starts: dict[str, Any]
    if model.norm:
        starts = {"normal, std 1": jinit.normal(1.0), "Xavier": jinit.xavier_uniform()}
        starts |= {"He": jinit.he_normal(), "He, zeroed closers": recipes.zero_residual()}
    else:
        starts = {"He": jinit.he_normal(), "Fixup": recipes.fixup(), "ReZero": recipes.rezero()}
    starts["auto"] = recipes.auto()
    for start in starts.values():
        assert_start(net, start)
    return starts if model.norm else starts | {"LSUV": lsuv_start(net, batch)}


def _shift_and_flip(key: Array, images: Array) -> Array:
    count, height, width, channels = images.shape
    reach, (shift_key, flip_key) = height // 8, jax.random.split(key)
    padded = jnp.pad(images, ((0, 0), (reach, reach), (reach, reach), (0, 0)))
    corners = jax.random.randint(shift_key, (2, count), 0, 2 * reach + 1)
    crop = jax.vmap(lambda x, i, j: lax.dynamic_slice(x, (i, j, 0), (height, width, channels)))
    images = crop(padded, *corners)
    return jnp.where(
        jax.random.bernoulli(flip_key, 0.5, (count, 1, 1, 1)), images[:, :, ::-1], images
    )
