"""The facts about one use of a weight."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from jax import Array, numpy as jnp

from jinit.graph.program import Loop, Op, Value
from jinit.graph.views import View
from jinit.initializers.activations import Activation
from jinit.structure.flow import Norm

Kind: TypeAlias = Literal["dense", "conv", "embedding", "norm", "scale"]
Role: TypeAlias = Literal[
    "query",
    "key",
    "value",
    "attention_output",
    "feed_forward",
    "recurrent",
    "router",
    "shortcut",
    "head",
]
KERNELS = ("dense", "conv")
Region: TypeAlias = tuple[int, Hashable]


class Part(NamedTuple):
    """Some or all of a parameter leaf."""

    leaf: int
    view: View

    @property
    def region(self) -> Region:
        """Equal for parts that are the same entries of the same leaf."""
        return self.leaf, self.view.region

    def slices(self, leaves: Sequence[Array] | Mapping[int, Array]) -> Array:
        """The entries, with one row for each slice."""
        return self.view.read(leaves[self.leaf]).reshape(self.view.shape[0], -1)


class Columns(NamedTuple):
    """The outputs `start:stop` out of each `period`."""

    period: int
    start: int
    stop: int

    def of(self, view: View) -> View:
        """These columns of a view's last axis."""
        *leading, width = view.shape
        cut = view.reshape([*leading, width // self.period, self.period])
        cut = cut.slice(len(leading) + 1, self.start, self.stop)
        *axes, major, minor = cut.axes
        return cut.with_axes((*axes, major + minor))


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """Where a layer sits in the program."""

    op: Op
    input: Value
    output: Value
    """The result, with the bias added. Fused layers share it."""
    end: Value
    """Where this layer's own part of the result goes on."""
    layout: View
    """`output` as a view of an array of shape `grouped`."""
    grouped: tuple[int, int, int]
    """Examples and positions, experts, units."""
    columns: Columns
    input_axis: int | None = None
    stacked: tuple[Loop, ...] = ()
    """The loops in which each iteration has its own slice of the weight."""
    activated: Value | None = None
    """The output of the activation that follows."""

    def units(self, output: Array) -> Array:
        """This layer's part of `output`, or of an array like it, as `grouped`."""
        rows, experts, _ = self.grouped
        cut = self.layout.write(None, output).reshape(rows, experts, -1, self.columns.period)
        return cut[..., self.columns.start : self.columns.stop].reshape(rows, experts, -1)

    def scaled(self, output: Array, factors: Array) -> Array:
        """`output`, with this layer's part multiplied by one factor for each expert."""
        period, start, stop = self.columns
        if factors.size > 1 or stop - start < period:
            within = np.arange(self.grouped[2]) % period
            by_unit = jnp.where(((start <= within) & (within < stop))[None], factors[:, None], 1)
            spread = self.layout.read(jnp.broadcast_to(by_unit, self.grouped))
            return (output * spread.reshape(output.shape)).astype(output.dtype)
        return (output * factors.reshape(())).astype(output.dtype)


@dataclasses.dataclass(eq=False, kw_only=True)
class Layer:
    """The facts about one use of a weight. Each block of a fused weight is a layer of its own.

    >>> layer = jinit.trace(nn.Dense(3), jnp.ones((1, 8))).layers[0]
    >>> layer.path, layer.kind, layer.fan_in, layer.fan_out, layer.role
    ('params/kernel', 'dense', 8, 3, 'head')
    """

    path: str
    kind: Kind
    fan_in: float
    fan_out: float
    bias: str | None = None
    """The path of the bias."""
    activation: Activation | None = None
    """The activation that follows, also after a norm or a residual sum."""
    input_activation: Activation | None = None
    norm: Norm | None = None
    """The norm that directly follows; for a norm's own scale, that norm."""
    role: Role | None = None
    closes_residual: bool = False
    """Whether it is the last weight or scale of a residual branch."""
    ends_branch: bool = False
    """Whether it is the last dense or conv layer of a residual branch."""
    branch_depth: int = 0
    """The number of dense and conv layers in series in its residual branch; 0 outside any."""
    depth: int = 0
    """The most dense and conv layers in series from the input, up to and including this one."""
    ties: tuple[str, ...] = ()
    """The kind and role of each other use of the same weights."""
    block: int | None = None
    """Its position in a fused weight."""
    piece: int | None = None
    """Its number among the parts of its leaf that would otherwise share a name, as `W[i]` do."""
    stack: tuple[int, ...] = ()
    """The sizes of the scans and the expert axes over which it has separate slices."""
    groups: int = 1
    transposed: bool = False
    head_size: int | None = None
    """For a query, key or value, the size of one attention head."""

    kernel_part: Part = dataclasses.field(repr=False)
    """The weight, arranged as `(slices, *window, inputs, outputs)`."""
    bias_part: Part | None = dataclasses.field(default=None, repr=False)
    site: Site = dataclasses.field(repr=False)
    sources: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    """The layers whose units, activated and perhaps normalized or pooled, are its inputs."""

    @property
    def name(self) -> str:
        """The path, with the block if the weight is fused, and the piece if it has one."""
        return part_name(self.path, self.block, self.piece)

    @property
    def shape(self) -> tuple[int, ...]:
        """One slice's shape, as `(*window, inputs, outputs)`."""
        return self.kernel_part.view.shape[1:]

    @property
    def slices(self) -> int:
        return math.prod(self.stack)

    @property
    def is_kernel(self) -> bool:
        return self.kind in KERNELS

    def slice_numbers(self) -> np.ndarray:
        """The slices that run, with one axis for each loop around the layer and one for experts."""
        loops = self.site.op.loops
        shape = [loop.length if loop in self.site.stacked else 1 for loop in loops]
        numbers = np.arange(self.slices).reshape(*shape, -1)
        return np.broadcast_to(numbers, (*(loop.length for loop in loops), self.site.grouped[1]))


def part_name(path: str, block: int | None, piece: int | None) -> str:
    name = path if block is None else f"{path}[{block}]"
    return name if piece is None else f"{name}:{piece}"


def number_pieces(named: Iterable[tuple[str, Part]]) -> dict[tuple[str, Region], int]:
    """Where different parts have one name, a number for each, in the order of their leaf."""
    offsets: dict[str, dict[Region, int]] = defaultdict(dict)
    for name, part in named:
        offsets[name][part.region] = part.view.offset
    numbers = {}
    for name, by_region in offsets.items():
        if len(by_region) > 1:
            for number, region in enumerate(sorted(by_region, key=by_region.__getitem__)):
                numbers[name, region] = number
    return numbers
