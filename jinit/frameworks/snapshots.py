"""Notice that a model may have changed, at a fraction of the cost of tracing it again.

A snapshot lists everything that Python can reach from the model: attributes, containers, classes,
closures, and the globals that its functions name. While the list stays the same, so does the trace.
Another list proves nothing. It only calls for a new trace.

>>> settings = {"slope": 0.1}
>>> model = lambda x, settings=settings: x * settings["slope"]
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
from collections.abc import Hashable, Iterator, Sequence

import jax
import numpy as np

from jinit.common.types import Argument
from jinit.graph.identity import digest_of_arrays

# Their code is taken not to change. Objects of their classes are still looked into.
_LIBRARIES = sys.stdlib_module_names | frozenset(
    {"chex", "equinox", "flax", "haiku", "jax", "jaxlib", "jinit", "ml_dtypes", "numpy", "optax"}
)
_JAX_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")
_PLAIN_VALUES = (str, int, float, types.NoneType, complex, bytes, np.generic, np.dtype, enum.Enum)
_JITTED = type(jax.jit(lambda: None))

# Past these limits, tracing again is the cheaper way to know.
_MOST_OBJECTS = 20_000
_MOST_OBJECTS_PER_LEAF = 200
_LARGEST_ARRAY_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class Snapshot:
    marks: tuple[Hashable, ...]
    seen: list[object] = dataclasses.field(compare=False, repr=False)
    """What is marked by its address. Holding it keeps the address from being used again."""


def take_snapshot(*roots: object, leaves: int = 0) -> Snapshot | None:
    """All that the roots can reach, or None if that is too much for a model of so many leaves."""
    limit = _MOST_OBJECTS + _MOST_OBJECTS_PER_LEAF * leaves
    pending: list[Argument] = [*roots, *(getattr(jax.config, name) for name in _JAX_SETTINGS)]
    marks: list[Argument] = []
    seen: list[object] = []
    positions: dict[int, int] = {}
    for item in pending:
        if isinstance(item, _PLAIN_VALUES):
            marks.append((type(item), item))
        elif id(item) in positions:
            marks.append(positions[id(item)])
        elif isinstance(item, jax.ShapeDtypeStruct):
            marks.append((item.shape, item.dtype, item.sharding))
        elif isinstance(item, np.ndarray):
            if item.nbytes > _LARGEST_ARRAY_BYTES or item.dtype.hasobject:
                return None
            marks.append(digest_of_arrays([item]))
        else:
            positions[id(item)] = len(marks)
            contents = _contents(item)
            if contents is None:
                # Python has one weak reference for an array, which keeps no memory alive.
                seen.append(weakref.ref(item) if isinstance(item, jax.Array) else item)
                marks.append(("at", id(seen[-1])))
            else:
                marks.append((type(item), len(contents)))
                pending.extend(contents)
                if len(pending) > limit:
                    return None
    return Snapshot(tuple(marks), seen)


def _contents(item: Argument) -> Sequence[object] | None:
    """What an object holds, or None if its address says all that there is to know."""
    if type(item) in (tuple, list):
        return item
    if type(item) is dict:
        return [*item, *item.values()]
    if isinstance(item, jax.Array) or item is jax.tree_util.default_registry:
        return None
    if isinstance(item, types.ModuleType):
        return None if _is_library(item.__name__) else _attributes(item)
    if isinstance(item, type):
        return None if _is_library(item.__module__) else [*item.__bases__, *_attributes(item)]
    if callable(item) and _is_library_function(item):
        return None
    if isinstance(item, types.FunctionType):
        return list(_read_by(item))
    if isinstance(item, _JITTED):  # It also holds its caches.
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


def _attributes(owner: type | types.ModuleType) -> list[object]:
    """Their names and values, less Python's own bookkeeping, such as `__builtins__`."""
    found: list[object] = []
    for name, value in vars(owner).items():
        is_special = name.startswith("__") and name.endswith("__")
        if not is_special or callable(value):
            found += [name, value]
    return found


def _is_library_function(function: Argument) -> bool:
    """Whether a library offers this very object, as it does `jax.nn.relu`."""
    if not isinstance(function, types.FunctionType | _JITTED | jax.custom_jvp):
        return False
    module, name = str(function.__module__), getattr(function, "__name__", "")
    return _is_library(module) and getattr(sys.modules.get(module), name, None) is function


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES
