"""Which parts of a leaf share entries, as `W[:, :6]` and `W[:, 4:]` do."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jinit.graph.views import View, distinct
from jinit.structure.parts import Part, Region

_ORIGIN = np.zeros(1, bool)


def overlap(a: Part, b: Part) -> bool:
    """Whether two parts have an entry in common."""
    return a.leaf == b.leaf and np.shares_memory(_addresses(a.view), _addresses(b.view))


def overlapping(parts: Iterable[Part]) -> set[Region]:
    """The regions that have some entries in common with another region."""
    by_leaf: dict[int, dict[Region, View]] = defaultdict(dict)
    for part in parts:
        by_leaf[part.leaf][part.region] = part.view
    found: set[Region] = set()
    for views in by_leaf.values():
        if len(views) == 1:
            continue
        earlier: list[tuple[Region, np.ndarray]] = []
        for region, view in sorted(views.items(), key=lambda item: item[1].offset):
            addresses = _addresses(view)
            # In this order, a view that ends before this one begins can meet no later one either.
            earlier = [pair for pair in earlier if np.may_share_memory(pair[1], addresses)]
            for other, other_addresses in earlier:
                if np.shares_memory(other_addresses, addresses):
                    found |= {region, other}
            earlier.append((region, addresses))
    return found


def covers_leaf(parts: Sequence[Part]) -> bool:
    """Whether different parts of one leaf together hold all of it."""
    if not parts:
        return False
    total = parts[0].view.total
    sizes = [part.view.size for part in parts]
    if sum(sizes) < total:
        return False
    if total in sizes or not overlapping(parts):
        return True
    reached = np.zeros(total, bool)
    for part in parts:
        _strided(reached, part.view)[...] = True
    return bool(reached.all())


def _addresses(view: View) -> np.ndarray:
    """The view of a leaf that takes no memory. NumPy may compare its addresses, but not read it."""
    return _strided(as_strided(_ORIGIN, (view.total,), (1,), writeable=False), view)


def _strided(leaf: np.ndarray, view: View) -> np.ndarray:
    spans = distinct(view.spans)
    shape = [span.size for span in spans]
    strides = [span.stride for span in spans]
    return as_strided(leaf[view.offset :], shape, strides)
