"""Find residual branches (He et al. 2015, arxiv.org/abs/1512.03385).

In a sum, one term is the *skip*: a copy of an earlier node, the *fork*, or a single projection of
it. Each other term that is computed from the fork through more kernels is a *branch*.
"""

import dataclasses
import heapq
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping

from jinit.graph.program import origin
from jinit.structure.nodes.graph import Edge, Graph, Node, behind, upstream

_BEFORE_SOFTMAX = ("sum", "shift", "gate", "activation")


@dataclasses.dataclass(frozen=True, eq=False)
class Branch:
    """Inside a loop, it stands for one branch in each iteration."""

    join: Node
    skip: Edge
    ends: list[Edge]
    """Usually one. The experts of a mixture are one branch together."""
    members: list[Node]
    depth: int
    """The most kernels in series in it."""
    shortcut: Node | None
    last_kernels: list[Node]
    closers: list[Node]
    """The layers that silence it if they are zero: its last gate, scale or kernel."""


@dataclasses.dataclass(frozen=True)
class _Fork:
    node: Node
    shortcut: Node | None
    kernels_since: dict[Node, int]
    """For each node between the fork and the term, the most kernels since the fork."""


def find_branches(
    graph: Graph, kernels: Container[Node], depths: Mapping[Node, int]
) -> list[Branch]:
    """In execution order, and so the inner ones first."""
    finder = _Finder(graph, kernels, depths)
    for node in graph.nodes:
        if node.kind == "sum" and not _adds_to_scores(node):
            finder.examine(node)
    return finder.branches


def _adds_to_scores(total: Node) -> bool:
    """Whether the sum puts masks or biases on attention's scores."""
    node = total
    while len(node.readers) == 1 and node.readers[0].kind in _BEFORE_SOFTMAX:
        node = node.readers[0]
    if not any(reader.kind == "softmax" for reader in node.readers):
        return False
    sources = behind([total], stop=lambda earlier: not (earlier.carries or earlier.activation))
    return any(map(_is_scores, sources))


class _Finder:
    def __init__(self, graph: Graph, kernels: Container[Node], depths: Mapping[Node, int]) -> None:
        self.branches: list[Branch] = []
        self._kernels = kernels
        self._depths = depths
        self._skips: dict[Node, Edge] = {}
        self._times_used = Counter(node.region for node in graph.nodes if node.uses)

    def examine(self, join: Node) -> None:
        candidates = [edge for edge in join.inputs if _may_be_skip(edge, join)]
        candidates.sort(key=lambda edge: (self._depths[edge.node], edge.node.index))
        # The stream can be deeper than a branch that started before it was last added to.
        for skip in candidates[:2]:
            others = [edge for edge in join.inputs if edge.node is not skip.node]
            forks = [(end, self._fork(skip.node, end.node)) for end in others]
            found = [(end, fork) for end, fork in forks if fork]
            if found:
                self._skips[join] = skip
                self.branches += [self._branch(join, skip, group) for group in _grouped(found)]
                return

    def _skip_path(self, node: Node | None) -> Iterator[tuple[Node, Node | None]]:
        """The nodes of which this is a copy or a single projection, latest first."""
        shortcut = None
        while node:
            yield node, shortcut
            if node.kind == "linear":
                # Shared weights on both sides of a sum are the steps of an unrolled RNN.
                if shortcut or not node.inputs or self._times_used[node.region] > 1:
                    return
                node, shortcut = node.inputs[0].node, node
            elif node in self._skips:
                node = self._skips[node].node
            else:
                node = None if node.controls or node.kind == "loop" else node.carried

    def _fork(self, skip: Node, end: Node) -> _Fork | None:
        """Walk both sides back in step to where they meet, so the cost is the branch's size."""
        seen = {end}
        frontier = [(-end.index, end)]
        between = []
        for candidate, shortcut in self._skip_path(skip):
            while frontier and frontier[0][1].index > candidate.index:
                _, node = heapq.heappop(frontier)
                if shortcut and node in self._skips:
                    return None  # A condition, such as a time step, that every block receives.
                between.append(node)
                for earlier in (edge.node for edge in node.edges):
                    if earlier not in seen and earlier.index < node.index:
                        seen.add(earlier)
                        heapq.heappush(frontier, (-earlier.index, earlier))
            if not frontier or shortcut in seen:  # An unrolled RNN's input kernel is on both sides.
                return None
            if candidate in seen:
                counts = self._kernels_since(candidate, between)
                if counts[end] <= (1 if shortcut else 0) or _is_feedthrough(skip, counts):
                    return None
                return _Fork(candidate, shortcut, counts)
        return None

    def _kernels_since(self, fork: Node, between: list[Node]) -> dict[Node, int]:
        counts = {fork: 0}
        for node in reversed(between):
            earlier = [counts[edge.node] for edge in node.edges if edge.node in counts]
            if earlier:
                counts[node] = max(earlier) + (1 if node in self._kernels else 0)
        return counts

    def _branch(self, join: Node, skip: Edge, group: list[tuple[Edge, _Fork]]) -> Branch:
        inside = {node for _, fork in group for node in fork.kernels_since if node is not fork.node}
        last_kernels, closers = [], []
        for end, _ in group:
            last_kernels += _last(end.node, inside, self._kernels, closers_too=False)
            closers += _last(end.node, inside, self._kernels, closers_too=True)
        return Branch(
            join=join,
            skip=skip,
            ends=[end for end, _ in group],
            members=sorted(inside, key=lambda node: node.index),
            depth=max(fork.kernels_since[end.node] for end, fork in group),
            shortcut=group[0][1].shortcut,
            last_kernels=last_kernels,
            closers=closers,
        )


