"""The sampler against jax.random and SciPy."""

import jax
import numpy as np
import pytest
from jax import numpy as jnp
from jax.extend.random import threefry_2x32
from jax.nn import initializers as reference
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy import special, stats

import jinit
from jinit.initializers import distributions, sampling, threefry

CALLS = [
    *((f"{author}_{law}", ()) for author in ("xavier", "glorot", "he", "kaiming", "lecun")
      for law in ("uniform", "normal")),
    ("uniform", ()),
    ("normal", (0.3,)),
    ("truncated_normal", ()),
    ("truncated_normal", (0.5, jnp.float32, -1.0, 3.0)),
    ("truncated_normal", (1.0, None, -6.0, 6.0)),
    ("variance_scaling", (0.7, "fan_geo_avg", "normal", 0, 1)),
    ("variance_scaling", (0.7, "fan_out", "uniform", (0,), (2,), (1,))),
]  # fmt: skip


def assert_same(ours, theirs, tolerance=1e-4):
    theirs = np.asarray(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * theirs.std())


@pytest.mark.parametrize("shape", [(3, 5, 7), (3, 301, 401)], ids=["fused", "blockwise"])
@pytest.mark.parametrize(("name", "args"), CALLS)
def test_same_weights_as_jax(name, args, shape, key):
    assert_same(
        getattr(jinit, name)(*args)(key, shape), getattr(reference, name)(*args)(key, shape)
    )


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg", "philox4x32"])
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_every_kind_of_key(impl, make_key):
    with jax.default_prng_impl(impl if make_key is jax.random.PRNGKey else "threefry2x32"):
        key = make_key(7, impl=impl)
        assert_same(jinit.he_normal()(key, (256, 129)), reference.he_normal()(key, (256, 129)))


def test_the_older_threefry_layout(key):
    if "jax_threefry_partitionable" not in jax.config.values:
        pytest.skip("This jax has only one layout.")
    jinit.normal()(key, (256, 128))
    with jax.threefry_partitionable(False):
        assert_same(jinit.normal()(key, (256, 128)), reference.normal()(key, (256, 128)))


@pytest.mark.parametrize("name", ["he_uniform", "normal"])
@pytest.mark.parametrize("dtype", ["float64", "complex64", "complex128"])
def test_wide_dtypes_match_jax_too(name, dtype, key):
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        ours, theirs = (getattr(x, name)()(key, (256, 128), dtype) for x in (jinit, reference))
    assert_same(ours, theirs, 1e-4 if dtype == "complex64" else 1e-9)


def test_truncated_normal_in_float64_and_complex(key):
    with jax.enable_x64():
        assert_same(*(x.he_normal()(key, (256, 128)) for x in (jinit, reference)), 1e-9)
    # JAX's complex draw has 1.9% too much variance, which this many weights can tell.
    jinit.testing.assert_variance(jinit.he_normal()(key, (1000, 1000), "complex64"), 2 / 1000)


def test_the_fits_hold_for_every_float32_draw():
    unit = np.arange(2**23, dtype=np.float32) / 2**23
    u = (2 * unit + np.nextafter(np.float32(-1), np.float32(0))).astype(float)
    normal = jax.jit(distributions.Normal(1.0, 0.0).standard)(unit)
    assert_same(normal, 2**0.5 * special.erfinv(u), 4e-5)
    truncated = jax.jit(distributions.TwoSigmaNormal(1.0, 0.0).standard)(unit)
    assert_same(truncated, 2**0.5 * special.erfinv(special.erf(2**0.5) * (2.0 * unit - 1)), 4e-6)


@pytest.mark.parametrize("bounds", [(-2, 2), (0, np.inf), (-0.01, 0.01), (5, 6), (-np.inf, -8)])
def test_truncation_against_scipy(bounds, key):
    init, law = jinit.truncated_normal(1.0, None, *bounds), stats.truncnorm(*bounds)
    weights = np.asarray(init(key, (20_000,)))
    assert stats.kstest(weights, law.cdf).pvalue > 1e-4
    assert bounds[0] < weights.min() < weights.max() < bounds[1]
    assert init.variance((1,)) == pytest.approx(law.var(), rel=1e-6)


