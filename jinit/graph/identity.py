"""What "the same computation" means, for checkpoints and for every cache of compiled programs.

Two functions are the same if their jaxprs are: the same ops with the same parameters, wired the
same way, around the same constants. Bodies are followed to any depth, and a custom derivative is
traced, because its rule is Python that the jaxpr only points to. Names do not count.

>>> x = jnp.ones((2, 2))
>>> identify(lambda x: x.sum(0), x) == identify(lambda y: jnp.sum(y, axis=0), x)
True
>>> identify(lambda x: x.sum(0), x) == identify(lambda x: x.sum(1), x)
False
"""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jinit.common.arrays import as_numbers
from jinit.common.types import Argument, Function, Leaf, PyTree
from jinit.graph import jaxprs
from jinit.graph.jaxprs import Atom, Equation, Jaxpr
from jinit.graph.primitives import CALLS, CUSTOM_DERIVATIVES

# A call's name and what it rematerializes change no value.
_LABELS_OF_CALLS = frozenset({"name", "policy"})


class ComputationIdentity(NamedTuple):
    """Equal for equal computations."""

    digest: str
    """The same in every process with these versions of the libraries."""
    opaque: tuple[Hashable, ...]
    """What could not be looked into, such as a callback. The digest says nothing about these."""


def identify(function: Function, *arguments: PyTree) -> ComputationIdentity:
    """The identity of a function, for arguments of these shapes."""
    return identify_jaxpr(jax.make_jaxpr(function)(*arguments))


def identify_jaxpr(jaxpr: Jaxpr) -> ComputationIdentity:
    reader = _Reader(follows_derivatives=True, opaque=[])
    digest = reader.digest(jaxpr)
    return ComputationIdentity(digest, tuple(reader.opaque))


def digest_of_arrays(arrays: Iterable[Leaf]) -> str:
    """A hash of the arrays' dtypes, shapes and entries."""
    digest = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


class _Reader:
    """Spells a jaxpr out as text, and collects what has no spelling."""

    def __init__(self, follows_derivatives: bool, opaque: list[Hashable]) -> None:
        self.follows_derivatives = follows_derivatives
        self.opaque = opaque
        self._digests: dict[int, str] = {}  # JAX shares one body among all calls of a function.

    def digest(self, jaxpr: Jaxpr) -> str:
        if id(jaxpr) not in self._digests:
            text = "\n".join(self._lines(jaxpr))
            self._digests[id(jaxpr)] = hashlib.sha256(text.encode()).hexdigest()
        return self._digests[id(jaxpr)]

    def _lines(self, jaxpr: Jaxpr) -> Iterator[str]:
        numbers: dict[Atom, int] = {}

        def define(variables: Iterable[Atom]) -> list[str]:
            types = []
            for variable in variables:
                numbers[variable] = len(numbers)
                types.append(_type_of(variable))
            return types

        def refer(atom: Atom) -> str:
            if jaxprs.is_literal(atom):
                return f"{_type_of(atom)} {self._constant(atom.val)}"
            return str(numbers[atom])

        body = jaxprs.body_of(jaxpr)
        values = [self._constant(value) for value in jaxprs.constants_of(jaxpr)]
        yield f"constants {define(body.constvars)} {values}"
        yield f"arguments {define(body.invars)}"
        for equation in body.eqns:
            operands = [refer(atom) for atom in equation.invars]
            yield f"{define(equation.outvars)} {equation.primitive.name} {operands}"
            yield from self._parameters(equation)
        yield f"results {[refer(atom) for atom in body.outvars]}"

    def _parameters(self, equation: Equation) -> Iterator[str]:
        primitive = equation.primitive.name
        if not equation.outvars:  # It only prints or logs.
            return
        if primitive in CUSTOM_DERIVATIVES:
            yield self.digest(jaxprs.called_by(equation))
            yield self._derivative(equation)
            return
        for name, value in sorted(equation.params.items()):
            is_label = primitive in CALLS and name in _LABELS_OF_CALLS
            is_key_type = primitive.startswith("random_") and name == "impl"  # The dtype says it.
            if not (is_label or is_key_type):
                yield f"{name}={self._parameter(value)}"

    def _parameter(self, value: Argument) -> str:
        if jaxprs.is_jaxpr(value):
            return self.digest(value)
        if isinstance(value, tuple | list):
            return str([self._parameter(item) for item in value])
        if isinstance(value, frozenset):
            return str(sorted(self._parameter(item) for item in value))
        if isinstance(value, Mapping):
            return self._parameter(frozenset(value.items()))
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._constant(value)
        text = repr(value)
        is_function = callable(value) and not isinstance(value, type | jax.sharding.Mesh)
        if is_function or " at 0x" in text:
            return self._unknown(value)
        return text

    def _constant(self, value: Leaf) -> str:
        if isinstance(value, jax.core.Tracer | jax.Ref):
            return self._unknown(object())  # Equal to nothing, since its entries are unknown.
        return digest_of_arrays([as_numbers(value)])

    def _derivative(self, call: Equation) -> str:
        # A rule usually calls its own function again, so only first derivatives are followed.
        if not self.follows_derivatives:
            return ""
        try:
            derivative = jaxprs.derivative_of(call)
        except Exception:  # Some rules only raise, to forbid differentiation.
            return self._unknown(object())
        return _Reader(follows_derivatives=False, opaque=self.opaque).digest(derivative)

    def _unknown(self, value: Hashable) -> str:
        self.opaque.append(value)
        return "?"


def _type_of(atom: Atom) -> str:
    return atom.aval.str_short()
