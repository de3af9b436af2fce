"""The command-line options that all experiments share."""

import dataclasses
from pathlib import Path
from typing import Annotated, TypeAlias

import tyro

from benchmarks import datasets
from benchmarks.output import Output


@dataclasses.dataclass(frozen=True)
class Options:
    """Data and output."""

    dataset: datasets.Name = "digits"
    """What to train on. The digits are bundled; the others are downloaded once."""
    data_dir: Path | None = None
    """Read the data from this folder, and download nothing."""
    seeds: int = 5
    """Runs of each setting."""
    quick: bool = False
    """A toy size on the bundled digits, to see that it runs."""
    out: Path = Path("results")
    """Each run makes a new folder in here."""

    @property
    def runs(self) -> int:
        return min(self.seeds, 2) if self.quick else self.seeds

    def open(self, name: str) -> tuple[datasets.Dataset, Output]:
        dataset = "digits" if self.quick else self.dataset
        return datasets.load(dataset, self.data_dir), Output(self.out, f"{name}-{dataset}")


Shared: TypeAlias = Annotated[Options, tyro.conf.OmitArgPrefixes]
DEFAULTS = Options()
