"""Match the parameters that a user passes with the model's. None of them is ever ignored."""

import difflib
from collections.abc import Sequence
from typing import Any

import jax

from jinit.network.trees import Flat, is_array

_MOST_LISTED = 6


def check_paths(given: Flat, template: Flat, owner: str = "params") -> None:
    """Refuse any leaf for which the model has no place."""
    present = [path for path, leaf in given.leaves.items() if leaf is not None]
    unused = [path for path in present if template.leaves.get(path) is None]
    if not unused:
        return
    missing = [path for path in template.paths if given.leaves.get(path) is None]
    lines = [f"{owner} has leaves that the model does not have, so they would be lost:"]
    for path in unused[:_MOST_LISTED]:
        near = difflib.get_close_matches(path, missing or template.paths, n=2, cutoff=0.4)
        hint = f" (did you mean {' or '.join(map(repr, near))}?)" if near else ""
        lines.append(f"  {path!r}{hint}")
    if len(unused) > _MOST_LISTED:
        lines.append(f"  and {len(unused) - _MOST_LISTED} more")
    if missing:
        lines.append(f"The model's leaves that it lacks are {_listed(missing)}.")
    if len(unused) == len(present):
        lines.append("Pass the whole tree, in the form that init returns.")
    else:
        lines.append("Move each to the model's path, or remove it to drop it.")
    raise ValueError("\n".join(lines))


def check_value(path: str, value: Any, wanted: jax.ShapeDtypeStruct) -> None:
    """Refuse a value that cannot be used as this leaf."""
    if value.shape != wanted.shape:
        raise ValueError(
            f"{path} has shape {value.shape}, but the model needs {wanted.shape}. To start it "
            "anew, remove it from params or give init a recipe that resets it."
        )
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    if is_concrete and value.is_deleted():
        raise ValueError(
            f"The value of {path} was donated or deleted. Pass the present values as params."
        )


def with_settings(held: Flat, given: Flat, any_form: bool) -> Flat:
    """The model's tree, with what else than arrays `given` holds, such as numbers and activations.

    With `any_form`, the given tree's own structure is taken too, because it can hold static fields.
    A tree with other shapes is another model's, and so changes nothing.
    """
    new = {
        path: leaf
        for path, leaf in given.leaves.items()
        if leaf is not None and held.leaves.get(path) is not None
    }
    for path, array in zip(held.paths, held.arrays, strict=True):
        if is_array(new.get(path)):
            if new[path].shape != array.shape:
                return held
            del new[path]
    is_whole = type(given.tree) is type(held.tree) and given.leaves.keys() == held.leaves.keys()
    form = given if any_form and is_whole else held
    return form.with_leaves(held.leaves | new)


def _listed(paths: Sequence[str]) -> str:
    text = ", ".join(map(repr, paths[:_MOST_LISTED]))
    return text if len(paths) <= _MOST_LISTED else f"{text} and {len(paths) - _MOST_LISTED} more"
