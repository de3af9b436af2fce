"""The defining property of each initializer whose weights are not independent."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax, numpy as jnp
from scipy import stats

import jinit
from jinit.testing import assert_initialized, assert_variance


def assert_orthonormal(matrix, tolerance=1e-5):
    q = np.asarray(matrix).astype(complex)
    q = q.T if q.shape[0] < q.shape[1] else q
    np.testing.assert_allclose(q.conj().T @ q, np.eye(q.shape[1]), rtol=0, atol=tolerance)


def convolve(x, kernel, groups=1):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", None, None, layout, groups, precision="highest"
    )


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (515, 515), (900, 300), (3, 3, 4, 300)])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_orthogonal(shape, dtype, key):
    assert_orthonormal(jinit.orthogonal()(key, shape, dtype).reshape(-1, shape[-1]))


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    shape=st.lists(st.integers(1, 7), min_size=3, max_size=4).map(tuple),
    dtype=st.sampled_from(["float32", "bfloat16", "complex64"]),
    data=st.data(),
)
def test_orthogonal_stacks_with_any_axes(shape, dtype, data):
    column, batch, *_ = data.draw(st.permutations(range(len(shape))))
    weights = jinit.orthogonal(1.0, column, batch_axis=batch)(jax.random.key(0), shape, dtype)
    for matrix in np.moveaxis(np.asarray(weights), (batch, column), (0, -1)):
        assert_orthonormal(matrix.reshape(-1, shape[column]), 0.01 if dtype == "bfloat16" else 1e-5)


def test_every_product_asks_for_full_precision(key):
    text = jax.jit(lambda key: jinit.orthogonal()(key, (512, 512))).lower(key).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_orthogonal_is_haar_distributed(dtype, key):
    ours = np.asarray(jinit.orthogonal(batch_axis=0)(key, (4000, 4, 4), dtype))
    group = stats.ortho_group if dtype == "float32" else stats.unitary_group
    theirs = group.rvs(4, size=4000, random_state=0)
    statistics = [np.linalg.det, np.linalg.trace, lambda q: np.linalg.trace(q @ q)]
    statistics += [lambda q, i=i: q[:, *i] for i in np.ndindex(4, 4)]
    for statistic in statistics:
        a, b = (statistic(q).real.astype(float).round(3) for q in (ours, theirs))
        assert stats.ks_2samp(a, b, method="asymp").pvalue > 1e-4


def test_blocked_products_are_haar_distributed(key):
    # The trace of a large Haar matrix is a unit normal (Diaconis and Shahshahani).
    stack = np.asarray(jinit.orthogonal(batch_axis=0)(key, (100, 260, 260)))
    assert stats.kstest(np.linalg.trace(stack), "norm").pvalue > 1e-4


def test_fused_blocks_are_each_orthogonal_and_differ(key):
    gates = np.split(np.asarray(jinit.orthogonal(blocks=4)(key, (16, 64))), 4, axis=1)
    for gate in gates:
        assert_orthonormal(gate)
    assert not np.allclose(gates[0], gates[1])


def test_bfloat16_lstm(key):
    cell = nn.LSTMCell(8, recurrent_kernel_init=jinit.orthogonal(), param_dtype=jnp.bfloat16)
    x = jnp.ones((1, 8), jnp.bfloat16)
    assert_orthonormal(cell.init(key, (x, x), x)["params"]["hi"]["kernel"], 0.01)


@pytest.mark.parametrize("shape", [(3, 3, 8, 4), (3, 3, 4, 8), (4, 2, 8, 8)])
def test_delta_orthogonal(shape, key):
    kernel = jinit.delta_orthogonal()(key, shape)
    centre = kernel[(shape[0] - 1) // 2, (shape[1] - 1) // 2]
    assert_orthonormal(centre)
    assert_initialized(kernel, jinit.delta_orthogonal())
    x = jax.random.normal(key, (2, 5, 5, shape[2]))
    np.testing.assert_allclose(convolve(x, kernel), np.asarray(x) @ np.asarray(centre), atol=1e-5)


@pytest.mark.parametrize(("size", "groups"), [(3, 1), (4, 2), (1, 8)])
def test_identity_convolution(size, groups, key):
    x = jax.random.normal(key, (2, 5, 5, 8))
    kernel = jinit.identity(groups=groups)(key, (size, size, 8 // groups, 8))
    np.testing.assert_array_equal(convolve(x, kernel, groups), x)


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.gelu, jax.nn.silu])
@pytest.mark.parametrize(("window", "width"), [((), 16), ((), 17), ((3, 3), 16)])
def test_a_mirrored_network_of_100_layers_is_an_isometry(activation, window, width, key):
    apply = convolve if window else lambda x, w: jnp.matmul(x, w, precision="highest")
    x = jax.random.normal(key, (2, 4, 4, 8))
    first, *middle, last = jax.random.split(key, 100)
    h = activation(apply(x, jinit.mirrored(inputs=False)(first, (*window, 8, width))))
    for layer_key in middle:
        h = activation(apply(h, jinit.mirrored()(layer_key, (*window, width, width))))
    y = apply(h, jinit.mirrored(outputs=False)(last, (*window, width, 8)))
    x, y = np.reshape(x, (-1, 8)), np.reshape(y, (-1, 8))
    np.testing.assert_allclose(np.inner(y, y), np.inner(x, x), atol=5e-4)


def test_sparse_counts_and_places(key):
    weights = np.asarray(jinit.sparse(5, batch_axis=0)(key, (2, 3, 10, 900)))
    assert ((weights != 0).sum(axis=(1, 2)) == 5).all()
    assert stats.chisquare((weights != 0).sum(axis=(0, 3)).ravel()).pvalue > 1e-4
    assert_variance(weights[weights != 0], 1 / 5)
    with pytest.raises(ValueError, match="4 inputs"):
        jinit.sparse(5)(key, (4, 4))


def test_masked_counts_real_connections(key):
    counts = np.repeat([0, 4, 100], 1000)
    mask = np.arange(100)[:, None] < counts
    weights = np.asarray(jinit.masked(jinit.he_normal(), mask)(key, mask.shape))
    np.testing.assert_array_equal(weights != 0, mask)
    assert_variance(weights[:4, 1000:2000], 2 / 4)
    assert_variance(weights[:, 2000:], 2 / 100)
    traced = jax.jit(lambda mask: jinit.masked(jinit.he_normal(), mask)(key, mask.shape))(mask)
    np.testing.assert_allclose(traced, weights, atol=1e-5)
    assert_variance(np.asarray(jinit.masked(jinit.normal(0.1), mask)(key, mask.shape))[mask], 0.01)


@pytest.mark.parametrize("features", [6, 7])
def test_sinusoidal_keeps_its_phase_at_late_positions(features, key):
    table = np.asarray(jinit.sinusoidal()(key, (1, 100_001, features)))[0]
    angles = np.arange(100_001)[:, None] / 10_000 ** (np.arange(0, features, 2) / features)
    np.testing.assert_allclose(table[:, ::2], np.sin(angles), atol=1e-6)
    np.testing.assert_allclose(table[:, 1::2], np.cos(angles)[:, :3], atol=1e-6)
    halves = jinit.sinusoidal(interleaved=False)(key, (50, features))
    np.testing.assert_allclose(halves, np.hstack([table[:50, ::2], table[:50, 1::2]]), atol=1e-6)
