"""A user's model in training and evaluation mode, and its starts as functions of a key."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, cached_property, partial

import jax
from jax import Array

from jinit.common.arrays import is_array, is_typed_key, shape_of, unwrap_key, wrap_keys
from jinit.common.types import Argument, Model, PyTree
from jinit.frameworks.adapters import adapt
from jinit.frameworks.foreign import is_initializer
from jinit.frameworks.given import check_paths
from jinit.frameworks.trainable import Trainable
from jinit.frameworks.trees import Flat
from jinit.planning.initialization import carry_out
from jinit.planning.own_values import new_keys
from jinit.planning.plans import make_plan
from jinit.recipes.base import Recipe, check_choosable
from jinit.structure.network import trace
from jinit.sweeps.modes import in_mode, mode_kwargs


class FlatModel:
    """The parameters are a flat list here, in which keys are stored as their integers."""

    def __init__(
        self,
        model: Model,
        inits: Mapping[str, Argument],
        inputs: Sequence[PyTree],
        params: PyTree,
        kwargs: Mapping[bool, Mapping[str, Argument]],
    ) -> None:
        """`kwargs` has the keywords for training (True) and for evaluation (False)."""
        self._adapters = {mode: adapt(in_mode(model, mode)) for mode in (True, False)}
        adapter = self._adapters[True]
        self._held = Flat.of(adapter.params).by_path()
        functions = {
            name: start for name, start in inits.items() if _is_function_of_key(name, start)
        }

        @cache
        def first_start() -> PyTree:
            return next(iter(functions.values()))(jax.random.key(0))

        def identify(keywords: Mapping[str, Argument]) -> Hashable:
            needs_params = params is None and adapter.init is None and adapter.params is None
            tree = first_start() if needs_params and functions else params
            identity = trace(model, *inputs, params=tree, **keywords).identity
            return identity.computation.digest, identity.paths, identity.trainable

        self._kwargs = mode_kwargs(model, kwargs, identify)

        self._starts: dict[str, Callable[[Array], PyTree]] = dict(functions)
        if len(functions) < len(inits):
            net = trace(in_mode(model, True), *inputs, params=params, **self._kwargs[True])
            values = self._held | Flat.of(params).by_path()
            for name, start in inits.items():
                if name not in functions:
                    planned = make_plan(net, start, given=())
                    self._starts[name] = partial(carry_out, net=net, planned=planned, known=values)
            self.template = net.template
        else:
            tree = first_start() if adapter.params is None else adapter.params
            self.template = Flat.of(tree).abstract()
        self.trainable = Trainable(adapter, self.template)
        if not self.trainable.positions:
            raise ValueError(
                "The starts hold no trainable parameters. For a linen model, return all that "
                "model.init returns, with its 'params' collection."
            )

    @cached_property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Of the leaves, as they are stored here."""
        arrays = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in self.template.arrays]
        return [jax.eval_shape(unwrap_key, leaf) if is_typed_key(leaf) else leaf for leaf in arrays]

    def start(self, name: str, key: Array) -> list[Array]:
        """One start's leaves. Keys among them are reseeded, so that dropout varies by seed."""
        start = Flat.of(self._starts[name](key))
        values = self._held | start.by_path()
        leaves: list[Array] = []
        for path, wanted in zip(self.template.paths, self.template.arrays, strict=True):
            leaf = values.get(path)
            if leaf is None or (leaf.shape, shape_of(leaf).dtype) != (wanted.shape, wanted.dtype):
                raise ValueError(
                    f"The start {name!r} lacks {path} as {wanted.dtype}{list(wanted.shape)}. "
                    "All starts must give the same tree of parameters."
                )
            if is_typed_key(wanted):
                leaf = jax.random.key_data(new_keys(jax.random.fold_in(key, len(leaves)), wanted))
            leaves.append(leaf)
        self._check_nothing_is_ignored(name, start)
        return leaves

    def apply(
        self, leaves: Sequence[Array], key: Array, inputs: Sequence[PyTree], training: bool
    ) -> tuple[PyTree, list[Array]]:
        """The outputs, and the leaves with their statistics updated."""
        typed = wrap_keys(leaves, self.template.arrays)
        apply, kwargs = self._adapters[training].apply, self._kwargs[training]
        outputs, tree = apply(self.template.rebuild(typed), key, *inputs, **kwargs)
        updated = Flat.of(tree).by_path()
        return outputs, [unwrap_key(updated[path]) for path in self.template.paths]

    def _check_nothing_is_ignored(self, name: str, start: Flat) -> None:
        """All runs share one program, which has the template's numbers and no other leaves."""
        check_paths(start, self.template, owner=f"The start {name!r}")
        for path, leaf in start.leaves.items():
            shared = self.template.leaves.get(path)
            is_number = isinstance(leaf, int | float | str) and not is_array(leaf)
            if is_number and leaf != shared:
                raise ValueError(
                    f"The start {name!r} has {leaf!r} at {path}, where another has {shared!r}. "
                    "Starts can differ only in their arrays. Make it an array, or run two sweeps."
                )


def _is_function_of_key(name: str, start: Argument) -> bool:
    if isinstance(start, Recipe | list | tuple):
        return False
    check_choosable(f"The start {name!r}", start)
    return not is_initializer(start)
