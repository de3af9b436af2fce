"""Open, run and differentiate jaxprs. `jax.extend` may change, so only this file imports it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import numpy as jnp
from jax.extend import core

from jinit.graph.program import Loop, Op, Program, Value
from jinit.graph.replay import substitute

Jaxpr: TypeAlias = Any
Equation: TypeAlias = Any

CALLS = frozenset({"jit", "pjit", "closed_call", "remat", "remat2", "checkpoint"})
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})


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
        return atom.val if is_literal(atom) else numbers.get(atom)

    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "broadcast_in_dim":
            numbers[eqn.outvars[0]] = number(eqn.invars[0])
    found = enumerate(map(number, body_of(jaxpr).outvars))
    return {position: value for position, value in found if value is not None}


def only_outputs(jaxpr: Any, positions: Sequence[int]) -> Callable[..., Sequence[Any]]:
    """The jaxpr as a function that computes only these outputs."""
    body = body_of(jaxpr)
    outputs = [body.outvars[position] for position in positions]
    needed, eqns = set(map(id, outputs)), []
    for eqn in reversed(body.eqns):
        if not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            eqns.append(eqn)
    return functools.partial(_interpret, body, eqns[::-1], outputs, jaxpr.consts)


class Hoisted(NamedTuple):
    """A jaxpr that takes its constants as its first arguments, and so serves for any values."""

    invars: list[Any]
    eqns: list[Equation]
    outvars: list[Any]
    constvars: tuple[()] = ()

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        return _interpret(self, self.eqns, self.outvars, (), *arguments)


def hoist_constants(jaxpr: Jaxpr) -> tuple[Hoisted, list[Any]]:
    """Take out the arrays and numbers of a jaxpr's top level."""
    body = body_of(jaxpr)
    variables, constants = list(body.constvars), list(constants_of(jaxpr))

    def hoist(atom: Any) -> Any:
        if not is_literal(atom):
            return atom
        variables.append(core.Var(atom.aval))
        constants.append(atom.val)
        return variables[-1]

    eqns = [eqn.replace(invars=[hoist(atom) for atom in eqn.invars]) for eqn in body.eqns]
    return Hoisted(invars=[*variables, *body.invars], eqns=eqns, outvars=body.outvars), constants


def derivative_of(call: Equation) -> Jaxpr:
    """What a call with a custom derivative computes when it is differentiated."""
    avals = _avals(call.invars)
    first = call.params.get("num_consts", 0)  # The rule does not cover what it closed over.
    varied = [i for i in range(first, len(avals)) if jnp.issubdtype(avals[i].dtype, jnp.inexact)]

    def differentiate(*operands: Any) -> Any:
        def function(*values: Any) -> list[Any]:
            results = _run(call, *substitute(operands, dict(zip(varied, values, strict=True))))
            return [result for result in results if jnp.issubdtype(result.dtype, jnp.inexact)]

        values = [operands[i] for i in varied]
        if call.primitive.name == "custom_jvp_call":
            return jax.jvp(function, values, values)
        results, pull_back = jax.vjp(function, *values)
        return results, pull_back(results)

    return jax.make_jaxpr(differentiate)(*avals)


def _interpret(
    body: Any,
    eqns: Sequence[Any],
    outputs: Sequence[Any],
    constants: Sequence[Any],
    *arguments: Any,
) -> Sequence[Any]:
    values = dict(zip([*body.constvars, *body.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if is_literal(atom) else values[atom]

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
        body = body_of(jaxpr)
        values = dict(zip(body.invars, arguments, strict=True))
        for var, constant in zip(body.constvars, constants_of(jaxpr), strict=True):
            values[var] = self.value(var.aval, constant)

        def read(atom: Any) -> Value:
            return self.value(atom.aval, atom.val) if is_literal(atom) else values[atom]

        for eqn in body.eqns:
            name, inputs = eqn.primitive.name, list(map(read, eqn.invars))
            if name in CALLS:
                outputs = self.inline(called_by(eqn), inputs, steps, loops)
            elif name in CUSTOM_DERIVATIVES:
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
        inner = self.inline(called_by(eqn), inputs, [], loops)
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
        inside, body = (*loops, loop), body_of(called_by(eqn))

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
        results = self.inline(called_by(eqn), arguments, loop.steps, inside)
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


def is_jaxpr(value: Any) -> bool:
    return hasattr(value, "eqns")


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def constants_of(jaxpr: Jaxpr) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def body_of(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def called_by(eqn: Equation) -> Jaxpr:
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