def _may_be_skip(edge: Edge, join: Node) -> bool:
    """Masks and conditions are added again and again too, but are not the stream."""
    node = edge.node
    if edge.factor < 0 and all(term.factor > 0 for term in join.inputs if term is not edge):
        return False  # In `x + a * (f(x) - x)`, the difference is inside the branch.
    is_token = node.kind == "constant"
    is_broadcast = not is_token and origin(edge.value).size < join.output.size
    is_only_added = len(node.readers) > 2 and all(each.kind == "sum" for each in node.readers)
    return not (node.is_gate or is_broadcast or is_only_added)


def _is_feedthrough(skip: Node, inside: Iterable[Node]) -> bool:
    """The `D * x` that a state-space layer adds to its recurrence is part of that one layer."""
    is_learned_factor = skip.kind == "scale" and not skip.inputs[0].node.norm
    return is_learned_factor and any(map(_is_recurrence, inside))


def _is_recurrence(node: Node) -> bool:
    """Whether it is `a * state + b`, in a loop or as a step of an associative scan."""
    if node.kind != "sum":
        return False
    terms = {edge.node for edge in node.inputs}
    products = [term for term in terms if term.kind in ("product", "gate", "scale")]
    factors = {edge.node for product in products for edge in product.inputs}
    return any(factor in terms or factor.kind == "loop" for factor in factors)


def _grouped(found: list[tuple[Edge, _Fork]]) -> list[list[tuple[Edge, _Fork]]]:
    """Each term is a branch, except that experts and their shared expert are one together."""
    if len(found) == 1 or not any(_is_routed(end.node) for end, _ in found):
        return [[term] for term in found]
    attending = [term for term in found if _attends(term[1].kernels_since)]
    mixture = [term for term in found if term not in attending]
    return [[term] for term in attending] + ([mixture] if mixture else [])


def _is_routed(end: Node) -> bool:
    """Whether a choice that some layer makes weights the term."""
    for node in behind([end], stop=lambda node: bool(node.controls) or not node.carries):
        gates = upstream((edge.node for edge in node.controls), within=lambda each: each.is_gate)
        is_choice = any(gate.kind in ("softmax", "decision") for gate in gates)
        if is_choice and any(gate.kind in ("linear", "sum") for gate in gates if not gate.is_gate):
            return True
    return False


def _attends(nodes: Iterable[Node]) -> bool:
    return any(node.kind == "attention" or _is_scores(node) for node in nodes)


def _is_scores(node: Node) -> bool:
    return node.kind == "product" and node.output.made_by == "dot_general"


def _last(end: Node, inside: set[Node], kernels: Container[Node], closers_too: bool) -> list[Node]:
    """The last kernels before the end, or with `closers_too` the last weights of any kind."""

    def is_last(node: Node) -> bool:
        if node in kernels:
            return True
        return closers_too and node.is_layer and node.uses[0].form.can_be_zero

    def stop(node: Node) -> bool:
        return node not in inside or is_last(node) or node.kind == "product"

    found = []
    for node in inside.intersection(behind([end], stop)):
        if is_last(node):
            found.append(node)
            continue
        own = [edge for edge in node.inputs if edge.node in inside]
        outside = [edge for edge in node.inputs if edge.node not in inside]
        if own and outside:  # A product with a mask, or with a gate that a condition sets.
            gates = _condition_layers(outside[0]) if closers_too else []
            found += gates or _last(own[0].node, inside, kernels, closers_too)
    return found


def _condition_layers(edge: Edge) -> list[Node]:
    """The layers that compute a gate as adaLN-Zero does (arxiv.org/abs/2212.09748)."""
    node: Node | None = edge.node
    while node and not node.is_layer:
        node = node.carried
    is_gate = node is not None and node.kind == "linear" and not edge.offset
    return [node] if node and is_gate else []
