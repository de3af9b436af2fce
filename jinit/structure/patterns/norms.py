"""Find norms: products with the inverse root of a variance, in any order of the factors.

All of these are one norm with one scale:

    (x - mean) * (rsqrt(var) * g)          Flax
    g * (x - mean) / sqrt(var)             the papers
    x * k + (b - mean * k)                 Keras's batch norm, where k = rsqrt(var) * g

A weight can be normalized too, and its scale is then called a gain.
"""

import dataclasses
from typing import Literal, NamedTuple, TypeAlias

from jinit.graph.primitives import KEEPS_ENTRIES, SUMS, Effect
from jinit.graph.program import Op, Program, Value, constant_factor, origin, unscaled
from jinit.structure.patterns.statistics import NormKind, Variance, read_variance
from jinit.structure.weights.signals import Signals

StateKind: TypeAlias = Literal["running mean", "running variance", "estimate"]

_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5}


@dataclasses.dataclass(frozen=True)
class Norm:
    """What one op does when it divides by a standard deviation."""

    input: Value
    kind: NormKind
    is_stored: bool
    """Whether it uses running statistics."""
    factor: float
    """The rms of the result, before the scale."""
    scale: Value | None = None
    """A weight that is multiplied in before the division. One that comes after is found later."""
    scale_moves: tuple[Op, ...] = ()
    """The ops that take the scale to the shape of the result."""
    bias: Value | None = None
    """A weight that is added together with the scaled mean."""
    bias_op: Op | None = None


@dataclasses.dataclass
class Norms:
    by_op: dict[Op, Norm] = dataclasses.field(default_factory=dict)
    inner: dict[Op, Value] = dataclasses.field(default_factory=dict)
    """The other ops of each norm, with the signal that each hands on."""
    state: dict[int, StateKind] = dataclasses.field(default_factory=dict)
    """The leaves that are statistics, though they lie among the parameters."""
    updates: set[Value] = dataclasses.field(default_factory=set)
    """The program's outputs that are new values for those."""


class _Deviation(NamedTuple):
    """A value that is `factor × scale × std ** power`."""

    value: Value
    power: int
    factor: float
    scale: Value | None = None
    moves: tuple[Op, ...] = ()
    folding: Op | None = None


def find_norms(program: Program, signals: Signals) -> Norms:
    finder = _Finder(signals)
    for op in program.ops:
        exponent = op.inputs[1].number if op.name == "pow" else _EXPONENTS.get(op.name)
        if exponent not in (0.5, -0.5):
            continue
        variance = read_variance(op.inputs[0], signals)
        if variance and variance.multiple > 0:
            root = _Deviation(op.output, round(2 * exponent), variance.multiple**exponent)
            finder.follow(root, variance)
    for op in list(finder.norms.by_op):
        if op in finder.norms.by_op and op.output in signals:
            finder.absorb_earlier_ops(op)
            finder.absorb_shift(op)
    finder.find_moving_averages(program)
    return finder.norms


