"""A pytree's arrays as a flat list with paths. Everything else in the tree is kept aside."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jinit.network.adapters import as_tree, is_box


@dataclasses.dataclass(frozen=True, eq=False)
class Flat:
    """The arrays of a tree, real or abstract, and how to put others in their places."""

    tree: Any
    paths: list[str]
    arrays: list[Any]
    boxes: list[tuple[tuple[Any, ...], Any]]
    """For each array, the key path of the box around it and that box."""

    @classmethod
    def of(cls, tree: Any) -> "Flat":
        tree = as_tree(tree)
        paths, arrays, boxes = [], [], []
        for path, box in jax.tree.leaves_with_path(tree, is_leaf=is_box):
            inner = jax.tree.leaves_with_path(box) if is_box(box) else [((), box)]
            for rest, leaf in inner:
                if is_array(leaf):
                    keys = path if len(inner) == 1 else (*path, *rest)
                    paths.append(keystr(keys, simple=True, separator="/"))
                    arrays.append(leaf)
                    boxes.append((path, box))
        return cls(tree, paths, arrays, boxes)

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        supply = iter(arrays)
        return jax.tree.map(lambda leaf: next(supply) if is_array(leaf) else leaf, self.tree)

    def by_path(self) -> dict[str, Any]:
        """The arrays that have values."""
        pairs = zip(self.paths, self.arrays, strict=True)
        return {path: x for path, x in pairs if not isinstance(x, jax.ShapeDtypeStruct)}

    def abstract(self) -> "Flat":
        """The same tree with shapes in place of arrays, so that it keeps no memory alive."""
        return Flat.of(self.rebuild(list(map(shape_of, self.arrays))))


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def shape_of(array: Any) -> jax.ShapeDtypeStruct:
    """An array's shape, dtype and, if it is spread over a mesh, its sharding."""
    known = jax.typeof(array) if isinstance(array, jax.core.Tracer) else array
    sharding = getattr(known, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.empty:
        sharding = None
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)
