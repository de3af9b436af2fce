"""The table of primitives, against what this version of JAX emits for common ops."""

import flax.linen as nn
import jax
import jax.ad_checkpoint
import pytest
from jax import lax, numpy as jnp

from jinit.graph.flattening import flatten
from jinit.graph.primitives import Effect

X, INDICES, KEY = jnp.ones((4, 6, 8)), jnp.arange(4), jax.random.key(0)
OF_ONE_ARRAY = """
    abs arccos arccosh arcsin arcsinh arctan arctanh argmax argmin cbrt ceil conj copy cos cosh
    cumsum diff exp exp2 expm1 flip floor imag isfinite isnan log log10 log1p log2 max mean min
    ravel real reciprocal round sign sin sinc sinh sqrt square squeeze std sum tan tanh transpose
    nan_to_num tril unstack var all any ones_like
"""
ACTIVATIONS = """
    celu elu gelu glu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax logsumexp
    mish relu relu6 selu sigmoid silu soft_sign softmax softplus sparse_plus squareplus standardize
"""
OTHERS = {
    "arithmetic": lambda x: (x + x) * (x - 1) / x**2 % 3 // 2 + x**x,
    "comparison": lambda x: ((x < 0) | (x > 1) & (x <= 2)) ^ (~(x >= 3) == (x != 0)),
    "indexing": lambda x: [x[0], x[:, ::2], x[INDICES], x[INDICES[0]], x[..., None], x[::-1]],
    "updates": lambda x: [x.at[0].set(1), x.at[INDICES].add(x), x.at[INDICES].max(x)],
    "joining": lambda x: [jnp.stack([x, x]), jnp.concatenate([x, x]), *jnp.split(x, 2)],
    "repeating": lambda x: [jnp.tile(x, 2), jnp.repeat(x, 2, 0), jnp.roll(x, 1), jnp.pad(x, 1)],
    "choosing": lambda x: [jnp.where(x > 0, x, 0), jnp.clip(x, 0, 1), *lax.top_k(x, 2)],
    "products": lambda x: [x @ x.mT, jnp.einsum("abc,abd->cd", x, x), jnp.linalg.norm(x)],
    "ragged_dot": lambda x: lax.ragged_dot(x[0].T, x, INDICES),
    "convolution": lambda x: lax.conv_transpose(x, x[:3].mT, [2], "SAME"),
    "pooling": lambda x: [nn.max_pool(x, (2,)), nn.avg_pool(x, (2,))],
    "resizing": lambda x: [jax.image.resize(x, (4, 12, 8), way) for way in ("nearest", "linear")],
    "attention": lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True),
    "exact gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "one_hot": lambda x: jax.nn.one_hot(x.argmax(-1), 3),
    "random": lambda x: (
        jax.random.normal(KEY, x.shape) * jax.random.bernoulli(jax.random.split(KEY)[0])
    ),
    "copies": lambda x: jax.device_put(lax.optimization_barrier(lax.stop_gradient(x).astype("f2"))),
    "checkpoint": jax.checkpoint(lambda x: jax.ad_checkpoint.checkpoint_name(x, "kept")),
    "loops": lambda x: [lax.map(jnp.sin, x), lax.fori_loop(0, INDICES[3], lambda i, y: y + i, x)],
    "cond": lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    "associative_scan": lambda x: lax.associative_scan(jnp.add, x),
    "collectives": jax.vmap(lambda x: lax.pmean(x, "b") + lax.pmax(x, "b"), axis_name="b"),
}
FUNCTIONS = (
    {name: getattr(jnp, name) for name in OF_ONE_ARRAY.split()}
    | {name: getattr(jax.nn, name) for name in ACTIVATIONS.split()}
    | OTHERS
)


def unknown_primitives(function):
    program = flatten(jax.make_jaxpr(function)(X), leaves=0)
    return {op.name for op in program.ops if op.effect is Effect.UNKNOWN}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_table_has_what_jax_emits(name):
    assert unknown_primitives(FUNCTIONS[name]) == set()


def test_a_primitive_that_it_lacks_is_unknown():
    assert unknown_primitives(jnp.sort) == {"sort"}
