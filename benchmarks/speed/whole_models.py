"""Importing, tracing, initializing, calibrating and diagnosing whole models."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import jax
import numpy as np

import jinit
from benchmarks import models
from benchmarks.speed.timing import Case, torch_device
from benchmarks.starts import cross_entropy_for

_MODELS: dict[str, tuple[Any, tuple[int, ...]]] = {
    "MLP 5 × 256": (models.MLP(), (784,)),
    "MLP 30 × 64": (models.MLP(30, 64), (784,)),
    "MLP 50 × 256": (models.MLP(50), (784,)),
    "MLP 5 × 2560": (models.MLP(5, 2560), (784,)),
    "MLP 1000 × 64": (models.MLP(1000, 64), (784,)),
    "30 convolutions": (models.ConvStack(30, 32), (32, 32, 3)),
    "ResNet-18": (models.ResNet(32), (32, 32, 3)),
    "ResNet-18, no norm": (models.ResNet(32, norm=False), (32, 32, 3)),
    "ResNet-50": (models.RESNET_50(), (224, 224, 3)),
    "Transformer 6 × 192": (models.Transformer(6, 192), (64,)),
    "GPT-2 small": (models.GPT2_SMALL(), (128,)),
}
_RECIPES = {
    "ResNet-50": ["he_normal", "auto"],
    "GPT-2 small": ["he_normal", "auto"],
    "MLP 50 × 256": ["auto", "policy"],
    "MLP 5 × 2560": ["auto", "by_activation"],
    "ResNet-18, no norm": [
        "zero_residual",
        "rezero",
        "fixup",
        "vision",
        "pytorch",
        "keras",
        "transfer",
    ],
    "Transformer 6 × 192": ["transformer", "nlp", "gpt2", "scaled"],
}


def cases(quick: bool) -> Iterator[Case]:
    for name in ["MLP 5 × 256"] if quick else ["MLP 1000 × 64", "ResNet-50", "GPT-2 small"]:
        yield Case(
            f"trace, {name}", {"jinit": partial(_trace, name), "eval_shape": partial(_shapes, name)}
        )
    if quick:
        return
    modules = {"jinit": "jinit", "flax.linen": "flax.linen", "torch": "torch"}
    yield Case("import", {k: partial(_import, module) for k, module in modules.items()})
    for name, recipes in _RECIPES.items():
        ours = {f"jinit: {recipe}": partial(_init, name, recipe) for recipe in recipes}
        yield Case(
            f"trace + init, {name}", ours | {"model.init": partial(_own_init, name)}, fresh=True
        )
    yield Case(
        "trace + lsuv, 30 convolutions", {"jinit": _lsuv, "torch lsuv": _torch_lsuv}, fresh=True
    )
    for name in ("MLP 30 × 64", "MLP 50 × 256", "MLP 5 × 2560", "ResNet-18", "Transformer 6 × 192"):
        contenders = {"jinit": partial(_diagnose, name), "jit(grad)": partial(_gradient, name)}
        yield Case(f"diagnose, {name}", contenders, fresh=True)


def _load(name: str, batch: int = 1) -> tuple[Any, np.ndarray, jax.Array]:
    (model, shape), draw = _MODELS[name], np.random.default_rng(0)
    reads_tokens = isinstance(model, models.Transformer)
    x = (
        draw.integers(10, size=(batch, *shape))
        if reads_tokens
        else draw.standard_normal((batch, *shape), "f")
    )
    return model, x, jax.random.key(0)


def _import(module: str) -> Callable[[], Any]:
    return partial(subprocess.run, [sys.executable, "-c", f"import {module}"], check=True)


def _trace(name: str) -> Callable[[], Any]:
    return partial(jinit.trace, *_load(name)[:2])


def _shapes(name: str) -> Callable[[], Any]:
    model, x, key = _load(name)
    return lambda: jax.eval_shape(lambda: model.init(key, x))  # A new function, so no cache helps.


def _init(name: str, recipe: str) -> Callable[[], Any]:
    model, x, key = _load(name)
    make = getattr(jinit.recipes, recipe, None) or getattr(jinit, recipe)
    start = make(jinit.he_normal(), closers=0.1) if recipe == "scaled" else make()
    params = None
    if recipe == "transfer":
        params = jax.tree.map(lambda a: np.zeros(a.shape, "f"), jax.eval_shape(model.init, key, x))
    net = cache(lambda: jinit.trace(model, x))  # The first call traces; later ones need not.
    return lambda: jinit.init(key, net(), start, params=params)


def _own_init(name: str) -> Callable[[], Any]:
    model, x, key = _load(name)
    return partial(model.init, key, x)


def _lsuv() -> Callable[[], Any]:
    model, x, key = _load("30 convolutions", 64)
    params = jinit.init(key, jinit.trace(model, x), jinit.orthogonal())
    jax.clear_caches()
    return lambda: jinit.lsuv(jinit.trace(model, x), params, x)[0]


def _torch_lsuv() -> Callable[[], Any]:
    import lsuv

    from benchmarks import torch_models

    device = torch_device()
    x = torch_models.images(_load("30 convolutions", 64)[1]).to(device)

    def run() -> Any:
        model = torch_models.conv_stack(30, 32).to(device)
        return lsuv.lsuv_with_singlebatch(model, x, device=device, verbose=False)

    return run


def _pass(name: str) -> tuple[Any, jinit.Network, Any, jax.Array, Any]:
    model, x, key = _load(name, 128 if name.startswith("MLP") else 32)
    net = jinit.trace(model, x)
    labels = np.zeros(x.shape if x.dtype.kind == "i" else len(x), np.int32)
    return (
        model,
        net,
        jinit.init(key, net, jinit.he_normal()),
        jax.device_put(x),
        cross_entropy_for(labels),
    )


def _diagnose(name: str) -> Callable[[], Any]:
    _, net, params, x, loss = _pass(name)
    return partial(jinit.diagnose, net, params, x, loss=loss)


def _gradient(name: str) -> Callable[[], Any]:
    model, _, params, x, loss = _pass(name)
    gradient = jax.value_and_grad(lambda p, x: loss(model.apply(params | {"params": p}, x)).mean())
    return partial(jax.jit(gradient), params["params"], x)
