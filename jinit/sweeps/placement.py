"""Decide how runs share the hardware, and turn a function of one run into one of many."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
import psutil
from jax import NamedSharding, P
from jax.experimental import multihost_utils

from jinit.common.arrays import is_typed_key
from jinit.common.types import Function, Leaf, PyTree
from jinit.graph.convolutions import slow_in_loops
from jinit.graph.program import Program, Value

Device: TypeAlias = Any
"""One of `jax.devices()`. Its class is private."""
Strategy: TypeAlias = Literal["auto", "vmap", "scan", "loop"]


@dataclasses.dataclass(frozen=True)
class Placement:
    """A part of the grid is `width` runs on each device. `threads` parts run at a time."""

    devices: Sequence[Device]
    width: int
    threads: int
    compiled_loop: bool

    @property
    def part_size(self) -> int:
        return len(self.devices) * self.width

    def spread(self, function: Function, per_run: int) -> Function:
        """Map over the leading axis of the first `per_run` arguments, and share the others."""

        def local(own: PyTree, shared: PyTree) -> PyTree:
            if self.width > 1:
                return jax.vmap(lambda own: function(*own, *shared))(own)
            # Not a vmap of size one, which would still change the convolutions.
            result = function(*jax.tree.map(lambda leaf: leaf[0], own), *shared)
            return jax.tree.map(lambda leaf: leaf[None], result)

        if len(self.devices) > 1:
            local = jax.shard_map(
                local,
                mesh=self.sharding().mesh,
                in_specs=(P("runs"), P()),
                out_specs=P("runs"),
                check_vma=False,
            )
        return lambda *arguments: local(arguments[:per_run], arguments[per_run:])

    def sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(jax.sharding.Mesh(np.array(self.devices), ("runs",)), P(*axes))

    def put(self, tree: PyTree, *axes: str) -> PyTree:
        """Host arrays, which every process has in full, as arrays on the devices."""
        sharding = self.sharding(*axes)
        if sharding.is_fully_addressable:
            return jax.device_put(tree, sharding)

        def distribute(array: Leaf) -> jax.Array:
            array = np.asarray(array)
            return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

        return jax.tree.map(distribute, tree)

    def get(self, tree: PyTree) -> PyTree:
        """Arrays on the devices, as host arrays in every process."""
        if self.sharding().is_fully_addressable:
            return jax.tree.map(np.array, tree)
        return multihost_utils.process_allgather(tree, tiled=True)


def choose_placement(
    strategy: Strategy,
    step: Program,
    runs: int,
    devices: Sequence[Device],
    runs_at_once: int | None,
) -> Placement:
    """The fastest way that is known for this back end and this training step."""
    on_cpu = devices[0].platform == "cpu"
    if strategy == "auto":
        convolves = any(op.name == "conv_general_dilated" for op in step.ops)
        if on_cpu:  # Small runs use about one core each, so threads gain more than vmap does.
            strategy = "loop" if slow_in_loops(step) else "scan"
        else:
            strategy = "scan" if convolves else "vmap"
    if strategy == "vmap" and _has_keys_that_vmap_changes(step):
        strategy = "scan"
    if jax.process_count() == 1:
        devices = devices[: min(runs, runs_at_once or runs)]
    per_device = math.ceil(runs / len(devices))
    room = runs_at_once // len(devices) if runs_at_once else _runs_that_fit(step, devices)
    room = max(1, min(room, per_device))
    if strategy == "vmap":
        parts = math.ceil(per_device / room)
        return Placement(
            devices, width=math.ceil(per_device / parts), threads=1, compiled_loop=True
        )
    threads = min(room, os.cpu_count() or 1) if on_cpu and len(devices) == 1 else 1
    return Placement(devices, width=1, threads=threads, compiled_loop=strategy == "scan")


def _arrays_in(step: Program) -> list[Value]:
    """Its values, less the tokens that order side effects."""
    return [value for op in step.ops for value in op.outputs if value.dtype is not None]


def _runs_that_fit(step: Program, devices: Sequence[Device]) -> int:
    """On one device, if every value of a step were kept at once: a generous bound."""
    needed = sum(value.size * value.dtype.itemsize for value in _arrays_in(step))
    memory = psutil.virtual_memory().total // jax.local_device_count()
    if devices[0].platform != "cpu":
        statistics = jax.local_devices()[0].memory_stats()
        if statistics and "bytes_limit" in statistics:  # Not every back end says.
            memory = statistics["bytes_limit"]
    return int(0.75 * memory / needed)


def _has_keys_that_vmap_changes(step: Program) -> bool:
    """Under vmap, rbg draws the whole batch's numbers from its first key. Threefry does not."""
    dtypes = {value.dtype for value in _arrays_in(step) if is_typed_key(value)}
    return any(dtype != jax.random.key_dtype("threefry2x32") for dtype in dtypes)
