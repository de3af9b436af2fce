"""Sort a program's values into signals, weights and constants.

A *signal* is what flows through the layers: it comes from the inputs, or from an embedding or a
learned token. A *weight* is computed from trainable leaves alone, though a signal may pick which
slice of it is used. All else is constant.
"""

from collections.abc import Collection, Iterable

import numpy as np

from jinit.common.arrays import is_typed_key
from jinit.graph.primitives import ONLY_MOVES, Effect
from jinit.graph.program import Op, Program, Value, ancestors, constant_factor, origin
from jinit.structure.weights.lookups import is_embedding


class Signals:
    """`value in signals` says whether a value is one."""

    def __init__(self, program: Program, trainable: Collection[int]) -> None:
        self._program = program
        self.positions = {leaf: position for position, leaf in enumerate(program.leaves)}
        self._learn(trainable)
        inputs = [value for value in program.inputs if not _is_key(value)]
        self._from_inputs = _descendants(inputs)
        self._values: set[Value] = set()
        self._spread(inputs)

        self.embeddings: set[Op] = set()
        for op in program.ops:
            if op.effect is Effect.LOOKUP and self.is_weight(op.inputs[0]):
                if is_embedding(op, self._from_inputs):
                    self.embeddings.add(op)
                    self._spread([op.output])
            elif op.effect is Effect.CONTRACT and self.is_weight(op.output):
                self._spread(self._signals_started_by(op))

    def __contains__(self, value: Value) -> bool:
        return value in self._values

    def is_weight(self, value: Value) -> bool:
        return value in self.learned and value not in self._values

    def is_constant(self, value: Value) -> bool:
        return value not in self.learned and value not in self._values

    def among(self, values: Iterable[Value]) -> list[Value]:
        return [value for value in values if value in self._values]

    def weights_among(self, values: Iterable[Value]) -> list[Value]:
        return [value for value in values if self.is_weight(value)]

    def leaf(self, position: int) -> Value:
        return self._program.leaves[position]

    def leaves_of(self, weight: Value) -> set[int]:
        """The trainable leaves from which a weight is computed."""
        if weight in self._trainable:
            return {self.positions[weight]}
        sources = ancestors([weight], within=self.is_weight)
        leaves = [value for value in sources if value is weight or value not in self._values]
        return {self.positions[leaf] for leaf in leaves if leaf in self._trainable}

    def selectors_of(self, weight: Value) -> list[Value]:
        """The signals that pick which slices of a weight are used."""
        if weight not in self._from_inputs:
            return []
        found = self.among(ancestors([weight], within=self.is_weight))
        return sorted(found, key=lambda value: value.index)

    def forget(self, leaves: Collection[int]) -> None:
        """Count these leaves as constants from now on."""
        if leaves:
            self._learn({self.positions[leaf] for leaf in self._trainable} - set(leaves))

    def _learn(self, trainable: Collection[int]) -> None:
        leaves = (self._program.leaves[position] for position in trainable)
        self._trainable = {leaf for leaf in leaves if leaf.size}
        self.learned = _descendants(self._trainable)
        """All that depends on a trainable leaf: the weights, and most signals."""

    def _spread(self, starts: Iterable[Value]) -> None:
        pending = list(starts)
        self._values.update(pending)
        while pending:
            for op in pending.pop().consumers:
                if op.effect is Effect.LOOKUP and self._only_selects(op):
                    continue
                for output in op.outputs:
                    if output not in self._values:
                        self._values.add(output)
                        pending.append(output)

    def _only_selects(self, lookup: Op) -> bool:
        table = lookup.inputs[0]
        return self.is_weight(table) and table not in self._from_inputs

    def _signals_started_by(self, product: Op) -> list[Value]:
        """A product without a signal either builds a weight, or is a layer on a learned token."""
        weights = self.weights_among(product.inputs)
        stored = [each for each in weights if _is_stored(each)]
        if not stored or self._only_measures(product.output):
            return []
        if len(weights) == 1:  # A layer on a constant, unless it makes a kernel or resizes a table.
            reader = self._reader_as_kernel(product)
            if reader and not _has_heads(reader):
                return []
            is_matrix = origin(weights[0], through=_KEEPS_AXES).made_by != "reshape"
            return [product.output] if is_matrix and len(weights[0].shape) <= 3 else []
        shares_leaves = self.leaves_of(weights[0]) & self.leaves_of(weights[1])
        if shares_leaves or self._reader_as_kernel(product):
            return []
        return [self._token_behind(self._token_side(product))]

    def _only_measures(self, value: Value) -> bool:
        """Whether all that comes of the value is one number, such as a spectral norm."""
        pending = [value]
        seen = {value}
        while pending:
            value = pending.pop()
            if value.size == 1:
                continue
            if value in self._values or not value.consumers:
                return False
            later = {output for op in value.consumers for output in op.outputs} - seen
            seen |= later
            pending.extend(later)
        return True

    def _reader_as_kernel(self, product: Op) -> Op | None:
        """The op that applies `A @ B` as a kernel or adds it to one, if any does."""
        if any(map(_is_repeated, product.inputs)):
            return None
        if sum(size > 1 for size in product.output.shape) < 2:
            return None
        value = product.output
        while value.consumers:
            op = value.consumers[0]
            if op.effect in ONLY_MOVES or constant_factor(op, value) is not None:
                value = op.output
            elif op.name in ("add", "sub"):
                base = op.other(value)
                is_added = base not in self._values and origin(base).size == value.size
                return op if is_added else None
            else:
                is_applied = op.effect is Effect.CONTRACT and op.other(value) in self._values
                return op if is_applied else None
        return None

    def _token_side(self, product: Op) -> Value:
        """The operand that looks less like a kernel: it is repeated, computed or small."""

        def likeness_to_kernel(operand: Value) -> tuple[bool, bool, int]:
            return not _is_repeated(operand), _is_stored(operand), operand.size

        return min(product.inputs, key=likeness_to_kernel)

    def _token_behind(self, value: Value) -> Value:
        """The leaf that a value is mostly made of. The others are its norm's scale or bias."""
        while value.producer:
            weights = self.weights_among(value.producer.inputs)
            value = max(weights, key=lambda operand: origin(operand).size)
        return value


_KEEPS_AXES = frozenset({Effect.COPY, Effect.SLICE})


def _has_heads(op: Op) -> bool:
    """As the product of queries and projected positions has (arxiv.org/abs/1901.02860)."""
    return op.name == "dot_general" and any(op.params["dimension_numbers"][1])


def _is_repeated(weight: Value) -> bool:
    return origin(weight, through=ONLY_MOVES).size < weight.size


def _is_stored(weight: Value) -> bool:
    """Whether it is leaves as they are, only rearranged or joined."""
    return origin(weight, through=ONLY_MOVES | {Effect.JOIN}).producer is None


def _descendants(values: Iterable[Value]) -> set[Value]:
    found = set(values)
    pending = list(found)
    while pending:
        for op in pending.pop().consumers:
            for output in op.outputs:
                if output not in found:
                    found.add(output)
                    pending.append(output)
    return found


def _is_key(value: Value) -> bool:
    is_legacy_key = value.dtype == np.uint32 and value.shape[-1:] == (2,)
    return is_legacy_key or is_typed_key(value)
