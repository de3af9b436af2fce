"""`sweep.json`, which says what sweep a checkpoint folder belongs to."""

import dataclasses
import json
from collections.abc import Mapping, Sequence

import numpy as np

from jinit.common.types import Json
from jinit.sweeps.folders import Folder

FILE_NAME = "sweep.json"
TRAINING_METRICS = ("train_loss", "train_loss_change")

_VERSION = 2
_SKETCH_TOLERANCE = 1e-4  # Other hardware rounds the same start differently.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Axes:
    """What a sweep's runs and evaluations are labelled with."""

    inits: tuple[str, ...]
    optimizers: tuple[str, ...] | None
    """None for a single optimizer, which has no axis."""
    learning_rates: tuple[float, ...]
    seeds: tuple[int, ...]
    steps: tuple[int, ...]
    """The number of training steps before each evaluation."""
    steps_per_epoch: int | None
    """None if read from a checkpoint folder of version 1, which does not say."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grid(Axes):
    """The runs of a sweep, and what each of them measures."""

    measures: tuple[str, ...]
    target_accuracy: float = 0.9

    @property
    def shape(self) -> tuple[int, int, int, int]:
        optimizers = 1 if self.optimizers is None else len(self.optimizers)
        return len(self.inits), optimizers, len(self.learning_rates), len(self.seeds)

    @property
    def metrics(self) -> list[str]:
        """The columns of a run's history."""
        return [*TRAINING_METRICS, *(f"test_{name}" for name in self.measures)]

    def marked(self, history: np.ndarray) -> np.ndarray:
        """Blank `[..., evaluation, metric]` from each run's first loss that is not finite."""
        names = self.metrics
        broken = ~np.isfinite(history[..., names.index("test_loss")])
        broken[..., 1:] |= ~np.isfinite(history[..., 1:, names.index("train_loss")])
        blank = [0.0 if name == "test_accuracy" else np.nan for name in names]
        return np.where(np.logical_or.accumulate(broken, axis=-1)[..., None], blank, history)

    def run_numbers(self, inits: Sequence[str] | None = None) -> np.ndarray:
        """Each run's number, as `[init, optimizer, rate, seed]`, with the inits in any order."""
        numbers = np.arange(np.prod(self.shape)).reshape(self.shape)
        positions = {name: position for position, name in enumerate(self.inits)}
        return numbers[[positions[name] for name in inits or self.inits]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    """Everything that a sweep's numbers depend on."""

    grid: Grid
    batch_size: int
    compute_dtype: str | None
    data: str
    sketches: Mapping[str, list[list[float]]] = dataclasses.field(default_factory=dict)
    """Of each start, for each seed. Version 1 has none."""
    functions: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    """The digests of what each argument computes. Version 1 has none that can be trusted."""
    libraries: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The versions under which those digests hold."""
    is_complete: bool = False
    """Whether the digests cover all that the functions do. A callback escapes them."""

    def differences(self, stored: "Description") -> list[str]:
        """The arguments of `sweep` in which the two are known to differ."""
        own, other = self.grid, stored.grid
        are_same = {
            "optimizer names": (own.optimizers or ("",)) == (other.optimizers or ("",)),
            "learning_rates": own.learning_rates == other.learning_rates,
            "seeds": own.seeds == other.seeds,
            "batch_size": self.batch_size == stored.batch_size,
            "length or evaluations": own.steps == other.steps,
            "inits": set(own.inits) == set(other.inits) and self._starts_match(stored),
            "loss or metrics": own.measures == other.measures,
            "compute_dtype": self.compute_dtype == stored.compute_dtype,
            "data": self.data == stored.data,
        }
        if self.libraries == stored.libraries:
            for name, digests in self.functions.items():
                are_same[name] = are_same.get(name, True) and digests == stored.functions.get(name)
        return [name for name, is_same in are_same.items() if not is_same]

    def settles(self, stored: "Description") -> bool:
        """Whether finding no difference shows that the two are the same sweep."""
        return self.is_complete and stored.is_complete and self.libraries == stored.libraries

    def write(self, folder: Folder) -> None:
        record = {"version": _VERSION, **dataclasses.asdict(self)}
        folder.write(FILE_NAME, json.dumps(record, indent=1))

    @classmethod
    def read(cls, folder: Folder) -> "Description | None":
        """The folder's description, or None if it has none."""
        if FILE_NAME not in folder.names():
            return None
        try:
            record = json.loads(folder.read(FILE_NAME))
            version = record.pop("version")
            if version <= _VERSION:
                return _from_record(_from_version_1(record) if version == 1 else record)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{folder}/{FILE_NAME} is damaged ({error!r}). Restore it, or use a new folder."
            ) from None
        raise ValueError(f"{folder} has version {version} of the format. Upgrade jinit to read it.")

    def _starts_match(self, stored: "Description") -> bool:
        if self.grid.seeds != stored.grid.seeds:  # That is reported as such.
            return True
        return all(
            np.allclose(self.sketches[name], sketches, rtol=0, atol=_SKETCH_TOLERANCE)
            for name, sketches in stored.sketches.items()
        )


def fixed_starts(sketches: Mapping[str, Sequence[list[float]]]) -> tuple[str, ...]:
    """The starts whose weights are the same for their first two seeds."""
    return tuple(name for name, each in sketches.items() if len(each) > 1 and each[0] == each[1])


def _from_record(record: dict[str, Json]) -> Description:
    axes = {
        name: tuple(axis) if isinstance(axis, list) else axis
        for name, axis in record.pop("grid").items()
    }
    return Description(grid=Grid(**axes), **record)  # type: ignore[arg-type]


def _from_version_1(record: Mapping[str, Json]) -> dict[str, Json]:
    optimizers = record["optimizer names"]
    grid = {
        "inits": list(record["inits"]),
        "optimizers": None if optimizers == [""] else optimizers,
        "learning_rates": record["learning_rates"],
        "seeds": record["seeds"],
        "steps": record["length or evaluations"],
        "steps_per_epoch": None,
        "measures": [name for name, _ in record["loss or metrics"]],
    }
    return {"grid": grid} | {name: record[name] for name in ("batch_size", "compute_dtype", "data")}
