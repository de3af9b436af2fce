"""Names for the values that Python's types cannot describe, because users choose their form."""

from collections.abc import Callable
from typing import Any, TypeAlias

PyTree: TypeAlias = Any
"""Nested containers of arrays: parameters, a batch, a model's outputs or an optimizer's state."""

Leaf: TypeAlias = Any
"""One array of such a tree: JAX's, NumPy's, or only its shape and dtype."""

Model: TypeAlias = Any
"""A linen module, an NNX module, or a function of parameters and inputs."""

Scale: TypeAlias = Any
"""A number, or an array that broadcasts to the weights. It may be traced."""

Argument: TypeAlias = Any
"""What a user passed, before it is checked or as it is handed on to their model."""

Json: TypeAlias = Any
"""A value that is read from or written to a JSON file."""

Function: TypeAlias = Callable[..., PyTree]
"""A function from pytrees to a pytree, which JAX can trace."""
