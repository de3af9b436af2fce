"""Haiku's `nets`, and jraph's graph networks with Haiku's layers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import numpy as jnp

import jinit
from benchmarks.survey.subject import (
    ATTENTION,
    BRANCH,
    Expected,
    PartsByClass,
    Subject,
    count_parts,
)

_CLASSES: PartsByClass = {"BlockV1": BRANCH, "BlockV2": BRANCH, "MultiHeadAttention": ATTENTION}
_IMAGES = jax.ShapeDtypeStruct((2, 64, 64, 3), jnp.float32)
_SEQUENCES = jax.ShapeDtypeStruct((6, 2, 12), jnp.float32)


def nets() -> dict[str, Callable[[], Subject]]:
    import haiku as hk

    def deep_lstm(x: jax.Array) -> jax.Array:
        core = hk.DeepRNN([hk.LSTM(16), hk.LSTM(16), hk.Linear(4)])
        return hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))[0]

    models = {
        "MLP": (lambda x: hk.nets.MLP([32, 32, 4])(x), _SEQUENCES),
        "ResNet18": (lambda x: hk.nets.ResNet18(10)(x, is_training=True), _IMAGES),
        "ResNet50 v2": (
            lambda x: hk.nets.ResNet50(10, resnet_v2=True)(x, is_training=True),
            _IMAGES,
        ),
        "MobileNetV1": (lambda x: hk.nets.MobileNetV1()(x, is_training=True), _IMAGES),
        "DeepRNN": (deep_lstm, _SEQUENCES),
    }
    return {name: functools.partial(_subject, *model) for name, model in models.items()}


def graph_networks() -> dict[str, Callable[[], Subject]]:
    import haiku as hk
    import jraph

    def mlp(*features: jax.Array) -> jax.Array:
        return hk.nets.MLP([16, 16])(jnp.concatenate(features, axis=-1))

    def score(*features: jax.Array) -> jax.Array:
        return hk.Linear(1)(jnp.concatenate(features, axis=-1))

    def twice(make: Callable[[], Any]) -> Callable[[Any], jax.Array]:
        return lambda graph: make()(make()(graph)).nodes

    def floats(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    indices, count = jax.ShapeDtypeStruct((20,), jnp.int32), jax.ShapeDtypeStruct((1,), jnp.int32)
    graph = jraph.GraphsTuple(
        nodes=floats(8, 5),
        edges=floats(20, 3),
        receivers=indices,
        senders=indices,
        globals=None,
        n_node=count,
        n_edge=count,
    )
    models = {
        "GraphConvolution": twice(lambda: jraph.GraphConvolution(mlp)),
        "InteractionNetwork": twice(lambda: jraph.InteractionNetwork(mlp, mlp)),
        "GAT": twice(lambda: jraph.GAT(mlp, score, jax.nn.elu)),
    }
    return {name: functools.partial(_subject, model, graph) for name, model in models.items()}


def _subject(model: Callable[[Any], Any], example: Any) -> Subject:
    import haiku as hk

    modules = {}

    def record(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name == "__call__":
            modules[context.module.module_name] = context.module
        return method(*args, **kwargs)

    transformed: Any = hk.without_apply_rng(hk.transform_with_state(model))
    with hk.intercept_methods(record):
        params, state = jax.eval_shape(transformed.init, jax.random.key(0), example)

    leaves = {}
    for module, own in params.items():
        for name, leaf in own.items():
            leaves[f"{module}/{name}"] = _expected(type(modules[module]).__name__, name, leaf.shape)

    def trace() -> jinit.Network:
        def apply(params: Any, x: Any) -> Any:
            zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), state)
            return transformed.apply(params, zeros, x)[0]

        return jinit.trace(apply, example, params=params)

    return Subject(trace=trace, leaves=leaves, parts=count_parts(modules.values(), _CLASSES))


def _expected(owner: str, name: str, shape: tuple[int, ...]) -> Expected:
    if name in ("b", "offset"):
        return Expected("bias")
    if name == "scale":
        return Expected("norm")
    return Expected("dense" if owner == "Linear" else "conv", fan_in=math.prod(shape[:-1]))
