"""When a run is evaluated and saved."""

import dataclasses
from collections.abc import Iterator, Sequence

from jinit.common.arguments import as_count

LONGEST_STRETCH = 256
"""Steps between two visits to Python, where progress is shown and an interrupt is noticed."""

_MOST_STEPS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Schedule:
    batch_size: int
    steps_per_epoch: int
    evaluations: tuple[int, ...]
    checkpoint_every: int

    @property
    def steps(self) -> int:
        return self.evaluations[-1]

    def stretches(self, done: int, until: int) -> Iterator[tuple[int, int]]:
        """The `(start, stop)` between these steps. None crosses an evaluation or a checkpoint."""
        for evaluation in self.evaluations:
            if evaluation == done == 0:
                yield 0, 0
            while done < min(evaluation, until):
                checkpoint = (done // self.checkpoint_every + 1) * self.checkpoint_every
                stop = min(evaluation, checkpoint, until, done + LONGEST_STRETCH)
                yield done, stop
                done = stop


def make_schedule(
    examples: int,
    batch_size: int,
    epochs: int | None,
    steps: int | None,
    eval_every: int | Sequence[int] | None,
    checkpoint_every: int | None,
) -> Schedule:
    batch_size = as_count("batch_size", batch_size)
    if batch_size > examples:
        raise ValueError(f"batch_size={batch_size} is more than the {examples} training examples.")
    if epochs is not None and steps is not None:
        raise ValueError("Give epochs or steps, not both.")
    per_epoch = examples // batch_size
    if steps is None:
        steps = per_epoch * as_count("epochs", 1 if epochs is None else epochs)
    steps = as_count("steps", steps)
    if steps > _MOST_STEPS:
        raise ValueError(f"A run can have at most {_MOST_STEPS} steps, got {steps}.")
    if eval_every is None or not hasattr(eval_every, "__iter__"):
        interval = per_epoch if eval_every is None else as_count("eval_every", eval_every)
        eval_every = range(interval, steps, interval)
    assert not isinstance(eval_every, int)
    marks = {as_count("Each step in eval_every", step) if step else 0 for step in eval_every}
    if checkpoint_every is None:
        checkpoint_every = per_epoch
    return Schedule(
        batch_size=batch_size,
        steps_per_epoch=per_epoch,
        evaluations=(*sorted(step for step in marks if step < steps), steps),
        checkpoint_every=as_count("checkpoint_every", checkpoint_every),
    )
