"""Put a model in training or evaluation mode, however it spells that."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping

import jax

from jinit.common.types import Argument, Model
from jinit.frameworks.adapters import is_nnx_module

# The usual names for a model's mode, with their values during training.
_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def in_mode(model: Model, training: bool) -> Model:
    """A copy of an NNX module in this mode. Any other model takes its mode by keyword."""
    if not is_nnx_module(model):
        return model
    copy = sys.modules["flax.nnx"].clone(model)
    if training:
        copy.train()
    else:
        copy.eval()
    return copy


def mode_kwargs(
    model: Model,
    given: Mapping[bool, Mapping[str, Argument]],
    identify: Callable[[Mapping[str, Argument]], Hashable],
) -> dict[bool, dict[str, Argument]]:
    """The keywords for training (True) and evaluation (False), with the user's own on top.

    `identify` gives the identity of what the model computes for some keywords.
    """
    called = model if inspect.isroutine(model) else model.__call__
    parameters = inspect.signature(called).parameters
    flags = [flag for flag in _FLAGS if flag in parameters]

    bound = model.keywords if isinstance(model, functools.partial) else {}
    user_set_mode = not _FLAGS.keys().isdisjoint([*given[True], *given[False], *bound])
    passes_on = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if passes_on and not user_set_mode:
        evaluation = _values(flags, training=False) | dict(given[False])
        unnamed = [flag for flag in _FLAGS if flag not in flags]
        flags += [flag for flag in unnamed if _is_read(flag, evaluation, identify)]
    return {mode: _values(flags, mode) | dict(given[mode]) for mode in (True, False)}


def _values(flags: list[str], training: bool) -> dict[str, Argument]:
    return {flag: _FLAGS[flag] == training for flag in flags}


def _is_read(
    flag: str,
    others: Mapping[str, Argument],
    identify: Callable[[Mapping[str, Argument]], Hashable],
) -> bool:
    """Whether a flag that can only go through `**kwargs` changes what the model computes."""
    try:
        in_evaluation = identify({**others, **_values([flag], training=False)})
    except jax.errors.ConcretizationTypeError as error:
        raise ValueError(
            f"The model branches on a traced value when it is given {flag}=. If it is jitted, "
            f"add static_argnames={flag!r}."
        ) from error
    except Exception:  # Nothing takes this flag. Any other fault shows again without it.
        return False
    return in_evaluation != identify({**others, **_values([flag], training=True)})
