"""What a sweep found."""

import csv
import dataclasses
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jinit.files import write_new
from jinit.sweeps.intervals import format_interval
from jinit.tables import Tabular, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMAT, _VERSION = "jinit.sweep", 1


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SweepResult(Tabular):
    """The curves of every run. Printing it gives means and 95% intervals over the seeds.

    >>> x, y = jnp.eye(4), jnp.arange(4)
    >>> result = jinit.sweep(nn.Dense(4), {"I": jinit.identity()}, (x, y), (x, y), batch_size=4)
    >>> result.steps_to(0.9).tolist()
    [[[1.0, 1.0, 1.0]]]
    """

    inits: tuple[str, ...]
    optimizers: tuple[str, ...] | None
    """None for a single optimizer, which has no axis."""
    learning_rates: tuple[float, ...]
    seeds: tuple[int, ...]
    steps: tuple[int, ...]
    """The number of training steps before each evaluation."""
    steps_per_epoch: int
    metrics: dict[str, np.ndarray]
    """`[init, (optimizer,) learning rate, seed, evaluation]`. Once a run has diverged, its
    accuracy is 0 and its other metrics are NaN."""
    target_accuracy: float = 0.9

    @property
    def diverged(self) -> np.ndarray:
        """For each run, whether its loss stopped being finite."""
        return np.isnan(self.metrics["test_loss"][..., -1])

    def steps_to(self, accuracy: float) -> np.ndarray:
        """For each run, the first evaluated step with this test accuracy, or infinity."""
        return np.where(self.metrics["test_accuracy"] >= accuracy, self.steps, np.inf).min(-1)

    def settings(self) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
        """The index and the labels of each cell of the grid. A cell holds all seeds."""
        axes = {"init": self.inits, "optimizer": self.optimizers, "rate": self.learning_rates}
        used = {name: labels for name, labels in axes.items() if labels is not None}
        for index in np.ndindex(*map(len, used.values())):
            yield index, {name: used[name][i] for name, i in zip(used, index, strict=True)}

    def sections(self) -> Iterator[Any]:
        rows = [labels | self._summary(index) for index, labels in self.settings()]
        yield table(list(rows[0]), (list(row.values()) for row in rows))
        yield f"After {self.steps[-1]} steps. Means ± 95% intervals over {len(self.seeds)} seeds."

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
        """Read what `save` wrote as JSON."""
        try:
            record = json.loads(Path(path).read_bytes())
            if record["format"] != _FORMAT:
                raise ValueError(f"its format is {record['format']!r}")
            if (version := record["version"]) <= _VERSION:
                fields = {f.name: record[f.name] for f in dataclasses.fields(cls)}
                fields = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
                axes = ("inits", "optimizers", "learning_rates", "seeds", "steps")
                shape = [len(fields[axis]) for axis in axes if fields[axis] is not None]
                metrics = {
                    k: np.array(v, float).reshape(shape) for k, v in record["metrics"].items()
                }
                return dataclasses.replace(cls(**fields), metrics=metrics)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{path} is not a whole JSON file from SweepResult.save: {error!r}."
            ) from None
        raise ValueError(f"{path} has version {version} of the format. Upgrade jinit to read it.")

    def _summary(self, index: tuple[int, ...]) -> dict[str, str]:
        last = {name: values[index][:, -1] for name, values in self.metrics.items()}
        del last["train_loss_change"]
        row = {}
        if "test_accuracy" in last:
            row["test accuracy, %"] = format_interval(100 * last.pop("test_accuracy"), ".2f")
            steps, goal = (
                self.steps_to(self.target_accuracy)[index],
                f"{self.target_accuracy * 100:g}%",
            )
            row[f"steps to {goal}"] = format_interval(steps, ".0f", "never")
            row[f"epochs to {goal}"] = format_interval(steps / self.steps_per_epoch, ".2f", "never")
        row |= {name.replace("_", " "): format_interval(x, ".3g") for name, x in last.items()}
        diverged = self.diverged[index]
        return row | {"diverged": f"{diverged.sum()} of {diverged.size}" if diverged.any() else ""}

    def _json(self) -> str:
        metrics = {k: np.where(np.isfinite(v), v, None).tolist() for k, v in self.metrics.items()}  # type: ignore[call-overload]
        record = {"format": _FORMAT, "version": _VERSION, **vars(self), "metrics": metrics}
        return json.dumps(record, allow_nan=False)

    def _csv(self) -> str:
        out = io.StringIO()
        writer, diverged = csv.writer(out), self.diverged
        labels = next(self.settings())[1]
        writer.writerow([*labels, "seed", "step", "epoch", *self.metrics, "diverged"])
        for index, labels in self.settings():
            for s, e in np.ndindex(len(self.seeds), len(self.steps)):
                where = self.seeds[s], self.steps[e], self.steps[e] / self.steps_per_epoch
                values = (x[index][s, e] for x in self.metrics.values())
                cells = (float(x) if np.isfinite(x) else "" for x in values)
                writer.writerow([*map(_inert, labels.values()), *where, *cells, diverged[index][s]])
        return out.getvalue()


def _inert(label: Any) -> Any:
    """A spreadsheet would run a name that starts like a formula."""
    is_formula = isinstance(label, str) and label.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{label}" if is_formula else label
