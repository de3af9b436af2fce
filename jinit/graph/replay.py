"""Run a program again, and call a function at chosen values, also inside `scan`.

The function may change the value, report something about it, and update a state. LSUV rescales each
layer's output that way, and diagnosis reports it.
"""

import dataclasses
from collections import ChainMap
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from jax import Array, lax

from jinit.common.types import Leaf, PyTree
from jinit.graph.program import Loop, Op, Program, Value

_Known: TypeAlias = MutableMapping[Value, Leaf]
_ByIndex: TypeAlias = dict[int, PyTree]
"""By the index of a value, because values cannot be the keys of a pytree."""


class Visited(NamedTuple):
    array: Array
    """What the program goes on with."""
    report: PyTree = None
    state: PyTree = None


class Visit(Protocol):
    def __call__(self, value: Value, array: Array, extra: PyTree, state: PyTree, /) -> Visited: ...


class Replayed(NamedTuple):
    outputs: list[Array]
    reports: dict[Value, PyTree]
    """With one leading axis for each loop around the value."""
    state: PyTree


def replay(
    program: Program,
    arguments: Sequence[Leaf],
    taps: Collection[Value],
    visit: Visit,
    extras: Mapping[Value, PyTree] | None = None,
    state: PyTree = None,
) -> Replayed:
    """Call `visit` at each tapped value. Extras have one leading axis for each loop around it."""
    runner = _Runner(taps={value.index: value for value in taps}, visit=visit)
    known = dict(zip(program.leaves + program.inputs, arguments, strict=True))
    by_index = {value.index: extra for value, extra in (extras or {}).items()}
    reports, state = runner.run(program.steps, known, by_index, state)
    return Replayed(
        outputs=[_read(known, value) for value in program.outputs],
        reports={runner.taps[index]: report for index, report in reports.items()},
        state=state,
    )


def evaluate(program: Program, arguments: Sequence[Leaf]) -> list[Array]:
    """The program's outputs."""
    return replay(program, arguments, taps=(), visit=lambda _, array, *__: Visited(array)).outputs


def substitute(leaves: Sequence[Array], weights: Mapping[int, Array]) -> list[Array]:
    """The leaves, with those at these positions replaced."""
    return [weights.get(position, leaf) for position, leaf in enumerate(leaves)]


def loops_of(value: Value) -> tuple[Loop, ...]:
    """The loops around a value, outermost first."""
    return value.producer.loops if value.producer else ()


def can_tap(value: Value) -> bool:
    """Whether replay computes this value in a step of its own."""
    op = value.producer
    if op is None or value.sealed:
        return False
    return op.run is not None or op.name == "copy"  # A sealed step's results are copies.


@dataclasses.dataclass(frozen=True)
class _Runner:
    taps: dict[int, Value]
    visit: Visit

    def run(
        self, steps: Sequence[Op | Loop], known: _Known, extras: _ByIndex, state: PyTree
    ) -> tuple[_ByIndex, PyTree]:
        """Add the steps' results to `known`. Returns the reports and the new state."""
        reports: _ByIndex = {}
        for step in steps:
            if isinstance(step, Loop):
                inner_reports, state = self._run_loop(step, known, extras, state)
                reports |= inner_reports
                continue
            assert step.run is not None
            results = step.run(*[_read(known, operand) for operand in step.inputs])
            for value, array in zip(step.outputs, results, strict=True):
                if value.index in self.taps:
                    array, report, state = self.visit(value, array, extras.get(value.index), state)
                    reports[value.index] = report
                known[value] = array
        return reports, state

    def _run_loop(
        self, loop: Loop, known: _Known, extras: _ByIndex, state: PyTree
    ) -> tuple[_ByIndex, PyTree]:
        carries = loop.border("carry_in")
        slices = loop.border("slice_in")
        stacks = loop.border("stack_out")

        def body(carry: PyTree, scanned: PyTree) -> tuple[PyTree, PyTree]:
            carried, state = carry
            sliced, own_extras = scanned
            borders = [op.output for op in carries + slices]
            inside = ChainMap(dict(zip(borders, carried + sliced, strict=True)), known)
            reports, state = self.run(loop.steps, inside, own_extras, state)
            carried = [_read(inside, op.inputs[1]) for op in carries]
            stacked = [_read(inside, op.inputs[0]) for op in stacks]
            return (carried, state), (stacked, reports)

        first = [_read(known, op.inputs[0]) for op in carries]
        to_slice = [_read(known, op.inputs[0]) for op in slices]
        own_extras = {i: extra for i, extra in extras.items() if loop in loops_of(self.taps[i])}
        (last, state), (stacked, reports) = lax.scan(
            body, (first, state), (to_slice, own_extras), loop.length, loop.reverse
        )
        results = [op.output for op in loop.border("carry_out") + stacks]
        known.update(zip(results, last + stacked, strict=True))
        return reports, state


def _read(known: _Known, value: Value) -> Leaf:
    return known[value] if value.constant is None else value.constant
