"""Train a whole grid, optimizer by optimizer, with or without a checkpoint folder."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Sequence

import jax
import rich.console
import rich.progress

from jinit.sweeps import resuming
from jinit.sweeps.checkpoints import Checkpoints, Progress
from jinit.sweeps.data import Split
from jinit.sweeps.description import Description, Grid
from jinit.sweeps.fingerprints import describe
from jinit.sweeps.folders import open_folder
from jinit.sweeps.placement import Device, Strategy
from jinit.sweeps.runner import Run, Runner
from jinit.sweeps.schedule import Schedule
from jinit.sweeps.starts import Starts
from jinit.sweeps.training import Trainer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    grid: Grid
    trainers: Sequence[Trainer]
    starts: Starts
    schedule: Schedule
    splits: tuple[Split, Split]
    strategy: Strategy
    devices: Sequence[Device]
    runs_at_once: int | None
    shows_progress: bool

    def train(
        self, saved: dict[int, Progress] | None = None, checkpoints: Checkpoints | None = None
    ) -> dict[int, Progress]:
        """Every run at its end, by its number."""
        count = math.prod(self.grid.shape)
        finished: dict[int, Progress] = {}
        console = rich.console.Console(stderr=True)
        with rich.progress.Progress(
            console=console, disable=not self.shows_progress, redirect_stdout=False
        ) as bar:
            task = bar.add_task(f"Training {count} runs", total=count * self.schedule.steps)
            for optimizer in range(len(self.trainers)):
                runner = self._runner(optimizer)
                finished.update(
                    runner.train(saved or {}, checkpoints, lambda n: bar.advance(task, n))
                )
        return finished

    def resume(self, path: str | os.PathLike[str]) -> dict[int, Progress]:
        """Like `train`, from where this folder left off. It is not changed unless it fits."""
        folder = open_folder(path)
        resuming.check_is_for_checkpoints(folder)
        is_writer = jax.process_index() == 0
        with folder.locked() if is_writer else contextlib.nullcontext():
            stored = Description.read(folder)
            wanted = describe(
                self.grid, self.trainers, self.starts, self.splits, self.schedule.batch_size
            )
            if stored is not None:
                wanted = resuming.reconcile(wanted, stored, folder)
            job = dataclasses.replace(self, grid=wanted.grid)
            checkpoints = Checkpoints(folder)
            saved = checkpoints.load()
            if stored is not None and not wanted.settles(stored):
                for optimizer in range(len(self.trainers)):
                    resuming.confirm(job._runner(optimizer), saved, job.grid, folder)
            if is_writer and wanted != stored:
                wanted.write(folder)
            finished = job.train(saved, checkpoints)
        in_own_order = job.grid.run_numbers(self.grid.inits).flat
        return {number: finished[stored_as] for number, stored_as in enumerate(in_own_order)}

    def _runner(self, optimizer: int) -> Runner:
        grid, numbers = self.grid, self.grid.run_numbers()[:, optimizer]
        # The rate varies fastest, so that runs which share their weights are neighbours.
        cells = itertools.product(
            enumerate(grid.inits), enumerate(grid.seeds), range(len(grid.learning_rates))
        )
        runs = [
            Run(number=int(numbers[init, rate, repeat]), start=name, rate=rate, seed=seed)
            for (init, name), (repeat, seed), rate in cells
        ]
        return Runner(
            trainer=self.trainers[optimizer],
            starts=self.starts,
            schedule=self.schedule,
            splits=self.splits,
            runs=runs,
            strategy=self.strategy,
            devices=self.devices,
            runs_at_once=self.runs_at_once,
        )
