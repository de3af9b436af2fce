"""A loop's first and last iterations have other neighbours, and may need other starts.

Taking those slices apart gives a scanned stack the start that it would get if it were unrolled.
"""

import dataclasses

from jinit.structure.layer import Layer
from jinit.structure.parts import Part


def is_scanned(layer: Layer) -> bool:
    """Whether one loop runs its slices in series."""
    return bool(layer.site.stacked) and layer.stack == (layer.repeats,)


def iterations(layer: Layer, start: int, stop: int) -> Layer:
    """Of a scanned layer, the slices that these iterations use."""
    count = layer.repeats
    if (start, stop) == (0, count):
        return layer
    leaf, view = layer.kernel_part
    low, high = (count - stop, count - start) if layer.site.stacked[0].reverse else (start, stop)
    return dataclasses.replace(
        layer,
        kernel_part=Part(leaf, view.slice(0, low, high)),
        stack=(stop - start,) if stop - start > 1 else (),
        repeats=stop - start,
        piece=low,
        depth=layer.depth + start,
        input_activation=layer.input_activation if start else layer.first_input_activation,
    )


def by_input_activation(layer: Layer) -> list[Layer]:
    """The layer, or its first slice and the others if they follow different activations."""
    if not is_scanned(layer) or layer.first_input_activation == layer.input_activation:
        return [layer]
    return [iterations(layer, 0, 1), iterations(layer, 1, layer.repeats)]
