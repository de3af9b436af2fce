import importlib

import jax
import pytest

from benchmarks.datasets import Dataset, load
from benchmarks.models import nnx_imports

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture(scope="session")
def digits():
    return Dataset(*((x.reshape(len(x), -1), y) for x, y in load("digits")))


@pytest.fixture(scope="session")
def has_nnx():
    return nnx_imports()


@pytest.fixture
def nnx(has_nnx):
    if not has_nnx:
        pytest.skip("flax.nnx does not import with this jax.")
    return importlib.import_module("flax.nnx")
