"""Turn a jaxpr and all that it calls into one `Program`.

Calls are inlined, and a scan stays one loop. Whatever has rules of its own, such as a custom
derivative, a `cond` or a `shard_map`, is *sealed*: analysis sees its ops, but replay runs it whole.

>>> program = flatten(jax.make_jaxpr(lambda w, x: jax.nn.relu(w * x))(1.0, 2.0), leaves=1)
>>> [op.name for op in program.ops], [step.name for step in program.steps]
(['mul', 'max', 'copy'], ['mul', 'call'])
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax

from jinit.common.types import Leaf
from jinit.graph import jaxprs
from jinit.graph.constants import number_from, number_in
from jinit.graph.jaxprs import AbstractValue, Atom, Equation, Jaxpr
from jinit.graph.primitives import CALLS, CUSTOM_DERIVATIVES, Effect, effect_of
from jinit.graph.program import Loop, Op, Program, Value, ancestors


def flatten(jaxpr: Jaxpr, leaves: int) -> Program:
    """The graph of a closed jaxpr whose first arguments are this many parameter leaves."""
    builder = _Builder()
    top = _Scope(steps=[], loops=())
    arguments = [builder.value(aval) for aval in jaxpr.in_avals]
    outputs = builder.inline(jaxpr, arguments, top)

    needed = {value.producer for value in ancestors(outputs)}
    ops = [op for op in builder.ops if op in needed]
    for op in ops:
        for operand in dict.fromkeys(op.inputs):
            operand.consumers.append(op)
    return Program(
        leaves=arguments[:leaves],
        inputs=arguments[leaves:],
        outputs=outputs,
        ops=ops,
        steps=top.steps,
    )


@dataclasses.dataclass(frozen=True)
class _Scope:
    """Where new ops go."""

    steps: list[Op | Loop]
    loops: tuple[Loop, ...]


class _Builder:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._indices = itertools.count()
        self._openers = {
            **dict.fromkeys(CUSTOM_DERIVATIVES, self._open_call),
            "optimization_barrier": self._open_copies,
            "device_put": self._open_copies,
            "cond": self._open_cond,
            "while": self._open_while,
            "shard_map": self._open_shard_map,
        }

    def value(self, aval: AbstractValue, constant: Leaf = None) -> Value:
        return Value(
            index=next(self._indices),
            shape=getattr(aval, "shape", ()),
            dtype=getattr(aval, "dtype", None),  # type: ignore[arg-type]
            constant=constant,
            number=None if constant is None else number_in(constant),
        )

    def inline(self, jaxpr: Jaxpr, arguments: list[Value], scope: _Scope) -> list[Value]:
        body = jaxprs.body_of(jaxpr)
        values = dict(zip(body.invars, arguments, strict=True))
        for variable, constant in zip(body.constvars, jaxprs.constants_of(jaxpr), strict=True):
            values[variable] = self.value(variable.aval, constant)

        def read(atom: Atom) -> Value:
            return self.value(atom.aval, atom.val) if jaxprs.is_literal(atom) else values[atom]

        for equation in body.eqns:
            name = equation.primitive.name
            inputs = [read(atom) for atom in equation.invars]
            if name in CALLS:
                outputs = self.inline(jaxprs.called_by(equation), inputs, scope)
            elif name == "scan":
                outputs = self._scan(equation, inputs, scope)
            elif name in self._openers:
                outputs = self._sealed(equation, inputs, scope)
            else:
                outputs = self._primitive(equation, inputs, scope)
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in body.outvars]

    def _add(
        self, name: str, inputs: list[Value], avals: Sequence[AbstractValue], scope: _Scope
    ) -> Op:
        outputs = [self.value(aval) for aval in avals]
        op = Op(
            name=name,
            effect=effect_of(name),
            inputs=inputs,
            outputs=outputs,
            params={},
            loops=scope.loops,
        )
        for output in outputs:
            output.producer = op
        self.ops.append(op)
        return op

    def _primitive(self, equation: Equation, inputs: list[Value], scope: _Scope) -> list[Value]:
        op = self._add(jaxprs.name_of(equation), inputs, jaxprs.avals(equation.outvars), scope)
        op.params = jaxprs.parameters_of(equation)
        op.run = functools.partial(jaxprs.run, equation)
        if inputs and inputs[0].number is not None:
            for output in op.outputs:
                output.number = number_from(op)
        scope.steps.append(op)
        return op.outputs

    def _scan(self, equation: Equation, inputs: list[Value], scope: _Scope) -> list[Value]:
        params, body = equation.params, jaxprs.called_by(equation)
        inside = jaxprs.body_of(body)
        # How scan counts its operands varies between versions. But what it scans over has one
        # more axis outside than inside, and the order is always constants, carries, slices.
        carries = _count_same_rank(equation.outvars, inside.outvars)
        constants = _count_same_rank(equation.invars, inside.invars) - carries
        loop = Loop(length=params["length"], reverse=params["reverse"], operands=inputs)
        scope.steps.append(loop)
        return self._loop(loop, body, equation, constants, carries, scope)

    def _loop(
        self,
        loop: Loop,
        body: Jaxpr,
        equation: Equation,
        constants: int,
        carries: int,
        outside: _Scope,
    ) -> list[Value]:
        """The body, between its borders. The loop's operands are constants, carries and slices."""
        inside = _Scope(steps=loop.steps, loops=(*outside.loops, loop))
        variables = jaxprs.body_of(body).invars
        arguments = loop.operands[:constants]
        for position in range(constants, len(loop.operands)):
            name = "carry_in" if position < constants + carries else "slice_in"
            border = self._add(name, [loop.operands[position]], [variables[position].aval], inside)
            loop.borders.append(border)
            arguments.append(border.output)

        results = self.inline(body, arguments, inside)
        for border, result in zip(loop.border("carry_in"), results, strict=False):
            border.inputs.append(result)

        outputs = []
        for position, variable in enumerate(equation.outvars):
            name = "carry_out" if position < carries else "stack_out"
            border = self._add(name, [results[position]], [variable.aval], outside)
            loop.borders.append(border)
            outputs.append(border.output)
        return outputs

    def _sealed(self, equation: Equation, inputs: list[Value], scope: _Scope) -> list[Value]:
        first = len(self.ops)
        never_replayed = _Scope(steps=[], loops=scope.loops)
        results = self._openers[equation.primitive.name](equation, inputs, never_replayed)
        for op in self.ops[first:]:
            for output in op.outputs:
                output.sealed = True

        outputs = []
        for result, variable in zip(results, equation.outvars, strict=True):
            copy = self._add("copy", [result], [variable.aval], scope)
            copy.output.number = result.number
            outputs.append(copy.output)
        whole = Op(
            name="call",
            effect=Effect.UNKNOWN,
            inputs=inputs,
            outputs=outputs,
            params={},
            loops=scope.loops,
            run=functools.partial(jaxprs.run, equation),
        )
        scope.steps.append(whole)
        return outputs

    def _open_call(self, equation: Equation, inputs: list[Value], scope: _Scope) -> list[Value]:
        return self.inline(jaxprs.called_by(equation), inputs, scope)

    def _open_copies(self, equation: Equation, inputs: list[Value], scope: _Scope) -> list[Value]:
        """Each output is its own operand, though one primitive takes them all."""
        return inputs

    def _open_cond(self, equation: Equation, inputs: list[Value], scope: _Scope) -> list[Value]:
        index, *operands = inputs
        branches = equation.params["branches"]
        for branch, platforms in zip(
            branches, equation.params.get("branches_platforms") or (), strict=False
        ):
            if platforms is None or _platform_names() & set(platforms):
                return self.inline(branch, operands, scope)

        results = [self.inline(branch, operands, scope) for branch in branches]
        outputs = []
        for variable, *alternatives in zip(equation.outvars, *results, strict=True):
            choice = self._add("choice", [index, *alternatives], [variable.aval], scope)
            outputs.append(choice.output)
        return outputs

    def _open_while(self, equation: Equation, inputs: list[Value], scope: _Scope) -> list[Value]:
        params, first = equation.params, len(self.ops)
        loop = Loop(length=1, reverse=False, operands=inputs[params["cond_nconsts"] :])
        carries = len(equation.outvars)
        outputs = self._loop(
            loop, params["body_jaxpr"], equation, params["body_nconsts"], carries, scope
        )
        for op in self.ops[first:]:
            if op.name == "dynamic_slice" and op.output.shape[:1] == (1,):
                loop.length = max(loop.length, op.inputs[0].shape[0])
        return outputs

    def _open_shard_map(
        self, equation: Equation, inputs: list[Value], scope: _Scope
    ) -> list[Value]:
        body = jaxprs.called_by(equation)
        shards = []
        for operand, variable in zip(inputs, jaxprs.body_of(body).invars, strict=True):
            shards.append(self._add("shard_in", [operand], [variable.aval], scope).output)
        results = self.inline(body, shards, scope)
        outputs = []
        for result, variable in zip(results, equation.outvars, strict=True):
            outputs.append(self._add("shard_out", [result], [variable.aval], scope).output)
        return outputs


def _platform_names() -> set[str]:
    backend = jax.default_backend()
    return {"gpu", "cuda", "rocm"} if backend == "gpu" else {backend}


def _count_same_rank(outside: Sequence[Atom], inside: Sequence[Atom]) -> int:
    pairs = zip(outside, inside, strict=True)
    return sum(outer.aval.ndim == inner.aval.ndim for outer, inner in pairs)
