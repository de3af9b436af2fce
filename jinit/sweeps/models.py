"""A user's model in training and evaluation mode, and its starts as functions of a key."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array, numpy as jnp

from jinit.network.adapters import adapt, is_nnx_module
from jinit.network.network import trace
from jinit.network.trees import Flat
from jinit.recipes.base import Recipe, check_choosable, is_initializer
from jinit.recipes.initialization import init

# The usual names for a model's mode, with their values during training.
_MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class Model:
    """The parameters are a flat list here, in which keys are stored as their integers."""

    def __init__(
        self,
        model: Any,
        inits: Mapping[str, Any],
        inputs: Sequence[Any],
        params: Any,
        kwargs: tuple[Mapping[str, Any] | None, Mapping[str, Any] | None],
    ) -> None:
        self._adapters = {mode: adapt(_in_mode(model, mode)) for mode in (True, False)}
        flags = _MODE_FLAGS.keys() & inspect.signature(_called(model)).parameters.keys()
        self._kwargs = {
            mode: {flag: _MODE_FLAGS[flag] == mode for flag in flags} | dict(given or {})
            for mode, given in zip((True, False), kwargs, strict=True)
        }
        net = None
        if not all(_is_function_of_key(name, start) for name, start in inits.items()):
            net = trace(_in_mode(model, True), *inputs, params=params, **self._kwargs[True])
        self._starts: dict[str, Callable[[Array], Any]] = {
            name: start if net is None or _is_function_of_key(name, start) else _from(net, start)
            for name, start in inits.items()
        }
        held = self._adapters[True].params
        self._held = Flat.of(held).by_path()
        if net is not None:
            self.template = net.template
        else:
            tree = next(iter(self._starts.values()))(jax.random.key(0)) if held is None else held
            self.template = Flat.of(tree).abstract()
        self.trainable = [
            jnp.issubdtype(array.dtype, jnp.inexact) and self._adapters[True].is_trainable(*box)
            for array, box in zip(self.template.arrays, self.template.boxes, strict=True)
        ]
        if not any(self.trainable):
            raise ValueError(
                "The starts hold no trainable parameters. For a linen model, return all that "
                "model.init returns, with its 'params' collection."
            )

    def start(self, name: str, key: Array) -> list[Array]:
        """One start's leaves. Keys among them are reseeded, so that dropout varies by seed."""
        values = self._held | Flat.of(self._starts[name](key)).by_path()
        leaves: list[Array] = []
        for path, wanted in zip(self.template.paths, self.template.arrays, strict=True):
            leaf = values.get(path)
            if leaf is None or (leaf.shape, _dtype(leaf)) != (wanted.shape, wanted.dtype):
                raise ValueError(
                    f"The start {name!r} lacks {path} as {wanted.dtype}{list(wanted.shape)}. "
                    "All starts must give the same tree of parameters."
                )
            if _is_key(wanted):
                shape = jax.random.key_data(leaf).shape
                leaf = jax.random.bits(jax.random.fold_in(key, len(leaves)), shape, jnp.uint32)
            leaves.append(leaf)
        return leaves

    def apply(
        self, leaves: Sequence[Array], key: Array, inputs: Sequence[Any], training: bool
    ) -> tuple[Any, list[Array]]:
        """The outputs, and the leaves with their statistics updated."""
        pairs = zip(leaves, self.template.arrays, strict=True)
        typed = [jax.random.wrap_key_data(x, dtype=a.dtype) if _is_key(a) else x for x, a in pairs]
        apply, kwargs = self._adapters[training].apply, self._kwargs[training]
        outputs, tree = apply(self.template.rebuild(typed), key, *inputs, **kwargs)
        updated = Flat.of(tree).by_path()
        new = (updated[path] for path in self.template.paths)
        return outputs, [jax.random.key_data(x) if _is_key(x) else x for x in new]

    def trainable_tree(self, leaves: Sequence[Array]) -> Any:
        """The trainable leaves in the model's own structure, which optax masks rely on."""
        pairs = zip(leaves, self.trainable, strict=True)
        supply = iter([leaf if trainable else None for leaf, trainable in pairs])
        tree = jax.tree.map(
            lambda x: next(supply) if isinstance(x, jax.ShapeDtypeStruct) else None,
            self.template.tree,
        )
        return tree["params"] if self._adapters[True].init else tree

    def merge(self, tree: Any, leaves: Sequence[Array]) -> list[Array]:
        """`leaves`, with the trainable ones taken from `tree`."""
        supply = iter(jax.tree.leaves(tree))
        pairs = zip(leaves, self.trainable, strict=True)
        return [next(supply) if trainable else leaf for leaf, trainable in pairs]


def _from(net: Any, recipe: Any) -> Callable[[Array], Any]:
    return lambda key: init(key, net, recipe)


def _is_function_of_key(name: str, start: Any) -> bool:
    if isinstance(start, Recipe | list | tuple):
        return False
    check_choosable(f"The start {name!r}", start)
    return not is_initializer(start)


def _called(model: Any) -> Any:
    return model if inspect.isroutine(model) else model.__call__


def _in_mode(model: Any, training: bool) -> Any:
    if is_nnx_module(model):
        model = sys.modules["flax.nnx"].clone(model)
        model.train() if training else model.eval()
    return model


def _dtype(array: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
