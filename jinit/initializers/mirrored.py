"""The looks-linear start (Balduzzi et al. 2017, arxiv.org/abs/1702.08591)."""

import dataclasses

import jax
import numpy as np
from jax import Array, numpy as jnp
from jax.typing import DTypeLike

from jinit.common.arguments import as_scale
from jinit.common.types import Scale
from jinit.initializers.base import Initializer, Moments, Shape, factory
from jinit.initializers.distributions import Normal
from jinit.initializers.fans import Axes, Layout
from jinit.initializers.haar import haar
from jinit.initializers.sampling import sample
from jinit.initializers.structured import Structured, at_centre, taps


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mirrored(Structured):
    inputs: bool
    outputs: bool
    centred: bool
    positions: int = 1
    """How often the mirrored channels repeat along the input axis, as they do after flattening."""

    def build(self, key: Array, shape: Shape, dtype: np.dtype) -> Array:
        repeats, channels, rows, columns = self._core(shape)
        u = haar(key, shape[0], repeats * rows, columns, dtype)
        if self.outputs:
            halves = [u, -u]
            if shape[-1] % 2:
                spare = Normal(max(repeats * rows, columns) ** -0.5, 0.0)
                halves.append(sample(spare, jax.random.fold_in(key, 1), (*u.shape[:2], 1), dtype))
            u = jnp.concatenate(halves, axis=-1)
        u = u.reshape(shape[0], repeats, rows, shape[-1])
        if self.inputs:
            u = jnp.concatenate([u, -u, jnp.zeros_like(u[:, :, : channels % 2])], axis=2)
        return at_centre(u, shape) if self.centred else u.reshape(shape)

    def unit_moments(self, shape: Shape) -> Moments:
        repeats, _, rows, columns = self._core(shape)
        filled_rows = repeats * rows * (2 if self.inputs else 1)
        share = filled_rows / (taps(shape) * shape[-2])
        return Moments(0.0, 1 / max(repeats * rows, columns), kurtosis=6.0).diluted(share)

    def _core(self, shape: Shape) -> tuple[int, int, int, int]:
        """How often the channels repeat, their number, and U's rows per repeat and its columns."""
        if self.layout.groups > 1:
            raise ValueError(f"{self!r} cannot pair the channels of a grouped convolution.")
        channels = shape[-2] // self.positions
        rows = channels // 2 if self.inputs else channels
        columns = shape[-1] // 2 if self.outputs else shape[-1]
        if not (rows and columns):
            side = "outputs" if rows else "inputs"
            raise ValueError(f"{self!r} needs at least two {side} to mirror. Pass {side}=False.")
        return self.positions * (1 if self.centred else taps(shape)), channels, rows, columns


@factory
def mirrored(
    scale: Scale = 1.0,
    dtype: DTypeLike | None = None,
    *,
    inputs: bool = True,
    outputs: bool = True,
    centred: bool = True,
    batch_axis: Axes = (),
) -> Initializer:
    """`[[U, -U], [-U, U]]` for orthogonal U: the looks-linear start (Balduzzi et al. 2017).

    relu, gelu and silu all have `f(x) - f(-x) = x`, so a plain network of these kernels starts as
    an isometry at any depth. In an odd width, the last unit has no partner: it gets random weights
    in and zeros out, so it changes nothing and still learns.

    Args:
        scale: The singular value of U.
        dtype: Used if the call gives none.
        inputs: Whether the inputs are mirrored. Pass False for the first layer.
        outputs: Whether to mirror the outputs. Pass False for the last layer.
        centred: Whether a convolution has U at its centre tap alone, or spread over its window.
        batch_axis: The axes of a stack of layers.

    >>> first = jinit.mirrored(inputs=False)(jax.random.key(0), (4, 8))
    >>> last = jinit.mirrored(outputs=False)(jax.random.key(1), (8, 4))
    >>> round(float(jnp.linalg.norm(jax.nn.gelu(jnp.ones(4) @ first) @ last)), 4)
    2.0
    """
    layout = Layout(batch_axis=batch_axis)
    return Mirrored(
        layout,
        scale=as_scale("scale", scale),
        inputs=inputs,
        outputs=outputs,
        centred=centred,
        dtype=dtype,
    )
