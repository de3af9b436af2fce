"""The nodes and edges of the graph of layers."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from jinit.graph.axes import Moves
from jinit.graph.program import Loop, Op, Value
from jinit.initializers.activations import Activation
from jinit.structure.parts import Region
from jinit.structure.patterns.statistics import NormKind
from jinit.structure.patterns.uses import Use

NodeKind: TypeAlias = Literal[
    # These make a new signal.
    "input",
    "constant",  # A learned token, or a fixed array that a layer is applied to.
    "embedding",
    "linear",  # A dense layer or a convolution, with its bias.
    "mixing",  # A product with a fixed matrix.
    "product",  # Of two signals.
    "activation",
    "softmax",
    "decision",  # A mask, an index or a choice of experts.
    "unknown",
    # These hand on the signals of their inputs.
    "norm",
    "scale",
    "shift",  # Adds a table, a mask or a bias that belongs to no layer.
    "gate",  # Weights or picks its input's entries, as its controls or a fixed array say.
    "attention",  # As one op. The input is the value, and the controls the query and the key.
    "pooling",
    "sum",
    "join",
    "choice",
    "loop",  # The inputs are the first value and the one from the last iteration.
    "loop_exit",
]
_CARRYING = frozenset(
    {"norm", "scale", "shift", "gate", "attention", "pooling", "sum", "join", "choice"}
    | {"loop", "loop_exit"}
)


class Edge(NamedTuple):
    """`value` is `offset + factor ×` the node's output, with its entries moved along `moves`."""

    node: "Node"
    value: Value
    factor: float = 1.0
    offset: float = 0.0
    moves: Moves = ()


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Node:
    index: int
    """Nodes are numbered in execution order."""
    kind: NodeKind
    output: Value
    inputs: list[Edge] = dataclasses.field(default_factory=list, repr=False)
    controls: list[Edge] = dataclasses.field(default_factory=list, repr=False)
    """The signals that only steer it: gates, masks and indices."""
    readers: list["Node"] = dataclasses.field(default_factory=list, repr=False)
    """The nodes that have it among their inputs."""
    uses: tuple[Use, ...] = dataclasses.field(default=(), repr=False)
    copies: list[tuple[Use, ...]] = dataclasses.field(default_factory=list, repr=False)
    """The same uses on other slices of the same input, as in a Python loop over the batch."""
    activation: Activation | None = None
    norm: NormKind | None = None
    is_gate: bool = False
    """Whether it only serves to weight another signal, as a sigmoid or a mask does."""
    hides_kernel: bool = False
    """Whether it has weights that may mix units as a kernel does, though it is no linear node."""

    @property
    def op(self) -> Op | None:
        return self.output.producer

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self.op.loops if self.op else ()

    @property
    def region(self) -> Region:
        """For a layer, the entries of its first weight. Equal for nodes that share it."""
        return self.uses[0].part.region

    @property
    def edges(self) -> list[Edge]:
        return self.inputs + self.controls

    @property
    def carries(self) -> bool:
        """Whether its inputs' signals go on through it, with no kernel and no activation."""
        return self.kind in _CARRYING

    @property
    def carried(self) -> "Node | None":
        """The one node whose signal it hands on, if there is just one."""
        return self.inputs[0].node if self.carries and len(self.inputs) == 1 else None

    @property
    def is_layer(self) -> bool:
        return self.kind in ("linear", "embedding", "scale")

    def stands_for(self, use: Use) -> bool:
        """For one of its own uses, or for a layer that the user declared in an unknown node."""
        return use in self.uses or self.kind == "unknown"


class Unknown(NamedTuple):
    """An op for which jinit has no rule."""

    node: Node
    what: str
    leaves: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    outputs: list[Edge]
    adapters: list[Node]
    """Low-rank layers beside a kernel. They are kept apart, so that the kernel keeps its role."""
    adapter_outputs: list[Edge]
    unknown: list[Unknown]
    has_loops: bool

    @property
    def rounds(self) -> range:
        """A pass runs once for each of these. The second crosses the loops' back edges."""
        return range(2 if self.has_loops else 1)


def behind(starts: Iterable[Node], stop: Callable[[Node], bool]) -> Iterator[Node]:
    """The nodes at which `stop` ends a walk back through carrying nodes and activations."""
    pending = list(starts)
    seen = set(pending)
    while pending:
        node = pending.pop()
        if stop(node):
            yield node
        elif node.carries or node.kind == "activation":
            earlier = [edge.node for edge in node.inputs if edge.node not in seen]
            seen.update(earlier)
            pending.extend(earlier)


def upstream(starts: Iterable[Node], within: Callable[[Node], bool] | None = None) -> set[Node]:
    """These nodes and all that they depend on, without going past any not `within`."""
    found = set(starts)
    pending = list(found)
    while pending:
        node = pending.pop()
        if within is None or within(node):
            earlier = {edge.node for edge in node.edges} - found
            found |= earlier
            pending.extend(earlier)
    return found


def before_dropout(node: Node) -> Node:
    while node.kind == "gate" and not node.controls:
        node = node.inputs[0].node
    return node
