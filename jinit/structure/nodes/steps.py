"""Explain each signal as one step from earlier signals.

This works backwards from the outputs, so the ops inside a pattern, such as those that compute a
norm's variance, are never asked about.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

from jinit.graph.primitives import ONLY_MOVES, SUMS, Effect
from jinit.graph.program import Op, Value, constant_factor, origin, readers
from jinit.initializers.activations import Activation
from jinit.structure.nodes.graph import NodeKind
from jinit.structure.patterns.applications import Recognizer
from jinit.structure.patterns.statistics import is_range, softmax_axis, summarizes
from jinit.structure.patterns.uses import Block, FoundBlocks


@dataclasses.dataclass(slots=True)
class Step:
    kind: NodeKind | None
    """None if the value is only its one input, moved or multiplied by a number."""
    inputs: Sequence[Value] = ()
    controls: Sequence[Value] = ()
    weights: Sequence[Value] = ()
    """Those that it reads, besides a layer's own."""
    factor: float = 1.0
    offset: float = 0.0
    activation: Activation | None = None
    blocks: Sequence[Block] = ()
    """The layers whose results it adds up."""
    problem: str = ""


class Explainer:
    def __init__(self, recognizer: Recognizer, found: FoundBlocks) -> None:
        self._signals = recognizer.signals
        self._regions = recognizer.regions
        self._norms = recognizer.norms
        self._bias_ops = found.bias_ops
        self._ending_at: dict[Value, list[Block]] = defaultdict(list)
        self._siblings: dict[Block, list[Block]] = {}
        for blocks in found.by_application:
            for block in blocks:
                self._siblings[block] = blocks
                for end in block.ends:
                    self._ending_at[end].append(block)

    def explain_all(self, outputs: Iterable[Value]) -> dict[Value, Step]:
        """The steps that the outputs need, in execution order."""
        steps: dict[Value, Step] = {}
        pending = self._signals.among(outputs)
        while pending:
            value = pending.pop()
            if value not in steps:
                step = steps[value] = self._explain(value)
                pending += [*step.inputs, *step.controls]
                for block in step.blocks:  # A fused block is a layer even if nothing reads it.
                    pending += [sibling.ends[0] for sibling in self._siblings[block]]
        return dict(sorted(steps.items(), key=lambda item: item[0].index))

    def _explain(self, value: Value) -> Step:
        op = value.producer
        if op is None:
            is_token = value in self._signals.positions
            return Step("constant", weights=[value]) if is_token else Step("input")
        if value in self._ending_at:
            return self._layers(self._ending_at[value])
        if op in self._norms.by_op:
            norm = self._norms.by_op[op]
            return Step("norm", [norm.input], weights=[norm.scale] if norm.scale else [])
        if op in self._norms.inner:
            weights = self._signals.weights_among(op.inputs)
            return Step(None, [self._norms.inner[op]], weights=weights)
        if op in self._bias_ops:
            bias = self._bias_ops[op]
            return Step(None, [op.other(bias)], weights=[bias])
        if op.effect in ONLY_MOVES and len(self._signals.among(op.inputs)) == 1:
            return Step(None, op.inputs[:1]) if op.inputs[0] in self._signals else self._unknown(op)
        if op.effect is Effect.POINTWISE:
            return self._pointwise(op)
        return self._by_effect(op, value)

    def _layers(self, blocks: list[Block]) -> Step:
        inputs = self._signals.among(block.application.input for block in blocks)
        operands = [block.application.operand for block in blocks]
        controls = [index for each in operands for index in self._signals.selectors_of(each)]
        for block in blocks:
            controls += self._signals.among(block.application.op.inputs[2:])
        return Step("linear", inputs, controls, blocks=blocks)

    def _general(self, kind: NodeKind, data: Sequence[Value], controls: Sequence[Value]) -> Step:
        weights = self._signals.weights_among([*data, *controls])
        selectors = [index for weight in weights for index in self._signals.selectors_of(weight)]
        inputs, controls = self._signals.among(data), self._signals.among(controls) + selectors
        if inputs:
            return Step(kind, inputs, controls, weights)
        # Only the controls are signals, as when a mask picks between two numbers.
        return Step("constant" if weights else "decision", controls=controls, weights=weights)

    def _unknown(self, op: Op, problem: str = "") -> Step:
        if op.output.is_discrete and not self._signals.weights_among(op.inputs):
            return Step("decision", self._signals.among(op.inputs))
        step = self._general("unknown", op.inputs, controls=())
        return dataclasses.replace(step, kind="unknown", problem=problem or op.name)

    def _by_effect(self, op: Op, value: Value) -> Step:
        effect, operands = op.effect, op.inputs
        data = [operand for operand in operands if operand.is_discrete == value.is_discrete]
        indices = [operand for operand in operands if operand not in data]
        may_hold_integers = effect in (Effect.CARRY, Effect.CONTRACT, Effect.LOOKUP)
        if effect is Effect.RANK or (value.is_discrete and not may_hold_integers):
            return self._general("decision", operands, controls=())
        if effect is Effect.LOOKUP:
            step = self._general("gate", operands[:1], operands[1:])
            return step if step.controls or step.weights else Step(None, step.inputs)
        if effect is Effect.POOL:  # A scatter can add one signal to another.
            is_sum = len(self._signals.among(data)) > 1
            return self._general("sum" if is_sum else "pooling", data, indices)
        if effect is Effect.JOIN:
            return self._general("join", data, indices)
        if effect is Effect.CHOOSE:
            return self._general("choice", operands[1:], operands[:1])
        if effect is Effect.CARRY:
            return self._general("loop" if op.name == "carry_in" else "loop_exit", operands, ())
        if effect is Effect.ATTEND:
            query, key, attended, *others = operands
            return self._general("attention", [attended], [query, key, *others])
        if effect is Effect.CONTRACT and not self._signals.weights_among(operands):
            signals = self._signals.among(operands[:2])
            return self._general(
                "product" if len(signals) == 2 else "mixing", signals, operands[2:]
            )
        return self._unknown(op)

    def _pointwise(self, op: Op) -> Step:
        value = op.output
        if softmax_axis(op) is not None:
            return Step("softmax", op.inputs)
        step = self._affine(op)
        if step is not None:
            return step
        if self._regions.is_bent(value):
            return self._activation(value)
        if op.name in SUMS:
            return self._sum(op)
        if op.name in ("mul", "div"):
            return self._product(op)
        if op.name == "select_n" or (op.name in ("max", "min") and not value.is_discrete):
            cases = op.inputs[1:] if op.name == "select_n" else op.inputs
            masks = op.inputs[:1] if op.name == "select_n" else []
            is_choice = len(self._signals.among(cases)) > 1
            return self._general("choice" if is_choice else "gate", cases, masks)
        if op.name == "clamp":
            return self._general("gate", op.inputs[1:2], op.inputs[::2])
        return self._unknown(op)

    def _affine(self, op: Op) -> Step | None:
        """A sum or product with a number, unless it is the end of an activation."""
        if len(op.variables) != 1:
            return None
        (operand,) = op.variables
        factor, offset = constant_factor(op, operand), 0.0
        if op.name in SUMS and op.inputs[0] is not op.inputs[1]:
            offset = op.other(operand).number or 0.0
            factor = -1.0 if op.name == "sub" and operand is op.inputs[1] else 1.0
            offset = -offset if op.name == "sub" and operand is op.inputs[0] else offset
        if factor is None:
            return None
        if self._regions.is_bent(operand) and factor and self._ends_activation(op, operand):
            return None
        return Step(None, [operand], factor=factor, offset=offset)

    def _ends_activation(self, op: Op, operand: Value) -> bool:
        """`1.7 * gelu(x)` is one function, unless others read the gelu or it is dropout's scale."""
        is_shared = len(readers(origin(operand, {Effect.COPY}), {Effect.COPY})) > 1
        reader = op.output.only_consumer
        return not is_shared and not (reader and reader.name == "select_n")

    def _activation(self, value: Value) -> Step:
        source = self._regions.source(value)
        if value.is_discrete or source.is_discrete:
            return Step("decision", [source])
        function = self._regions.function(value)
        curve = self._regions.curve(function)
        slopes = [self._regions.slopes[op] for op in function.ops if op in self._regions.slopes]
        if curve.slope is not None:
            return Step(None, [source], factor=curve.slope, weights=slopes)
        if curve.activation is None:
            names = " and ".join(dict.fromkeys(function.bending_names))
            return Step(
                "unknown", [source], problem=f"{names}, which some inputs make NaN or infinite"
            )
        return Step("activation", [source], weights=slopes, activation=curve.activation)

    def _sum(self, op: Op) -> Step:
        first, second = op.inputs
        if op.name == "sub" and summarizes(second, first, self._signals):
            return Step(None, [first])  # It centres a norm's or a softmax's input.
        is_sum = len(self._signals.among(op.inputs)) == 2
        return self._general("sum" if is_sum else "shift", op.inputs, controls=())

    def _product(self, op: Op) -> Step:
        first, second = op.inputs
        for signal, other in ((first, second), (second, first)):
            if signal in self._signals and other in self._signals and signal.size >= other.size:
                is_total = op.name == "div" and summarizes(other, signal, self._signals)
                if is_total or is_range(other, self._signals):
                    return Step("gate", [signal])
        if op.name == "div":
            return (
                self._general("gate", [first], [second])
                if first in self._signals
                else self._unknown(op)
            )
        is_product = len(self._signals.among(op.inputs)) == 2
        return self._general("product" if is_product else "gate", op.inputs, controls=())
