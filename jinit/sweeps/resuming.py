"""Make sure that a checkpoint folder holds this very sweep, before any of its numbers are used.

Usually the two descriptions decide. They cannot if the folder has version 1, if other versions of
the libraries wrote it, or if the sweep calls back into Python. Then some runs are trained again.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jinit.sweeps.checkpoints import Progress
from jinit.sweeps.description import FILE_NAME, TRAINING_METRICS, Description, Grid
from jinit.sweeps.folders import Folder
from jinit.sweeps.runner import Run, Runner

_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-5
_FLIPPED_EXAMPLES = 2  # Rounding can tip a near tie between two classes.


def check_is_for_checkpoints(folder: Folder) -> None:
    """Refuse a folder that holds anything but a sweep."""
    names = folder.names()
    if FILE_NAME not in names and any(not name.startswith((FILE_NAME, ".")) for name in names):
        raise ValueError(f"{folder} holds other files. Use an empty folder for checkpoints.")


def reconcile(wanted: Description, stored: Description, folder: Folder) -> Description:
    """`wanted`, with its starts in the folder's order, by which the runs are numbered."""
    differences = wanted.differences(stored)
    if differences:
        raise ValueError(
            f"{folder} holds another sweep, which differs in: {', '.join(differences)}. "
            "Repeat that sweep's settings to resume it, or use a new folder."
        )
    grid = dataclasses.replace(wanted.grid, inits=stored.grid.inits)
    return dataclasses.replace(wanted, grid=grid)


def confirm(runner: Runner, saved: Mapping[int, Progress], grid: Grid, folder: Folder) -> None:
    """Train some of one optimizer's saved runs again, and refuse the folder if they differ."""
    for stop, runs in _trials(runner.runs, saved, grid).items():
        for run, again in runner.train_afresh(runs, stop):
            difference = _difference(again, saved[run.number], grid, runner.test_examples)
            if difference is not None:
                raise ValueError(
                    f"{folder} holds another sweep, which differs in: {difference}. That showed "
                    f"when {run.start!r} was trained again for {stop} steps with seed {run.seed}. "
                    "Repeat that sweep's settings on its kind of hardware, or use a new folder. "
                    "SweepResult.load still reads this one."
                )


def _trials(runs: Sequence[Run], saved: Mapping[int, Progress], grid: Grid) -> dict[int, list[Run]]:
    """The runs to train again, by the step at which to stop.

    One run of each start and rate goes to its first evaluation. The run with the most evidence goes
    as far as it was saved, because a change may act late.
    """

    def evidence(run: Run) -> tuple[int, int, float]:
        progress = saved[run.number]
        return np.isfinite(progress.history).sum(), progress.step, grid.learning_rates[run.rate]

    ranked = sorted((run for run in runs if run.number in saved), key=evidence)
    best_of_cell = {(run.start, run.rate): run for run in ranked}
    first_evaluation = next(step for step in grid.steps if step > 0)
    trials: dict[int, list[Run]] = {}
    for run in best_of_cell.values():
        stop = saved[run.number].step
        if run is not ranked[-1]:
            stop = min(stop, first_evaluation)
        trials.setdefault(stop, []).append(run)
    return dict(sorted(trials.items()))


def _difference(again: Progress, stored: Progress, grid: Grid, examples: int) -> str | None:
    """What disagrees between a run that was trained again and its record, if anything."""
    reached = np.array(grid.steps) <= min(again.step, stored.step)
    histories = [grid.marked(progress.history)[reached] for progress in (again, stored)]
    for column, metric in enumerate(grid.metrics):
        a, b = (history[:, column] for history in histories)
        slack = _FLIPPED_EXAMPLES / examples if metric == "test_accuracy" else 0
        if not _are_close(a, b, slack):
            if metric in TRAINING_METRICS:
                return "how it trains"
            return f"{metric} (which version 1 measured one example at a time)"
    if again.step == stored.step and not _states_match(again.state, stored.state):
        return "how it trains"
    return None


def _states_match(again: list[np.ndarray], stored: list[np.ndarray]) -> bool:
    types_again = [(leaf.shape, leaf.dtype) for leaf in again]
    types_stored = [(leaf.shape, leaf.dtype) for leaf in stored]
    if types_again != types_stored:
        return False
    return all(_are_close(a, b) for a, b in zip(again, stored, strict=True))


def _are_close(a: np.ndarray, b: np.ndarray, slack: float = 0) -> bool:
    a, b = a.astype(complex), b.astype(complex)
    both_diverged = ~np.isfinite(a) & ~np.isfinite(b)
    tolerance = _RELATIVE_TOLERANCE * np.abs(b) + _ABSOLUTE_TOLERANCE + slack
    with np.errstate(invalid="ignore"):
        return bool(np.all(both_diverged | (np.isfinite(b) & (np.abs(a - b) <= tolerance))))
