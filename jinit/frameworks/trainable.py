"""The leaves that an optimizer updates, in the tree that the model's own training loop uses."""

from collections.abc import Sequence

import jax
from jax import Array, numpy as jnp

from jinit.common.types import PyTree
from jinit.frameworks.adapters import Adapter
from jinit.frameworks.trees import Flat


class Trainable:
    """Goes between a model's flat leaves and that tree, which optax's masks rely on."""

    def __init__(self, adapter: Adapter, template: Flat) -> None:
        self._adapter = adapter
        self._template = template
        self.positions: list[int] = []
        for position, (path, box) in enumerate(template.boxes):
            is_inexact = jnp.issubdtype(template.arrays[position].dtype, jnp.inexact)
            if is_inexact and adapter.is_trainable(path, box):
                self.positions.append(position)

    def tree(self, leaves: Sequence[Array]) -> PyTree:
        """The trainable leaves in the model's structure, with None for anything else."""
        chosen: dict[str, Array | None] = dict.fromkeys(self._template.leaves)
        for position in self.positions:
            chosen[self._template.paths[position]] = leaves[position]
        whole = self._template.with_leaves(chosen).tree
        return self._adapter.trained_part(whole)

    def merge(self, tree: PyTree, leaves: Sequence[Array]) -> list[Array]:
        """`leaves`, with the trainable ones taken from `tree`."""
        merged = list(leaves)
        for position, leaf in zip(self.positions, jax.tree.leaves(tree), strict=True):
            merged[position] = leaf
        return merged
