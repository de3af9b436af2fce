"""Save each part of a sweep as it goes, so that a killed sweep resumes.

A part's latest step is an orbax checkpoint in `part-<hash of its runs>/<step>/default`. Progress is
read back run by run, so a sweep may resume on another number of devices.

Orbax works in a temporary folder, because it reads `[` and `*` in a path as patterns.
"""

import hashlib
import logging
import shutil
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jinit.network.identity import digest_of_arrays
from jinit.sweeps.folders import Folder

_LOG = logging.getLogger("jinit")
_ITEM = "default"


class Progress(NamedTuple):
    """How far one run has come."""

    step: int
    history: np.ndarray
    """`[evaluation, metric]`, with NaN for what is still to come."""
    state: list[np.ndarray]
    """Empty once the run is over."""


class Checkpoints:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lock = threading.Lock()

    def load(self) -> dict[int, Progress]:
        """The furthest intact progress of each run, by its number."""
        found: dict[int, Progress] = {}
        for part in self._folder.names():
            if part.startswith("part-"):
                for number, progress in self._load_part(part).items():
                    if number not in found or found[number].step < progress.step:
                        found[number] = progress
        return found

    def save(
        self, runs: Sequence[int], step: int, history: np.ndarray, state: Sequence[np.ndarray]
    ) -> None:
        """Replace a part's checkpoint. Each array has a row for each run."""
        if jax.process_index() != 0:  # Every process has all the arrays.
            return
        part = "part-" + hashlib.sha256(repr(list(runs)).encode()).hexdigest()[:12]
        tree = {"runs": np.array(runs), "history": history, "state": list(state)}
        tree["checksum"] = _checksum(tree)
        with self._lock, tempfile.TemporaryDirectory() as scratch:
            _checkpointer().save(Path(scratch, "step", _ITEM), tree)
            self._folder.upload(Path(scratch, "step"), f"{part}/{step}")
            for name in self._folder.names(part):
                if name != str(step):
                    self._folder.remove(f"{part}/{name}")

    def _load_part(self, part: str) -> dict[int, Progress]:
        steps = self._steps(part)
        for step in steps:
            try:
                return self._load_step(part, step)
            except (_Damaged, FileNotFoundError, shutil.Error):
                if self._steps(part) != steps:  # A sweep that is running has just replaced it.
                    return self._load_part(part)
                _LOG.warning(
                    "%s/%s/%s is damaged, so its steps count as not done.", self._folder, part, step
                )
        return {}

    def _steps(self, part: str) -> list[int]:
        """The saved steps, latest first."""
        return sorted((int(x) for x in self._folder.names(part) if x.isdecimal()), reverse=True)

    def _load_step(self, part: str, step: int) -> dict[int, Progress]:
        with tempfile.TemporaryDirectory() as scratch:
            self._folder.download(f"{part}/{step}/{_ITEM}", Path(scratch, _ITEM))
            tree = _restore(Path(scratch, _ITEM))
        found = {}
        for row, number in enumerate(tree["runs"].tolist()):
            state = [leaf[row] for leaf in tree["state"]]
            found[number] = Progress(step=step, history=tree["history"][row], state=state)
        return found


class _Damaged(Exception):
    pass


def _restore(copy: Path) -> Mapping[str, Any]:
    checkpointer = _checkpointer()
    # Version 1 left its arrays one level down if the folder's name held a pattern.
    unmerged = copy / "ocdbt.process_0"
    if unmerged.is_dir() and not (copy / "manifest.ocdbt").exists():
        shutil.copytree(unmerged, copy, dirs_exist_ok=True)
    try:
        tree = checkpointer.restore(copy)
        checksum = _checksum(tree)
    except MemoryError:
        raise
    except Exception as error:  # Each file of a checkpoint has errors of its own.
        raise _Damaged from error
    if not np.array_equal(tree.get("checksum", checksum), checksum):  # Version 1 has none.
        raise _Damaged
    return tree


def _checksum(tree: Mapping[str, Any]) -> np.ndarray:
    digest = digest_of_arrays([tree["runs"], tree["history"], *tree["state"]])
    return np.frombuffer(bytes.fromhex(digest), np.uint8)


def _checkpointer() -> Any:
    """One that waits for no other process."""
    import orbax.checkpoint as ocp  # It takes a second to import.

    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
