"""Save each part of a sweep as it goes, so that a killed sweep resumes.

A part's latest step is in `part-<hash of its runs>/<step>`: an orbax checkpoint, and the checksums
of its files. Progress is read back run by run, so a sweep may resume on another number of devices.

Orbax works in a temporary folder, because it reads `[` and `*` in a path as patterns.
"""

import hashlib
import json
import logging
import shutil
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jinit.common.types import PyTree
from jinit.sweeps.folders import Folder

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

_LOG = logging.getLogger("jinit")
_ITEM = "default"
_CHECKSUMS = "checksums.json"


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
        with self._lock, tempfile.TemporaryDirectory() as scratch:
            _write(Path(scratch, "step"), tree)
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
        return sorted(map(int, filter(str.isdecimal, self._folder.names(part))), reverse=True)

    def _load_step(self, part: str, step: int) -> dict[int, Progress]:
        with tempfile.TemporaryDirectory() as scratch:
            self._folder.download(f"{part}/{step}", Path(scratch, "step"))
            tree = _read(Path(scratch, "step"))
        found = {}
        for row, number in enumerate(tree["runs"].tolist()):
            state = [leaf[row] for leaf in tree["state"]]
            found[number] = Progress(step=step, history=tree["history"][row], state=state)
        return found


class _Damaged(Exception):
    pass


def _write(step: Path, tree: Mapping[str, PyTree]) -> None:
    _checkpointer().save(step / _ITEM, tree)
    # Orbax's note of its success holds no data, only the temporary path.
    files = [
        file for file in step.rglob("*") if file.is_file() and file.name != "commit_success.txt"
    ]
    checksums = {file.relative_to(step).as_posix(): _checksum(file) for file in files}
    (step / _CHECKSUMS).write_text(json.dumps(checksums, indent=1))


def _read(step: Path) -> Mapping[str, PyTree]:
    checkpointer, item = _checkpointer(), step / _ITEM
    # Version 1 left its arrays one level down if the folder's name held a pattern.
    unmerged = item / "ocdbt.process_0"
    if unmerged.is_dir() and not (item / "manifest.ocdbt").exists():
        shutil.copytree(unmerged, item, dirs_exist_ok=True)
    try:
        if (step / _CHECKSUMS).exists():  # Version 1 has none.
            for name, checksum in json.loads((step / _CHECKSUMS).read_bytes()).items():
                if _checksum(step / name) != checksum:
                    raise ValueError(f"{name} has changed.")
        return checkpointer.restore(item)
    except MemoryError:
        raise
    except Exception as error:  # Each file of a checkpoint has errors of its own.
        raise _Damaged from error


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checkpointer() -> "ocp.Checkpointer":
    """One that waits for no other process."""
    import orbax.checkpoint as ocp  # It takes a second to import.

    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
