"""Where an experiment's results go."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table, box

import jinit


class Output:
    """A new folder for each run, so that no earlier result is overwritten."""

    def __init__(self, parent: Path, name: str) -> None:
        folders = (parent.expanduser() / f"{name}-{number}" for number in itertools.count(1))
        self.folder = next(folder for folder in folders if not folder.exists())
        self.folder.mkdir(parents=True)
        print(f"Writing to {self.folder}")

    def say(self, text: object) -> None:
        """Print, and keep it in `tables.txt`."""
        print(text, end="\n\n", flush=True)
        with (self.folder / "tables.txt").open("a", encoding="utf-8") as file:
            print(text, end="\n\n", file=file)

    def table(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Say a Markdown table."""
        table = Table(*rows[0], box=box.MARKDOWN)
        for row in rows:
            table.add_row(*map(str, row.values()))
        console = Console(width=250, color_system=None, markup=False)
        with console.capture() as captured:
            console.print(table)
        self.say(captured.get().strip())

    def sweep(self, name: str, result: jinit.SweepResult, *metrics: str) -> None:
        """Say a sweep's table, and save its curves as JSON, CSV and a plot."""
        self.say(f"{name}\n{result}")
        result.save(self.folder / f"{name}.json")
        result.save(self.folder / f"{name}.csv")
        result.plot(*metrics, log_steps=True).savefig(self.folder / f"{name}.png")
