"""Build one leaf from its assignments."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.graph.views import View
from jinit.initializers.base import Initializer, Moments, Shape
from jinit.planning.plans import Assignment, for_view
from jinit.structure.overlaps import covers_leaf


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Assembled(Initializer):
    """Each view of the leaf is drawn by its own initializer. What no view covers is zero."""

    views: tuple[View, ...]
    initializers: tuple[Initializer, ...]

    def draw(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        blocks = []
        for view, initializer in zip(self.views, self.initializers, strict=True):
            own_key = jax.random.fold_in(key, view.offset % 2**32) if view.offset else key
            blocks.append(for_view(initializer, view, shape)(own_key, view.shape, dtype))
        return _place(self.views, blocks, shape)

    def moments(self, shape: Shape) -> Moments:
        raise TypeError("Each block has its own variance. See jinit.plan.")


def leaf_initializer(assignments: Sequence[Assignment]) -> Initializer:
    """One initializer for all assignments of a leaf. Earlier ones win where they overlap."""
    views, initializers = [], []
    for assignment in assignments:
        if assignment.initializer is not None:
            views.append(assignment.part.view)
            initializers.append(assignment.initializer.in_blocks())
    first = initializers[0]
    is_uniform = all(initializer == first for initializer in initializers)
    if is_uniform and not first.needs_layout and covers(assignments):
        return first
    return Assembled(views=tuple(views), initializers=tuple(initializers))


def covers(assignments: Sequence[Assignment]) -> bool:
    """Whether the assignments leave nothing of their leaf as it was."""
    if any(assignment.initializer is None for assignment in assignments):
        return False
    return covers_leaf([assignment.part for assignment in assignments])


def keep_rest(assignments: Sequence[Assignment], drawn: Array, old: Array) -> Array:
    """`drawn` where the first assignment to reach an entry has an initializer; else `old`."""
    leaf = old
    for assignment in reversed(assignments):
        view = assignment.part.view
        source = old if assignment.initializer is None else drawn
        leaf = view.write(leaf, view.read(source).astype(old.dtype)).reshape(drawn.shape)
    return leaf


@functools.partial(jax.jit, static_argnums=(0, 2))
def _place(views: tuple[View, ...], blocks: list[Array], shape: Shape) -> Array:
    leaf = jnp.zeros(shape, blocks[0].dtype)
    for view, block in zip(views[::-1], blocks[::-1], strict=True):
        leaf = view.write(leaf, block)
    return leaf.reshape(shape)
