"""Build one leaf from its assignments."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.initializers.base import Initializer, Moments, Shape
from jinit.initializers.sparse import Masked
from jinit.network.views import View
from jinit.recipes.planning import Assignment


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Assembled(Initializer):
    """Each view of the leaf is drawn by its own initializer. What no view covers is zero."""

    views: tuple[View, ...]
    initializers: tuple[Initializer, ...]

    def draw(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        blocks = []
        for view, initializer in zip(self.views, self.initializers, strict=True):
            if isinstance(initializer, Masked):  # Its mask is laid out like the leaf.
                mask = view.read(jnp.broadcast_to(initializer.mask, shape)).reshape(view.shape)
                initializer = dataclasses.replace(initializer, mask=mask)
            own_key = jax.random.fold_in(key, view.offset % 2**32) if view.offset else key
            blocks.append(initializer(own_key, view.shape, dtype))
        return _place(self.views, blocks, shape)

    def moments(self, shape: Shape) -> Moments:
        raise TypeError("Each block has its own variance. See jinit.plan.")


def leaf_initializer(assignments: Sequence[Assignment]) -> Initializer:
    """One initializer for all assignments of a leaf. Earlier ones win where they overlap."""
    drawn = [(x.part.view, x.initializer) for x in assignments if x.initializer is not None]
    views, initializers = zip(*drawn, strict=True)
    first = initializers[0]
    if covers(assignments) and not first.needs_layout and all(x == first for x in initializers):
        return first
    return Assembled(views, initializers)


def covers(assignments: Sequence[Assignment]) -> bool:
    """Whether the assignments leave nothing of their leaf as it was."""
    views = [x.part.view for x in assignments if x.initializer is not None]
    return bool(views) and sum(view.size for view in views) >= views[0].total


def keep_rest(assignments: Sequence[Assignment], drawn: Array, old: Array) -> Array:
    """`drawn` where the assignments reach, and `old` elsewhere."""
    for view in (x.part.view for x in assignments if x.initializer is not None):
        old = view.write(old, view.read(drawn)).reshape(drawn.shape)
    return old


@functools.partial(jax.jit, static_argnums=(0, 2))
def _place(views: tuple[View, ...], blocks: list[Array], shape: Shape) -> Array:
    leaf = jnp.zeros(shape, blocks[0].dtype)
    for view, block in zip(views[::-1], blocks[::-1], strict=True):
        leaf = view.write(leaf, block)
    return leaf.reshape(shape)
