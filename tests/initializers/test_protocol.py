"""What holds for every initializer. To cover a new one, add a row to CATALOGUE."""

import dataclasses
import inspect
import pickle

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jinit
from jinit.testing import assert_initialized

SHAPE = (64, 48)
MASK = np.tri(*SHAPE, dtype=bool)

# Each row makes an initializer whose weights are proportional to its argument.
CATALOGUE = {
    "constant": lambda s: jinit.constant(s),
    "uniform": lambda s: jinit.uniform(s),
    "uniform/two-sided": lambda s: jinit.uniform(minval=-s, maxval=2 * s),
    "normal": lambda s: jinit.normal(s),
    "truncated_normal": lambda s: jinit.truncated_normal(s),
    "truncated_normal/bounds": lambda s: jinit.truncated_normal(s, lower=-0.5, upper=3.0),
    "variance_scaling": lambda s: jinit.variance_scaling(3.0, "fan_geo_avg", "normal", gain=s),
    "xavier_uniform": lambda s: jinit.xavier_uniform(gain=s),
    "xavier_normal": lambda s: jinit.xavier_normal(gain=s),
    "he_uniform": lambda s: jinit.he_uniform(gain=s, mode="fan_out"),
    "he_normal": lambda s: jinit.he_normal(gain=s, activation="tanh"),
    "lecun_uniform": lambda s: jinit.lecun_uniform(gain=s),
    "lecun_normal": lambda s: jinit.lecun_normal(gain=s, truncated=False),
    "classic_uniform": lambda s: jinit.classic_uniform(gain=s),
    "orthogonal": lambda s: jinit.orthogonal(s),
    "delta_orthogonal": lambda s: jinit.delta_orthogonal(s),
    "identity": lambda s: jinit.identity(s),
    "mirrored": lambda s: jinit.mirrored(s),
    "sparse": lambda s: jinit.sparse(8, s),
    "masked": lambda s: jinit.masked(jinit.he_normal(gain=s), MASK),
    "sinusoidal": lambda s: jinit.sinusoidal(s),
}


@pytest.fixture(params=CATALOGUE.values(), ids=CATALOGUE)
def make(request):
    return request.param


@pytest.fixture
def init(make):
    return make(1.0)


def close(a, b):
    np.testing.assert_allclose(a, b, rtol=0, atol=4e-6 * np.abs(b).max())


def test_the_catalogue_is_complete():
    factories = {
        f.__name__
        for f in vars(jinit).values()
        if inspect.isfunction(f) and f.__module__.startswith("jinit.initializers")
        if hasattr(f, "__wrapped__")
    }
    assert factories == {name.split("/")[0] for name in CATALOGUE}


def test_is_a_frozen_value(make, init, key):
    copy = pickle.loads(pickle.dumps(init))
    assert init == make(1.0) == copy != make(2.0)
    assert hash(init) == hash(copy)
    np.testing.assert_array_equal(copy(key, SHAPE), init(key, SHAPE))
    with pytest.raises(dataclasses.FrozenInstanceError):
        init.dtype = jnp.float16


def test_prints_as_its_call(init):
    assert eval(repr(init).replace("<bool[64, 48]>", "MASK"), {**vars(jinit), "MASK": MASK}) == init


def test_has_its_stated_moments(init, key):
    weights = init(key, SHAPE)
    assert (weights.shape, weights.dtype) == (SHAPE, jnp.float32)
    assert_initialized(weights, init)


def test_jit_and_vmap_over_keys_and_scales(make, init, key):
    keys, scales = jax.random.split(key), jnp.array([1.0, 3.0])
    batch = jax.jit(jax.vmap(lambda key, scale: make(scale)(key, SHAPE)))(keys, scales)
    close(batch[0], init(keys[0], SHAPE))
    close(batch[1], 3 * init(keys[1], SHAPE))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn])
def test_narrow_dtypes_round_the_float32_draw(init, key, dtype):
    weights = init(key, SHAPE, dtype)
    assert weights.dtype == dtype
    np.testing.assert_array_equal(weights, np.asarray(init(key, SHAPE)).astype(dtype))


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_wide_dtypes(init, key, dtype):
    with jax.enable_x64(dtype == "float64"):
        weights = init(key, SHAPE, dtype)
    assert weights.dtype == dtype
    assert_initialized(weights, init)


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_values_do_not_depend_on_the_mesh(init, key, axes):
    mesh = jax.make_mesh((4, 2), ("x", "y"), axis_types=(axes, axes), devices=jax.devices("cpu"))
    sharding = NamedSharding(mesh, PartitionSpec("x", "y"))
    weights = init(key, SHAPE, out_sharding=sharding)
    assert weights.sharding.is_equivalent_to(sharding, 2)
    close(weights, init(key, SHAPE))


def test_in_linen(init, key):
    layer = nn.Dense(SHAPE[1], kernel_init=nn.with_partitioning(init, ("x", None)))
    kernel = layer.init(key, jnp.ones((1, SHAPE[0])))["params"]["kernel"]
    assert kernel.names == ("x", None)
    assert_initialized(kernel.value, init)


def test_in_nnx(init, nnx):
    assert_initialized(nnx.Linear(*SHAPE, kernel_init=init, rngs=nnx.Rngs(0)).kernel[...], init)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_lowers_for_accelerators(init, key, platform):
    exported = jax.export.export(jax.jit(lambda k: init(k, SHAPE)), platforms=[platform])(key)
    assert (exported.platforms, exported.out_avals[0].shape) == ((platform,), SHAPE)


def test_empty_shape(init, key):
    assert init(key, (0, 4)).shape == (0, 4)


def test_bad_scales_fail_when_made(make, init):
    with pytest.raises(ValueError, match="NaN"):
        make(float("nan"))
    if init != jinit.constant(1.0):
        with pytest.raises(ValueError, match=r"negative|below"):
            make(-1.0)


def test_integer_dtypes_are_refused(make, key):
    with pytest.raises(ValueError, match="int32"):
        make(0.5)(key, SHAPE, jnp.int32)


def test_scales_that_the_dtype_cannot_hold_are_refused(make, key):
    if not repr(make(1.0)).startswith("masked"):
        with pytest.raises(ValueError, match="wider dtype"):
            make(1e-6)(key, SHAPE, jnp.float8_e4m3fn)


@pytest.mark.parametrize("name", [name for name in CATALOGUE if "/" not in name])
def test_a_forgotten_call_shows_the_spelling(name, key):
    with pytest.raises(TypeError, match=rf"kernel_init=jinit.{name}\(\)"):
        nn.Dense(2, kernel_init=getattr(jinit, name)).init(key, jnp.ones((1, 2)))
