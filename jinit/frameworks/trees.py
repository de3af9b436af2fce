"""A pytree's arrays as a flat list with paths. Everything else in the tree is kept aside."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import jax
from jax.tree_util import KeyPath, PyTreeDef, keystr

from jinit.common.arrays import is_array, shape_of
from jinit.common.types import Leaf, PyTree
from jinit.frameworks.adapters import as_tree, check_immutable, is_box

PathAndBox: TypeAlias = tuple[KeyPath, object]
"""The key path of the box around a leaf and that box, or else of the leaf and the leaf."""


@dataclasses.dataclass(frozen=True, eq=False)
class Flat:
    """The arrays of a tree, real or abstract, and how to put others in their places."""

    leaves: dict[str, Leaf]
    """Every leaf by path: the arrays, and also numbers, functions and each None."""
    structure: PyTreeDef
    """With one place for each of those leaves."""

    @classmethod
    def of(cls, tree: PyTree) -> "Flat":
        tree = as_tree(tree)
        leaves: dict[str, Leaf] = {}
        for path, leaf, _ in _walk(tree):
            if path in leaves:
                raise ValueError(f"Two leaves have the path {path!r}. Rename one of them.")
            check_immutable(path, leaf)
            leaves[path] = leaf
        return cls(leaves, jax.tree.structure(tree, is_leaf=_is_none))

    @functools.cached_property
    def paths(self) -> list[str]:
        """Of the arrays."""
        return [path for path, leaf in self.leaves.items() if is_array(leaf)]

    @functools.cached_property
    def arrays(self) -> list[Leaf]:
        return [self.leaves[path] for path in self.paths]

    @functools.cached_property
    def tree(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.leaves.values())

    @functools.cached_property
    def boxes(self) -> list[PathAndBox]:
        """For each array."""
        return [box for _, leaf, box in _walk(self.tree) if is_array(leaf)]

    def rebuild(self, arrays: Sequence[Leaf]) -> PyTree:
        """The tree, with these arrays in place of its own."""
        return self._with_arrays(arrays).tree

    def with_leaves(self, new: Mapping[str, Leaf]) -> "Flat":
        """A copy with the leaves at these paths replaced."""
        return Flat({path: new.get(path, old) for path, old in self.leaves.items()}, self.structure)

    def by_path(self) -> dict[str, Leaf]:
        """The arrays that have values."""
        pairs = zip(self.paths, self.arrays, strict=True)
        return {path: leaf for path, leaf in pairs if not isinstance(leaf, jax.ShapeDtypeStruct)}

    def abstract(self, arrays: Sequence[Leaf] | None = None) -> "Flat":
        """The same tree with the shapes of its arrays, or of these. It keeps no memory alive."""
        shapes = [shape_of(array) for array in (self.arrays if arrays is None else arrays)]
        return self._with_arrays(shapes)

    def _with_arrays(self, arrays: Sequence[Leaf]) -> "Flat":
        return self.with_leaves(dict(zip(self.paths, arrays, strict=True)))


def _walk(tree: PyTree) -> Iterator[tuple[str, Leaf, PathAndBox]]:
    """Each leaf with its path. A box around one leaf adds nothing to the path."""
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box_or_none):
        inner = jax.tree.leaves_with_path(node, _is_none) if is_box(node) else [((), node)]
        for rest, leaf in inner:
            all_keys = keys if len(inner) == 1 else (*keys, *rest)
            yield keystr(all_keys, simple=True, separator="/"), leaf, (keys, node)


def _is_none(node: object) -> bool:
    return node is None


def _is_box_or_none(node: object) -> bool:
    return node is None or is_box(node)
