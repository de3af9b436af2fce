"""Turn each application of a weight into uses: one for each leaf and fused block, with its fans."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from jinit.graph.axes import stride_of
from jinit.graph.primitives import Effect
from jinit.graph.program import Op, Program, Value
from jinit.graph.views import NotAView, View, extent
from jinit.structure.kinds import KERNELS, AdapterSide, Kind
from jinit.structure.parts import Columns, Part
from jinit.structure.patterns.applications import Application, Recognizer
from jinit.structure.patterns.fusion import Cut, find_cut
from jinit.structure.patterns.routes import Result, find_results
from jinit.structure.patterns.statistics import NormKind
from jinit.structure.sites import Site
from jinit.structure.weights.forms import OPAQUE, PLAIN, Form
from jinit.structure.weights.lookups import Slicing
from jinit.structure.weights.terms import Matrix, Term, Weight, rejoin_shards


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Use:
    """All that a layer's own ops say about it. `Layer` explains the fields."""

    kind: Kind
    part: Part
    form: Form = PLAIN
    fan_in: float = 1
    fan_out: float = 1
    bias_part: Part | None = None
    bias_factor: float = 1.0
    block: int | None = None
    stack: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False
    norm: NormKind | None = None
    adapter: AdapterSide | None = None
    site: Site
    stride_of_units: int | None = None
    """In the product's own result, if they lie along one axis."""
    takes_turns: bool = False
    """Whether it is one of several leaves that were stacked for a loop or for experts."""


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """The uses that make one set of units. It becomes a node."""

    application: Application
    uses: tuple[Use, ...]
    ends: list[Value]
    factor: float
    """By which the ends differ from the product."""


class FoundBlocks(NamedTuple):
    by_application: list[list[Block]]
    bias_ops: dict[Op, Value]
    """The ops that add a layer's bias, and the weight that each adds."""


class _Share(NamedTuple):
    """One term's share of one block."""

    term: Term
    view: View
    columns: Columns
    block: int | None = None


def find_uses(program: Program, recognizer: Recognizer) -> FoundBlocks:
    recognized = map(recognizer.application, program.ops)
    applications = [application for application in recognized if application]
    results = find_results(applications, recognizer)
    products = {application.op for application in applications if application.kind in KERNELS}
    has_slices = any(
        op.effect is Effect.SLICE and op.output in recognizer.signals for op in program.ops
    )
    found = FoundBlocks(by_application=[], bias_ops={})
    for application in applications:
        result = results[application]
        cuts = [Cut({Columns.every(result.grouping.units): [application.op.output]})]
        if has_slices and application.op in products and application.groups == 1:
            cuts.insert(0, find_cut(application, recognizer, products))
        for cut in cuts:
            try:
                found.by_application.append(_blocks(application, result, cut))
            except NotAView:  # If the whole fails too, the op becomes an unknown node.
                continue
            if result.bias_op and result.bias:
                signal = max(
                    recognizer.signals.among(result.bias_op.inputs), key=lambda each: each.size
                )
                found.bias_ops[result.bias_op] = result.bias_op.other(signal)
            break
    return found


def whole_leaf(kind: Kind, position: int, leaf: Value, form: Form) -> Use:
    """A use that knows only the leaf's shape, which it reads as `(*window, inputs, outputs)`."""
    shape = (1,) * (2 - len(leaf.shape)) + leaf.shape
    taps = math.prod(shape[:-2])
    return Use(
        kind=kind,
        part=Part(position, View.of((1, *shape))),
        form=form,
        fan_in=taps * shape[-2],
        fan_out=taps * shape[-1],
        site=Site.of_leaf(leaf),
    )


def _blocks(application: Application, result: Result, cut: Cut) -> list[Block]:
    shares = list(_shares(application, result.grouping.units, cut))
    uses: dict[Columns, list[Use]] = {columns: [] for columns in cut.pieces}
    for position, share in enumerate(shares):
        share.view.box()  # Raises unless the part can be written back.
        block = share.columns if len(cut.pieces) > 1 else next(iter(cut.pieces))
        if block not in cut.pieces:
            raise NotAView
        site = _site(application, result, share, end=cut.pieces[block][0])
        bias = _bias(result.bias, share.columns, result.grouping.units, position, len(shares))
        uses[block].append(_use(application, share, site, bias, result))

    weight, first = application.weight, next(iter(cut.pieces))
    whole = Columns.every(result.grouping.units)
    for term in (*weight.terms, *weight.adapters):
        if term.low_rank:
            share = _Share(term, term.view, whole)
            site = _site(application, result, share, end=cut.pieces[first][0])
            uses[first] += _low_rank_uses(application, term, site)
    return [
        Block(application, tuple(uses[columns]), ends=ends, factor=cut.factor)
        for columns, ends in cut.pieces.items()
    ]


def _shares(application: Application, units: int, cut: Cut) -> Iterator[_Share]:
    weight = application.weight
    terms = [_in_loop_order(term, application) for term in weight.terms if not term.low_rank]
    if weight.axis in application.outputs[:1]:  # One leaf for each gate, joined for one product.
        start = 0
        for term in terms:
            view = _kernel_view(application, term)
            yield _Share(
                term, view, Columns(period=units, start=start, stop=start + view.shape[-1])
            )
            start += view.shape[-1]
        return
    for term in terms:
        view = _kernel_view(application, term)
        for number, columns in enumerate(cut.pieces):
            yield _Share(term, columns.of(view), columns, number if len(cut.pieces) > 1 else None)


