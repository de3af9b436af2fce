"""Multiply parts of parameter leaves by factors."""

import functools
from collections.abc import Iterable, Sequence

import jax
from jax import Array, numpy as jnp

from jinit.graph.views import View
from jinit.initializers.precision import scale_to
from jinit.structure.layer import Part


def rescale(leaves: Sequence[Array], factors: Iterable[tuple[Part, Array]]) -> list[Array]:
    """Each factor is one number, or one for each slice of its part."""
    leaves = list(leaves)
    for part, factor in factors:
        leaves[part.leaf] = _rescale(leaves[part.leaf], part.view, factor)
    return leaves


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _rescale(leaf: Array, view: View, factor: Array) -> Array:
    if factor.size == 1 and view.size == view.total:
        return scale_to(leaf, factor.reshape(()), leaf.dtype)
    slices = scale_to(view.read(leaf).reshape(factor.size, -1), factor.reshape(-1, 1), leaf.dtype)
    return view.write(jnp.asarray(leaf), slices).reshape(leaf.shape)
