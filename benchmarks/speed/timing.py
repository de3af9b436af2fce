"""Time one job as each contender does it."""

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
        present = {k: v for k, v in self.contenders.items() if HAS_TORCH or k[:5] != "torch"}
        if not self.fresh:
            return {k: _time(v, self.repeat)._replace(peak_bytes=None) for k, v in present.items()}
        context = multiprocessing.get_context("forkserver")
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            return {k: pool.submit(_time, v, self.repeat).result() for k, v in present.items()}


def _time(setup: Setup, repeat: bool) -> Timing:
    """The first call with empty caches, and the median of 7 to 200 more."""
    jax.clear_caches()
    job, times = setup(), list[float]()

    def clock() -> float:
        start = time.perf_counter()
        jax.block_until_ready(job())
        return time.perf_counter() - start

    before = _peak_bytes()
    first, peak = clock(), _peak_bytes() - before
    # A slow job gets fewer than 7: as many as it can start within 2 s.
    while repeat and sum(times) < (2 if len(times) < 7 else 0.2) and len(times) < 200:
        times.append(clock())
    return Timing(first, statistics.median(times) if times else None, peak)


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