def _in_loop_order(term: Term, application: Application) -> Term:
    """With its slices in the order in which they run: loops, then experts, then picked ones."""
    if not (term.slicings or application.experts or application.picked):
        return term
    term = rejoin_shards(term, [*application.inputs, *application.outputs])
    loops = application.op.loops
    looped = [each for loop in loops for each in term.slicings if each.loop is loop]
    experts = [Slicing(term.merged([axis])) for axis in (*application.experts, *application.picked)]
    others = [each for each in term.slicings if each.loop not in loops]
    return term._replace(slicings=(*looped, *experts, *others))


def _kernel_view(application: Application, term: Term) -> View:
    """The weight as `(slices, *window, inputs, outputs)`."""
    window = [[axis] for axis in application.window]
    return term.arranged(*window, application.inputs, application.outputs).view


def _site(application: Application, result: Result, share: _Share, end: Value) -> Site:
    is_fused = end is not application.op.output
    sliced_by = [slicing.loop for slicing in share.term.slicings]
    return Site(
        op=application.op,
        input=application.input,
        input_axis=application.input_axis,
        output=result.output,
        includes_bias=result.includes_bias,
        end=end if is_fused else result.output,
        layout=result.layout,
        grouping=result.grouping,
        columns=share.columns,
        stacked=tuple(loop for loop in application.op.loops if loop in sliced_by),
    )


def _use(
    application: Application, share: _Share, site: Site, bias: Part | None, result: Result
) -> Use:
    fan_in, fan_out = _fans(application, share.view)
    return Use(
        kind=application.kind,
        part=Part(share.term.leaf, share.view),
        form=share.term.form,
        fan_in=fan_in,
        fan_out=fan_out,
        bias_part=bias,
        bias_factor=result.bias.terms[0].form.factor if result.bias else 1.0,
        block=share.block,
        stack=_stack(share.term),
        groups=application.groups,
        transposed=application.transposed,
        norm=application.norm,
        site=site,
        stride_of_units=_stride_of_units(application),
        takes_turns=len(application.weight.terms) > 1 and application.weight.axis is None,
    )


def _stride_of_units(application: Application) -> int | None:
    if len(application.unit_axes) != 1:
        return None
    return stride_of(application.op.output.shape, application.unit_axes[0])


def _stack(term: Term) -> tuple[int, ...]:
    return tuple(extent(slicing.axis) for slicing in term.slicings if slicing.axis)


def _fans(application: Application, view: View) -> tuple[float, float]:
    """How many entries meet in each output, and how many outputs each input reaches."""
    *_, inputs, outputs = view.shape
    if application.kind == "embedding":
        return 1, outputs
    if application.kind not in KERNELS:
        return 1, 1
    if application.weight.axis in application.inputs:
        inputs = math.prod(application.operand.shape[axis] for axis in application.inputs)
    taps = math.prod(view.shape[1:-2])
    return (
        _ratio(inputs * taps, application.dilation),
        _ratio(outputs // application.groups * taps, application.stride),
    )


def _ratio(count: int, divisor: int) -> float:
    return count / divisor if count % divisor else count // divisor


def _bias(bias: Weight | None, columns: Columns, units: int, position: int, of: int) -> Part | None:
    """The bias of these columns, as `(slices, outputs)`."""
    if bias is None or len(bias.terms) not in (1, of):
        return None
    term = bias.terms[position if len(bias.terms) > 1 else 0]
    view = term.arranged(range(len(term.view.axes))).view
    if len(bias.terms) == 1 and view.shape[-1] % units == 0:
        view = columns.of(view.reshape((view.size // units, units)))
    view.box()
    return Part(term.leaf, view)


def _low_rank_uses(application: Application, term: Term, site: Site) -> list[Use]:
    """Both matrices of `A @ B`, in the order in which they act on the signal."""
    assert term.low_rank is not None
    down, up = term.low_rank
    second_outer = up.part.view.shape[1]
    if any(span.stride >= second_outer for span in term.merged(application.outputs)):
        down, up = up, down
    leaf, view = up.part
    slices, outer, inner = view.axes
    # All factors go to the second matrix, so that it does not matter where the model writes them.
    factor = term.form.factor * down.form.factor
    up = Matrix(Part(leaf, view.with_axes((slices, inner, outer))), up.form.times(factor))
    down = down._replace(form=down.form.times(1 / down.form.factor))
    is_adapter = term in application.weight.adapters
    if not is_adapter and (term.form.obstacle or term.form.offset):
        down, up = down._replace(form=OPAQUE), up._replace(form=OPAQUE)
    sides: dict[AdapterSide, Matrix] = {"down": down, "up": up}
    uses = []
    for side, (part, form) in sides.items():
        part.view.box()
        use = Use(
            kind="dense",
            part=part,
            form=form,
            fan_in=part.view.shape[1],
            fan_out=part.view.shape[2],
            stack=_stack(term),
            adapter=side if is_adapter else None,
            site=site,
        )
        uses.append(use)
    return uses
