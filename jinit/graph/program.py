"""A model's computation as a plain graph, free of JAX's internal types."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

RESHAPES = frozenset({"reshape", "squeeze"})
COPIES = frozenset(
    {"convert_element_type", "copy", "name", "sharding_constraint", "reshard", "stop_gradient"}
)
"""Primitives that change neither the shape nor, up to rounding, the values."""
REARRANGEMENTS = COPIES | RESHAPES | {"transpose", "broadcast_in_dim"}
SLICES = frozenset({"slice", "split", "unstack"})


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array in the graph. Values are numbered in execution order."""

    index: int
    shape: tuple[int, ...]
    dtype: Any
    producer: "Op | None" = None
    consumers: list["Op"] = dataclasses.field(default_factory=list)
    constant: Any = None
    sealed: bool = False
    """Whether it lives inside a function with a custom derivative, where replay cannot reach."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def made_by(self) -> str:
        return self.producer.name if self.producer else ""

    @property
    def only_consumer(self) -> "Op | None":
        return self.consumers[0] if len(self.consumers) == 1 else None


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """One primitive, or one of a loop's borders.

    The borders are `carry_in` (from the initial value and from the last iteration), `carry_out`,
    `slice_in` and `stack_out`.
    """

    name: str
    inputs: list[Value]
    outputs: list[Value]
    params: Mapping[str, Any]
    loops: tuple["Loop", ...]
    run: Callable[..., Sequence[Any]] | None = None

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def repeats(self) -> int:
        return math.prod(loop.length for loop in self.loops)


@dataclasses.dataclass(eq=False)
class Loop:
    """A `lax.scan`. Its body appears once, whatever its length."""

    length: int
    reverse: bool
    steps: list["Op | Loop"] = dataclasses.field(default_factory=list)
    borders: list[Op] = dataclasses.field(default_factory=list)

    def border(self, name: str) -> list[Op]:
        return [op for op in self.borders if op.name == name]


@dataclasses.dataclass(eq=False)
class Program:
    """A function of parameter leaves and inputs."""

    leaves: list[Value]
    inputs: list[Value]
    outputs: list[Value]
    ops: list[Op]
    """For analysis: every op that the outputs need, with all calls and loops opened."""
    steps: list[Op | Loop]
    """For replay: loops stay loops, and custom derivatives stay closed."""

    @property
    def has_loops(self) -> bool:
        return any(isinstance(step, Loop) for step in self.steps)


def origin(value: Value, through: frozenset[str] = REARRANGEMENTS) -> Value:
    """What the value is a rearrangement of."""
    while value.producer and value.made_by in through:
        value = value.producer.inputs[0]
    return value


def axis_before(op: Op, operand: Value, axis: int) -> int | None:
    """The axis of `operand` that becomes this axis of the op's output, or its minor part."""
    shape, before = op.output.shape, operand.shape
    if op.name == "transpose":
        return op.params["permutation"][axis]
    if op.name == "broadcast_in_dim":
        kept = op.params["broadcast_dimensions"]
        return kept.index(axis) if axis in kept else None
    if op.name in RESHAPES:
        stride = math.prod(shape[axis + 1 :])
        matches = (
            a for a, n in enumerate(before) if n > 1 and math.prod(before[a + 1 :]) == stride
        )
        return next(matches, None)
    if op.name in ("reduce_sum", "reduce_max"):
        return [a for a in range(len(before)) if a not in op.params["axes"]][axis]
    if op.name == "slice_in":
        return axis + 1
    if op.name == "stack_out":
        return axis - 1 if axis else None
    return axis if len(before) == len(shape) and op.name != "dot_general" else None
