"""Open, run and differentiate jaxprs. `jax.extend` may change, so only this file imports it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax import numpy as jnp
from jax.extend import core

from jinit.common.types import Leaf, PyTree
from jinit.graph.program import Parameters
from jinit.graph.replay import substitute

# JAX's own classes for these differ from version to version.
Jaxpr: TypeAlias = Any
Equation: TypeAlias = Any
Atom: TypeAlias = Any
"""A variable or a literal."""
AbstractValue: TypeAlias = Any

_REDUCTIONS = {"psum": "reduce_sum", "pmax": "reduce_max", "pmin": "reduce_min"}


def constant_outputs(jaxpr: Jaxpr) -> dict[int, Leaf]:
    """The outputs that are one number repeated, by position. They need no compilation."""
    numbers: dict[Atom, Leaf] = {}

    def number_of(atom: Atom) -> Leaf:
        return atom.val if is_literal(atom) else numbers.get(atom)

    for equation in jaxpr.eqns:
        if equation.primitive.name == "broadcast_in_dim":
            numbers[equation.outvars[0]] = number_of(equation.invars[0])
    outputs = [number_of(atom) for atom in body_of(jaxpr).outvars]
    return {position: number for position, number in enumerate(outputs) if number is not None}


def only_outputs(jaxpr: Jaxpr, positions: Sequence[int]) -> Callable[..., Sequence[Leaf]]:
    """The jaxpr as a function that computes only these outputs."""
    body = body_of(jaxpr)
    outputs = [body.outvars[position] for position in positions]
    needed = set(map(id, outputs))
    equations = []
    for equation in reversed(body.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            equations.append(equation)
    equations.reverse()
    pruned = Hoisted(invars=[*body.constvars, *body.invars], eqns=equations, outvars=outputs)
    return functools.partial(pruned, *jaxpr.consts)


@dataclasses.dataclass(frozen=True, eq=False)
class Hoisted:
    """A jaxpr that takes its constants as its first arguments, and so serves for any values."""

    invars: list[Atom]
    eqns: list[Equation]
    outvars: list[Atom]
    constvars: tuple[()] = ()

    def __call__(self, *arguments: Leaf) -> Sequence[Leaf]:
        values = dict(zip(self.invars, arguments, strict=True))

        def read(atom: Atom) -> Leaf:
            return atom.val if is_literal(atom) else values[atom]

        for equation in self.eqns:
            results = run(equation, *map(read, equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in self.outvars]


def hoist_constants(jaxpr: Jaxpr) -> tuple[Hoisted, list[Leaf]]:
    """Take out the arrays and numbers of a jaxpr's top level."""
    body = body_of(jaxpr)
    variables = list(body.constvars)
    constants = list(constants_of(jaxpr))

    def hoist(atom: Atom) -> Atom:
        if not is_literal(atom):
            return atom
        variables.append(core.Var(atom.aval))
        constants.append(atom.val)
        return variables[-1]

    equations = []
    for equation in body.eqns:
        equations.append(equation.replace(invars=[hoist(atom) for atom in equation.invars]))
    hoisted = Hoisted(invars=[*variables, *body.invars], eqns=equations, outvars=body.outvars)
    return hoisted, constants


def derivative_of(call: Equation) -> Jaxpr:
    """What a call with a custom derivative computes when it is differentiated."""
    types = avals(call.invars)
    first = call.params.get("num_consts", 0)  # The rule does not cover what it closed over.
    varied = [i for i in range(first, len(types)) if jnp.issubdtype(types[i].dtype, jnp.inexact)]

    def differentiate(*operands: Leaf) -> PyTree:
        def function(*values: Leaf) -> list[Leaf]:
            results = run(call, *substitute(operands, dict(zip(varied, values, strict=True))))
            return [result for result in results if jnp.issubdtype(result.dtype, jnp.inexact)]

        values = [operands[i] for i in varied]
        if call.primitive.name == "custom_jvp_call":
            return jax.jvp(function, values, values)
        results, pull_back = jax.vjp(function, *values)
        return results, pull_back(results)

    return jax.make_jaxpr(differentiate)(*types)


def run(equation: Equation, *arguments: Leaf) -> Sequence[Leaf]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def name_of(equation: Equation) -> str:
    """Its primitive's name. Under `vmap`, a collective op is an ordinary reduction."""
    name = equation.primitive.name
    if name in _REDUCTIONS and any(isinstance(axis, int) for axis in equation.params["axes"]):
        return _REDUCTIONS[name]
    return name


def parameters_of(equation: Equation) -> Parameters:
    """The equation's own. A convolution also gets `transposed`, if `lax.conv_transpose` made it.

    At stride 1, nothing else tells that from an ordinary convolution.
    """
    if equation.primitive.name != "conv_general_dilated":
        return equation.params
    traceback = equation.source_info.traceback
    functions = traceback.raw_frames()[0] if traceback else []
    transposed = any(code.co_name == "conv_transpose" for code in functions)
    return {**equation.params, "transposed": transposed}


def is_jaxpr(value: object) -> bool:
    return hasattr(value, "eqns")


def is_literal(atom: Atom) -> bool:
    return isinstance(atom, core.Literal)


def constants_of(jaxpr: Jaxpr) -> Sequence[Leaf]:
    return getattr(jaxpr, "consts", ())


def body_of(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def called_by(equation: Equation) -> Jaxpr:
    name = next(name for name in ("jaxpr", "call_jaxpr", "call") if name in equation.params)
    return equation.params[name]


def avals(atoms: Sequence[Atom]) -> list[AbstractValue]:
    return [atom.aval for atom in atoms]