class _Finder:
    def __init__(self, signals: Signals) -> None:
        self.signals = signals
        self.norms = Norms()

    def follow(self, deviation: _Deviation, variance: Variance) -> None:
        """Go forward from a root to the ops that apply it."""
        for op in deviation.value.consumers:
            later = _adjusted(deviation, op)
            if later is None and op.name in ("mul", "div"):
                later = self._multiplied(deviation, op, variance)
            if later is not None:
                self.follow(later, variance)

    def _multiplied(self, deviation: _Deviation, op: Op, variance: Variance) -> _Deviation | None:
        other = op.other(deviation.value)
        if op.name == "div" and deviation.value is op.inputs[1]:
            if deviation.scale:
                return None
            deviation = deviation._replace(power=-deviation.power, factor=1 / deviation.factor)
        elif op.name == "div":
            return None
        if deviation.power != -1:
            return None
        if self._is_normalized(other, variance):
            self._record(op, other, deviation, variance)
        elif self.signals.is_weight(other) and deviation.scale is None:
            return deviation._replace(value=op.output, scale=other, moves=(op,), folding=op)
        return None

    def _is_normalized(self, value: Value, variance: Variance) -> bool:
        signals = self.signals
        if variance.is_stored or variance.measured in signals:
            return value in signals
        shared = signals.leaves_of(value) & signals.leaves_of(variance.measured)
        return signals.is_weight(value) and bool(shared)

    def _record(self, op: Op, value: Value, deviation: _Deviation, variance: Variance) -> None:
        self.norms.by_op[op] = Norm(
            input=value,
            kind=variance.kind,
            is_stored=variance.is_stored,
            factor=deviation.factor,
            scale=deviation.scale,
            scale_moves=(*deviation.moves, op),
        )
        if deviation.folding:
            self.norms.inner[deviation.folding] = value
        if variance.is_stored:
            self._mark(variance.measured, "running variance")

    def absorb_earlier_ops(self, op: Op) -> None:
        """The product with a scale, and the subtraction of a running mean."""
        norm = self.norms.by_op[op]
        value = unscaled(norm.input)
        product = value.producer
        is_private = value.only_consumer and norm.input.only_consumer
        if product and product.name == "mul" and is_private and value.shape == norm.input.shape:
            weights = self.signals.weights_among(product.inputs)
            if weights and norm.scale is None:
                value = self.norms.inner[product] = product.other(weights[0])
                moves = (product, op)
                self.norms.by_op[op] = dataclasses.replace(
                    norm, scale=weights[0], scale_moves=moves
                )

        centring = unscaled(value).producer
        if norm.is_stored and centring and centring.name == "sub":
            signal, mean = centring.inputs
            if mean not in self.signals:
                self.norms.inner[centring] = signal
                self._mark(mean, "running mean")

    def absorb_shift(self, op: Op) -> None:
        """The `+ (b - mean * k)` after `x * k`."""
        norm, addition = self.norms.by_op[op], op.output.only_consumer
        if addition is None or addition.name not in SUMS:
            return
        shift = origin(addition.other(op.output), through={Effect.COPY})
        is_biased = shift.producer and shift.made_by in SUMS
        terms = shift.producer.inputs if shift.producer and is_biased else [shift]
        multiplier = op.other(norm.input)
        for term in terms:
            product = unscaled(term).producer
            if not (product and product.name == "mul" and multiplier in product.inputs):
                continue
            mean = product.other(multiplier)
            if origin(mean).size > origin(norm.input).size:
                continue
            self.norms.by_op.pop(product, None)
            self.norms.inner[product] = mean
            self.norms.inner[addition] = op.output
            self._mark(mean, "running mean")
            for bias in self.signals.weights_among(terms):
                if bias is not term:
                    self.norms.by_op[op] = dataclasses.replace(norm, bias=bias, bias_op=addition)

    def find_moving_averages(self, program: Program) -> None:
        """Outputs such as `0.9 * leaf + 0.1 * mean(x)`."""
        for output in program.outputs:
            op = origin(output).producer
            if op is None or op.name not in SUMS:
                continue
            for decayed in self.signals.weights_among(op.inputs):
                leaf = unscaled(decayed)
                is_decayed = leaf is not origin(decayed) and leaf.shape == output.shape
                state = self._statistic(op.other(decayed))
                if is_decayed and state and leaf.producer is None:
                    self._mark(leaf, state)
                    self.norms.updates.add(output)

    def _statistic(self, value: Value) -> StateKind | None:
        if value not in self.signals:
            return None
        if read_variance(value, self.signals):
            return "running variance"
        return "running mean" if unscaled(value).made_by == "reduce_sum" else None

    def _mark(self, value: Value, state: StateKind) -> None:
        if self.signals.is_weight(value):
            self.norms.state |= dict.fromkeys(self.signals.leaves_of(value), state)


def _adjusted(deviation: _Deviation, op: Op) -> _Deviation | None:
    """The deviation after an op that involves nothing else but numbers."""
    later = deviation._replace(value=op.output)
    if op.effect in KEEPS_ENTRIES or op.name == "slice_in":
        return later._replace(moves=(*deviation.moves, op)) if deviation.scale else later
    if len([operand for operand in op.variables if not operand.is_discrete]) != 1:
        return None
    factor = constant_factor(op, deviation.value)
    if factor:
        return later._replace(factor=deviation.factor * factor)
    if op.name in ("add", "max", "select_n"):  # An epsilon.
        return later
    numerator = op.inputs[0].number if op.name == "div" else None
    if op.name == "integer_pow" and op.params["y"] == -1:
        numerator = 1.0
    if numerator and deviation.scale is None:
        return later._replace(power=-deviation.power, factor=numerator / deviation.factor)
    return None
