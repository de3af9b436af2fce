"""Find activations: stretches of pointwise ops that depend on one value and are not affine.

Evaluating a stretch on a few numbers names it, whoever wrote it and however.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jinit.common.types import Leaf
from jinit.graph.constants import run_in_numpy
from jinit.graph.primitives import IN_NUMPY, SUMS, Effect
from jinit.graph.program import Op, Program, Value, constant_factor, origin
from jinit.initializers.activations import PROBES, Activation, as_activation
from jinit.structure.weights.signals import Signals

_NOMINAL_PRELU_SLOPE = 0.25  # The real one is a parameter, and tracing sees only shapes.
# For the others, NumPy's last digit can differ from JAX's, and so could a gain's.
_PROBED_IN_NUMPY = IN_NUMPY.keys() - {"exp", "log", "pow", "rsqrt"}


class Curve(NamedTuple):
    """What the values of a pointwise function show."""

    activation: Activation | None
    """None if it is straight after all, or is not defined for every input."""
    slope: float | None
    """If it is straight."""


class Regions:
    """For each value, the one value of which it is a pointwise function."""

    def __init__(self, program: Program, signals: Signals) -> None:
        self._sources: dict[Value, Value] = {}
        self._bent: set[Value] = set()
        self._curves: dict[PointwiseFunction, Curve] = {}
        self.slopes: dict[Op, Value] = {}
        """The weights that are the slope of a PReLU, by the op that applies each."""
        for op in program.ops:
            if op.effect in (Effect.POINTWISE, Effect.COPY):
                self._extend(op, signals)

    def source(self, value: Value) -> Value:
        return self._sources.get(value, value)

    def is_bent(self, value: Value) -> bool:
        """Whether more than sums and constant factors lie between the value and its source."""
        return value in self._bent

    def function(self, value: Value) -> "PointwiseFunction":
        """From the value's source to the value."""
        steps: list[_Step] = []
        places = {self.source(value): _ARGUMENT}

        def add(step: _Step) -> int:
            steps.append(step)
            return len(steps) - 1

        def place(operand: Value, reader: Op | None) -> int:
            op = operand.producer
            if reader in self.slopes and operand is self.slopes[reader]:
                sign = -1 if origin(operand).made_by == "neg" else 1
                return add(_Step(name="number", number=sign * _NOMINAL_PRELU_SLOPE))
            if operand in places:
                return places[operand]
            if operand.number is not None or op is None:
                places[operand] = add(_Step(name="number", number=operand.number))
            elif op.effect is Effect.COPY and op.name not in ("convert_element_type", "round"):
                places[operand] = place(op.inputs[0], op)
            else:
                operands = tuple(place(earlier, op) for earlier in op.inputs)
                step = _Step(name=op.name, operands=operands, number=op.params.get("y"), op=op)
                places[operand] = add(step)
            return places[operand]

        place(value, None)
        return PointwiseFunction(tuple(steps))

    def curve(self, function: "PointwiseFunction") -> Curve:
        if function not in self._curves:
            with np.errstate(all="ignore"):
                self._curves[function] = _probe(function)
        return self._curves[function]

    def _extend(self, op: Op, signals: Signals) -> None:
        variables = op.variables
        if op.name == "mul" and len(variables) == 2:
            for slope in signals.weights_among(variables):
                if op.other(slope) in signals and _is_prelu(op, op.other(slope)):
                    self.slopes[op] = slope
                    variables = [op.other(slope)]
        if not variables:
            return
        source = self.source(variables[0])
        if any(self.source(operand) is not source for operand in variables[1:]):
            return
        self._sources[op.output] = source
        is_straight = op.effect is Effect.COPY or op.name in SUMS
        is_straight = is_straight or constant_factor(op, variables[0]) is not None
        if not is_straight or not self._bent.isdisjoint(variables):
            self._bent.add(op.output)


_ARGUMENT = -1


@dataclasses.dataclass(frozen=True)
class _Step:
    name: str
    operands: tuple[int, ...] = ()
    """The positions of earlier steps, or `_ARGUMENT`."""
    number: float | None = None
    op: Op | None = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True)
class PointwiseFunction:
    """Equal for stretches that are spelled alike."""

    steps: tuple[_Step, ...]

    @property
    def ops(self) -> list[Op]:
        return [step.op for step in self.steps if step.op]

    @property
    def bending_names(self) -> list[str]:
        plain = (*SUMS, "mul", "neg", "convert_element_type")
        return [op.name for op in self.ops if op.name not in plain] or ["mul"]

    def __call__(self, x: Array) -> Array:
        results: dict[int, Leaf] = {_ARGUMENT: x}
        for position, step in enumerate(self.steps):
            results[position] = _run(step, [results[i] for i in step.operands], like=x)
        return results[len(self.steps) - 1]


def _run(step: _Step, operands: list[Leaf], like: Array) -> Leaf:
    if step.op is None:
        return np.full(
            like.shape, step.number, bool if isinstance(step.number, bool) else like.dtype
        )
    if step.name == "convert_element_type":
        return operands[0].astype(bool if step.op.output.dtype == bool else like.dtype)
    if step.name in _PROBED_IN_NUMPY and not isinstance(like, jax.core.Tracer):
        return run_in_numpy(step.op, [np.asarray(operand) for operand in operands])
    assert step.op.run is not None
    return step.op.run(*operands)[0]


def _probe(function: PointwiseFunction) -> Curve:
    activation = as_activation(function)
    values = activation(PROBES)
    is_finite = np.isfinite(values).all()
    if is_finite and activation == "custom":  # A gain's quadrature reaches further.
        is_finite = np.isfinite(activation(1.25 * PROBES)).all()
    if not is_finite:
        return Curve(activation=None, slope=None)
    if np.abs(np.diff(values, 2)).max() <= 1e-5 * np.abs(values).max():
        slope = (values[-1] - values[0]) / (PROBES[-1] - PROBES[0])
        return Curve(activation=None, slope=float(slope))
    return Curve(activation=activation, slope=None)


def _is_prelu(product: Op, signal: Value) -> bool:
    """Whether it is the product in `where(x > 0, x, a * x)` or `max(x, 0) + a * min(x, 0)`."""
    reader = product.output.only_consumer
    if reader is None:
        return False
    if reader.name in SUMS:
        if origin(signal).made_by not in ("max", "min"):
            return False
    elif reader.name not in ("select_n", "max"):
        return False
    others = [operand for operand in reader.variables if operand is not product.output]
    return bool(others) and all(_argument(other) is _argument(signal) for other in others)


def _argument(value: Value) -> Value:
    op = value.producer
    while op and op.effect in (Effect.POINTWISE, Effect.COPY) and len(op.variables) == 1:
        (value,) = op.variables
        op = value.producer
    return value
