"""A sweep against the loops that users write by hand. Compilation is on the clock."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import jinit
from benchmarks import models
from benchmarks.speed.timing import Case, torch_device


class _Job(NamedTuple):
    model: Any
    twin: tuple[Any, ...]
    """The name and arguments of the PyTorch model."""
    image: tuple[int, ...]
    batch_size: int
    runs: int
    steps: int

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        draw, count = np.random.default_rng(0), self.batch_size * self.steps
        return draw.standard_normal((count, *self.image), "f"), draw.integers(10, size=count)


_JOBS = {
    "MLP 5 × 256": _Job(models.MLP(), ("mlp", 784), (28, 28, 1), 64, 16, 937),
    "MLP 50 × 256": _Job(models.MLP(50), ("mlp", 784, 50), (28, 28, 1), 64, 4, 400),
    "MLP 5 × 2560": _Job(models.MLP(5, 2560), ("mlp", 784, 5, 2560), (28, 28, 1), 64, 2, 80),
    "ResNet-18, width 16": _Job(models.ResNet(16), ("resnet18", 16), (32, 32, 3), 32, 2, 1000),
}


def cases(quick: bool) -> Iterator[Case]:
    for name, job in () if quick else _JOBS.items():
        contenders = {"jinit": partial(_sweep, name), "torch": partial(_torch_loop, name)}
        if isinstance(job.model, models.MLP):
            contenders["Flax scan"] = partial(_scanned_epochs, name)
        yield Case(f"sweep, {name}, {job.runs} × {job.steps} steps", contenders, True, repeat=False)


def _sweep(name: str) -> Callable[[], Any]:
    job = _JOBS[name]
    x, y = job.data()
    jax.devices()  # Starts the back end off the clock.
    options: dict[str, Any] = {"seeds": job.runs, "batch_size": job.batch_size, "progress": False}
    return partial(
        jinit.sweep, job.model, {"": jinit.lecun_normal()}, (x, y), (x[:64], y[:64]), **options
    )


def _torch_loop(name: str) -> Callable[[], Any]:
    import torch

    from benchmarks import torch_models

    job = _JOBS[name]
    (x, y), (twin, *arguments) = job.data(), job.twin
    torch.set_flush_denormal(True)  # As XLA does. A deep model's tiny gradients would slow it down.
    make = partial(getattr(torch_models, twin), *arguments)
    device = torch_device()

    def run() -> None:
        inputs = torch_models.images(x).to(device)
        labels = torch.from_numpy(y).long().to(device)
        for _ in range(job.runs):
            torch_models.train(make().to(device), inputs, labels, job.steps, job.batch_size)

    return run


def _scanned_epochs(name: str) -> Callable[[], Any]:
    job = _JOBS[name]
    (x, y), sgd = job.data(), optax.sgd(0.01)
    jax.devices()  # Starts the back end off the clock.

    @jax.jit
    def epoch(params: Any, key: jax.Array, x: jax.Array, y: jax.Array) -> Any:
        def step(params: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
            def loss(params: Any) -> jax.Array:
                logits = job.model.apply(params, x[batch])
                return optax.softmax_cross_entropy_with_integer_labels(logits, y[batch]).mean()

            value, grads = jax.value_and_grad(loss)(params)
            return optax.apply_updates(params, sgd.update(grads, sgd.init(params))[0]), value

        return jax.lax.scan(
            step, params, jax.random.permutation(key, len(x)).reshape(job.steps, -1)
        )

    def run() -> Any:
        keys, data = map(jax.random.key, range(job.runs)), jax.device_put((x, y))
        return [epoch(job.model.init(key, x[:1]), key, *data) for key in keys]

    return run
