"""Multiply the weights that layers apply by factors, however those weights are stored."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
from jax import Array, numpy as jnp

from jinit.graph.views import View
from jinit.initializers.precision import scale_to
from jinit.structure.parts import Part
from jinit.structure.weights.forms import PLAIN, Form


class Tensor(NamedTuple):
    """A weight or a bias whose scale can be set."""

    part: Part
    form: Form = PLAIN


def rescale(leaves: Sequence[Array], factors: Iterable[tuple[Tensor, Array]]) -> list[Array]:
    """Each factor is one number, or one for each slice of its tensor."""
    leaves = list(leaves)
    for (part, form), factor in factors:
        if form.normalization:
            _rescale_gain(leaves, part, form, factor)
        elif form.offset:
            applied = form.applied(part, leaves).reshape(factor.size, -1) * factor.reshape(-1, 1)
            leaves[part.leaf] = part.write(leaves, form.without_factor_and_offset(applied))
        else:
            leaves[part.leaf] = _multiplied(leaves[part.leaf], part.view, factor)
    return leaves


def _rescale_gain(leaves: list[Array], part: Part, form: Form, factor: Array) -> None:
    assert form.gain is not None
    gain, direction = form.gain, form.gain.direction
    if factor.size == 1 and part.region == direction.region:
        growth = factor.reshape(())
    else:  # One gain may span several slices or blocks. Then the direction changes too.
        scaled = direction.read({part.leaf: _multiplied(leaves[part.leaf], part.view, factor)})
        growth = form.sizes(scaled) / form.sizes(direction.read(leaves))
        leaves[part.leaf] = direction.write(leaves, scaled / growth)
    leaves[gain.part.leaf] = gain.write(leaves, growth * gain.read(leaves))


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _multiplied(leaf: Array, view: View, factor: Array) -> Array:
    if factor.size == 1 and view.size == view.total:
        return scale_to(leaf, factor.reshape(()), leaf.dtype)
    slices = scale_to(view.read(leaf).reshape(factor.size, -1), factor.reshape(-1, 1), leaf.dtype)
    return view.write(jnp.asarray(leaf), slices).reshape(leaf.shape)
