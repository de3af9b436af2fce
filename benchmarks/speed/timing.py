"""Time one job as each contender does it, on JAX's default back end."""

import importlib.util
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import jax

Setup: TypeAlias = Callable[[], Callable[[], Any]]
"""Prepares a job, off the clock, and returns it."""

HAS_TORCH = importlib.util.find_spec("torch") is not None


class Timing(NamedTuple):
    first: float
    warm: float | None
    peak_bytes: int | None = None


class Case(NamedTuple):
    name: str
    contenders: Mapping[str, Setup]
    """jinit comes first. Those whose name starts with "torch" need it installed."""
    fresh: bool = False
    """Whether each gets a new process, which also gives its peak memory."""
    repeat: bool = True

    def run(self) -> dict[str, Timing]:
        timings = {}
        for name, setup in self.contenders.items():
            in_torch = name.startswith("torch")
            if in_torch and not HAS_TORCH:
                continue
            meter = _meter(in_torch)
            if self.fresh:
                with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                    timings[name] = pool.submit(_time, setup, meter, self.repeat).result()
            else:
                timings[name] = _time(setup, meter, self.repeat)._replace(peak_bytes=None)
        return timings


class _OnCpu:
    """How to wait for a job, and how to read the most memory that was in use."""

    def prepare(self) -> None:
        jax.clear_caches()

    def wait(self, result: object) -> None:
        jax.block_until_ready(result)

    def peak_bytes(self) -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class _JaxOnAccelerator(_OnCpu):
    def peak_bytes(self) -> int:
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]


class _TorchOnGpu(_OnCpu):
    def prepare(self) -> None:
        import torch

        torch.set_float32_matmul_precision("high")  # TensorFloat-32, which is JAX's default.
        torch.zeros(1, device="cuda")  # Starts CUDA off the clock, as JAX's setups do.

    def wait(self, result: object) -> None:
        sys.modules["torch"].cuda.synchronize()

    def peak_bytes(self) -> int:
        return sys.modules["torch"].cuda.max_memory_allocated()


def torch_device() -> str:
    """Where PyTorch must run to be compared with JAX."""
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def _meter(in_torch: bool) -> _OnCpu:
    if in_torch:
        return _TorchOnGpu() if torch_device() == "cuda" else _OnCpu()
    return _OnCpu() if jax.default_backend() == "cpu" else _JaxOnAccelerator()


def _time(setup: Setup, meter: _OnCpu, repeat: bool) -> Timing:
    """The first call with empty caches, and the median of 7 to 200 more."""
    meter.prepare()
    job = setup()

    def clock() -> float:
        start = time.perf_counter()
        meter.wait(job())
        return time.perf_counter() - start

    before = meter.peak_bytes()
    first = clock()
    peak = meter.peak_bytes() - before
    times: list[float] = []
    # A slow job gets fewer than 7: as many as it can start within 2 s.
    while repeat and sum(times) < (2 if len(times) < 7 else 0.2) and len(times) < 200:
        times.append(clock())
    return Timing(first, statistics.median(times) if times else None, peak)
