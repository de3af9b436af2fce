"""Save each part of a sweep as it goes, so that a killed sweep resumes.

The folder holds `sweep.json`, which says what is computed, and one orbax checkpoint for each part.
Progress is read back run by run, so a sweep may resume on another number of devices.
"""

import hashlib
import json
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_VERSION = 1
_DESCRIPTION = "sweep.json"


class Progress(NamedTuple):
    step: int
    history: np.ndarray
    state: list[np.ndarray]
    """Empty once the run is over."""


class Checkpoints:
    def __init__(self, folder: str | os.PathLike[str], description: Mapping[str, Any]) -> None:
        """Open the folder, and refuse it if it belongs to anything but this sweep."""
        from etils import epath  # Like pathlib, but also for the buckets that TPU pods share.

        self._folder = epath.Path(folder if "://" in str(folder) else os.path.abspath(folder))
        self._lock = threading.Lock()
        self._folder.mkdir(parents=True, exist_ok=True)
        record = self._folder / _DESCRIPTION
        wanted = json.loads(json.dumps({"version": _VERSION, **description}))
        if record.exists():
            try:
                found = json.loads(record.read_bytes())
            except ValueError as error:
                raise ValueError(f"{record} is damaged ({error}). Use a new folder.") from None
            if changed := [name for name in wanted if not _same(wanted[name], found.get(name))]:
                raise ValueError(
                    f"{folder} holds another sweep, which differs in: {', '.join(changed)}. "
                    "Repeat that sweep's settings to resume it, or use a new folder."
                )
        elif any(not path.name.startswith((_DESCRIPTION, ".")) for path in self._folder.iterdir()):
            raise ValueError(f"{folder} holds other files. Use an empty folder for checkpoints.")
        else:
            draft = self._folder / f"{_DESCRIPTION}.{jax.process_index()}"
            draft.write_text(json.dumps(wanted, indent=1))
            draft.replace(record)

    def load(self) -> dict[int, Progress]:
        """The furthest saved progress of each run."""
        import orbax.checkpoint as ocp

        found: dict[int, Progress] = {}
        for folder in sorted(self._folder.glob("part-*")):
            with self._manager(folder) as manager:
                if (step := manager.latest_step()) is None:
                    continue
                saved = manager.restore(step, args=ocp.args.PyTreeRestore())
            for row, number in enumerate(saved["runs"].tolist()):
                if number not in found or found[number].step < step:
                    state = [leaf[row] for leaf in saved["state"]]
                    found[number] = Progress(step, saved["history"][row], state)
        return found

    def save(
        self, runs: Sequence[int], step: int, history: np.ndarray, state: Sequence[np.ndarray]
    ) -> None:
        import orbax.checkpoint as ocp

        name = hashlib.sha256(repr(list(runs)).encode()).hexdigest()[:12]
        tree = {"runs": np.array(runs), "history": history, "state": list(state)}
        with self._lock, self._manager(self._folder / f"part-{name}") as manager:
            manager.save(step, args=ocp.args.PyTreeSave(tree), force=True)

    def _manager(self, folder: Any) -> Any:
        import orbax.checkpoint as ocp  # It takes a second to import.

        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        return ocp.CheckpointManager(folder, options=options)


def _same(wanted: Any, found: Any) -> bool:
    if isinstance(wanted, dict) and isinstance(found, dict) and list(wanted) == list(found):
        # Sums of weights, which other hardware rounds differently.
        return all(np.allclose(wanted[k], found[k], 0, 1e-6 * wanted[k][0]) for k in wanted)
    return bool(wanted == found)
