"""Run the speed cases and tabulate them."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from rich.progress import track

from benchmarks.output import Output
from benchmarks.speed import initializers, sweeps, whole_models
from benchmarks.speed.timing import HAS_TORCH, Case, Timing


def speed(only: str = "", quick: bool = False, out: Path = Path("results")) -> None:
    """Time every feature beside its peers. Install the `peers` extra to include PyTorch.

    Args:
        only: A regular expression that picks cases by name.
        quick: Two tiny cases, to see that it runs.
        out: Each run makes a new folder in here.
    """
    # Or JAX would take most of a GPU's memory, and leave none for PyTorch and the fresh processes.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    output = Output(out, "speed")
    torch = f"torch {importlib.metadata.version('torch')}" if HAS_TORCH else "no torch"
    machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores"
    output.say(f"{machine}, jax {jax.__version__}, {torch}. × is the peer's time over jinit's.")
    for module in (initializers, whole_models, sweeps):
        if cases := [case for case in module.cases(quick) if re.search(only, case.name)]:
            shown = track(
                cases, transient=True, auto_refresh=False
            )  # No thread disturbs the clock.
            output.table([row for case in shown for row in _rows(case)])


def _rows(case: Case) -> Iterator[dict[str, str]]:
    timings = case.run()
    ours = {name: x for name, x in timings.items() if name.startswith("jinit")}
    peers = {name: x for name, x in timings.items() if name not in ours}
    for name, timing in ours.items():
        yield {
            "case": case.name + name.removeprefix("jinit"),
            "first call, ms": _compare(timing, peers, "first"),
            "warm, ms": _compare(timing, peers, "warm"),
            "added peak, MB": "; ".join(
                f"{label}{x.peak_bytes / 1e6:.0f}"
                for label, x in {"": timing, **{f"{k} ": x for k, x in peers.items()}}.items()
                if x.peak_bytes is not None
            ),
        }


def _compare(ours: Timing, peers: dict[str, Timing], field: str) -> str:
    if (seconds := getattr(ours, field)) is None:
        return ""
    ratios = (f"{name} {_digits(getattr(x, field) / seconds, 2)}×" for name, x in peers.items())
    return "; ".join([_digits(1000 * seconds, 3), *ratios])


def _digits(number: float, count: int) -> str:
    return np.format_float_positional(number, count, fractional=False, trim="-")
