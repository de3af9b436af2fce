"""What the axes of a kernel mean, and the fans that follow."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Self, TypeAlias

from jinit.common.arguments import as_count, as_scale
from jinit.common.types import Argument
from jinit.initializers.base import Initializer, Shape

Axes: TypeAlias = int | Sequence[int]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The role of each axis. Axes with no role are a convolution's window."""

    in_axis: Axes = -2
    out_axis: Axes = -1
    batch_axis: Axes = ()
    groups: int = 1
    fan_in: float | None = None
    fan_out: float | None = None

    def __post_init__(self) -> None:
        for name in ("in_axis", "out_axis", "batch_axis"):
            object.__setattr__(self, name, _as_axes(name, getattr(self, name)))
        object.__setattr__(self, "groups", as_count("groups", self.groups))
        for name in ("fan_in", "fan_out"):
            if getattr(self, name) is None:
                continue
            fan = as_scale(name, getattr(self, name))
            if not isinstance(fan, float) or fan == 0:
                raise ValueError(f"{name} must be one positive number, got {fan}.")
            object.__setattr__(self, name, fan)

    def axes(self, shape: Shape) -> tuple[Shape, Shape, Shape, Shape]:
        """The batch, window, input and output axes of this shape."""
        roles: dict[int, str] = {}
        for name in ("batch_axis", "in_axis", "out_axis"):
            for axis in getattr(self, name):
                if not -len(shape) <= axis < len(shape):
                    raise ValueError(f"{name}={axis} is out of range for shape {shape}.")
                axis %= len(shape)
                if axis in roles:
                    raise ValueError(
                        f"Axis {axis} of shape {shape} is given as both {roles[axis]} and {name}. "
                        "Give each axis one role."
                    )
                roles[axis] = name
        batch, inputs, outputs = (
            tuple(axis for axis, role in roles.items() if role == name)
            for name in ("batch_axis", "in_axis", "out_axis")
        )
        units = math.prod(shape[axis] for axis in outputs)
        if units % self.groups:
            raise ValueError(
                f"groups={self.groups} does not divide the {units} outputs of shape {shape}."
            )
        window = tuple(axis for axis in range(len(shape)) if axis not in roles)
        return batch, window, inputs, outputs

    def sizes(self, shape: Shape) -> tuple[int, ...]:
        """The number of slices, taps, inputs and outputs."""
        return tuple(math.prod(shape[axis] for axis in axes) for axes in self.axes(shape))

    def fan(self, side: str, shape: Shape) -> float:
        """`"fan_in"` or `"fan_out"`: the one given, or else the one that the shape implies."""
        given = getattr(self, side)
        if given is not None:
            return given
        if len(shape) < 2 and self.in_axis == (-2,):
            raise ValueError(
                f"Shape {shape} has no input and output axes from which to count {side}. "
                f"Give the fans explicitly, as in he_normal({side}=128)."
            )
        _, taps, inputs, outputs = self.sizes(shape)
        return taps * (inputs if side == "fan_in" else outputs // self.groups)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Kernel(Initializer):
    """An initializer that needs to know what the axes mean."""

    layout: Layout

    def for_layer(self, fan_in: float, fan_out: float, groups: int) -> Self:
        layout = Layout(
            batch_axis=0,
            groups=groups,
            fan_in=self.layout.fan_in or fan_in,
            fan_out=self.layout.fan_out or fan_out,
        )
        return dataclasses.replace(self, layout=layout)


def _as_axes(name: str, axes: Argument) -> Shape:
    try:
        return tuple(map(operator.index, axes if isinstance(axes, Sequence) else (axes,)))
    except TypeError:
        raise TypeError(
            f"{name} must be an axis or a sequence of axes, got {axes!r}. "
            "Options such as gain are given by keyword."
        ) from None
