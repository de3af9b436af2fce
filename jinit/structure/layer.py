"""The facts about one use of a weight."""

import dataclasses
import math
from typing import NamedTuple

from jinit.graph.program import Value
from jinit.initializers.activations import Activation
from jinit.structure.kinds import KERNELS, MAIN_KINDS, AdapterSide, Kind, Role
from jinit.structure.parts import Part, part_name
from jinit.structure.passes.recurrence import Cell
from jinit.structure.patterns.statistics import NormKind
from jinit.structure.sites import Site
from jinit.structure.weights.forms import Form


class Feed(NamedTuple):
    """A layer whose units, activated and perhaps normalized or pooled, are another's inputs."""

    position: int
    """In `net.layers`."""
    spacing: int
    """How far apart its units lie among those inputs."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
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
    gain: str | None = None
    """The path of the leaf that sets the weight's size, as under weight norm."""
    activation: Activation | None = None
    """The activation that follows, also after a norm or a residual sum."""
    input_activation: Activation | None = None
    input_factor: float = 1.0
    """The constant by which the model multiplies the signal just before the layer."""
    output_factor: float = 1.0
    """Likewise after it. Factors beside an activation are part of that function."""
    norm: NormKind | None = None
    """The norm that directly follows; for a norm's own scale or bias, that norm."""
    role: Role | None = None
    adapter: AdapterSide | None = None
    """For an adapter, which of its two layers this is."""
    closes_residual: bool = False
    """Whether it is the last weight, scale or gate of a residual branch."""
    ends_branch: bool = False
    """Whether it is the last dense or conv layer of a residual branch."""
    branch_depth: int = 0
    """The number of dense and conv layers in series in its residual branch; 0 outside any."""
    depth: int = 0
    """The most dense and conv layers in series from the input, up to and including this one."""
    ties: tuple[str, ...] = ()
    """The kinds and roles of the other uses of the same weights, for display."""
    block: int | None = None
    """Its position in a fused weight."""
    piece: int | None = None
    """Its number among the parts of its leaf that would otherwise share a name, as `W[i]` do."""
    stack: tuple[int, ...] = ()
    """The sizes of the loops and the expert axes over which it has separate slices."""
    repeats: int = 1
    """How often a loop runs it in series."""
    groups: int = 1
    transposed: bool = False
    head_size: int | None = None
    """For a query, key or value, the size of one attention head."""

    # The rest is for jinit's own tools.
    kernel_part: Part = dataclasses.field(repr=False)
    """The weight, arranged as `(slices, *window, inputs, outputs)`."""
    form: Form = dataclasses.field(repr=False)
    bias_part: Part | None = dataclasses.field(repr=False)
    """As `(slices, outputs)`."""
    bias_factor: float = dataclasses.field(repr=False)
    tied_kinds: frozenset[Kind] = dataclasses.field(repr=False)
    sites: tuple[Site, ...] = dataclasses.field(repr=False)
    """Several if a Python loop applies it to slices of one input."""
    activated: Value | None = dataclasses.field(default=None, repr=False)
    """The output of the activation that follows."""
    first_input_activation: Activation | None = dataclasses.field(default=None, repr=False)
    """In a loop's first iteration. `input_activation` is that of all others."""
    feed: Feed | None = dataclasses.field(default=None, repr=False)
    later_feed: Feed | None = dataclasses.field(default=None, repr=False)
    """In a loop, for all iterations after the first."""
    cell: Cell | None = dataclasses.field(default=None, repr=False)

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

    @property
    def is_main(self) -> bool:
        """Whether it has an output of its own. A table, a slope or a loose bias has not."""
        return self.kind in MAIN_KINDS

    @property
    def site(self) -> Site:
        return self.sites[0]

    @property
    def rows(self) -> int:
        """The examples and positions to which each slice is applied."""
        mapped = [loop for loop in self.site.op.loops if loop not in self.site.stacked]
        return len(self.sites) * self.site.grouping.rows * math.prod(loop.length for loop in mapped)
