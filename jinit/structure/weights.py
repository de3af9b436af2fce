"""Follow each parameter through rearrangements to where it is really used."""

import contextlib
import dataclasses
from collections.abc import Collection

from jinit.graph.program import REARRANGEMENTS, Loop, Op, Program, Value, axis_before
from jinit.graph.views import Axis, NotAView, View


@dataclasses.dataclass(frozen=True)
class Weight:
    """A value that is a view of one parameter leaf."""

    leaf: int
    view: View
    stack: tuple[Axis, ...] = ()
    """The axes that enclosing loops have sliced off, outermost first."""
    loops: tuple[Loop, ...] = ()
    """Those loops."""
    flipped: bool = False


@dataclasses.dataclass(frozen=True)
class Joined:
    """A value that is one weight, or several concatenated along `axis`."""

    parts: tuple[Weight, ...]
    axis: int | None = None


def follow_weights(program: Program, trainable: Collection[int]) -> dict[Value, Joined]:
    """Every value that is nothing but rearranged parameters."""
    found = {
        value: Joined((Weight(leaf, View.of(value.shape)),))
        for leaf, value in enumerate(program.leaves)
        if leaf in trainable and value.size
    }
    for op in program.ops:
        if op.inputs and op.inputs[0] in found:
            with contextlib.suppress(NotAView):
                found.update(zip(op.outputs, _through(op, found), strict=True))
    return found


def _through(op: Op, found: dict[Value, Joined]) -> list[Joined]:
    joined = found[op.inputs[0]]
    if op.name == "concatenate":
        if not all(x in found and found[x].axis is None for x in op.inputs):
            raise NotAView
        return [Joined(tuple(found[x].parts[0] for x in op.inputs), op.params["dimension"])]
    if joined.axis is not None:
        return [_joined_through(op, joined, joined.axis)]
    (weight,) = joined.parts
    if op.name == "slice_in":
        first, *rest = weight.view.axes
        stack, loops = (*weight.stack, first), (*weight.loops, op.loops[-1])
        weights = [Weight(weight.leaf, weight.view.with_axes(rest), stack, loops)]
    elif op.name == "rev":  # No initializer's law depends on which way a window runs.
        weights = [dataclasses.replace(weight, flipped=True)]
    else:
        weights = [dataclasses.replace(weight, view=view) for view in weight.view.through(op)]
    return [Joined((weight,)) for weight in weights]


def _joined_through(op: Op, joined: Joined, axis: int) -> Joined:
    """Rearrange each part alike, if the op leaves the joined axis whole."""
    operand, shape = op.inputs[0], op.output.shape
    if op.name not in REARRANGEMENTS:
        raise NotAView
    for new, size in enumerate(shape):
        if size == operand.shape[axis] and axis_before(op, operand, new) == axis:
            parts = []
            for part in joined.parts:
                own = (*shape[:new], part.view.shape[axis], *shape[new + 1 :])
                narrow = dataclasses.replace(op, outputs=[Value(-1, own, None)])
                parts.append(dataclasses.replace(part, view=part.view.through(narrow)[0]))
            return Joined(tuple(parts), new)
    raise NotAView
