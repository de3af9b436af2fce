"""Linen modules, NNX modules and plain functions, each as one pure function of a pytree."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Adapter:
    """What jinit needs to know about a model, whatever its framework."""

    definition: Any
    """The model without its parameters."""
    apply: Callable[..., tuple[Any, Any]]
    """`(params, key, *inputs, **kwargs) -> (outputs, params with updated statistics)`."""
    is_trainable: Callable[[tuple[Any, ...], Any], bool]
    """From a leaf's key path and the box around it."""
    trained_part: Callable[[Any], Any]
    """The part of the parameters that this framework's users give an optimizer."""
    init: Callable[..., Any] | None = None
    """`(key, *inputs, **kwargs) -> params`, if the model can make its own."""
    params: Any = None
    """The parameters that the model already holds."""


def adapt(model: Any) -> Adapter:
    """Recognize a model. A framework that the user has not imported is not imported here."""
    if (linen := sys.modules.get("flax.linen")) and isinstance(model, linen.Module):
        return _linen(model, linen)
    if is_nnx_module(model):
        return _nnx(model, sys.modules["flax.nnx"])
    if isinstance(model, type) or not callable(model):
        raise TypeError(
            "model must be an instance of a linen or NNX module, or a function "
            f"f(params, *inputs); got {model!r}."
        )

    def apply(params: Any, key: Any, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
        return model(params, *inputs, **kwargs), params

    return Adapter(
        definition=model,
        apply=apply,
        is_trainable=lambda path, box: True,
        trained_part=lambda params: params,
    )


def is_nnx_module(value: Any) -> bool:
    return (nnx := sys.modules.get("flax.nnx")) is not None and isinstance(value, nnx.Module)


def as_tree(params: Any) -> Any:
    """An NNX module's state; any other parameters as they are."""
    return sys.modules["flax.nnx"].state(params) if is_nnx_module(params) else params


def is_box(value: Any) -> bool:
    """Whether a node only wraps one parameter with metadata."""
    meta, nnx = sys.modules.get("flax.core.meta"), sys.modules.get("flax.nnx")
    return bool(meta and isinstance(value, meta.AxisMetadata)) or bool(
        nnx and isinstance(value, nnx.Variable)
    )


def check_immutable(path: str, leaf: Any) -> None:
    """Refuse a leaf that is changed in place, which a pure function cannot take or return."""
    is_hijax_variable = is_box(leaf)  # Any other box has its array as its leaf.
    if is_hijax_variable or isinstance(leaf, jax.Ref):
        raise TypeError(
            f"{path} is a mutable reference, and jinit needs plain arrays. For NNX, pass "
            "nnx.with_vars(model, ref=False, hijax=False); otherwise pass ref[...]."
        )


def _linen(model: Any, linen: Any) -> Adapter:
    def skip_shape_checks(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        # `apply` traces every initializer again to check a shape, which doubles its cost.
        if (scope := context.module.scope) is not None:

            def param(name: str, *args: Any, unbox: bool = True, **kwargs: Any) -> Any:
                if not scope.has_variable("params", name):
                    return type(scope).param(scope, name, *args, unbox=unbox, **kwargs)
                scope.reserve(name, "params")
                value = scope.get_variable("params", name)
                return linen.meta.unbox(value) if unbox else value

            scope.param = param
        return method(*args, **kwargs)

    def init(key: Any, *inputs: Any, rngs: Any = None, mutable: Any = None, **kwargs: Any) -> Any:
        return model.init(key, *inputs, **kwargs)

    def apply(params: Any, key: Any, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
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


def _nnx(model: Any, nnx: Any) -> Adapter:
    graph, state = nnx.split(model)

    def apply(params: Any, key: Any, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
        copy = nnx.merge(graph, params, copy=True)
        return copy(*inputs, **kwargs), nnx.state(copy)

    return Adapter(
        definition=graph,
        apply=apply,
        is_trainable=lambda path, box: isinstance(box, nnx.Param),
        trained_part=lambda state: nnx.filter_state(state, nnx.Param),
        params=state,
    )
