"""Where the entries of a rearranged array came from.

Reshapes, transposes, broadcasts and slices of an array are all strided views of it, as in NumPy.
Here one axis may be made of several strides, so that no reshape needs a copy.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from jax import Array, lax

from jinit.graph.program import COPIES, RESHAPES, Op


class Factor(NamedTuple):
    size: int
    stride: int


Axis = tuple[Factor, ...]


class NotAView(Exception):
    """The rearrangement cannot be described by strides."""


@dataclasses.dataclass(frozen=True)
class View:
    """A strided part of a base array that has `total` entries."""

    total: int
    offset: int
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, shape: Sequence[int]) -> Self:
        """All of an array, as it is."""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        axes = (() if n == 1 else (Factor(n, s),) for n, s in zip(shape, strides, strict=True))
        return cls(math.prod(shape), 0, tuple(axes))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(extent, self.axes))

    @property
    def factors(self) -> Axis:
        return sum(self.axes, ())

    @property
    def size(self) -> int:
        """The number of distinct entries."""
        return extent(real(self.factors))

    @property
    def region(self) -> tuple[int, Axis]:
        """Equal for views of the same entries, however they are arranged."""
        return self.offset, _merged(sorted(real(self.factors), key=lambda f: -f.stride))

    @property
    def is_plain(self) -> bool:
        """Whether it is all of the base, in the base's own order."""
        return _merged(self.factors) == (Factor(self.total, 1),)

    def with_axes(self, axes: Iterable[Axis]) -> "View":
        return View(self.total, self.offset, tuple(axes))

    def reshape(self, shape: Sequence[int]) -> "View":
        remaining, axes = list(_merged(self.factors))[::-1], []
        for size in shape:
            axis = []
            while size > 1:
                factor = remaining.pop()
                taken = min(size, factor.size)
                if size % taken or factor.size % taken:
                    raise NotAView
                if (left := factor.size // taken) > 1:
                    remaining.append(Factor(left, factor.stride))
                axis.append(Factor(taken, factor.stride * left))
                size //= taken
            axes.append(tuple(axis))
        return self.with_axes(axes)

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> "View":
        factors = _merged(self.axes[axis])
        if (start, stop, step) == (0, extent(factors), 1):
            return self
        major, minor = factors[0], factors[1:]
        unit = extent(minor)
        if start % unit or stop % unit or (minor and step > 1) or stop <= start:
            raise NotAView
        size = len(range(start // unit, stop // unit, step))
        kept = (Factor(size, major.stride * step), *minor) if size > 1 else minor
        axes = (*self.axes[:axis], kept, *self.axes[axis + 1 :])
        return View(self.total, self.offset + start // unit * major.stride, axes)

    def through(self, op: Op) -> list["View"]:
        """The views that the op's outputs are, if this is its operand."""
        name, params, shape = op.name, op.params, op.output.shape
        if name in COPIES:
            return [self]
        if (name in RESHAPES and params.get("dimensions") is None) or name == "squeeze":
            return [self.reshape(shape)]
        if name == "transpose":
            return [self.with_axes(self.axes[axis] for axis in params["permutation"])]
        if name == "broadcast_in_dim":
            kept = dict(zip(params["broadcast_dimensions"], self.axes, strict=True))
            repeated = [(Factor(size, 0),) if size > 1 else () for size in shape]
            return [self.with_axes(kept.get(axis) or repeated[axis] for axis in range(len(shape)))]
        if name == "slice":
            view, steps = self, params["strides"] or [1] * len(shape)
            bounds = zip(params["start_indices"], params["limit_indices"], steps, strict=True)
            for axis, bound in enumerate(bounds):
                view = view.slice(axis, *map(int, bound))
            return [view]
        if name in ("split", "unstack"):
            sizes = map(int, params.get("sizes", [1] * len(op.outputs)))
            edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            parts = (self.slice(params["axis"], *edge) for edge in edges)
            return [part.reshape(out.shape) for part, out in zip(parts, op.outputs, strict=True)]
        raise NotAView

    def write(self, base: Array | None, values: Array) -> Array:
        """The base with `values` in this view's place. A view of everything needs no base."""
        factors = real(self.factors)
        order = sorted(range(len(factors)), key=lambda i: -factors[i].stride)
        values = values.reshape([factor.size for factor in factors]).transpose(order)
        if base is None or self.size == self.total:
            return values
        grid, start, sizes = self.box()
        return lax.dynamic_update_slice(base.reshape(grid), values.reshape(sizes), start)

    def read(self, base: Array) -> Array:
        """The distinct entries of the base that this view shows, one axis for each factor."""
        grid, start, sizes = self.box()
        factors = real(self.factors)
        order = sorted(range(len(factors)), key=lambda i: -factors[i].stride)
        box = lax.slice(base.reshape(grid), start, np.add(start, sizes).tolist())
        return box.reshape(sizes[1:-1]).transpose(np.argsort(order).tolist())

    def box(self) -> tuple[list[int], list[int], list[int]]:
        """A shape for the base in which the view is one box, and that box's corner and size."""
        factors = sorted(real(self.factors), key=lambda f: -f.stride)
        pairs = list(itertools.pairwise([self.total, *(factor.stride for factor in factors), 1]))
        if any(outer % inner for outer, inner in pairs):
            raise NotAView
        grid = [1, *(outer // inner for outer, inner in pairs)]
        start = [int(index) for index in np.unravel_index(self.offset, grid)]
        sizes = [1, *(factor.size for factor in factors), 1]
        if any(a + n > limit for a, n, limit in zip(start, sizes, grid, strict=True)):
            raise NotAView
        return grid, start, sizes


def extent(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def real(factors: Iterable[Factor]) -> Axis:
    """The factors that are not broadcasts."""
    return tuple(factor for factor in factors if factor.stride)


def _merged(factors: Iterable[Factor]) -> Axis:
    merged: list[Factor] = []
    for factor in factors:
        if merged and merged[-1].stride == factor.size * factor.stride:
            factor = Factor(merged.pop().size * factor.size, factor.stride)
        merged.append(factor)
    return tuple(merged)
