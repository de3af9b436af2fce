"""One surveyed model, and what its own classes say about it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jinit


class Expected(NamedTuple):
    """What a leaf is, according to the class of the layer that owns it."""

    kind: str
    """A layer's kind, or "bias" or "state"."""
    fan_in: float | None = None


class Parts(NamedTuple):
    """What one instance of a class adds to its model."""

    branches: int = 0
    attentions: int = 0


BRANCH = Parts(branches=1)
TWO_BRANCHES = Parts(branches=2)
ATTENTION = Parts(attentions=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subject:
    trace: Callable[[], jinit.Network]
    leaves: Mapping[str, Expected]
    """By path. A leaf of a class that is not known here only has to be placed."""
    parts: Parts


PartsByClass = Mapping[str, Parts | Callable[[Any], Parts]]


def count_parts(modules: Iterable[object], by_class: PartsByClass) -> Parts:
    branches = attentions = 0
    for module in modules:
        entry = by_class.get(type(module).__name__, Parts())
        parts = entry if isinstance(entry, Parts) else entry(module)
        branches += parts.branches
        attentions += parts.attentions
    return Parts(branches=branches, attentions=attentions)
