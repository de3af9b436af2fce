"""Where the entries of a rearranged array came from.

Reshapes, transposes, broadcasts and slices of an array are all strided views of it, as in NumPy.
Here one axis may be made of several spans, so that no reshape needs a copy.

>>> right_half = View.of((2, 4)).slice(axis=1, start=2, stop=4)
>>> right_half.read(jnp.arange(8)).tolist()
[[2, 3], [6, 7]]
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jax import Array, lax

from jinit.graph.primitives import Effect
from jinit.graph.program import Op, Value


class Span(NamedTuple):
    """`size` entries that lie `stride` apart. A broadcast has a stride of 0."""

    size: int
    stride: int


Axis: TypeAlias = tuple[Span, ...]
"""Its spans, from major to minor. An axis of length 1 has none."""


class NotAView(Exception):
    """The rearrangement cannot be described by strides."""


class Box(NamedTuple):
    """A shape for the base in which a view is one box, and that box's corner and shape."""

    grid: tuple[int, ...]
    corner: tuple[int, ...]
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class View:
    """A strided part of a base array that has `total` entries."""

    total: int
    offset: int
    axes: tuple[Axis, ...]

    @staticmethod
    def of(shape: Sequence[int]) -> "View":
        """All of an array, as it is."""
        return _whole(tuple(shape))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(extent, self.axes))

    @property
    def spans(self) -> Axis:
        return joined(self.axes)

    @functools.cached_property
    def size(self) -> int:
        """The number of distinct entries."""
        return extent(distinct(self.spans))

    @functools.cached_property
    def varying_axes(self) -> tuple[int, ...]:
        """The axes along which the entries differ."""
        return tuple(number for number, axis in enumerate(self.axes) if distinct(axis))

    @functools.cached_property
    def region(self) -> tuple[int, Axis]:
        """Equal for views of the same entries, however they are arranged."""
        return self.offset, _merged(_in_base_order(distinct(self.spans)))

    @property
    def is_plain(self) -> bool:
        """Whether it is all of the base, in the base's own order."""
        return _merged(self.spans) == (Span(self.total, 1),)

    def with_axes(self, axes: Iterable[Axis]) -> "View":
        return _shared(self.total, self.offset, tuple(axes))

    def reshape(self, shape: Sequence[int]) -> "View":
        if tuple(shape) == self.shape and all(len(axis) <= 1 for axis in self.axes):
            return self
        remaining = list(reversed(_merged(self.spans)))
        axes = []
        for size in shape:
            axis = []
            while size > 1:
                span = remaining.pop()
                taken = min(size, span.size)
                if size % taken or span.size % taken:
                    raise NotAView
                left = span.size // taken
                if left > 1:
                    remaining.append(Span(left, span.stride))
                axis.append(Span(taken, span.stride * left))
                size //= taken
            axes.append(tuple(axis))
        return self.with_axes(axes)

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> "View":
        spans = _merged(self.axes[axis])
        if (start, stop, step) == (0, extent(spans), 1):
            return self
        if stop <= start:
            raise NotAView
        major, minor = spans[0], spans[1:]
        unit = extent(minor)
        if start % unit or stop % unit or (minor and step > 1):
            raise NotAView
        size = len(range(start // unit, stop // unit, step))
        kept = (Span(size, major.stride * step), *minor) if size > 1 else minor
        axes = (*self.axes[:axis], kept, *self.axes[axis + 1 :])
        return View(total=self.total, offset=self.offset + start // unit * major.stride, axes=axes)

    def broadcast(self, shape: Sequence[int], kept: Iterable[int]) -> "View":
        """As `lax.broadcast_in_dim`: the view's own axes go to the places in `kept`."""
        own = dict(zip(kept, self.axes, strict=True))
        axes = []
        for place, size in enumerate(shape):
            repeated = (Span(size, 0),) if size > 1 else ()
            axes.append(own.get(place) or repeated)
        return self.with_axes(axes)

    def output_of(self, op: Op, output: Value) -> "View":
        """The view that this output of the op is, if this is its operand.

        A pointwise op counts as leaving each entry in its place.
        """
        name, params, shape = op.name, op.params, output.shape
        if op.effect is Effect.COPY:
            return self
        if op.effect is Effect.POINTWISE:
            return self.broadcast(shape, kept=range(len(self.axes)))
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            return self.reshape(shape)
        if name == "transpose":
            return self.with_axes(self.axes[axis] for axis in params["permutation"])
        if name == "broadcast_in_dim":
            return self.broadcast(shape, kept=params["broadcast_dimensions"])
        if name == "tile":
            return self._tiled(params["reps"])
        if name == "slice":
            return self._sliced(op)
        if name in ("split", "unstack"):
            return self._split(op, output)
        raise NotAView

    def write(self, base: Array | None, values: Array) -> Array:
        """The base with `values` in this view's place. A view of everything needs no base."""
        sizes = [span.size for span in distinct(self.spans)]
        values = values.reshape(sizes).transpose(self._base_order())
        if base is None or self.size == self.total:
            return values
        box = self.box()
        return lax.dynamic_update_slice(
            base.reshape(box.grid), values.reshape(box.shape), box.corner
        )

    def read(self, base: Array) -> Array:
        """The distinct entries of the base that this view shows, one axis for each span."""
        box = self.box()
        limits = np.add(box.corner, box.shape).tolist()
        entries = lax.slice(base.reshape(box.grid), box.corner, limits)
        return entries.reshape(box.shape[1:-1]).transpose(np.argsort(self._base_order()).tolist())

    def box(self) -> Box:
        """Raises `NotAView` if the view cannot be read and written as one."""
        return self._box

    @functools.cached_property
    def _box(self) -> Box:
        grid, shape = _grid(self.total, distinct(self.spans))
        corner = []
        rest = self.offset
        for size, limit in zip(reversed(shape), reversed(grid), strict=True):
            rest, start = divmod(rest, limit)
            if start + size > limit:
                raise NotAView
            corner.append(start)
        return Box(grid=grid, corner=tuple(reversed(corner)), shape=shape)

    def _base_order(self) -> list[int]:
        spans = distinct(self.spans)
        return sorted(range(len(spans)), key=lambda position: -spans[position].stride)

    def _tiled(self, repeats: Sequence[int]) -> "View":
        axes = []
        for count, axis in zip(repeats, self.axes, strict=True):
            axes.append((Span(count, 0), *axis) if count > 1 else axis)
        return self.with_axes(axes)

    def _sliced(self, op: Op) -> "View":
        starts, stops = op.params["start_indices"], op.params["limit_indices"]
        steps = op.params["strides"] or [1] * len(starts)
        view = self
        for axis, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
            view = view.slice(axis, int(start), int(stop), int(step))
        return view

    def _split(self, op: Op, output: Value) -> "View":
        position = output.index - op.output.index
        if op.name == "unstack":
            start, size = position, 1
        else:
            sizes = op.params["sizes"]
            start, size = int(sum(sizes[:position])), int(sizes[position])
        return self.slice(op.params["axis"], start, start + size).reshape(output.shape)


# A model's layers have few shapes, so equal views are one object, which remembers what it computed.
_shared = functools.lru_cache(maxsize=1024)(View)


@functools.lru_cache(maxsize=1024)
def _whole(shape: tuple[int, ...]) -> View:
    axes: list[Axis] = []
    stride = 1
    for size in reversed(shape):
        axes.append(() if size == 1 else (Span(size, stride),))
        stride *= size
    return View(total=stride, offset=0, axes=tuple(reversed(axes)))


@functools.lru_cache(maxsize=1024)
def _grid(total: int, spans: Axis) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A shape for the base in which each span is part of one axis, and the spans' sizes in it."""
    ordered = _in_base_order(spans)
    grid = [1]
    for outer, inner in itertools.pairwise([total, *(span.stride for span in ordered), 1]):
        if outer % inner:
            raise NotAView
        grid.append(outer // inner)
    return tuple(grid), (1, *(span.size for span in ordered), 1)


def extent(spans: Iterable[Span]) -> int:
    return math.prod([span.size for span in spans])


def joined(axes: Iterable[Axis]) -> Axis:
    """Several axes as one."""
    return tuple(itertools.chain.from_iterable(axes))


def distinct(spans: Iterable[Span]) -> Axis:
    """The spans that are not broadcasts."""
    return tuple([span for span in spans if span.stride])


def _in_base_order(spans: Iterable[Span]) -> list[Span]:
    return sorted(spans, key=lambda span: -span.stride)


def _merged(spans: Iterable[Span]) -> Axis:
    merged: list[Span] = []
    for span in spans:
        if merged and merged[-1].stride == span.size * span.stride:
            merged[-1] = Span(merged[-1].size * span.size, span.stride)
        else:
            merged.append(span)
    return tuple(merged)
