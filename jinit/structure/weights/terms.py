"""A weight as views of leaves, and how those views follow it through rearrangements."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jinit.graph.axes import Move, axis_before
from jinit.graph.primitives import KEEPS_ENTRIES, Effect
from jinit.graph.program import Op, Value
from jinit.graph.views import Axis, NotAView, Span, View, distinct, extent, joined
from jinit.structure.parts import Part
from jinit.structure.weights.forms import PLAIN, Form
from jinit.structure.weights.lookups import Slicing, pick


class Matrix(NamedTuple):
    """One side of a low-rank product."""

    part: Part
    """As `(slices, outer, inner)`."""
    form: Form


class Term(NamedTuple):
    """One leaf's share of a weight."""

    leaf: int
    view: View
    """In the shape of the weight."""
    form: Form = PLAIN
    slicings: tuple[Slicing, ...] = ()
    flipped: bool = False
    low_rank: tuple[Matrix, Matrix] | None = None
    """For `A @ B`. The view is then of their product."""

    def arranged(self, *groups: Sequence[int]) -> Part:
        """As `(slices, *groups)`, where each group of axes becomes one."""
        slices = distinct(joined(slicing.axis for slicing in self.slicings))
        return Part(self.leaf, self.view.with_axes([slices, *map(self.merged, groups)]))

    def merged(self, axes: Sequence[int]) -> Axis:
        return distinct(joined(self.view.axes[axis] for axis in axes))


class Weight(NamedTuple):
    """A value that is computed from parameters alone, in a way that is understood."""

    terms: tuple[Term, ...]
    """Usually one. Several lie side by side along `axis`, or else a loop takes them in turn."""
    axis: int | None = None
    adapters: tuple[Term, ...] = ()
    """Low-rank products that are added on, as in LoRA."""

    @property
    def varying_axes(self) -> list[int]:
        axes = set((self.terms or self.adapters)[0].view.varying_axes)
        return sorted(axes if self.axis is None else axes | {self.axis})

    def map(self, change: Callable[[Term], Term]) -> "Weight":
        terms, adapters = tuple(map(change, self.terms)), tuple(map(change, self.adapters))
        return Weight(terms=terms, axis=self.axis, adapters=adapters)

    def with_form(self, change: Callable[[Form], Form]) -> "Weight":
        return self.map(lambda term: term._replace(form=change(term.form)))

    def through(self, op: Op, output: Value) -> "Weight":
        """The weight that this output of the op is. Raises `NotAView` if strides cannot say."""
        if op.effect is Effect.COPY:
            return self
        if self.axis is None:
            return self.map(lambda term: _moved(term, op, output))
        if op.name == "slice_in" and self.axis == 0:
            return Weight(
                tuple(_sliced_off(term, Slicing(term.view.axes[0])) for term in self.terms)
            )
        return self._moved_side_by_side(op, self.axis)

    def _moved_side_by_side(self, op: Op, axis: int) -> "Weight":
        """Move each term alike, if the op leaves whole the axis along which they lie."""
        if op.effect not in KEEPS_ENTRIES and op.name not in ("slice_in", "rev"):
            raise NotAView
        operand, shape = op.inputs[0], op.output.shape
        for new, size in enumerate(shape):
            if (
                size == operand.shape[axis]
                and axis_before(Move(op, operand, op.output), new) == axis
            ):
                break
        else:
            raise NotAView
        terms = []
        for term in self.terms:
            own_shape = (*shape[:new], term.view.shape[axis], *shape[new + 1 :])
            narrow = dataclasses.replace(op.output, shape=own_shape)
            terms.append(_moved(term, dataclasses.replace(op, outputs=[narrow]), narrow))
        return Weight(tuple(terms), axis=new)


def side_by_side(weights: Sequence[Weight], op: Op) -> Weight:
    """The result of `concatenate` or `stack`."""
    if any(len(weight.terms) != 1 or weight.adapters for weight in weights):
        raise NotAView
    terms = [weight.terms[0] for weight in weights]
    if op.name == "concatenate":
        return Weight(tuple(terms), axis=op.params["dimension"])
    axis = op.params["axis"]
    stacked = []
    for term in terms:
        axes = (*term.view.axes[:axis], (), *term.view.axes[axis:])
        stacked.append(term._replace(view=term.view.with_axes(axes)))
    return Weight(tuple(stacked), axis=axis)


def _moved(term: Term, op: Op, output: Value) -> Term:
    if op.name == "slice_in":
        return _sliced_off(term, Slicing(term.view.axes[0], loop=op.loops[-1]))
    if op.name == "rev":  # No initializer's law depends on which way a window runs.
        return term._replace(flipped=True)
    if op.name == "shard_in":
        return _one_shard(term, output.shape)
    if op.name.startswith("all_gather"):
        return _all_shards(term, op.params["all_gather_dimension"], output.shape)
    if op.effect is Effect.LOOKUP:
        view, slicings = pick(term.view, op)
        return term._replace(view=view, slicings=(*term.slicings, *slicings))
    return term._replace(view=term.view.output_of(op, output))


def _sliced_off(term: Term, slicing: Slicing) -> Term:
    view = term.view.with_axes(term.view.axes[1:])
    return term._replace(view=view, slicings=(*term.slicings, slicing))


def _one_shard(term: Term, shape: Sequence[int]) -> Term:
    sizes = []
    for whole, own in zip(term.view.shape, shape, strict=True):
        sizes += [whole // own, own]
    axes = term.view.reshape(sizes).axes
    shards = [Slicing(axis, is_shard=True) for axis in axes[::2] if axis]
    view = term.view.with_axes(axes[1::2])
    return term._replace(view=view, slicings=(*term.slicings, *shards))


def _all_shards(term: Term, axis: int, shape: Sequence[int]) -> Term:
    gathered = rejoin_shards(term, [axis])
    if gathered.view.shape != tuple(shape):
        raise NotAView
    return gathered


def rejoin_shards(term: Term, axes: Sequence[int]) -> Term:
    """The term as if these axes had not been divided among devices."""
    for slicing in term.slicings:
        if not slicing.is_shard:
            continue
        for axis in axes:
            own = term.view.axes[axis]
            if own and _continues(slicing.axis[-1], own):
                whole = (*term.view.axes[:axis], slicing.axis + own, *term.view.axes[axis + 1 :])
                others = tuple(other for other in term.slicings if other is not slicing)
                term = term._replace(view=term.view.with_axes(whole), slicings=others)
                break
    return term


def _continues(major: Span, axis: Axis) -> bool:
    return major.stride == extent(axis[:1]) * axis[0].stride
