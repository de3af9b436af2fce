"""Equimo's vision models at small sizes, and FlowJAX's normalizing flows."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import numpy as jnp
from jax.tree_util import keystr

import jinit
from benchmarks.survey.subject import (
    ATTENTION,
    BRANCH,
    TWO_BRANCHES,
    Expected,
    Parts,
    PartsByClass,
    Subject,
    count_parts,
)

_CLASSES: PartsByClass = {
    "AttentionBlock": TWO_BRANCHES,
    "Attention": ATTENTION,
    "ConvNeXtBlock": BRANCH,
    "MBConv": lambda block: Parts(branches=int(block.residual)),
}


def vision_models() -> dict[str, Callable[[], Subject]]:
    from equimo import models

    key = jax.random.key(0)
    vit = functools.partial(
        models.VisionTransformer,
        img_size=32,
        in_channels=3,
        dim=32,
        patch_size=8,
        num_heads=4,
        depths=[2],
        num_classes=10,
        key=key,
    )
    makers: dict[str, Callable[[], Any]] = {
        "ViT": vit,
        "ViT with SwiGLU and QK-norm": functools.partial(vit, ffn_layer="swiglu", qk_norm=True),
        "ConvNeXt": lambda: models.convnext_t(key=key),
        "MobileNetV3": lambda: models.mobilenetv3_small(key=key),
    }

    def apply(model: Any, images: jax.Array) -> jax.Array:
        return jax.vmap(lambda image: model(image, key=key, inference=True))(images)

    images = jax.ShapeDtypeStruct((2, 3, 32, 32), jnp.float32)
    return {name: functools.partial(_subject, make, apply, images) for name, make in makers.items()}


def flows() -> dict[str, Callable[[], Subject]]:
    from flowjax import distributions, flows

    def make(name: str) -> Any:
        base = distributions.StandardNormal((6,))
        return getattr(flows, name)(jax.random.key(0), base_dist=base, flow_layers=3)

    def apply(flow: Any, x: jax.Array) -> jax.Array:
        return flow.log_prob(x)

    points = jax.ShapeDtypeStruct((4, 6), jnp.float32)
    return {
        name: functools.partial(_subject, functools.partial(make, name), apply, points)
        for name in ("coupling_flow", "masked_autoregressive_flow")
    }


def _subject(make: Callable[[], Any], apply: Callable[..., Any], example: Any) -> Subject:
    import equinox as eqx

    model = eqx.filter_eval_shape(make)
    modules = dict(_modules(model, path=""))
    leaves = {}
    for path, module in modules.items():
        weight = _expected_weight(module)
        if weight and hasattr(module.weight, "shape"):
            leaves[f"{path}weight"] = weight
        if weight and hasattr(module.bias, "shape"):
            leaves[f"{path}bias"] = Expected("bias")
    return Subject(
        trace=lambda: jinit.trace(apply, example, params=model),
        leaves=leaves,
        parts=count_parts(modules.values(), _CLASSES),
    )


def _modules(module: Any, path: str) -> Iterator[tuple[str, Any]]:
    import equinox as eqx

    def is_child(node: object) -> bool:
        return isinstance(node, eqx.Module) and node is not module

    yield path, module
    for keys, child in jax.tree.leaves_with_path(module, is_leaf=is_child):
        if is_child(child):
            yield from _modules(child, f"{path}{keystr(keys, simple=True, separator='/')}/")


def _expected_weight(module: Any) -> Expected | None:
    owner = type(module).__name__
    if owner == "Linear":
        return Expected("dense", fan_in=module.in_features)
    if owner == "Conv2d":
        return Expected("conv", fan_in=math.prod(module.weight.shape[1:]))
    return Expected("norm") if owner in ("LayerNorm", "GroupNorm", "RMSNorm") else None
