"""All that touches a jaxpr. `jax.extend` promises no compatibility, so only this file does."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jinit.network.program import Loop, Op, Program, Value

_CALLS = frozenset({"jit", "pjit", "closed_call", "remat", "remat2", "checkpoint"})
_CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})


def flatten(jaxpr: Any, leaves: int) -> Program:
    """The graph of a closed jaxpr whose first arguments are this many parameter leaves."""
    builder = _Builder()
    arguments = [builder.value(aval) for aval in jaxpr.in_avals]
    steps: list[Op | Loop] = []
    outputs = builder.inline(jaxpr, arguments, steps, ())
    ops = _needed(builder.ops, outputs)
    for op in ops:
        for operand in dict.fromkeys(op.inputs):
            operand.consumers.append(op)
    return Program(arguments[:leaves], arguments[leaves:], outputs, ops, steps)


def constant_outputs(jaxpr: Any) -> dict[int, Any]:
    """The outputs that are one number repeated, by position. They need no compilation."""
    numbers: dict[Any, Any] = {}

    def number(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else numbers.get(atom)

    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "broadcast_in_dim":
            numbers[eqn.outvars[0]] = number(eqn.invars[0])
    found = enumerate(map(number, _open(jaxpr).outvars))
    return {position: value for position, value in found if value is not None}


def only_outputs(jaxpr: Any, positions: Sequence[int]) -> Callable[..., Sequence[Any]]:
    """The jaxpr as a function that computes only these outputs."""
    body = _open(jaxpr)
    outputs = [body.outvars[position] for position in positions]
    needed, eqns = set(map(id, outputs)), []
    for eqn in reversed(body.eqns):
        if not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            eqns.append(eqn)
    return functools.partial(_interpret, body, eqns[::-1], outputs, jaxpr.consts)


def without_constants(jaxpr: Any) -> tuple[Hashable, Callable[..., Sequence[Any]], list[Any]]:
    """What identifies the computation, it as `f(constants, *arguments)`, and those constants."""
    body, outer, program = _open(jaxpr), set(map(id, jaxpr.consts)), flatten(jaxpr, 0)

    def describe(value: Value) -> Hashable:
        is_inner = value.constant is not None and id(value.constant) not in outer
        return (
            value.index,
            value.shape,
            value.dtype,
            is_inner and as_numbers(value.constant).tobytes(),
        )

    ops = [(op.name, repr(op.params), *map(describe, op.inputs)) for op in program.ops]
    loops = {(x.length, x.reverse): None for op in program.ops for x in op.loops}
    identity = *ops, *loops, *map(describe, program.outputs)
    return identity, functools.partial(_interpret, body, body.eqns, body.outvars), jaxpr.consts


def as_numbers(constant: Any) -> np.ndarray:
    """A constant on the host. A key becomes its integers."""
    is_key = jax.dtypes.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(constant) if is_key else constant)


def _interpret(
    body: Any,
    eqns: Sequence[Any],
    outputs: Sequence[Any],
    constants: Sequence[Any],
    *arguments: Any,
) -> Sequence[Any]:
    values = dict(zip([*body.constvars, *body.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in eqns:
        values.update(zip(eqn.outvars, _run(eqn, *map(read, eqn.invars)), strict=True))
    return list(map(read, outputs))


class _Builder:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._numbers = itertools.count()

    def value(self, aval: Any, constant: Any = None) -> Value:
        shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", None)
        return Value(next(self._numbers), shape, dtype, constant=constant)

    def add(
        self,
        name: str,
        inputs: list[Value],
        avals: Sequence[Any],
        loops: tuple[Loop, ...],
        eqn: Any = None,
    ) -> Op:
        op = Op(name, inputs, [self.value(aval) for aval in avals], {}, loops)
        if eqn is not None:
            op.params, op.run = eqn.params, functools.partial(_run, eqn)
        for output in op.outputs:
            output.producer = op
        self.ops.append(op)
        return op

    def inline(
        self, jaxpr: Any, arguments: list[Value], steps: list[Op | Loop], loops: tuple[Loop, ...]
    ) -> list[Value]:
        body = _open(jaxpr)
        values = dict(zip(body.invars, arguments, strict=True))
        for var, constant in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True):
            values[var] = self.value(var.aval, constant)

        def read(atom: Any) -> Value:
            return self.value(atom.aval, atom.val) if type(atom) is core.Literal else values[atom]

        for eqn in body.eqns:
            name, inputs = eqn.primitive.name, list(map(read, eqn.invars))
            if name in _CALLS:
                outputs = self.inline(_body(eqn), inputs, steps, loops)
            elif name in _CUSTOM_DERIVATIVES:
                outputs = self._sealed(eqn, inputs, steps, loops)
            elif name == "scan":
                outputs = self._scan(eqn, inputs, steps, loops)
            else:
                steps.append(op := self.add(name, inputs, _avals(eqn.outvars), loops, eqn))
                outputs = op.outputs
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, body.outvars))

    def _sealed(
        self, eqn: Any, inputs: list[Value], steps: list[Op | Loop], loops: tuple[Loop, ...]
    ) -> list[Value]:
        """Open the call for analysis, but replay it whole, so that gradients stay the model's."""
        first = len(self.ops)
        inner = self.inline(_body(eqn), inputs, [], loops)
        for op in self.ops[first:]:
            for output in op.outputs:
                output.sealed = True
        outputs = [self.add("copy", [value], [value], loops).output for value in inner]
        steps.append(Op("call", inputs, outputs, {}, loops, functools.partial(_run, eqn)))
        return outputs

    def _scan(
        self, eqn: Any, inputs: list[Value], steps: list[Op | Loop], loops: tuple[Loop, ...]
    ) -> list[Value]:
        loop = Loop(eqn.params["length"], eqn.params["reverse"])
        inside, body = (*loops, loop), _open(_body(eqn))

        def border(name: str, value: Value, var: Any, loops: tuple[Loop, ...]) -> Value:
            loop.borders.append(op := self.add(name, [value], [var.aval], loops))
            return op.output

        # How scan counts its operands varies between versions. But what it scans over has one
        # more axis outside than inside, and the order is always constants, carries, slices.
        carries = _same_rank(eqn.outvars, body.outvars)
        constants = _same_rank(eqn.invars, body.invars) - carries
        arguments = inputs[:constants]
        for position in range(constants, len(inputs)):
            name = "carry_in" if position < constants + carries else "slice_in"
            arguments.append(border(name, inputs[position], body.invars[position], inside))
        results = self.inline(_body(eqn), arguments, loop.steps, inside)
        for op, result in zip(loop.border("carry_in"), results, strict=False):
            op.inputs.append(result)
        steps.append(loop)
        return [
            border("carry_out" if position < carries else "stack_out", result, var, loops)
            for position, (result, var) in enumerate(zip(results, eqn.outvars, strict=True))
        ]


def _run(eqn: Any, *arguments: Any) -> Sequence[Any]:
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*arguments, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def _open(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _body(eqn: Any) -> Any:
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def _avals(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval for atom in atoms]


def _same_rank(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))


def _needed(ops: list[Op], outputs: list[Value]) -> list[Op]:
    needed, pending = set(), list(outputs)
    while pending:
        op = pending.pop().producer
        if op is not None and op not in needed:
            needed.add(op)
            pending.extend(op.inputs)
    return [op for op in ops if op in needed]
