"""Some or all of a parameter leaf, as one layer uses it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jax import Array

from jinit.graph.views import View

Region: TypeAlias = tuple[int, Hashable]
Leaves: TypeAlias = Sequence[Array] | Mapping[int, Array]
"""The values of a model's leaves, by position."""


class Part(NamedTuple):
    """A view of a leaf. Its first axis counts the slices of a stack."""

    leaf: int
    view: View

    @property
    def region(self) -> Region:
        """Equal for parts that are the same entries of the same leaf."""
        return self.leaf, self.view.region

    def read(self, leaves: Leaves) -> Array:
        """The entries, in the view's shape."""
        return self.view.read(leaves[self.leaf]).reshape(self.view.shape)

    def write(self, leaves: Leaves, entries: Array) -> Array:
        """The leaf, with these entries in the part's place."""
        leaf = leaves[self.leaf]
        return self.view.write(leaf, entries.astype(leaf.dtype)).reshape(leaf.shape)


class Columns(NamedTuple):
    """The outputs `start:stop` out of each `period`."""

    period: int
    start: int
    stop: int

    @classmethod
    def every(cls, units: int) -> "Columns":
        return cls(period=units, start=0, stop=units)

    def of(self, view: View) -> View:
        """These columns of a view's last axis."""
        if self.stop - self.start == self.period:
            return view
        *leading, width = view.shape
        cut = view.reshape([*leading, width // self.period, self.period])
        cut = cut.slice(len(leading) + 1, self.start, self.stop)
        *axes, major, minor = cut.axes
        return cut.with_axes((*axes, major + minor))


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
