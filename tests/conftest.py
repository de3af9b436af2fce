import jax
import pytest

from benchmarks.datasets import Dataset, load

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture(scope="session")
def digits():
    return Dataset(*((x.reshape(len(x), -1), y) for x, y in load("digits")))


@pytest.fixture
def nnx():
    """flax.nnx, which cannot be imported with every pair of jax and flax."""
    try:
        from flax import nnx
    except (ImportError, AttributeError, TypeError) as error:
        pytest.skip(f"flax.nnx does not import with this jax: {error}")
    return nnx
