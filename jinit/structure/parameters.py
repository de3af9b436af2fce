"""Each leaf of a model, with what it is used for."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from jinit.frameworks.trees import Flat
from jinit.graph.views import Span, View, distinct
from jinit.structure.analysis import Analysis
from jinit.structure.layer import Layer
from jinit.structure.parts import Part

Purpose: TypeAlias = Literal["weight", "bias", "gain"]
Meaning: TypeAlias = Literal["stack", "window", "input", "output"]


class ParameterUse(NamedTuple):
    layer: Layer
    what: Purpose
    axes: tuple[Meaning | None, ...]
    """What each axis of the leaf means there. None if it has one entry, or several meanings."""


class Parameter(NamedTuple):
    """One leaf, and the layers that use it.

    >>> net = jinit.trace(lambda w, x: x @ w.T, jnp.ones(4), params=jnp.ones((3, 4)))
    >>> net.parameters[""].uses[0].axes
    ('output', 'input')
    """

    path: str
    shape: tuple[int, ...]
    is_trainable: bool
    """False for running statistics and other state."""
    is_used: bool
    """Whether any output depends on it."""
    uses: list[ParameterUse]


def list_parameters(
    template: Flat, trainable: Sequence[int], analysis: Analysis
) -> Mapping[str, Parameter]:
    trained = {template.paths[leaf] for leaf in trainable}
    parameters = [
        Parameter(
            path=path,
            shape=array.shape,
            is_trainable=path in trained,
            is_used=path not in analysis.unused,
            uses=[],
        )
        for path, array in zip(template.paths, template.arrays, strict=True)
    ]

    def add(layer: Layer, what: Purpose, part: Part, meanings: Sequence[Meaning]) -> None:
        parameter = parameters[part.leaf]
        axes = _meanings_of_axes(parameter.shape, part.view, meanings)
        parameter.uses.append(ParameterUse(layer=layer, what=what, axes=axes))

    for layer in analysis.layers:
        window: list[Meaning] = ["window"] * (len(layer.shape) - 2)
        add(layer, "weight", layer.kernel_part, ["stack", *window, "input", "output"])
        if layer.bias_part:
            add(layer, "bias", layer.bias_part, ["stack", "output"])
        if layer.form.gain:
            gain = layer.form.gain.part
            outputs: list[Meaning] = ["output"] * (len(gain.view.axes) - 1)
            add(layer, "gain", gain, ["stack", *outputs])
    return {parameter.path: parameter for parameter in parameters}


def _meanings_of_axes(
    shape: tuple[int, ...], view: View, meanings: Sequence[Meaning]
) -> tuple[Meaning | None, ...]:
    found: list[Meaning | None] = []
    for stored in View.of(shape).axes:
        touching = {
            meaning
            for meaning, axis in zip(meanings, view.axes, strict=True)
            for span in distinct(axis)
            if stored and _overlap(span, stored[0])
        }
        found.append(touching.pop() if len(touching) == 1 else None)
    return tuple(found)


def _overlap(first: Span, second: Span) -> bool:
    """Whether two spans step through some of the same digits of the flat index."""
    return first.stride < second.size * second.stride and second.stride < first.size * first.stride
