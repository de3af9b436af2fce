"""Where a layer sits in the program, for the tools that replay it."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jax import Array, numpy as jnp

from jinit.graph.primitives import Effect
from jinit.graph.program import Loop, Op, Value
from jinit.graph.replay import can_tap
from jinit.graph.views import View
from jinit.structure.parts import Columns


class Grouping(NamedTuple):
    """The entries of a layer's output, counted by what they stand for."""

    rows: int
    """Examples and positions."""
    experts: int
    units: int


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Site:
    op: Op
    input: Value
    input_axis: int | None = None
    output: Value
    """The result. Fused layers share it."""
    includes_bias: bool = False
    """Whether `output` has the bias added. If it is added to a sum of layers, it has not."""
    end: Value
    """Where this layer's own part of the result goes on."""
    layout: View
    """`output` as a view of an array of shape `grouping`."""
    grouping: Grouping
    columns: Columns
    stacked: tuple[Loop, ...] = ()
    """The loops in which each iteration has its own slice of the weight."""

    @classmethod
    def of_leaf(cls, leaf: Value) -> "Site":
        """For a weight that has no output of its own. Replay cannot reach it."""
        units = leaf.shape[-1] if leaf.shape else 1
        op = Op(name="leaf", effect=Effect.UNKNOWN, inputs=[], outputs=[leaf], params={}, loops=())
        return cls(
            op=op,
            input=leaf,
            output=leaf,
            end=leaf,
            layout=View.of(leaf.shape),
            grouping=Grouping(rows=1, experts=1, units=units),
            columns=Columns.every(units),
        )

    @property
    def measured_stack(self) -> int:
        """The number of slices whose outputs can be told apart."""
        return math.prod(loop.length for loop in self.stacked) * self.grouping.experts

    def slice_numbers(self) -> np.ndarray:
        """The slices that run, with one axis for each loop around the layer and one for experts."""
        loops = self.op.loops
        shape = [loop.length if loop in self.stacked else 1 for loop in loops]
        numbers = np.arange(self.measured_stack).reshape(*shape, -1)
        return np.broadcast_to(numbers, (*(loop.length for loop in loops), self.grouping.experts))

    def units(self, output: Array) -> Array:
        """This layer's part of `output`, as `(rows, experts, units)`."""
        rows, experts, _ = self.grouping
        period, start, stop = self.columns
        periods = self.layout.write(None, output).reshape(rows, experts, -1, period)
        return periods[..., start:stop].reshape(rows, experts, -1)

    def scaled(self, output: Array, factors: Array) -> Array:
        """`output`, with this layer's part multiplied by one factor for each expert."""
        period, start, stop = self.columns
        if factors.size == 1 and stop - start == period:
            return (output * factors.reshape(())).astype(output.dtype)
        within = np.arange(self.grouping.units) % period
        is_own = (start <= within) & (within < stop)
        by_unit = jnp.where(is_own[None], factors[:, None], 1)
        spread = self.layout.read(jnp.broadcast_to(by_unit, self.grouping))
        return (output * spread.reshape(output.shape)).astype(output.dtype)


def unsealed(value: Value) -> Value:
    """The value's first copy that replay can reach, or else the value."""
    copy = value
    while not can_tap(copy):
        copies = [op for op in copy.consumers if op.effect is Effect.COPY]
        if not copies:
            return value
        copy = copies[0].output
    return copy