@pytest.mark.parametrize("init", [jinit.he_normal(), jinit.normal(), jinit.he_uniform()], ids=repr)
def test_eager_jitted_and_sharded_calls_give_the_same_bits(init, key):
    shape = (520, 520)
    eager = init(key, shape)
    mesh = jax.make_mesh((8,), ("x",), axis_types=(AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        sharded = init(key, shape, out_sharding=PartitionSpec(None, "x"))
    np.testing.assert_array_equal(eager, sharded)
    assert_same(jax.jit(lambda: init(key, shape))(), eager, 1e-6)


def test_a_constant_key_under_jit_is_not_baked_in(key):
    jaxpr = jax.make_jaxpr(lambda: jinit.normal()(key, (512, 512)))()
    assert all(np.size(constant) < 10 for constant in jaxpr.consts)


def test_eager_weights_follow_the_key_and_can_be_donated(key):
    device = jax.devices("cpu")[3]
    weights = jinit.normal()(jax.device_put(key, device), (512, 512))
    assert weights.devices() == {device}
    expected = 2 * np.array(weights)
    np.testing.assert_array_equal(jax.jit(lambda w: 2 * w, donate_argnums=0)(weights), expected)


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_each_device_holds_only_its_shard(axes, dtype, key):
    mesh = jax.make_mesh((8,), ("x",), axis_types=(axes,), devices=jax.devices("cpu"))
    sharding = NamedSharding(mesh, PartitionSpec(None, "x"))
    draw = jax.jit(lambda key: jinit.he_normal()(key, (1024, 1024), dtype, sharding))
    with jax.set_mesh(mesh):
        memory = draw.lower(key).compile().memory_analysis()
    shard = 1024 * 128 * jnp.dtype(dtype).itemsize
    assert memory.output_size_in_bytes + memory.temp_size_in_bytes <= 1.1 * shard


@pytest.mark.parametrize("shape", [(2**16 + 1, 2**16 + 3), (2**32 + 2**20,)])
def test_beyond_four_billion_elements(shape, key):
    def last(key):
        return threefry.random_bits(key, shape, np.uint32)[(-1,) * (len(shape) - 1)][-3:]

    high, low = np.divmod(np.prod(shape) - np.array([3, 2, 1]), 2**32)
    words = threefry_2x32(jax.random.key_data(key), np.uint32([*high, *low])).reshape(2, 3)
    np.testing.assert_array_equal(jax.jit(jax.vmap(last))(key[None])[0], words[0] ^ words[1])
    start = np.uint32([1, low[0]])
    block = sampling._block(distributions.Uniform(0.5, 0.5), key, start, np.dtype("float32"))
    np.testing.assert_array_equal(block[:3], (np.asarray(words[0] ^ words[1]) >> 9) / 2**23)


def test_bfloat16_is_unbiased_and_survives_depth(key):
    weights = np.asarray(jinit.lecun_normal()(key, (512, 512), jnp.bfloat16), float)
    assert len(np.unique(weights)) > 2000
    assert abs(weights.mean()) < 5 * weights.std() / 512
    x = np.random.default_rng(0).normal(size=(16, 1024))
    for layer_key in jax.random.split(key, 10):
        y = x @ np.asarray(jinit.he_normal()(layer_key, (1024, 1024), jnp.bfloat16), float)
        x = np.maximum(y, 0)
    # Each relu layer of width n adds a variance of 5 / n to the log of the mean square.
    assert abs(np.log(np.mean(y**2) / 2)) < 4 * np.sqrt(10 * 5 / 1024)


def test_float8_saturates_instead_of_overflowing(key):
    weights = np.asarray(jinit.normal(200.0)(key, (1000,), jnp.float8_e4m3fn), float)
    assert np.abs(weights).max() == 448


def test_scales_are_differentiable(key):
    gradient = jax.grad(lambda s: jinit.normal(s)(key, (256, 256)).sum())(2.0)
    assert float(gradient) == pytest.approx(
        float(jax.random.normal(key, (256, 256)).sum()), rel=1e-3
    )


def test_distributions_cannot_share_a_compiled_program():
    kinds = distributions.Uniform, distributions.Normal, distributions.TwoSigmaNormal
    a, b, c = (jax.tree.structure(kind(1.0, 0.0)) for kind in kinds)
    assert a != b != c != a
