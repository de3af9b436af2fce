"""Turn each use of a weight into layers: attach its bias, and split it if it is fused."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jinit.graph.program import REARRANGEMENTS, Value
from jinit.graph.views import Axis, NotAView, View, extent, real
from jinit.structure.flow import Flow
from jinit.structure.fusion import find_blocks
from jinit.structure.layer import KERNELS, Columns, Layer, Part, Site, number_pieces
from jinit.structure.uses import Use, find_uses
from jinit.structure.weights import Joined, Weight


class _Result(NamedTuple):
    output: Value
    layout: View
    grouped: tuple[int, int, int]
    bias: Joined | None


def find_layers(flow: Flow, weights: dict[Value, Joined], paths: Sequence[str]) -> list[Layer]:
    """The layers in execution order, with the facts that each one's own ops reveal."""
    results = [
        (use, _result(use, weights)) for use in find_uses(flow, weights) if use.op.output.size
    ]
    outputs = {result.output for use, result in results if use.kind in KERNELS}
    layers = []
    for use, result in results:
        blocks = {Columns(result.grouped[2], 0, result.grouped[2]): result.output}
        if use.kind in KERNELS and use.facts.get("groups", 1) == 1:
            blocks = find_blocks(result.output, result.layout, result.grouped[2], flow, outputs)
        with contextlib.suppress(NotAView):  # The leaf is then listed as unplaced.
            layers += list(_split(use, weights[use.weight], result, blocks, paths))
    pieces = number_pieces((layer.name, layer.kernel_part) for layer in layers)
    for layer in layers:
        layer.piece = pieces.get((layer.name, layer.kernel_part.region))
    return layers


def _result(use: Use, weights: dict[Value, Joined]) -> _Result:
    """Follow the product to where its bias is added, if it has one."""
    product = use.op.output
    experts, units = list(range(len(use.experts))), list(use.unit_axes)
    rows = [a for a in range(len(product.shape)) if a not in (*experts, *units)]
    order = [*rows, *experts, *units]
    axes = View.of([product.shape[a] for a in order]).axes
    layout = View(product.size, 0, tuple(axes[order.index(a)] for a in range(len(order))))
    sizes = [math.prod(product.shape[a] for a in group) for group in (rows, experts, units)]
    grouped = sizes[0], sizes[1], sizes[2]

    value, moved = product, layout
    with contextlib.suppress(NotAView):
        while (op := value.only_consumer) and op.name in REARRANGEMENTS - {"broadcast_in_dim"}:
            value, (moved,) = op.output, moved.through(op)
        if op and op.name == "add" and use.kind != "embedding" and op.output.shape == value.shape:
            bias = weights.get(op.inputs[op.inputs[0] is value])
            if bias and _varies_only_by_unit(bias.parts[0].view, moved, grouped[1] * grouped[2]):
                return _Result(op.output, moved, grouped, bias)
    return _Result(product, layout, grouped, None)


def _varies_only_by_unit(bias: View, layout: View, units: int) -> bool:
    """A learned position embedding is added like a bias, but varies along other axes too."""
    pairs = zip(bias.axes, layout.axes, strict=False)
    return all(not real(own) or any(f.stride < units for f in axis) for own, axis in pairs)


def _split(
    use: Use, joined: Joined, result: _Result, blocks: dict[Columns, Value], paths: Sequence[str]
) -> Iterator[Layer]:
    units = result.grouped[2]
    pieces: list[tuple[Weight, View, Columns, int | None]] = []
    if joined.axis is None and len(blocks) > 1:
        view = _kernel_view(use, joined.parts[0])
        pieces = [(joined.parts[0], c.of(view), c, block) for block, c in enumerate(blocks)]
    elif joined.axis is None or joined.axis in use.inputs:
        pieces = [(w, _kernel_view(use, w), Columns(units, 0, units), None) for w in joined.parts]
    elif joined.axis in use.outputs[:1]:
        views = [_kernel_view(use, weight) for weight in joined.parts]
        edges = itertools.pairwise(itertools.accumulate((v.shape[-1] for v in views), initial=0))
        for weight, view, edge in zip(joined.parts, views, edges, strict=True):
            pieces.append((weight, view, Columns(units, *edge), None))

    for position, (weight, view, columns, block) in enumerate(pieces):
        view.box()  # Raises unless the part can be written back.
        taps = math.prod(view.shape[1:-2])
        inputs = math.prod(use.weight.shape[axis] for axis in use.inputs)
        outputs = view.shape[-1] // use.facts.get("groups", 1)
        fans = {
            "embedding": (1, outputs),
            "dense": (inputs if joined.axis is not None else view.shape[-2], outputs),
            "conv": (_ratio(inputs * taps, use.dilation), _ratio(outputs * taps, use.stride)),
        }.get(use.kind, (1, 1))
        bias = None
        if result.bias:
            bias = _bias_part(result.bias, columns, units, position, len(pieces))
        end = blocks.get(columns, result.output)
        stack = (*weight.stack, *(real(weight.view.axes[axis]) for axis in use.experts))
        layout = result.layout, result.grouped, columns
        yield Layer(
            path=paths[weight.leaf],
            kind=use.kind,
            fan_in=fans[0],
            fan_out=fans[1],
            bias=paths[bias.leaf] if bias else None,
            block=block,
            stack=tuple(extent(axis) for axis in stack if axis),
            kernel_part=Part(weight.leaf, view),
            bias_part=bias,
            site=Site(use.op, use.input, result.output, end, *layout, use.input_axis, weight.loops),
            **use.facts,
        )


def _kernel_view(use: Use, weight: Weight) -> View:
    """The weight as `(slices, *window, inputs, outputs)`."""

    def merge(axes: Sequence[int]) -> Axis:
        return real(sum((weight.view.axes[axis] for axis in axes), ()))

    slices = real(sum(weight.stack, ())) + merge(use.experts)
    window = (merge([axis]) for axis in use.window)
    return weight.view.with_axes((slices, *window, merge(use.inputs), merge(use.outputs)))


def _bias_part(bias: Joined, columns: Columns, units: int, position: int, of: int) -> Part | None:
    """The bias of these columns, as `(slices, outputs)`."""
    if len(bias.parts) not in (1, of):
        return None
    weight = bias.parts[position if len(bias.parts) > 1 else 0]
    own = real(weight.view.factors)
    view = weight.view.with_axes((real(sum(weight.stack, ())), own))
    if len(bias.parts) == 1 and extent(own) % units == 0:
        view = columns.of(view.reshape((view.size // units, units)))
    view.box()
    return Part(weight.leaf, view)


def _ratio(count: int, divisor: int) -> float:
    return count / divisor if count % divisor else count // divisor
