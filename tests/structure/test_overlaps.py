"""Overlaps of random slices, against the sets of their entries."""

import itertools

import numpy as np
import pytest

from jinit.graph.views import View
from jinit.structure.overlaps import covers_leaf, overlapping
from jinit.structure.parts import Part

SHAPE = (2, 3, 4)


@pytest.mark.parametrize("seed", range(40))
def test_random_slices(seed):
    draw, entries, parts = np.random.default_rng(seed), {}, {}
    for _ in range(draw.integers(1, 6)):
        axis = draw.integers(3)
        start, stop = sorted(draw.choice(SHAPE[axis] + 1, 2, replace=False).tolist())
        step = int(draw.integers(1, 3))
        part = Part(0, View.of(SHAPE).slice(axis, start, stop, step))
        taken = np.arange(24).reshape(SHAPE).take(range(start, stop, step), axis)
        parts[part.region], entries[part.region] = part, set(taken.flat)

    pairs = itertools.permutations(entries, 2)
    assert overlapping(parts.values()) == {a for a, b in pairs if entries[a] & entries[b]}
    assert covers_leaf(list(parts.values())) == (len(set().union(*entries.values())) == 24)
