"""What a sweep found."""

import csv
import dataclasses
import io
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jinit.common.files import write_new
from jinit.common.tables import Section, Tabular, table
from jinit.common.types import Json
from jinit.sweeps.checkpoints import Checkpoints, Progress
from jinit.sweeps.description import FILE_NAME, Axes, Description, Grid, fixed_starts
from jinit.sweeps.folders import Folder, is_url, open_folder
from jinit.sweeps.intervals import format_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMAT = "jinit.sweep"
_VERSION = 1


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SweepResult(Axes, Tabular):
    """The curves of every run. Printing it gives means and 95% intervals over the seeds.

    >>> x, y = jnp.eye(4), jnp.arange(4)
    >>> result = jinit.sweep(nn.Dense(4), {"I": jinit.identity()}, (x, y), (x, y), batch_size=4)
    >>> result.steps_to(0.9).tolist()
    [[[1.0, 1.0, 1.0]]]
    """

    metrics: dict[str, np.ndarray]
    """`[init, (optimizer,) learning rate, seed, evaluation]`. Once a run has diverged, its
    accuracy is 0 and its other metrics are NaN. What a run has not reached yet is NaN."""
    target_accuracy: float = 0.9
    fixed_starts: tuple[str, ...] = ()
    """The starts whose weights are the same for every seed."""
    steps_done: np.ndarray | None = None
    """How far each run has come, if the sweep is not finished."""

    @classmethod
    def gather(
        cls, grid: Grid, runs: Mapping[int, Progress], fixed_starts: tuple[str, ...]
    ) -> "SweepResult":
        """The result of these runs of a grid, by their numbers. Some may be missing."""
        shape = grid.shape if grid.optimizers else (grid.shape[0], *grid.shape[2:])
        history = np.full((math.prod(shape), len(grid.steps), len(grid.metrics)), np.nan)
        steps_done = np.zeros(len(history), int)
        for number, progress in runs.items():
            history[number] = progress.history
            steps_done[number] = progress.step
        reached = _reached(steps_done, grid.steps)
        history = np.where(reached[..., None], grid.marked(history), np.nan)
        curves = history.reshape(*shape, *history.shape[1:])
        return cls(
            inits=grid.inits,
            optimizers=grid.optimizers,
            learning_rates=grid.learning_rates,
            seeds=grid.seeds,
            steps=grid.steps,
            steps_per_epoch=grid.steps_per_epoch,
            metrics={name: curves[..., column] for column, name in enumerate(grid.metrics)},
            target_accuracy=grid.target_accuracy,
            fixed_starts=fixed_starts,
            steps_done=None if reached.all() else steps_done.reshape(shape),
        )

    @property
    def reached(self) -> np.ndarray:
        """For each run and evaluation, whether the run has come that far."""
        if self.steps_done is None:
            return np.ones(self.metrics["test_loss"].shape, bool)
        return _reached(self.steps_done, self.steps)

    @property
    def diverged(self) -> np.ndarray:
        """For each run, whether its loss stopped being finite."""
        return (np.isnan(self.metrics["test_loss"]) & self.reached).any(-1)

    def steps_to(self, accuracy: float) -> np.ndarray:
        """For each run, the first evaluated step with this test accuracy, or infinity."""
        return np.where(self.metrics["test_accuracy"] >= accuracy, self.steps, np.inf).min(-1)

    def settings(self) -> Iterator[tuple[tuple[int, ...], dict[str, Json]]]:
        """The index and the labels of each cell of the grid. A cell holds all seeds."""
        axes = {"init": self.inits, "optimizer": self.optimizers, "rate": self.learning_rates}
        used = {name: labels for name, labels in axes.items() if labels is not None}
        for index in np.ndindex(*map(len, used.values())):
            yield index, {name: used[name][i] for name, i in zip(used, index, strict=True)}

    def sections(self) -> Iterator[Section]:
        reached, diverged = self.reached, self.diverged
        rows = [
            labels | self._summary(index, reached[index], diverged[index])
            for index, labels in self.settings()
        ]
        headers = list(dict.fromkeys(header for row in rows for header in row))
        yield table(headers, ([row.get(header) for header in headers] for row in rows))
        if self.steps_done is None:
            seeds = len(self.seeds)
            yield f"After {self.steps[-1]} steps. Means ± 95% intervals over {seeds} seeds."
        else:
            yield (
                f"Not finished: each run takes {self.steps[-1]} steps. Means ± 95% intervals over "
                "the seeds that have been evaluated, at the last step that they all reached."
            )
        for name in self.fixed_starts:
            yield f"The start {name!r} is the same for every seed: only batches and dropout vary."

    def plot(self, *metrics: str, log_steps: bool = False) -> "Figure":
        """The mean curves with their intervals; by default the training loss and the test score."""
        from jinit.sweeps.plots import plot_curves

        score = "test_accuracy" if "test_accuracy" in self.metrics else "test_loss"
        return plot_curves(self, metrics or ("train_loss", score), log_steps)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write JSON that `load` reads, or one row for each evaluation if the name ends in .csv."""
        is_csv = Path(path).suffix.lower() == ".csv"
        write_new(path, self._csv() if is_csv else self._json(), overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "SweepResult":
        """Read what `save` wrote as JSON, or a checkpoint folder, finished or not."""
        if is_url(path) or Path(path).expanduser().is_dir():
            return cls._from_folder(open_folder(path))
        try:
            record = json.loads(Path(path).expanduser().read_bytes())
            if record["format"] != _FORMAT:
                raise ValueError(f"its format is {record['format']!r}")
            version = record["version"]
            if version <= _VERSION:
                return cls._from_record(record)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{path} is not a whole JSON file from SweepResult.save: {error!r}."
            ) from None
        raise ValueError(f"{path} has version {version} of the format. Upgrade jinit to read it.")

    @classmethod
    def _from_folder(cls, folder: Folder) -> "SweepResult":
        description = Description.read(folder)
        if description is None:
            raise ValueError(f"{folder} has no {FILE_NAME}. Pass a sweep's checkpoint_dir.")
        runs = Checkpoints(folder).load()
        return cls.gather(description.grid, runs, fixed_starts(description.sketches))

    @classmethod
    def _from_record(cls, record: Mapping[str, Json]) -> "SweepResult":
        names = ("inits", "optimizers", "learning_rates", "seeds", "steps")
        axes: dict[str, Json] = {}
        for name in names:
            axes[name] = None if record[name] is None else tuple(record[name])
        shape = [len(axis) for axis in axes.values() if axis is not None]
        steps_done = record.get("steps_done")
        return cls(
            **axes,
            steps_per_epoch=record["steps_per_epoch"],
            metrics={
                name: np.array(curves, float).reshape(shape)
                for name, curves in record["metrics"].items()
            },
            target_accuracy=record["target_accuracy"],
            fixed_starts=tuple(record.get("fixed_starts", ())),
            steps_done=None if steps_done is None else np.array(steps_done).reshape(shape[:-1]),
        )

    def _summary(
        self, index: tuple[int, ...], reached: np.ndarray, diverged: np.ndarray
    ) -> dict[str, str]:
        """One cell's row of the table, from which evaluations its seeds reached."""
        begun = reached[:, 0]
        row = {}
        if self.steps_done is not None:
            row["seeds"] = f"{begun.sum()} of {begun.size}"
        if not begun.any():
            return row
        evaluation = reached[begun].all(axis=0).sum() - 1
        if self.steps_done is not None:
            row["step"] = str(self.steps[evaluation])

        last = {name: values[index][begun, evaluation] for name, values in self.metrics.items()}
        del last["train_loss_change"]
        if "test_accuracy" in last:
            row["test accuracy, %"] = format_interval(100 * last.pop("test_accuracy"), ".2f")
            steps = self.steps_to(self.target_accuracy)[index][begun]
            goal = f"{self.target_accuracy * 100:g}%"
            missing = "never" if reached.all() else "not yet"
            row[f"steps to {goal}"] = format_interval(steps, ".0f", missing)
            if self.steps_per_epoch is not None:
                epochs = steps / self.steps_per_epoch
                row[f"epochs to {goal}"] = format_interval(epochs, ".2f", missing)
        for name, values in last.items():
            row[name.replace("_", " ")] = format_interval(values, ".3g")
        row["diverged"] = f"{diverged.sum()} of {diverged.size}" if diverged.any() else ""
        return row

    def _json(self) -> str:
        metrics = {}
        for name, curves in self.metrics.items():  # JSON has no NaN, so it becomes null.
            metrics[name] = np.ma.masked_invalid(curves).tolist()
        steps_done = None if self.steps_done is None else self.steps_done.tolist()
        fields = vars(self) | {"metrics": metrics, "steps_done": steps_done}
        return json.dumps({"format": _FORMAT, "version": _VERSION, **fields}, allow_nan=False)

    def _csv(self) -> str:
        out = io.StringIO()
        writer = csv.writer(out)
        diverged, reached = self.diverged, self.reached
        _, labels = next(self.settings())
        writer.writerow([*labels, "seed", "step", "epoch", *self.metrics, "diverged"])
        for index, labels in self.settings():
            names = [_inert(label) for label in labels.values()]
            for run, evaluation in np.argwhere(reached[index]):
                step = self.steps[evaluation]
                epoch = "" if self.steps_per_epoch is None else step / self.steps_per_epoch
                values = [curves[index][run, evaluation] for curves in self.metrics.values()]
                cells = [float(value) if np.isfinite(value) else "" for value in values]
                writer.writerow(
                    [*names, self.seeds[run], step, epoch, *cells, diverged[index][run]]
                )
        return out.getvalue()


def _reached(steps_done: np.ndarray, evaluations: Sequence[int]) -> np.ndarray:
    # Nothing is saved at step 0, so a run that is there has not been evaluated either.
    return steps_done[..., None] >= np.maximum(evaluations, 1)


def _inert(label: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    is_formula = isinstance(label, str) and label.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{label}" if is_formula else label
