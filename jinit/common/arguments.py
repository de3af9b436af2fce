"""Checks that turn a user's arguments into plain values, or into an error that says what to do."""

import operator
import warnings
from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np
from jax import numpy as jnp
from jax.typing import DTypeLike

from jinit.common.types import Argument, Scale


def as_value(name: str, value: Argument, kinds: str = "biuf") -> Scale:
    """A Python number, a read-only array, or a tracer. NaN is refused."""
    if isinstance(value, jax.core.Tracer):
        return value
    array = np.array(value)
    if array.dtype.kind == "V" or (array.dtype.kind == "f" and array.dtype.itemsize < 4):
        array = array.astype(np.float32)  # bfloat16 and its kin
    if array.dtype.kind not in kinds:
        raise TypeError(f"{name} must be a real number or an array of them, got {value!r}.")
    if np.isnan(array).any():
        raise ValueError(f"{name} must not be NaN.")
    array.flags.writeable = False
    return array if array.ndim else array.item()


def as_real(name: str, value: Argument, *, infinite: bool = False) -> Scale:
    """Like `as_value`, for a float that is finite unless `infinite` is set."""
    value = as_value(name, value)
    if not (infinite or isinstance(value, jax.core.Tracer) or np.isfinite(value).all()):
        raise ValueError(f"{name} must be finite, got {value}.")
    return float(value) if isinstance(value, int) else value


def as_scale(name: str, value: Argument) -> Scale:
    """Like `as_real`, for a value that is not negative."""
    value = as_real(name, value)
    if not isinstance(value, jax.core.Tracer) and np.any(value < 0):
        raise ValueError(f"{name} must not be negative, got {value}.")
    return value


def as_count(name: str, value: Argument) -> int:
    """A whole number of at least 1."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}.")
    return int(value)


def check_order(**bounds: Scale) -> None:
    """Check that the first keyword is below the second."""
    (low_name, low), (high_name, high) = bounds.items()
    if not any(isinstance(bound, jax.core.Tracer) for bound in (low, high)) and np.any(low >= high):
        raise ValueError(f"{low_name} must be below {high_name}, got {low} and {high}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Check that a value is one of the choices, and list them if not."""
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_broadcasts(name: str, value: Argument, shape: tuple[int, ...]) -> None:
    """Check that a value broadcasts to the weights' shape."""
    own = getattr(value, "shape", ())
    pairs = zip(own[::-1], shape[::-1], strict=False)
    if len(own) > len(shape) or any(a not in (1, b) for a, b in pairs):
        raise ValueError(f"{name} has shape {own}, which does not broadcast to {shape}.")


def as_shape(shape: Argument) -> tuple[int, ...]:
    """A tuple of sizes."""
    try:
        sizes = tuple(map(operator.index, (shape,) if isinstance(shape, int) else shape))
    except TypeError:
        raise TypeError(
            f"shape must be a sequence of whole numbers that are known when tracing, got {shape!r}."
        ) from None
    if sizes and min(sizes) < 0:
        raise ValueError(f"shape must not have a negative size, got {sizes}.")
    return sizes


def as_dtype(dtype: DTypeLike | None, allow_integers: bool) -> np.dtype:
    """The dtype that JAX will really use."""
    used = np.dtype(jax.dtypes.canonicalize_dtype(float if dtype is None else dtype))
    names_a_width = all(dtype is not loose for loose in (None, float, complex, int))
    if names_a_width and used != dtype:
        message = f"{np.dtype(dtype)} needs jax_enable_x64, which is off; the weights are {used}."
        warnings.warn(message, stacklevel=3)
    if used.char != "f":
        check_dtype(used, allow_integers)
    return used


def check_dtype(dtype: np.dtype, allow_integers: bool) -> None:
    """Check that a dtype can hold weights."""
    if not allow_integers and not (jnp.issubdtype(dtype, jnp.inexact) and _is_signed(dtype)):
        raise ValueError(f"dtype must be a signed floating or complex type, got {dtype}.")


def _is_signed(dtype: np.dtype) -> bool:
    return float(jnp.finfo(dtype).min) < 0


def is_key(value: object) -> bool:
    """Whether a value is an array of typed or legacy keys."""
    return isinstance(value, jax.Array | np.ndarray) and (
        jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        or (value.dtype == np.uint32 and value.ndim > 0)
    )


def default_key_impl() -> str:
    return jax.config.jax_default_prng_impl  # type: ignore[attr-defined]


def as_key(key: Argument) -> jax.Array:
    """Exactly one key."""
    if not is_key(key):
        raise TypeError(f"key must be a JAX key such as jax.random.key(0), got {key!r}.")
    single_rank = 1 if key.dtype == np.uint32 else 0
    if key.ndim > single_rank:
        raise ValueError(f"key must be a single key, got shape {key.shape}. Use jax.vmap for many.")
    # What a legacy key means depends on a setting that jit's cache does not see.
    unusual = default_key_impl() != "threefry2x32"
    return jax.random.wrap_key_data(key) if unusual and key.dtype == np.uint32 else key


def spell(name: str, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> str:
    """A call as it would be typed."""

    def text(value: Argument) -> str:
        if isinstance(value, type | np.dtype):
            return repr(np.dtype(value).name)
        if isinstance(value, jax.core.Tracer) or getattr(value, "size", 0) > 8:
            return f"<{value.dtype}{list(value.shape)}>"
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return repr(value.tolist())
        return getattr(value, "__name__", None) or repr(value)

    words = [text(value) for value in args]
    words += [f"{keyword}={text(value)}" for keyword, value in kwargs.items()]
    return f"{name}({', '.join(words)})"
