"""What each primitive does to the arrays that pass through it.

This is the only list of primitives. One that it lacks has the effect `UNKNOWN`, and is reported to
the user wherever a signal goes through it.

>>> effect_of("transpose"), effect_of("cholesky")
(<Effect.REARRANGE: 2>, <Effect.UNKNOWN: 15>)
"""

import enum
from collections.abc import Callable

import numpy as np


class Effect(enum.IntEnum):
    COPY = enum.auto()
    """Keeps the shape and, up to rounding, the values."""
    REARRANGE = enum.auto()
    """Shows the same entries in another shape or order."""
    SLICE = enum.auto()
    """Takes parts that are known when tracing."""
    MOVE = enum.auto()
    """Moves, repeats or pads entries in some other way."""
    LOOKUP = enum.auto()
    """Takes the parts of its first operand that the others point to."""
    JOIN = enum.auto()
    """Puts several arrays into one."""
    POINTWISE = enum.auto()
    POOL = enum.auto()
    """Sums entries, or takes the largest or the smallest."""
    CONTRACT = enum.auto()
    """Sums products of two arrays, as a matrix product or a convolution does."""
    ATTEND = enum.auto()
    """All of attention, from a query, a key and a value."""
    RANK = enum.auto()
    """Says which entries are the largest, or whether any is true."""
    CARRY = enum.auto()
    """Hands a value to a loop's next iteration, or out of its last."""
    CHOOSE = enum.auto()
    """Gives the result of one of several alternatives."""
    CREATE = enum.auto()
    """Makes indices or random numbers."""
    UNKNOWN = enum.auto()


# The names in the last line of an entry are the borders that `flattening.py` draws.
_PRIMITIVES = {
    Effect.COPY: """
        convert_element_type copy device_put layout_constraint name optimization_barrier pbroadcast
        pcast pmax pmin psum psum_invariant pvary reduce_precision reshard round sharding_constraint
        stop_gradient
    """,
    Effect.REARRANGE: "broadcast_in_dim reshape squeeze transpose",
    Effect.SLICE: "slice split unstack",
    Effect.MOVE: """
        all_gather all_gather_invariant all_to_all conj imag pad ppermute real reduce_scatter rev
        tile
        shard_in shard_out slice_in stack_out
    """,
    Effect.LOOKUP: "dynamic_slice gather",
    Effect.JOIN: "complex concatenate dynamic_update_slice scatter stack",
    Effect.POINTWISE: """
        abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp cos cosh digamma
        div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma log log1p
        log2 logistic lt max min mul ne neg nextafter not one_minus_square or polynomial pow rem
        rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt
        square sub tan tanh xor
    """,
    Effect.POOL: """
        cummax cummin cumsum reduce_max reduce_min reduce_sum reduce_window_max reduce_window_min
        reduce_window_sum scatter-add scatter-max scatter-min
    """,
    Effect.CONTRACT: "conv_general_dilated dot_general ragged_dot_general",
    Effect.ATTEND: "dot_product_attention_fwd_wrapper dot_product_attention_fp8_fwd_wrapper",
    Effect.RANK: "approx_top_k argmax argmin reduce_and reduce_or top_k",
    Effect.CARRY: "carry_in carry_out",
    Effect.CHOOSE: "choice",
    Effect.CREATE: """
        axis_index bitcast_convert_type empty iota platform_index random_bits random_fold_in
        random_seed random_split random_unwrap random_wrap
    """,
}
_EFFECTS = {name: effect for effect, names in _PRIMITIVES.items() for name in names.split()}

# These hold a jaxpr of their own, which `flattening.py` opens.
CALLS = frozenset(
    {"jit", "pjit", "closed_call", "remat", "remat2", "checkpoint", "custom_vmap_call"}
)
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})

KEEPS_ENTRIES = frozenset({Effect.COPY, Effect.REARRANGE})
ONLY_MOVES = KEEPS_ENTRIES | {Effect.SLICE, Effect.MOVE}
SUMS = frozenset({"add", "add_any", "sub"})

IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "div": np.divide,
    "eq": np.equal,
    "exp": np.exp,
    "ge": np.greater_equal,
    "gt": np.greater,
    "integer_pow": np.power,
    "le": np.less_equal,
    "log": np.log,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "pow": np.power,
    "round": np.round,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}
"""The usual pointwise primitives. JAX would compile each one that is run while tracing."""


def effect_of(name: str) -> Effect:
    return _EFFECTS.get(name, Effect.UNKNOWN)
