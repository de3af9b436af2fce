"""Notice that a model may have changed, at a fraction of the cost of tracing it again.

A snapshot lists everything that Python can reach from the model: attributes, containers, classes,
closures, and the globals that its functions name. While the list stays the same, so does the trace.
Another list proves nothing. It only calls for a new trace.

>>> settings = {"slope": 0.1}
>>> model = lambda x: x * settings["slope"]
>>> before = take_snapshot(model)
>>> before == take_snapshot(model)
True
>>> settings["slope"] = 0.2
>>> before == take_snapshot(model)
False
"""

import contextlib
import dataclasses
import enum
import gc
import sys
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jinit.network.identity import digest_of_arrays

# Their code is taken not to change. Objects of their classes are still looked into.
_LIBRARIES = sys.stdlib_module_names | frozenset(
    {"chex", "equinox", "flax", "haiku", "jax", "jaxlib", "jinit", "ml_dtypes", "numpy", "optax"}
)
_JAX_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")
_PLAIN_VALUES = (int, float, complex, str, bytes, range, np.generic, np.dtype, enum.Enum)

# Past these limits, tracing again is the cheaper way to know.
_MOST_OBJECTS = 50_000
_LARGEST_ARRAY_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class Snapshot:
    marks: tuple[Hashable, ...]
    seen: list[object] = dataclasses.field(compare=False, repr=False)
    """What is marked by its address. Holding it keeps the address from being used again."""


def take_snapshot(*roots: object) -> Snapshot | None:
    """The state of all that the roots can reach, or None if there is too much of it."""
    settings = [getattr(jax.config, name) for name in _JAX_SETTINGS]
    pending: list[Any] = [*roots, *settings]
    marks: list[Any] = []
    seen: list[object] = []
    positions: dict[int, int] = {}
    for item in pending:
        if len(pending) > _MOST_OBJECTS:
            return None
        if item is None or isinstance(item, _PLAIN_VALUES):
            marks.append((type(item), item))
        elif isinstance(item, jax.ShapeDtypeStruct):
            marks.append((item.shape, item.dtype, item.sharding))
        elif isinstance(item, np.ndarray):
            if item.nbytes > _LARGEST_ARRAY_BYTES or item.dtype.hasobject:
                return None
            marks.append(digest_of_arrays([item]))
        elif isinstance(item, jax.Array):
            # It cannot change. Python has one weak reference for it, which keeps no memory alive.
            seen.append(weakref.ref(item))
            marks.append(id(seen[-1]))
        elif id(item) in positions:
            marks.append(("again", positions[id(item)]))
        else:
            positions[id(item)] = len(marks)
            contents = _contents(item)
            if contents is None:
                seen.append(item)
                marks.append(id(item))
            else:
                marks.append((type(item), len(contents)))
                pending.extend(contents)
    return Snapshot(tuple(marks), seen)


def _contents(item: Any) -> list[object] | None:
    """What an object holds, or None if only its address can tell it from another."""
    if isinstance(item, types.FunctionType):
        return list(_read_by(item))
    if isinstance(item, type):
        if _is_library(item.__module__):
            return None
        return [*item.__bases__, *_flattened(vars(item).items())]
    if isinstance(item, types.ModuleType):
        return None if _is_library(item.__name__) else _flattened(vars(item).items())
    if type(item) is dict:
        return _flattened(item.items())
    if type(item) in (list, tuple):
        return list(item)
    if isinstance(item, jax.stages.Wrapped):  # A jitted function also holds its caches.
        return [getattr(item, "__wrapped__", None)]
    return gc.get_referents(item) or None


def _read_by(function: types.FunctionType) -> Iterator[object]:
    yield function.__code__
    yield function.__defaults__
    yield function.__kwdefaults__
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not set yet.
            yield cell.cell_contents
    if not _is_library(function.__globals__.get("__name__", "")):
        yield vars(function)
        for name in _names_in(function.__code__):
            if name in function.__globals__:
                yield function.__globals__[name]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _flattened(pairs: Iterable[tuple[Any, object]]) -> list[object]:
    """Keys and values, less Python's own bookkeeping, such as `__builtins__`."""
    flat: list[object] = []
    for key, value in pairs:
        is_special = isinstance(key, str) and key.startswith("__") and key.endswith("__")
        if not is_special or callable(value):
            flat += [key, value]
    return flat


def _is_library(module: str) -> bool:
    return module != "__main__" and module.partition(".")[0] in _LIBRARIES
