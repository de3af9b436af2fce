"""Read how a weight is computed, backwards from where it meets the signal to its leaves."""

import dataclasses

import numpy as np

from jinit.common.types import Argument
from jinit.graph.constants import entries_of
from jinit.graph.primitives import ONLY_MOVES, SUMS, Effect
from jinit.graph.program import Op, Value, ancestors, constant_factor, origin
from jinit.graph.views import NotAView, View
from jinit.structure.patterns.norms import Norm
from jinit.structure.patterns.pointwise import Regions
from jinit.structure.weights.forms import PLAIN, Form, Gain, Normalization
from jinit.structure.weights.quantizers import is_rounded, quantized, with_true_factor
from jinit.structure.weights.signals import Signals
from jinit.structure.weights.terms import Matrix, Term, Weight, side_by_side

_LONGEST_FORMULA = 64  # Ops in series. A longer one is not understood, and so is reported.


class _NotUnderstood(Exception):
    pass


class WeightReader:
    def __init__(self, signals: Signals, regions: Regions, norms: dict[Op, Norm]) -> None:
        self._signals = signals
        self._regions = regions
        self._norms = norms
        self._known: dict[Value, Weight | None] = {}
        self._depth = 0
        self.estimates: set[int] = set()
        """The leaves that only help to measure a weight, as spectral norm's vector does."""

    def read(self, value: Value) -> Weight | None:
        """The weight that a value is, or None if it is none or is not understood."""
        weight = self._so_far(value)
        if weight is None or not any(term.form.is_quantized for term in weight.terms):
            return weight
        terms = []
        for term in weight.terms:
            if term.form.is_quantized and not (term.form.normalization or term.low_rank):
                form = with_true_factor(term.form, value, self._signals.leaf(term.leaf))
                term = term._replace(form=form)
            terms.append(term)
        return weight._replace(terms=tuple(terms))

    def _so_far(self, value: Value) -> Weight | None:
        """The same for a value in the middle of a formula, where a quantizer may be unfinished."""
        if value in self._known:
            return self._known[value]
        if not self._signals.is_weight(value) or self._depth > _LONGEST_FORMULA:
            return None
        self._depth += 1
        try:
            weight: Weight | None = self._by_rule(value)
        except (_NotUnderstood, NotAView):
            weight = self._as_function(value)
        self._depth -= 1
        self._known[value] = weight
        return weight

    def _need(self, value: Value) -> Weight:
        weight = self._so_far(value)
        if weight is None:
            raise _NotUnderstood
        return weight

    def _by_rule(self, value: Value) -> Weight:
        op = value.producer
        if op is None:
            return Weight((Term(self._signals.positions[value], View.of(value.shape)),))
        if is_rounded(value):
            return self._need(op.inputs[0]).with_form(quantized)
        if op.effect in ONLY_MOVES or op.effect is Effect.LOOKUP:
            return self._need(op.inputs[0]).through(op, value)
        if op.name in ("concatenate", "stack"):
            return side_by_side([self._need(operand) for operand in op.inputs], op)
        if op in self._norms:
            return self._normalized(op, self._norms[op])
        if op.name in ("mul", "div", "neg"):
            return self._product(op)
        if op.name in SUMS:
            return self._sum(op)
        if op.name in ("clamp", "max", "min"):
            return self._clipped(op)
        if op.name == "select_n":
            return self._selected(op)
        if op.name == "dot_general":
            return self._low_rank(op)
        raise _NotUnderstood

    def _as_function(self, value: Value) -> Weight | None:
        source = self._regions.source(value)
        inner = None if source is value or value.is_discrete else self.read(source)
        if inner is None or inner.adapters or any(term.form != PLAIN for term in inner.terms):
            return None
        return inner.with_form(lambda _: Form(function=self._regions.function(value)))

    def _main_operand(self, op: Op) -> Value:
        """The weight that the op adjusts: the largest, and the one that has a gradient."""

        def importance(operand: Value) -> tuple[bool, int, bool]:
            is_product = self._is_low_rank(operand)
            return not _is_frozen(operand), origin(operand).size, not is_product

        return max(self._signals.weights_among(op.inputs), key=importance)

    def _is_low_rank(self, value: Value) -> bool:
        weight = self._so_far(value)
        return bool(weight and weight.terms and weight.terms[0].low_rank)

    def _broadcast(self, operand: Value, op: Op) -> Weight:
        weight = self._need(operand)
        return weight if operand.shape == op.output.shape else weight.through(op, op.output)

    def _shares_leaves(self, first: Value, second: Value) -> bool:
        return not self._signals.leaves_of(first).isdisjoint(self._signals.leaves_of(second))

    def _product(self, op: Op) -> Weight:
        main = self._main_operand(op)
        if op.name == "div" and main is not op.inputs[0]:
            raise _NotUnderstood
        weight = self._broadcast(main, op)
        factor = constant_factor(op, main)
        if factor == 0:
            raise _NotUnderstood
        if factor is not None:
            return weight.with_form(lambda form: form.times(factor))

        other = op.other(main)
        is_smaller = origin(other).size < origin(main).size
        is_mask = self._signals.is_constant(other) or origin(other).is_discrete
        if is_mask or (_is_frozen(other) and not is_smaller):
            return _masked(weight, other, inverted=op.name == "div")
        if not is_smaller:
            raise _NotUnderstood
        if all(term.form.is_quantized for term in weight.terms):
            return weight  # This multiplies the step size back in.
        if op.name == "div" or self._shares_leaves(main, other):
            return self._divided(weight, main, other)
        return self._with_gain(weight, self.read(other), op)

    def _divided(self, weight: Weight, main: Value, divisor: Value) -> Weight:
        """By a measure of its own size, or by the step size for rounding."""
        names = {value.made_by for value in ancestors([divisor])}
        normalization: Normalization = "other"
        if not names.isdisjoint({"dot_general", "svd"}):
            normalization = "spectral"
            self.estimates |= self._signals.leaves_of(divisor) - self._signals.leaves_of(main)
        return _changed(weight, normalization=normalization)

    def _normalized(self, op: Op, norm: Norm) -> Weight:
        def normalize(form: Form) -> Form:
            if form.offset or form.function:
                raise _NotUnderstood
            return dataclasses.replace(form, normalization="rms", factor=norm.factor)

        weight = self._broadcast(norm.input, op).with_form(normalize)
        if norm.scale is None:
            return weight
        return self._with_gain(weight, self.read_moved(norm.scale, norm.scale_moves), op)

    def read_moved(self, value: Value, moves: tuple[Op, ...]) -> Weight | None:
        """A weight, as it lies after these ops moved what it multiplies or is added to."""
        weight = self.read(value)
        try:
            for op in moves:
                if weight and (op.effect is not Effect.POINTWISE or value.shape != op.output.shape):
                    weight = weight.through(op, op.output)
                value = op.output
        except NotAView:
            return None
        return weight

    def _with_gain(self, weight: Weight, multiplier: Weight | None, op: Op) -> Weight:
        kept = _changed(weight, has_kept_gain=True)
        if multiplier is None or len(multiplier.terms) != 1 or len(weight.terms) != 1:
            return kept
        (term,), (gain_term,) = weight.terms, multiplier.terms
        if not gain_term.form.can_be_gain or gain_term.form.gain or gain_term.low_rank:
            return kept
        if term.form.gain or term.form.offset or term.low_rank:
            return kept
        axes = [[axis] for axis in range(len(op.output.shape))]
        gain = Gain(
            part=gain_term.arranged(*(axes if gain_term.view.axes else [[]] * len(axes))),
            direction=term.arranged(*axes),
            form=gain_term.form,
        )
        sizes = zip(gain.part.view.shape, gain.direction.view.shape, strict=True)
        if any(own not in (1, whole) for own, whole in sizes):
            return kept
        gain.part.view.box()
        term = term._replace(form=dataclasses.replace(term.form, gain=gain))
        return weight._replace(terms=(term,))

    def _sum(self, op: Op) -> Weight:
        main = self._main_operand(op)
        other = op.other(main)
        weight = self._broadcast(main, op)
        if op.name == "sub" and main is op.inputs[1]:
            weight = weight.with_form(lambda form: form.times(-1))
        if other.number is not None:
            shift = -other.number if op.name == "sub" and other is op.inputs[1] else other.number
            return weight.with_form(
                lambda form: dataclasses.replace(form, offset=form.offset + shift)
            )

        is_smaller = origin(other).size < origin(main).size
        if is_smaller and weight.terms and _is_in_quantizer(weight):  # A zero point.
            return weight
        if self._signals.is_constant(other):
            if self._is_low_rank(main):
                return Weight(terms=(), adapters=weight.terms + weight.adapters)
            return _combined(weight)
        if self._shares_leaves(main, other):
            if _is_frozen(other):  # The straight-through estimator, arxiv.org/abs/1308.3432
                return weight.with_form(quantized)
            if is_smaller:  # Its own mean.
                return weight
            raise _NotUnderstood
        if self._is_low_rank(main):  # Beside a frozen base.
            main, other, weight = other, main, self._broadcast(other, op)
        if self._is_low_rank(other) and weight.axis is None:
            return weight._replace(adapters=weight.adapters + self._need(other).terms)
        return _combined(weight)

    def _clipped(self, op: Op) -> Weight:
        """Bounds far from any start change nothing. Near ones make it a function."""
        main = self._main_operand(op)
        weight = self._broadcast(main, op)
        if _is_in_quantizer(weight):
            return weight
        for position, bound in enumerate(op.inputs):
            if bound is main:
                continue
            is_lower = op.name == "max" or (op.name == "clamp" and position == 0)
            if bound.number is None:
                is_far = origin(bound).size < origin(main).size
            else:
                is_far = bound.number <= -1 if is_lower else bound.number >= 1
            if not is_far:
                raise _NotUnderstood
        return weight

    def _selected(self, op: Op) -> Weight:
        mask, *cases = op.inputs
        weights = self._signals.weights_among(cases)
        if len(cases) != 2 or len(weights) != 1 or self._regions.source(op.output) is not op.output:
            raise _NotUnderstood
        is_first = weights[0] is cases[0]
        weight = _masked(self._need(weights[0]), mask, negated=is_first)
        filling = cases[1] if is_first else cases[0]
        return weight if filling.number == 0 else _combined(weight)

    def _low_rank(self, op: Op) -> Weight:
        contracted, batch = op.params["dimension_numbers"]
        matrices = []
        for operand, inner, shared in zip(op.inputs, contracted, batch, strict=True):
            weight = self.read(operand)
            if weight is None or len(weight.terms) != 1 or weight.adapters:
                raise _NotUnderstood
            (term,) = weight.terms
            if term.low_rank or shared:
                raise _NotUnderstood
            outer = [axis for axis in range(len(operand.shape)) if axis not in inner]
            matrices.append(Matrix(term.arranged(outer, inner), term.form))
        first, second = matrices
        if first.part.leaf == second.part.leaf:
            raise _NotUnderstood
        product = Term(
            leaf=first.part.leaf,
            view=View.of(op.output.shape),
            slicings=self._need(op.inputs[0]).terms[0].slicings,
            low_rank=(first, second),
        )
        return Weight((product,))


