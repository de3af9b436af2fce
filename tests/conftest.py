import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def nnx():
    """flax.nnx, which cannot be imported with every pair of jax and flax."""
    try:
        from flax import nnx
    except (ImportError, AttributeError, TypeError) as error:
        pytest.skip(f"flax.nnx does not import with this jax: {error}")
    return nnx
