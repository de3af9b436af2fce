"""Kernels that preserve lengths: orthogonal, delta-orthogonal and the identity.

Saxe et al. 2014, arxiv.org/abs/1312.6120
Xiao et al. 2018, arxiv.org/abs/1806.05393
"""

import dataclasses

import numpy as np
from jax import Array, numpy as jnp
from jax.typing import DTypeLike

from jinit.common.arguments import as_count, as_scale
from jinit.common.types import Scale
from jinit.initializers.base import Initializer, Moments, Shape, factory
from jinit.initializers.fans import Axes, Layout
from jinit.initializers.haar import haar
from jinit.initializers.structured import Structured, at_centre, taps


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Orthogonal(Structured):
    blocks: int = 1

    def build(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        parts, rows, columns = self._matrices(shape)
        matrices = haar(key, shape[0] * parts, rows, columns, dtype)
        return matrices.reshape(shape[0], parts, rows, columns).swapaxes(1, 2).reshape(shape)

    def unit_moments(self, shape: Shape) -> Moments:
        return Moments(0.0, 1 / max(self._matrices(shape)[1:]), -1.0, 1.0)

    def _matrices(self, shape: Shape) -> tuple[int, int, int]:
        parts = self.blocks * self.layout.groups
        if shape[-1] % parts:
            raise ValueError(f"{self!r} cannot cut {shape[-1]} columns into {parts} equal blocks.")
        return parts, taps(shape) * shape[-2], shape[-1] // parts


class DeltaOrthogonal(Orthogonal):
    def build(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        return at_centre(super().build(key, (shape[0], *shape[-2:]), dtype), shape)

    def unit_moments(self, shape: Shape) -> Moments:
        return super().unit_moments((shape[0], *shape[-2:])).diluted(1 / taps(shape))


class Identity(Structured):
    is_random = False

    def build(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        groups = self.layout.groups
        matrix = jnp.eye(shape[-2], shape[-1] // groups, dtype=dtype)
        return at_centre(jnp.tile(matrix, (shape[0], 1, groups)), shape)

    def unit_moments(self, shape: Shape) -> Moments:
        longer = max(shape[-2], shape[-1] // self.layout.groups)
        return Moments(1.0, 0.0, 1.0, 1.0).diluted(1 / (taps(shape) * longer))


@factory
def orthogonal(
    scale: Scale = 1.0,
    column_axis: int = -1,
    dtype: DTypeLike | None = None,
    *,
    batch_axis: Axes = (),
    blocks: int = 1,
) -> Initializer:
    """`scale` times a uniformly random (Haar) orthogonal matrix (Saxe et al. 2014).

    All axes but `column_axis` and `batch_axis` form the rows. The columns are orthonormal, or the
    rows if they are fewer. The values differ from JAX's for the same key; their law is the same.

    Args:
        scale: The singular value.
        column_axis: The axis of the layer's units.
        dtype: Used if the call gives none.
        batch_axis: The axes of a stack, each slice of which is orthogonal.
        blocks: The number of fused layers along the columns, such as 4 for an LSTM's gates.

    >>> gate = jinit.orthogonal(blocks=4)(jax.random.key(0), (8, 32))[:, :8]
    >>> bool(jnp.allclose(gate.T @ gate, jnp.eye(8), atol=1e-5))
    True
    """
    layout = Layout(in_axis=(), out_axis=column_axis, batch_axis=batch_axis)
    return Orthogonal(
        layout, scale=as_scale("scale", scale), blocks=as_count("blocks", blocks), dtype=dtype
    )


@factory
def delta_orthogonal(
    scale: Scale = 1.0,
    column_axis: int = -1,
    dtype: DTypeLike | None = None,
    *,
    batch_axis: Axes = (),
    groups: int = 1,
) -> Initializer:
    """A convolution that is orthogonal at its centre tap and zero elsewhere (Xiao et al. 2018).

    The last two axes are the channels, and `column_axis` says which of them is the output.

    >>> kernel = jinit.delta_orthogonal()(jax.random.key(0), (3, 3, 8, 4))
    >>> round(float(jnp.sum(kernel[1, 1] ** 2)), 3), float(jnp.sum(kernel[0] ** 2))
    (4.0, 0.0)
    """
    if column_axis not in (-1, -2, 0, 1):
        raise ValueError(f"column_axis must be -1 or -2, a channel axis; got {column_axis}.")
    in_axis, out_axis = (-2, -1) if column_axis % 2 else (-1, -2)
    layout = Layout(in_axis=in_axis, out_axis=out_axis, batch_axis=batch_axis, groups=groups)
    return DeltaOrthogonal(layout, as_scale("scale", scale), dtype=dtype)


@factory
def identity(
    scale: Scale = 1.0, dtype: DTypeLike | None = None, *, batch_axis: Axes = (), groups: int = 1
) -> Initializer:
    """A layer that copies its input: the identity matrix, or a convolution's Dirac kernel.

    Each of the `groups` copies as many channels as both of its sides have.

    >>> jinit.identity()(jax.random.key(0), (2, 3)).tolist()
    [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """
    layout = Layout(batch_axis=batch_axis, groups=groups)
    return Identity(layout, as_scale("scale", scale), dtype=dtype)
