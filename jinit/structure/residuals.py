"""Find residual branches: sums of a value and something deeper that was computed from it."""

import dataclasses
import heapq
from collections import Counter
from collections.abc import Iterator

from jinit.graph.program import Op, Value
from jinit.structure.layer import Layer
from jinit.structure.neighbours import Neighbours


@dataclasses.dataclass(frozen=True, eq=False)
class Branch:
    """One residual branch. Inside a scan it stands for `join.repeats` of them."""

    join: Op
    skip: Value
    layers: list[Layer]


def find_branches(graph: Neighbours) -> dict[Value, Branch]:
    """The branches by their sums. Sets the layers' residual facts and the `shortcut` role."""
    finder = _Finder(graph)
    for op in graph.flow.program.ops:
        if op.name in ("add", "add_any") and len(graph.flow.carriers(op)) == 2:
            finder.examine(op)
    return finder.branches


class _Finder:
    def __init__(self, graph: Neighbours) -> None:
        self.graph, self.flow = graph, graph.flow
        self.branches: dict[Value, Branch] = {}
        self.uses = Counter(layer.kernel_part.region for layer in graph.layers)

    def examine(self, join: Op) -> None:
        skip, end = sorted(join.inputs, key=lambda x: (self.graph.depths[x], x.index))
        # A value can be deeper than the branch that it joins, as with parallel branches.
        for skip, end in ((skip, end), (end, skip)):  # noqa: B020
            if found := self._fork(skip, end):
                self._record(join, skip, end, *found)
                return

    def _skip_path(self, value: Value) -> Iterator[tuple[Value, list[Layer]]]:
        """The values that `value` is a copy of, or a single projection of, latest first."""
        projection: list[Layer] = []
        while True:
            yield value, projection
            if kernels := self.graph.kernels_at(value):
                # Shared weights on both sides of a sum are the steps of an unrolled RNN.
                if projection or self.uses[kernels[0].kernel_part.region] > 1:
                    return
                value, projection = kernels[0].site.input, kernels
            elif value in self.branches:
                value = self.branches[value].skip
            elif (op := value.producer) and op.name != "carry_in":
                earlier = self.flow.carriers(op)[: 1 if op.name == "sub" else None]
                if len(earlier) != 1 or any(x in self.flow.gates for x in op.inputs):
                    return
                value = earlier[0]
            else:
                return

    def _fork(self, skip: Value, end: Value) -> tuple[dict[Value, int], list[Layer]] | None:
        """Walk both sides back in step to where they meet, so the cost is the branch's size."""
        seen, frontier, visited = {end}, [(-end.index, end)], []
        for candidate, projection in self._skip_path(skip):
            while frontier and frontier[0][1].index > candidate.index:
                value = heapq.heappop(frontier)[1]
                if projection and value in self.branches:
                    return None  # A condition, such as a time step, that every block receives.
                visited.append(value)
                for x in value.producer.inputs if value.producer else ():
                    if x in self.flow.signals and x not in seen and x.index < value.index:
                        seen.add(x)
                        heapq.heappush(frontier, (-x.index, x))
            if not frontier:
                return None
            if candidate in seen:
                inside = self._kernels_since(candidate, visited)
                return (inside, projection) if inside[end] > bool(projection) else None
        return None

    def _kernels_since(self, fork: Value, visited: list[Value]) -> dict[Value, int]:
        """For each visited value that descends from the fork, the most kernels in between."""
        counts = {fork: 0}
        for value in reversed(visited):
            op = value.producer
            if op and (earlier := [counts[x] for x in op.inputs if x in counts]):
                counts[value] = max(earlier) + (op in self.graph.kernel_ops)
        return counts

    def _record(
        self, join: Op, skip: Value, end: Value, inside: dict[Value, int], projection: list[Layer]
    ) -> None:
        fork = next(iter(inside))
        ending_at = self.graph.ending_at
        members = [x for value in inside if value is not fork for x in ending_at.get(value, ())]
        own = [layer for layer in members if not layer.branch_depth and layer.role != "shortcut"]
        self.branches[join.output] = Branch(join, skip, own)
        for layer in own:
            layer.branch_depth = inside[end]
        for layer in projection:
            layer.role = "shortcut"

        def last(kernels_only: bool) -> Iterator[Layer]:
            def at(value: Value) -> list[Layer]:
                return [x for x in ending_at.get(value, ()) if x.is_kernel or not kernels_only]

            def stop(value: Value) -> bool:
                return value is fork or value not in inside or bool(at(value))

            return (x for value in self.flow.behind(end, stop) for x in at(value) if x in members)

        for layer in last(kernels_only=False):
            layer.closes_residual = True
        for layer in last(kernels_only=True):
            layer.ends_branch = True
