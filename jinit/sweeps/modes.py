"""Put a model in training or evaluation mode, however it spells that."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax

from jinit.frameworks.adapters import is_nnx_module

# The usual names for a model's mode, with their values during training.
_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def in_mode(model: Any, training: bool) -> Any:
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
    model: Any,
    given: Mapping[bool, Mapping[str, Any]],
    identify: Callable[[Mapping[str, Any]], Hashable],
) -> dict[bool, dict[str, Any]]:
    """The keywords for training (True) and evaluation (False), with the user's own on top.

    `identify` gives the identity of what the model computes for some keywords.
    """
    called = model if inspect.isroutine(model) else model.__call__
    parameters = inspect.signature(called).parameters
    flags = [flag for flag in _FLAGS if flag in parameters]

    bound = model.keywords if isinstance(model, functools.partial) else {}
    user_set_mode = not _FLAGS.keys().isdisjoint([*given[True], *given[False], *bound])
    passes_on = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    if passes_on and not user_set_mode:
        evaluation = _values(flags, training=False) | dict(given[False])
        flags += [x for x in _FLAGS if x not in flags and _is_read(x, evaluation, identify)]
    return {mode: _values(flags, mode) | dict(given[mode]) for mode in (True, False)}


def _values(flags: list[str], training: bool) -> dict[str, Any]:
    return {flag: _FLAGS[flag] == training for flag in flags}


def _is_read(
    flag: str, others: Mapping[str, Any], identify: Callable[[Mapping[str, Any]], Hashable]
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
