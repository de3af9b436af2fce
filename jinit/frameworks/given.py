"""Match the parameters that a user passes with the model's. None of them is ever ignored."""

import difflib
from collections.abc import Sequence

import jax

from jinit.common.arrays import is_array
from jinit.common.types import Leaf
from jinit.frameworks.trees import Flat

_MOST_LISTED = 6


def check_paths(given: Flat, template: Flat, owner: str = "params") -> None:
    """Refuse any leaf for which the model has no place, or which cannot fill its place."""
    present = [path for path, leaf in given.leaves.items() if leaf is not None]
    for path in present:
        if is_array(template.leaves.get(path)) and not is_array(given.leaves[path]):
            raise TypeError(
                f"{owner} has a {type(given.leaves[path]).__name__} at {path!r}, where the model "
                "has an array. Convert it with numpy.asarray."
            )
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


def check_value(path: str, value: Leaf, wanted: jax.ShapeDtypeStruct) -> None:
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
    """The model's tree, with `given`'s leaves wherever the model has numbers or functions.

    With `any_form`, a whole tree of the same shapes also brings its structure and static fields.
    """
    leaves = dict(held.leaves)
    has_same_shapes = True
    for path, old in held.leaves.items():
        new = given.leaves.get(path)
        if old is None or new is None:
            continue
        if not is_array(old):
            leaves[path] = new
        elif getattr(new, "shape", None) != old.shape:
            has_same_shapes = False
    is_whole = type(given.tree) is type(held.tree) and given.leaves.keys() == held.leaves.keys()
    form = given if any_form and is_whole and has_same_shapes else held
    return form.with_leaves(leaves)


def _listed(paths: Sequence[str]) -> str:
    text = ", ".join(map(repr, paths[:_MOST_LISTED]))
    return text if len(paths) <= _MOST_LISTED else f"{text} and {len(paths) - _MOST_LISTED} more"
