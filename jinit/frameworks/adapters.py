"""Linen modules, NNX modules and plain functions, each as one pure function of a pytree."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from types import ModuleType

import jax
from jax import Array
from jax.tree_util import KeyPath

from jinit.common.types import Argument, Function, Leaf, Model, PyTree


@dataclasses.dataclass(frozen=True)
class Adapter:
    """What jinit needs to know about a model, whatever its framework."""

    definition: Model
    """The model without its parameters."""
    apply: Callable[..., tuple[PyTree, PyTree]]
    """`(params, key, *inputs, **kwargs) -> (outputs, params with updated statistics)`."""
    is_trainable: Callable[[KeyPath, object], bool]
    """From a leaf's key path and the box around it."""
    trained_part: Callable[[PyTree], PyTree]
    """The part of the parameters that this framework's users give an optimizer."""
    init: Function | None = None
    """`(key, *inputs, **kwargs) -> params`, if the model can make its own."""
    params: PyTree = None
    """The parameters that the model already holds."""


def adapt(model: Model) -> Adapter:
    """Recognize a model. A framework that the user has not imported is not imported here."""
    linen = sys.modules.get("flax.linen")
    if linen and isinstance(model, linen.Module):
        return _linen(model, linen)
    if is_nnx_module(model):
        return _nnx(model, sys.modules["flax.nnx"])
    if isinstance(model, type) or not callable(model):
        raise TypeError(
            "model must be an instance of a linen or NNX module, or a function "
            f"f(params, *inputs); got {model!r}."
        )

    def apply(
        params: PyTree, key: Array, *inputs: PyTree, **kwargs: Argument
    ) -> tuple[PyTree, PyTree]:
        return model(params, *inputs, **kwargs), params

    return Adapter(
        definition=model,
        apply=apply,
        is_trainable=lambda path, box: True,
        trained_part=lambda params: params,
    )


def is_nnx_module(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Module)


def as_tree(params: PyTree) -> PyTree:
    """An NNX module's state; any other parameters as they are."""
    return sys.modules["flax.nnx"].state(params) if is_nnx_module(params) else params


def is_box(value: object) -> bool:
    """Whether a node only wraps one parameter with metadata."""
    meta = sys.modules.get("flax.core.meta")
    if meta and isinstance(value, meta.AxisMetadata):
        return True
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Variable)


def check_immutable(path: str, leaf: Leaf) -> None:
    """Refuse a leaf that is changed in place, which a pure function cannot take or return."""
    is_hijax_variable = is_box(leaf)  # Any other box has its array as its leaf.
    if is_hijax_variable or isinstance(leaf, jax.Ref):
        raise TypeError(
            f"{path} is a mutable reference, and jinit needs plain arrays. For NNX, pass "
            "nnx.with_vars(model, ref=False, hijax=False); otherwise pass ref[...]."
        )


def _linen(model: Model, linen: ModuleType) -> Adapter:
    def skip_shape_checks(
        method: Function, args: Argument, kwargs: Argument, context: Argument
    ) -> PyTree:
        if context.module.scope is not None:
            context.module.scope.param = functools.partial(_stored_param, context.module.scope)
        return method(*args, **kwargs)

    def init(
        key: Array,
        *inputs: PyTree,
        rngs: Argument = None,
        mutable: Argument = None,
        **kwargs: Argument,
    ) -> PyTree:
        return model.init(key, *inputs, **kwargs)

    def apply(
        params: PyTree, key: Array, *inputs: PyTree, **kwargs: Argument
    ) -> tuple[PyTree, PyTree]:
        # Linen falls back on the "params" stream for any other that it lacks.
        given = kwargs.pop("rngs", None)
        kwargs["rngs"] = {"params": key, **(given if isinstance(given, Mapping) else {})}
        kwargs["mutable"] = [name for name in params if name != "params"]
        with linen.intercept_methods(skip_shape_checks):
            outputs, updates = model.apply(params, *inputs, **kwargs)
        return outputs, type(params)({**params, **updates})

    return Adapter(
        definition=model,
        apply=apply,
        is_trainable=lambda path, box: path[0].key == "params",
        trained_part=lambda variables: variables["params"],
        init=init,
    )


def _stored_param(
    scope: Argument, name: str, *args: Argument, unbox: bool = True, **kwargs: Argument
) -> PyTree:
    """Stands in for linen's `Scope.param`, which traces each initializer again to check a shape.

    Without this, `trace` takes 1.25 to 1.35 times as long.
    """
    if not scope.has_variable("params", name):
        return type(scope).param(scope, name, *args, unbox=unbox, **kwargs)
    scope.reserve(name, "params")
    value = scope.get_variable("params", name)
    return sys.modules["flax.linen"].meta.unbox(value) if unbox else value


def _nnx(model: Model, nnx: ModuleType) -> Adapter:
    graph, state = nnx.split(model)

    def apply(
        params: PyTree, key: Array, *inputs: PyTree, **kwargs: Argument
    ) -> tuple[PyTree, PyTree]:
        copy = nnx.merge(graph, params, copy=True)
        return copy(*inputs, **kwargs), nnx.state(copy)

    return Adapter(
        definition=graph,
        apply=apply,
        is_trainable=lambda path, box: isinstance(box, nnx.Param),
        trained_part=lambda state: nnx.filter_state(state, nnx.Param),
        params=state,
    )
