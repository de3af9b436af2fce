"""Train the runs of one optimizer, part by part."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import NamedTuple

import jax
import numpy as np
from jax.stages import Lowered

from jinit.common.arrays import unwrap_key, wrap_keys
from jinit.common.types import Argument, Function, Leaf, PyTree
from jinit.graph.convolutions import can_rewrite, slow_in_loops, with_fast_convolutions
from jinit.graph.flattening import flatten
from jinit.sweeps.checkpoints import Checkpoints, Progress
from jinit.sweeps.data import Split, batches
from jinit.sweeps.description import TRAINING_METRICS
from jinit.sweeps.evaluation import Evaluation
from jinit.sweeps.placement import Device, Placement, Strategy, choose_placement
from jinit.sweeps.schedule import LONGEST_STRETCH, Schedule
from jinit.sweeps.starts import Starts
from jinit.sweeps.training import State, Trainer, for_each_batch, repeat


class Run(NamedTuple):
    number: int
    start: str
    rate: int
    seed: int


class _Begun(NamedTuple):
    """A part's runs, ready to train from this step on."""

    part: Sequence[Run]
    step: int
    state: State
    history: np.ndarray


class Runner:
    """The compiled programs that all runs of one optimizer share."""

    def __init__(
        self,
        trainer: Trainer,
        starts: Starts,
        schedule: Schedule,
        splits: tuple[Split, Split],
        runs: Sequence[Run],
        strategy: Strategy,
        devices: Sequence[Device],
        runs_at_once: int | None,
    ) -> None:
        self.trainer = trainer
        self.schedule = schedule
        self.runs = runs
        self.examples, self.test_examples = (split.size for split in splits)
        self._stopped = threading.Event()
        self._starts = starts
        self._evaluation = Evaluation(trainer, splits[1], schedule.batch_size)
        self._is_compiled = False

        number = jax.ShapeDtypeStruct((), np.int32)
        self._state: State = jax.eval_shape(trainer.start, trainer.model.shapes, number, number)
        indices = jax.ShapeDtypeStruct((schedule.batch_size,), np.int32)
        self._step = jax.jit(trainer.step, inline=True)  # Traced once, to inspect and to compile.
        program = flatten(self._step.trace(self._state, indices, splits[0]).jaxpr, leaves=0)
        self.placement: Placement = choose_placement(
            strategy, program, len(runs), devices, runs_at_once
        )
        on_cpu = devices[0].platform == "cpu"
        self._rewrite = on_cpu and any(map(can_rewrite, program.ops))
        self._unroll = on_cpu and any(op.loops for op in slow_in_loops(program))
        self._splits = splits

    def train(
        self,
        saved: dict[int, Progress],
        checkpoints: Checkpoints | None,
        advance: Callable[[int], object],
    ) -> Iterator[tuple[int, Progress]]:
        """Finish every run, and give its number and what it measured."""
        steps = self.schedule.steps
        done = {run: saved[run.number].step if run.number in saved else 0 for run in self.runs}
        advance(sum(done.values()))
        for run in self.runs:
            if done[run] == steps:
                yield run.number, saved[run.number]
        waiting = [run for run in self.runs if done[run] < steps]
        if not waiting:
            return
        self._compile()
        threads = self.placement.threads
        finish = functools.partial(
            self._train, until=steps, checkpoints=checkpoints, advance=advance
        )
        running: set[futures.Future[list[tuple[int, Progress]]]] = set()
        with futures.ThreadPoolExecutor(threads) as pool:
            try:
                for part in self._parts(waiting, done):
                    if len(running) == threads:
                        finished, running = futures.wait(
                            running, return_when=futures.FIRST_COMPLETED
                        )
                        for future in finished:
                            yield from future.result()
                    # Here and not in the pool, because JAX's settings belong to a thread.
                    begun = self._resume(part, saved) if done[part[0]] else self._begin(part)
                    running.add(pool.submit(finish, begun))
                for future in futures.as_completed(running):
                    yield from future.result()
            finally:
                self._stopped.set()

    def _parts(self, runs: Sequence[Run], done: dict[Run, int]) -> Iterator[list[Run]]:
        """Runs that can train together because they have come equally far, the furthest first."""
        size = self.placement.part_size
        for _, group in itertools.groupby(sorted(runs, key=lambda run: -done[run]), done.get):
            alike = list(group)
            for first in range(0, len(alike), size):
                yield alike[first : first + size]

    def train_afresh(self, runs: Sequence[Run], stop: int) -> Iterator[tuple[Run, Progress]]:
        """Train these runs from their start to this step, and save nothing."""
        self._compile()
        for first in range(0, len(runs), self.placement.part_size):
            part = runs[first : first + self.placement.part_size]
            begun = self._begin(part)
            trained = dict(self._train(begun, until=stop, checkpoints=None, advance=lambda _: None))
            yield from ((run, trained[run.number]) for run in part)

    def _compile(self) -> None:
        if self._is_compiled:
            return
        self._is_compiled = True
        trainer, placement, schedule = self.trainer, self.placement, self.schedule
        self._train_data, self._test_data = placement.put(self._splits)
        own = placement.sharding("runs")

        def per_run(leaf: Leaf) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                (placement.part_size, *leaf.shape), leaf.dtype, sharding=own
            )

        def lower(
            function: Function, count: int, *arguments: PyTree, **options: Argument
        ) -> Lowered:
            spread = jax.jit(placement.spread(function, count), out_shardings=own, **options)
            return spread.lower(*jax.tree.map(per_run, arguments[:count]), *arguments[count:])

        state, number = self._state, np.int32(0)
        indices = np.zeros((LONGEST_STRETCH, schedule.batch_size), np.int32)
        step = self._tuned(self._step)
        if placement.compiled_loop:
            steps = functools.partial(repeat, step)
            advance = lower(steps, 2, state, indices, self._train_data, number, donate_argnums=0)
        else:
            advance = lower(step, 2, state, indices[0], self._train_data, donate_argnums=0)
        lowered = [advance, lower(trainer.start, 3, state.leaves, number, number)]
        for size, firsts in self._evaluation.firsts_by_size.items():
            evaluate = self._tuned(functools.partial(trainer.evaluate, size=size))
            if placement.compiled_loop:
                evaluate = functools.partial(for_each_batch, evaluate)
                lowered.append(lower(evaluate, 1, state, self._test_data, firsts))
            else:
                lowered.append(lower(evaluate, 1, state, self._test_data, firsts[0]))
        with futures.ThreadPoolExecutor() as pool:
            self._advance, self._start, *self._evaluators = pool.map(Lowered.compile, lowered)

    def _tuned(self, function: Function) -> Function:
        if self._unroll:  # Without jit, a model's own scan unrolls, and its convolutions stay fast.
            function = jax.disable_jit()(function)
        return with_fast_convolutions(function) if self._rewrite else function

    def _padded(self, part: Sequence[Run]) -> list[Run]:
        return [*part, *[part[-1]] * (self.placement.part_size - len(part))]

    def _begin(self, part: Sequence[Run]) -> _Begun:
        runs = self._padded(part)
        leaves = _stacked([self._starts.leaves(run.start, run.seed) for run in runs])
        seeds = np.array([run.seed for run in runs], np.int32)
        rates = np.array([run.rate for run in runs], np.int32)
        arguments = self.placement.put((leaves, seeds, rates), "runs")
        metrics = len(TRAINING_METRICS) + len(self.trainer.measures)
        history = np.full((len(part), len(self.schedule.evaluations), metrics), np.nan)
        return _Begun(part=part, step=0, state=self._start(*arguments), history=history)

    def _resume(self, part: Sequence[Run], saved: dict[int, Progress]) -> _Begun:
        each = [saved[run.number].state for run in self._padded(part)]
        stacked = self.placement.put(_stacked(each), "runs")
        likes, structure = jax.tree.flatten(self._state)
        state = jax.tree.unflatten(structure, wrap_keys(stacked, likes))
        history = np.stack([saved[run.number].history for run in part])
        return _Begun(part=part, step=saved[part[0].number].step, state=state, history=history)

    def _to_host(self, state: State) -> list[np.ndarray]:
        """The state's leaves. An optimizer's keys become their integers."""
        return self.placement.get([unwrap_key(leaf) for leaf in jax.tree.leaves(state)])

    def _train(
        self,
        begun: _Begun,
        *,
        until: int,
        checkpoints: Checkpoints | None,
        advance: Callable[[int], object],
    ) -> list[tuple[int, Progress]]:
        part, done, state, history = begun
        schedule, numbers = self.schedule, [run.number for run in part]
        positions = {step: position for position, step in enumerate(schedule.evaluations)}
        for start, stop in schedule.stretches(done, until):
            if stop > start:
                state = self._stretch(state, part, start, stop)
            if self._stopped.is_set():
                return []
            totals = self.placement.get(state.totals)
            advance((stop - start) * len(part))
            if not np.isfinite(totals).all(axis=1).any():  # All diverged: the rest stays NaN.
                advance((schedule.steps - stop) * len(part))
                until = schedule.steps
                break
            if stop in positions:
                position = positions[stop]
                since = stop - (schedule.evaluations[position - 1] if position else 0)
                training = totals / (since or np.nan)
                history[:, position] = np.hstack([training, self._test(state)])[: len(part)]
                # Zero, but a run that has diverged stays NaN.
                reset = np.where(np.isfinite(totals), np.float32(0), np.float32(np.nan))
                state = state._replace(totals=self.placement.put(reset, "runs"))
            if checkpoints and stop % schedule.checkpoint_every == 0 and 0 < stop < schedule.steps:
                checkpoints.save(numbers, stop, history, self._to_host(state))
        leaves = [] if until == schedule.steps else self._to_host(state)
        if checkpoints:
            checkpoints.save(numbers, until, history, leaves)
        results = []
        for row, number in enumerate(numbers):
            own_leaves = [leaf[row] for leaf in leaves]
            results.append((number, Progress(step=until, history=history[row], state=own_leaves)))
        return results

    def _stretch(self, state: State, part: Sequence[Run], start: int, stop: int) -> State:
        put, size = self.placement.put, self.schedule.batch_size
        indices = np.zeros((self.placement.part_size, LONGEST_STRETCH, size), np.int32)
        for row, run in zip(indices, self._padded(part), strict=True):
            row[: stop - start] = batches(run.seed, start, stop, self.examples, size)
        if self.placement.compiled_loop:
            count = np.int32(stop - start)
            return self._advance(state, put(indices, "runs"), self._train_data, count)
        for step in range(stop - start):
            if self._stopped.is_set():
                break
            state = self._advance(state, put(indices[:, step], "runs"), self._train_data)
        return state

    def _test(self, state: State) -> np.ndarray:
        """Each measure over the test set, as `[run, measure]`."""
        calls = zip(self._evaluators, self._evaluation.firsts_by_size.values(), strict=True)
        results = []
        for evaluate, firsts in calls:
            if self.placement.compiled_loop:
                results.append(evaluate(state, self._test_data, firsts))
            else:
                results.extend(evaluate(state, self._test_data, first) for first in firsts)
        shape = self.placement.part_size, -1, len(self.trainer.measures)
        parts = [result.reshape(shape) for result in self.placement.get(results)]
        values = np.concatenate(parts, axis=1)
        return self._evaluation.average(values.swapaxes(0, 1).astype(float))


def _stacked(leaves_of_runs: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.stack(leaves) for leaves in zip(*leaves_of_runs, strict=True)]
