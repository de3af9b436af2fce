"""Follow a layer's result for as long as it stays that result, to find its bias."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jinit.graph.primitives import KEEPS_ENTRIES, SUMS
from jinit.graph.program import Op, Value, constant_factor, unscaled
from jinit.graph.views import NotAView, View, distinct
from jinit.structure.kinds import KERNELS
from jinit.structure.patterns.applications import Application, Recognizer
from jinit.structure.patterns.statistics import is_range
from jinit.structure.sites import Grouping, unsealed
from jinit.structure.weights.terms import Weight

_LONGEST_ROUTE = 16  # Far more than any layer needs. It keeps a sum of n layers from costing n².


class Stop(NamedTuple):
    """One op on the way."""

    op: Op
    addend: Value | None
    """What it adds, unless that is a known number."""
    layout: View
    """Of its output."""
    factor: float
    """The product of the known factors so far."""


class Result(NamedTuple):
    output: Value
    layout: View
    grouping: Grouping
    bias: Weight | None = None
    bias_op: Op | None = None

    @property
    def includes_bias(self) -> bool:
        return self.bias_op is not None and self.output.index >= self.bias_op.output.index


def route(value: Value, layout: View, recognizer: Recognizer) -> Iterator[Stop]:
    """The rearrangements, factors and sums that are all that reads the value, in order."""
    factor = 1.0
    for _ in range(_LONGEST_ROUTE):
        op = value.only_consumer
        if op is None:
            return
        addend = None
        if op.name == "slice_in":
            layout = layout.with_axes(layout.axes[1:])
        elif op.output.size != value.size:
            return
        elif op.effect in KEEPS_ENTRIES:
            try:
                layout = layout.output_of(op, op.output)
            except NotAView:
                return
        elif op.name in SUMS:
            addend = op.other(value) if len(op.variables) == 2 else None
        elif len(op.variables) == 1:
            own = constant_factor(op, value)
            if own is None:
                return
            factor *= own
        elif not _only_rescales(op, value, recognizer):
            return
        yield Stop(op=op, addend=addend, layout=layout, factor=factor)
        value = op.output


def find_results(
    applications: Sequence[Application], recognizer: Recognizer
) -> dict[Application, Result]:
    """Each bias goes to one layer: in `x @ W + h @ U + b`, to the first."""
    products = {application.op for application in applications if application.kind in KERNELS}

    def may_be_adapter(application: Application) -> bool:
        return unscaled(application.input).producer in products

    results = {}
    taken: set[Op | None] = set()
    for application in sorted(applications, key=may_be_adapter):
        results[application] = _result(application, recognizer, taken)
        taken.add(results[application].bias_op)
    return results


def _result(application: Application, recognizer: Recognizer, taken: set[Op | None]) -> Result:
    product = application.op.output
    grouping, layout = application.result_layout()
    unbiased = Result(output=unsealed(product), layout=layout, grouping=grouping)
    if application.kind == "embedding":
        return unbiased
    norm = recognizer.norms.by_op.get(application.op)
    if norm and norm.bias and norm.bias_op:
        bias = recognizer.reader.read(norm.bias)
        return unbiased._replace(output=norm.bias_op.output, bias=bias, bias_op=norm.bias_op)

    is_quantized = any(term.form.is_quantized for term in application.weight.terms)
    is_alone = True  # Until something else has been added, the sum is this layer's own output.
    for stop in route(product, layout, recognizer):
        is_alone = is_alone and stop.op.name != "slice_in"
        if stop.addend is None:
            is_alone = is_alone and stop.op.name not in SUMS
            if is_quantized and is_alone:  # The product may lack the step size until here.
                unbiased = unbiased._replace(output=unsealed(stop.op.output), layout=stop.layout)
            continue
        if stop.op in recognizer.norms.inner:
            break
        bias = None if stop.op in taken else recognizer.reader.read(stop.addend)
        if bias and _is_bias(bias, stop.layout, grouping):
            if stop.op.name == "sub" and stop.addend is stop.op.inputs[1]:
                bias = bias.with_form(lambda form: form.times(-1))
            biased = unbiased._replace(bias=bias, bias_op=stop.op)
            if not is_alone or bias.terms[0].form.offset:
                return biased
            return biased._replace(output=unsealed(stop.op.output), layout=stop.layout)
        if application.kind not in KERNELS:
            break
        is_alone = False
    return unbiased


def _only_rescales(op: Op, value: Value, recognizer: Recognizer) -> bool:
    """By a mask, or by a step size after a product of rounded numbers."""
    if op.name not in ("mul", "div") or op in recognizer.norms.by_op:
        return False
    if op.name == "div" and value is not op.inputs[0]:
        return False
    other = op.other(value)
    if other in recognizer.signals:
        return is_range(other, recognizer.signals)
    return recognizer.reader.read(other) is None


def _is_bias(weight: Weight, layout: View, grouping: Grouping) -> bool:
    """A position table is added like a bias, but varies along other axes than the units'."""
    if not weight.terms or not all(term.form.is_affine for term in weight.terms):
        return False
    units = grouping.experts * grouping.units
    for own, axis in zip(weight.terms[0].view.axes, layout.axes, strict=False):
        if distinct(own) and all(span.stride >= units for span in axis):
            return False
    return not weight.terms[0].low_rank
