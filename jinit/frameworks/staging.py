"""The jaxprs of a model's forward pass and of its own init. Only shapes are used."""

import re

import jax
from jax import Array
from jax.tree_util import PyTreeDef

from jinit.common.types import Function, Leaf, PyTree
from jinit.frameworks.adapters import Adapter
from jinit.frameworks.trees import Flat
from jinit.graph.jaxprs import Jaxpr


def stage_apply(adapter: Adapter, template: Flat, example: Flat) -> tuple[Jaxpr, PyTreeDef]:
    """A jaxpr of the leaves and the example's arrays, and the structure of its outputs."""

    def apply(leaves: list[Leaf], arrays: list[Leaf]) -> PyTree:
        inputs, kwargs = example.rebuild(arrays)
        outputs, _ = adapter.apply(template.rebuild(leaves), jax.random.key(0), *inputs, **kwargs)
        return outputs

    jaxpr, outputs = _stage(apply, template.arrays, example.abstract().arrays)
    return jaxpr, jax.tree.structure(outputs)


def stage_init(adapter: Adapter, example: Flat) -> tuple[Jaxpr, Flat]:
    """A jaxpr of a key and the example's arrays, and the shapes that it makes."""

    def initialize(key: Array, arrays: list[Leaf]) -> PyTree:
        assert adapter.init is not None
        inputs, kwargs = example.rebuild(arrays)
        return adapter.init(key, *inputs, **kwargs)

    key = jax.eval_shape(lambda: jax.random.key(0))
    jaxpr, tree = _stage(initialize, key, example.abstract().arrays)
    return jaxpr, Flat.of(tree).abstract()


def _stage(function: Function, *arguments: PyTree) -> tuple[Jaxpr, PyTree]:
    """A model that expects to run under a named `vmap` or `pmap` runs as its only member."""
    names = set()
    while True:
        try:
            return jax.make_jaxpr(function, return_shape=True)(*arguments)
        except NameError as error:
            # JAX gives the name nowhere but in its message.
            unbound = re.search(r"unbound axis name: (.+?)(?:\. |\.?$)", str(error))
            if unbound is None or unbound[1] in names:
                raise
            names.add(unbound[1])
            function = _under_axis(function, unbound[1])


def _under_axis(function: Function, name: str) -> Function:
    def alone(*arguments: PyTree) -> PyTree:
        results = jax.vmap(lambda: function(*arguments), axis_name=name, axis_size=1)()
        return jax.tree.map(lambda result: result[0], results)

    return alone
