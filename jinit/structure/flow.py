"""How the signal moves between layers: what passes it on, gates it, normalizes it or bends it."""

from collections.abc import Callable, Collection, Iterator
from typing import Literal

import numpy as np

from jinit.common.arrays import is_typed_key
from jinit.graph.program import COPIES, REARRANGEMENTS, SLICES, Op, Program, Value, origin
from jinit.structure.pointwise import POINTWISE, Regions

Norm = Literal["batch", "layer"]

MOVES = (
    REARRANGEMENTS
    | SLICES
    | {"concatenate", "stack", "tile", "pad", "rev", "neg", "add", "add_any", "sub"}
    | {"reduce_sum", "reduce_max", "reduce_window_sum", "reduce_window_max", "scatter-add"}
    | {"carry_in", "carry_out", "slice_in", "stack_out", "dynamic_update_slice", "scatter"}
)
PRODUCTS = frozenset({"mul", "dot_general"})


class Flow:
    """Facts about every value of a program, from a few linear passes."""

    def __init__(self, program: Program, weights: Collection[Value]) -> None:
        self.program, self.weights = program, weights
        self.signals = {value for value in program.inputs if not _is_key(value)}
        """The values that depend on the model's inputs."""
        self.spread(self.signals)
        self.regions = Regions(program, self.signals, weights)
        self.softmaxes = {op.output: axis for op in program.ops if (axis := _softmax_axis(op)) >= 0}
        """Each softmax's exponential, and the axis that it sums over."""
        self.normalizers: dict[Value, Norm] = {}
        """The standard deviations, or their inverses, by which a signal is normalized."""
        self.normalized: dict[Value, Norm] = {}
        """The outputs of the ops that apply them."""
        self._find_norms()
        self._statistics = self._find_statistics()
        self.activations = {
            op.output: activation
            for op in program.ops
            if op.outputs and self.regions.is_exit(op.output) and self._is_feature(op.output)
            if (activation := self.regions.activation(op.output))
        }
        """The output of each activation."""
        self.gates = self._find_gates()
        """Values that only weight another signal: sigmoids, softmaxes, and rotary sines."""

    def spread(self, marked: set[Value]) -> None:
        """Add everything that depends on the marked values."""
        pending = list(marked)
        while pending:
            for op in pending.pop().consumers:
                new = [value for value in op.outputs if value not in marked]
                marked.update(new)
                pending.extend(new)

    def carriers(self, op: Op) -> list[Value]:
        """The operands that the op passes on without a kernel or an activation."""
        signals = [x for x in op.inputs if x in self.signals and x not in self.normalizers]
        if op.name in MOVES:
            return [x for x in signals if x not in self._statistics and x.dtype.kind in "fcV"]
        if op.name in ("gather", "dynamic_slice"):
            return [x for x in signals if x is op.inputs[0]]
        sources = {self.regions.source(x) for x in signals}
        if len(sources) < len(signals) or op.output in self.activations:
            return []
        if op.name == "select_n":
            return [x for x in signals if x is not op.inputs[0]]
        if op.name == "dot_general" and len(signals) < 2:
            return []
        if op.name in PRODUCTS or (op.name == "div" and signals[:1] == op.inputs[:1]):
            carried = [x for x in signals if x not in self.gates] or signals[:1]
            return carried if len(carried) == 1 else []
        return []

    def behind(self, start: Value, stop: Callable[[Value], bool]) -> Iterator[Value]:
        """The values at which `stop` ends a walk back through carriers and activations."""
        seen, pending = {start}, [start]
        while pending:
            value = pending.pop()
            if stop(value):
                yield value
            else:
                earlier = [x for x in self.before(value) if x not in seen]
                seen.update(earlier)
                pending.extend(earlier)

    def before(self, value: Value) -> list[Value]:
        """One step back through a carrier or an activation."""
        if value in self.activations:
            return [self.regions.source(value)]
        return self.carriers(value.producer) if value.producer else []

    def _is_feature(self, value: Value) -> bool:
        return not (
            value in self._statistics or value in self.softmaxes or value in self.normalizers
        )

    def _find_norms(self) -> None:
        pooled: dict[Value, Norm] = dict.fromkeys(self.program.leaves, "batch")
        for op in self.program.ops:
            varying = [x for x in op.inputs if not self.regions.is_number(x)]
            if not (varying and op.outputs):
                continue
            scales = [x for x in varying if x in self.normalizers]
            others = [x for x in varying if x not in self.normalizers and x not in self.weights]
            is_root = op.name in ("rsqrt", "sqrt", "pow")
            elementwise = op.name in POINTWISE or op.name in REARRANGEMENTS or op.name == "slice_in"
            if op.name == "reduce_sum" and varying[0] in self.signals:
                axes, rank = op.params["axes"], len(varying[0].shape)
                pooled[op.output] = "batch" if 0 in axes and len(axes) < rank else "layer"
            elif is_root and varying[0] in pooled:
                self.normalizers[op.output] = pooled[varying[0]]
            elif elementwise and scales and not others:
                self.normalizers[op.output] = self.normalizers[scales[0]]
            elif op.name in ("mul", "div") and scales and others[0] in self.signals:
                self.normalized[op.output] = self.normalizers[scales[0]]
            elif elementwise and all(x in pooled for x in varying):
                pooled[op.output] = pooled[varying[0]]

    def _find_statistics(self) -> set[Value]:
        """The values that serve only to compute a normalizer or a softmax's shift or sum."""
        found: set[Value] = set()
        for op in reversed(self.program.ops):
            for value in op.outputs:
                serves = (
                    x.output in found or x.output in self.normalizers for x in value.consumers
                )
                total = op.name == "reduce_sum" and origin(op.inputs[0], COPIES) in self.softmaxes
                if total or (value.consumers and value in self.signals and all(serves)):
                    found.add(value)
        return found

    def _find_gates(self) -> set[Value]:
        gates = set(self.softmaxes)
        gates |= {x for x, name in self.activations.items() if name in ("sigmoid", "hard_sigmoid")}
        for op in self.program.ops:
            signals = [x for x in op.inputs if x in self.signals]
            gated = signals and all(x in gates or x.dtype.kind in "biu" for x in signals)
            has_weights = any(x in self.weights for x in op.inputs)
            if op.name in ("sin", "cos", "top_k") or (gated and not has_weights):
                gates.update(op.outputs)
        return gates


def _is_key(value: Value) -> bool:
    legacy = value.dtype == np.uint32 and value.shape[-1:] == (2,)
    return legacy or is_typed_key(value)


def _softmax_axis(op: Op) -> int:
    """The axis over which this exponential is summed, or -1 if it is no such op."""
    readers = list(op.output.consumers) if op.name == "exp" else []
    for reader in readers:
        if reader.name == "reduce_sum" and reader.params["axes"]:
            return reader.params["axes"][-1]
        if reader.name in COPIES:
            readers.extend(reader.output.consumers)
    return -1