def _is_frozen(value: Value) -> bool:
    while value.producer and value.producer.effect in ONLY_MOVES:
        if value.made_by == "stop_gradient":
            return True
        value = value.producer.inputs[0]
    return False


def _changed(weight: Weight, **changes: Argument) -> Weight:
    return weight.with_form(lambda form: dataclasses.replace(form, **changes))


def _combined(weight: Weight) -> Weight:
    """With something that cannot be set. It may be trained weights, or a start that was chosen."""
    return weight._replace(terms=_changed(weight, is_opaque=True).terms)


def _is_in_quantizer(weight: Weight) -> bool:
    """Whether it has been divided by a step size or rounded."""
    forms = [term.form for term in weight.terms]
    return all(form.is_quantized or form.normalization == "other" for form in forms)


def _masked(weight: Weight, mask: Value, inverted: bool = False, negated: bool = False) -> Weight:
    entries = entries_of(mask)
    if entries is None and origin(mask).size == 1:  # A scale in the model's state, as fp8 has.
        return weight
    rms = 1.0
    if entries is not None:
        entries = np.abs(~entries if negated else entries).astype(float)
        with np.errstate(all="ignore"):
            rms = float(np.sqrt(np.mean(entries ** (-2 if inverted else 2))))
    if not 0 < rms < np.inf:
        raise _NotUnderstood
    return weight.with_form(
        lambda form: dataclasses.replace(form, mask_rms=(form.mask_rms or 1.0) * rms)
    )
