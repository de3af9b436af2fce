"""A model's computation as a plain graph, free of JAX's internal types.

A `Value` is an array, an `Op` makes values from values, and a `Loop` holds the ops of its body.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jinit.common.types import Leaf
from jinit.graph.primitives import KEEPS_ENTRIES, Effect

Parameters: TypeAlias = Mapping[str, Any]
"""A primitive's static arguments, as JAX names them."""


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Value:
    """An array in the graph. Values are numbered in execution order."""

    index: int
    shape: tuple[int, ...]
    dtype: np.dtype
    producer: "Op | None" = None
    consumers: list["Op"] = dataclasses.field(default_factory=list)
    constant: Leaf = None
    """Its entries, if the model closed over them."""
    number: float | None = None
    """What all of its entries are, if that is one known number."""
    sealed: bool = False
    """Whether it lives inside something that replay runs whole, such as a `cond`."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_discrete(self) -> bool:
        return getattr(self.dtype, "kind", "u") in "biu"  # A random key has no kind.

    @property
    def made_by(self) -> str:
        return self.producer.name if self.producer else ""

    @property
    def only_consumer(self) -> "Op | None":
        return self.consumers[0] if len(self.consumers) == 1 else None

    def __repr__(self) -> str:
        return f"<{self.index}: {self.made_by or 'given'} {self.shape}>"


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Op:
    """One primitive, or one border of a loop, a `cond` or a `shard_map`."""

    name: str
    effect: Effect
    inputs: list[Value]
    outputs: list[Value]
    params: Parameters
    loops: tuple["Loop", ...]
    """The loops around it, outermost first."""
    run: Callable[..., Sequence[Leaf]] | None = None

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def variables(self) -> list[Value]:
        """The operands that are not known numbers."""
        return [operand for operand in self.inputs if operand.number is None]

    def other(self, operand: Value) -> Value:
        """The other one of two operands."""
        return self.inputs[1] if operand is self.inputs[0] else self.inputs[0]

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.name}{self.inputs}"


@dataclasses.dataclass(eq=False, repr=False)
class Loop:
    """A `scan` or a `while_loop`. Its body appears once, whatever its length.

    Its borders are `carry_in` (from the initial value and from the last iteration), `carry_out`,
    `slice_in` and `stack_out`.
    """

    length: int
    """For a `while_loop`, the number of slices that its body can pick from, or else 1."""
    reverse: bool
    operands: list[Value]
    steps: list["Op | Loop"] = dataclasses.field(default_factory=list)
    borders: list[Op] = dataclasses.field(default_factory=list)

    def border(self, name: str) -> list[Op]:
        return [op for op in self.borders if op.name == name]


@dataclasses.dataclass(eq=False, repr=False)
class Program:
    """A function of parameter leaves and inputs."""

    leaves: list[Value]
    inputs: list[Value]
    outputs: list[Value]
    ops: list[Op]
    """For analysis: every op that the outputs need, with all calls and loops opened."""
    steps: list[Op | Loop]
    """For replay: loops stay loops, and what is sealed stays closed."""


def origin(value: Value, through: Collection[Effect] = KEEPS_ENTRIES) -> Value:
    """What the value is a copy or a rearrangement of."""
    while value.producer and value.producer.effect in through:
        value = value.producer.inputs[0]
    return value


def readers(value: Value, through: Collection[Effect] = KEEPS_ENTRIES) -> list[tuple[Op, Value]]:
    """The ops that read the value or a rearrangement of it, each with the operand that it reads."""
    found = []
    pending = [value]
    for operand in pending:
        for op in operand.consumers:
            if op.effect in through:
                pending.extend(op.outputs)
            else:
                found.append((op, operand))
    return found


def ancestors(values: Iterable[Value], within: Callable[[Value], bool] | None = None) -> set[Value]:
    """The values and all that they are computed from, without going past any not `within`."""
    found = set(values)
    pending = list(found)
    while pending:
        value = pending.pop()
        if value.producer is None or (within and not within(value)):
            continue
        for operand in value.producer.inputs:
            if operand not in found:
                found.add(operand)
                pending.append(operand)
    return found


def constant_factor(op: Op, operand: Value) -> float | None:
    """The known number by which the op multiplies this operand, if that is all that it does."""
    if op.name == "neg":
        return -1.0
    if op.name not in ("mul", "div"):
        return None
    number = op.other(operand).number
    if number is None or op.name == "mul":
        return number
    return 1 / number if number and operand is op.inputs[0] else None


def unscaled(value: Value) -> Value:
    """What the value is a rearrangement and a known multiple of."""
    value = origin(value)
    while value.producer and len(value.producer.variables) == 1:
        (operand,) = value.producer.variables
        if constant_factor(value.producer, operand) is None:
            break
        value = origin(operand)
    return value
