"""Find activations: stretches of pointwise ops that depend on one value and are not affine.

Evaluating a stretch on a few numbers names it, whoever wrote it and however.
"""

import dataclasses
from collections.abc import Collection, Hashable
from typing import Any

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.graph.program import COPIES, REARRANGEMENTS, Op, Program, Value
from jinit.initializers.activations import PROBES, Activation, as_activation

POINTWISE = COPIES | frozenset(
    {"abs", "acos", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "cbrt", "ceil"}
    | {"clamp", "cos", "cosh", "div", "eq", "erf", "erfc", "exp", "exp2", "expm1", "floor", "ge"}
    | {"gt", "integer_pow", "is_finite", "le", "log", "log1p", "logistic", "lt", "max", "min"}
    | {"mul", "ne", "neg", "not", "one_minus_square", "or", "pow", "rem", "round", "rsqrt"}
    | {"select_n", "sign", "sin", "sinh", "sqrt", "square", "sub", "tan", "tanh"}
)
# JAX would compile each op that it probes. These are the ones in the usual activations.
_IN_NUMPY: dict[str, Any] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "tanh": np.tanh,
    "integer_pow": np.power,
}
_LINEAR = COPIES | {"add", "add_any", "sub", "neg"}
_NOMINAL_PRELU_SLOPE = 0.25  # The real one is a parameter, and tracing sees only shapes.


class Regions:
    """For each value, the one value of which it is a pointwise function."""

    def __init__(self, program: Program, signals: Collection[Value], weights: Collection[Value]):
        self._sources: dict[Value, Value] = {}
        self._filled: set[Value] = set()
        self.slopes: set[Value] = set()
        """Weights that are the slope of a PReLU."""
        self._cache: dict[Hashable, Activation | None] = {}
        for op in program.ops:
            if op.name in POINTWISE or op.name in REARRANGEMENTS:
                self.slopes.update(x for x in op.inputs if x in weights and _is_slope(op, x))
                varying = [x for x in op.inputs if not self.is_number(x)]
                if not varying:
                    self._filled.add(op.output)
                elif op.name in POINTWISE and varying[0] in signals:
                    source = self.source(varying[0])
                    if all(self.source(x) is source for x in varying):
                        self._sources[op.output] = source

    def is_number(self, value: Value) -> bool:
        """Whether the value is one known number, perhaps repeated."""
        literal = value.constant is not None and value.size == 1 and value.dtype.kind in "biufV"
        return literal or value in self._filled or value in self.slopes

    def source(self, value: Value) -> Value:
        return self._sources.get(value, value)

    def is_exit(self, value: Value) -> bool:
        """Whether something outside the value's region reads it."""
        source = self._sources.get(value)
        readers = (self._sources.get(op.output) for op in value.consumers)
        return source is not None and (not value.consumers or any(x is not source for x in readers))

    def activation(self, value: Value) -> Activation | None:
        """The function from the value's source to the value, unless it is affine."""
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return None
        region = self._region(self._without_dropout_scale(value))
        if region.is_plainly_affine():
            return None
        if region not in self._cache:
            with np.errstate(all="ignore"):
                found = as_activation(region)
                curvature = np.abs(np.diff(y := found(PROBES), 2)).max()
            self._cache[region] = None if curvature <= 1e-5 * np.abs(y).max() else found
        return self._cache[region]

    def _without_dropout_scale(self, value: Value) -> Value:
        op, reader = value.producer, value.only_consumer
        if op and reader and op.name in ("div", "mul") and reader.name == "select_n":
            varying = [x for x in op.inputs if not self.is_number(x)]
            return varying[0] if len(varying) == 1 else value
        return value

    def _region(self, exit: Value) -> "_Region":
        steps: list[_Step] = []
        places = {self.source(exit): -1}

        def place(value: Value) -> int:
            if value not in places:
                op = value.producer
                if value in self.slopes or op is None:
                    number = _NOMINAL_PRELU_SLOPE if value in self.slopes else value.constant
                    steps.append(_Step("number", (), np.asarray(number).item(), None))
                elif op.name in REARRANGEMENTS and op.name != "convert_element_type":
                    return place(op.inputs[0])
                else:
                    operands = tuple(map(place, op.inputs))
                    steps.append(_Step(op.name, operands, op.params.get("y"), op))
                places[value] = len(steps) - 1
            return places[value]

        place(exit)
        return _Region(tuple(steps))


@dataclasses.dataclass(frozen=True)
class _Step:
    name: str
    operands: tuple[int, ...]
    number: Any
    op: Op | None = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class _Region:
    """A region as a function of a vector. Operand -1 is the argument."""

    steps: tuple[_Step, ...]

    def __call__(self, x: Array) -> Array:
        results: list[Array] = []
        for step in self.steps:
            operands = [x if i < 0 else results[i] for i in step.operands]
            if step.op is None:
                dtype = bool if isinstance(step.number, bool) else x.dtype
                results.append(np.full(x.shape, step.number, dtype))  # type: ignore[arg-type]
            elif step.name == "convert_element_type":
                results.append(
                    operands[0].astype(bool if step.op.output.dtype == bool else x.dtype)
                )
            elif step.name in _IN_NUMPY and not isinstance(x, jax.core.Tracer):
                exponent = [] if step.number is None else [step.number]
                results.append(_IN_NUMPY[step.name](*map(np.asarray, operands), *exponent))
            else:
                assert step.op.run is not None
                results.extend(step.op.run(*operands))
        return results[-1] if results else x

    def is_plainly_affine(self) -> bool:
        """Spares the usual scalings a probe, which would have to be compiled."""
        varies = {-1}
        for index, step in enumerate(self.steps):
            varying = [i in varies for i in step.operands]
            if any(varying):
                scaling = varying == [True, False] or (step.name == "mul" and not varying[0])
                if not (step.name in _LINEAR or (step.name in ("mul", "div") and scaling)):
                    return False
                varies.add(index)
        return True


def _is_slope(op: Op, weight: Value) -> bool:
    """Whether the op is the `slope * x` in `where(x >= 0, x, slope * x)`."""
    reader = op.output.only_consumer
    if op.name != "mul" or reader is None or reader.name != "select_n":
        return False
    return any(x in reader.inputs for x in op.inputs if x is not weight)
