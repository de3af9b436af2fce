"""Rewrite a function's convolutions into the forms that XLA runs fast on the CPU.

Inside a loop, XLA does not put a convolution's axes in order, and falls back on a kernel that is
over 20 times slower. It also multiplies out the zeros in a strided convolution's gradient, and
leaves its vector units half idle on narrow layers. The results differ only by rounding.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax import Array, lax, numpy as jnp

from jinit.common.types import Function
from jinit.graph.program import Op, Parameters, Program
from jinit.graph.rewriting import rewrite

_FEWEST_FAST_CHANNELS = 17


def with_fast_convolutions(function: Function) -> Function:
    """The same function, to be compiled for the CPU. Differentiate first, then apply this."""

    def replacement(op: Op) -> Function | None:
        return partial(_convolve, op.params) if can_rewrite(op) else None

    return rewrite(function, replacement)


def compile_for_backend(function: Function, program: Program) -> Function:
    """`jax.jit`, for a function that replays this program once."""
    in_loop = any(op.loops and can_rewrite(op) for op in program.ops)
    on_cpu = jax.default_backend() == "cpu"
    return jax.jit(with_fast_convolutions(function) if in_loop and on_cpu else function)


def can_rewrite(op: Op) -> bool:
    if op.name != "conv_general_dilated" or op.output.sealed or not op.output.size:
        return False
    return op.params["feature_group_count"] == op.params["batch_group_count"] == 1


def slow_in_loops(program: Program) -> list[Op]:
    """The convolutions that cannot be rewritten, and so must stay out of compiled loops."""
    return [op for op in program.ops if op.name == "conv_general_dilated" and not can_rewrite(op)]


def _convolve(params: Parameters, x: Array, kernel: Array) -> list[Array]:
    (batch, features, *space), (outputs, inputs, *window), result = params["dimension_numbers"]
    if batch == x.ndim - 1:  # A kernel's gradient. Two simple transposes beat one scattered one.
        x = lax.optimization_barrier(x.transpose(*space, features, batch))
        x = jnp.moveaxis(x, -1, 0)
    else:
        x = x.transpose(batch, *space, features)
    y = _channels_last(params, x, kernel.transpose(*window, inputs, outputs))
    return [y.transpose(np.argsort([result[0], *result[2:], result[1]]).tolist())]


def _channels_last(params: Parameters, x: Array, kernel: Array) -> Array:
    """Along each axis, a group of neighbouring outputs is computed as channels of one position."""
    rank, channels = x.ndim - 2, kernel.shape[-1]
    groups = list(params["lhs_dilation"])
    if rank and math.prod(groups) == 1 and max(kernel.shape[-2:]) < _FEWEST_FAST_CHANNELS:
        groups[-1] = math.ceil(2 * (_FEWEST_FAST_CHANNELS - 1) / channels)
    strides, padding = list(params["window_strides"]), list(params["padding"])
    spacings, lengths = list(params["rhs_dilation"]), []
    for axis, group in enumerate(groups):
        dilation = params["lhs_dilation"][axis]
        size = x.shape[axis + 1]
        low, high = padding[axis]
        taps = spacings[axis] * np.arange(kernel.shape[axis])
        lengths.append(int((size - 1) * dilation + low + high - taps[-1]) // strides[axis] + 1)
        if group > 1:
            reads = strides[axis] * np.arange(group)[:, None] + taps - low
            kernel, first = _grouped_kernel(kernel, axis, reads, dilation)
            strides[axis], spacings[axis] = group * strides[axis] // dilation, 1
            reach = (lengths[axis] - 1) // group * strides[axis] + kernel.shape[axis]
            padding[axis] = -first, first + reach - size

    x_axes = (0, rank + 1, *range(1, rank + 1))
    axes = lax.ConvDimensionNumbers(x_axes, (rank + 1, rank, *range(rank)), x_axes)
    x, kernel = lax.optimization_barrier((x, kernel))  # Or XLA folds the transposes back in.
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    y = lax.conv_general_dilated(x, kernel, strides, padding, None, spacings, axes, **options)
    return _ungrouped(lax.optimization_barrier(y), groups, lengths)


def _grouped_kernel(
    kernel: Array, axis: int, reads: np.ndarray, dilation: int
) -> tuple[Array, int]:
    """`reads[member, tap]` is a place in the dilated input. Also gives the first real one read."""
    members, taps = np.nonzero(reads % dilation == 0)
    places = reads[members, taps] // dilation if taps.size else taps
    first, last = (int(places.min()), int(places.max())) if taps.size else (0, 0)
    table = np.full((last - first + 1, len(reads)), kernel.shape[axis])
    table[places - first, members] = taps
    taken = jnp.moveaxis(jnp.take(kernel, table, axis, fill_value=0), axis + 1, -2)
    return taken.reshape(*taken.shape[:-2], -1), first


def _ungrouped(y: Array, groups: Sequence[int], lengths: Sequence[int]) -> Array:
    """The channels are `(*reversed(groups), outputs)`, because each axis put its group first."""
    rank = len(groups)
    y = y.reshape(*y.shape[:-1], *groups[::-1], -1)
    order = [0]
    for axis in range(rank):  # Each axis, and then its group.
        order += [1 + axis, 2 * rank - axis]
    y = y.transpose(*order, -1)
    sizes = [count * group for count, group in zip(y.shape[1:-1:2], groups, strict=True)]
    y = y.reshape(len(y), *sizes, -1)
    return y[:, *(slice(length) for length in lengths)]
