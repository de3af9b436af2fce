"""Run a program again with a callback at chosen values, also inside `scan`."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from jinit.graph.program import Loop, Op, Program, Value

Visit = Callable[[Value, Array, Any, Any], tuple[Array, Any, Any]]
"""`(value, array, extra, state) -> (the array to go on with, a report, state)`."""


class Replayed(NamedTuple):
    outputs: list[Array]
    reports: dict[Value, Any]
    """With one leading axis for each loop around the value."""
    state: Any


def replay(
    program: Program,
    arguments: Sequence[Any],
    taps: Collection[Value],
    visit: Visit,
    extras: Mapping[Value, Any] | None = None,
    state: Any = None,
) -> Replayed:
    """Call `visit` at each tapped value. Extras have one leading axis for each loop around it."""
    by_index = {value.index: value for value in taps}  # Values cannot be keys of a pytree.

    def read(known: Mapping[Value, Any], value: Value) -> Any:
        return known[value] if value.constant is None else value.constant

    def run(
        steps: Sequence[Op | Loop], known: MutableMapping[Value, Any], extras: Any, state: Any
    ) -> tuple[dict[int, Any], Any]:
        reports: dict[int, Any] = {}
        for step in steps:
            if isinstance(step, Loop):
                inner, state = run_loop(step, known, extras, state)
                reports |= inner
                continue
            assert step.run is not None
            results = step.run(*(read(known, x) for x in step.inputs))
            for value, array in zip(step.outputs, results, strict=True):
                if value.index in by_index:
                    array, reports[value.index], state = visit(
                        value, array, extras.get(value.index), state
                    )
                known[value] = array
        return reports, state

    def run_loop(
        loop: Loop, known: MutableMapping[Value, Any], extras: Any, state: Any
    ) -> tuple[dict[int, Any], Any]:
        carries, slices, stacks = map(loop.border, ("carry_in", "slice_in", "stack_out"))

        def body(carry: Any, sliced: Any) -> tuple[Any, Any]:
            given = zip([op.output for op in carries + slices], carry[0] + sliced[0], strict=True)
            inside = ChainMap(dict(given), known)
            reports, state = run(loop.steps, inside, sliced[1], carry[1])
            carried = [read(inside, op.inputs[1]) for op in carries]
            return (carried, state), ([read(inside, op.inputs[0]) for op in stacks], reports)

        own = {i: x for i, x in extras.items() if loop in loops_of(by_index[i])}
        first, sliced = ([read(known, op.inputs[0]) for op in ops] for ops in (carries, slices))
        (last, state), (stacked, reports) = lax.scan(
            body, (first, state), (sliced, own), loop.length, loop.reverse
        )
        results = [op.output for op in loop.border("carry_out") + stacks]
        known.update(zip(results, last + stacked, strict=True))
        return reports, state

    known = dict(zip(program.leaves + program.inputs, arguments, strict=True))
    indexed = {value.index: extra for value, extra in (extras or {}).items()}
    reports, state = run(program.steps, known, indexed, state)
    outputs = [read(known, value) for value in program.outputs]
    return Replayed(outputs, {by_index[i]: report for i, report in reports.items()}, state)


def evaluate(program: Program, arguments: Sequence[Any]) -> list[Array]:
    """The program's outputs."""
    return replay(program, arguments, (), lambda value, array, *rest: (array, *rest)).outputs


def substitute(leaves: Sequence[Array], weights: Mapping[int, Array]) -> list[Array]:
    """The leaves, with those at these positions replaced."""
    return [weights.get(position, leaf) for position, leaf in enumerate(leaves)]


def loops_of(value: Value) -> tuple[Loop, ...]:
    """The loops around a value, outermost first."""
    return value.producer.loops if value.producer else ()


def can_tap(value: Value) -> bool:
    """Whether replay computes this value in a step of its own."""
    op = value.producer
    return op is not None and not value.sealed and (op.run is not None or op.name == "copy")
