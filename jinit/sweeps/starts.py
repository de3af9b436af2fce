"""Each start's weights for each seed, and a few numbers that tell such weights apart."""

import functools
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from jinit.common.arrays import is_typed_key
from jinit.sweeps.description import fixed_starts
from jinit.sweeps.models import FlatModel

_BLOCK = 32749  # A prime, so that a leaf's own rows do not line up with it.


class Starts:
    def __init__(self, model: FlatModel, seeds: Sequence[int]) -> None:
        self._model = model
        self._first_seeds = seeds[:2] if len(seeds) > 1 else ()
        self._last: dict[tuple[str, int], list[np.ndarray]] = {}
        self._sketches: dict[tuple[str, int], list[float]] = {}

    def leaves(self, name: str, seed: int) -> list[np.ndarray]:
        """On the host. Runs come in an order in which all that share them are neighbours."""
        if (name, seed) not in self._last:
            leaves = jax.device_get(self._model.start(name, jax.random.key(seed)))
            self._last = {(name, seed): leaves}
            if seed in self._first_seeds:  # For `fixed`, which then need not make them again.
                self.sketch(name, seed)
        return self._last[name, seed]

    def sketch(self, name: str, seed: int) -> list[float]:
        """Three numbers that rounding hardly moves, and that nearly any other change does."""
        if (name, seed) not in self._sketches:
            pairs = zip(self.leaves(name, seed), self._model.template.arrays, strict=True)
            weights = [leaf for leaf, like in pairs if not is_typed_key(like)]
            self._sketches[name, seed] = _sketch(weights)
        return self._sketches[name, seed]

    def fixed(self, names: Iterable[str]) -> tuple[str, ...]:
        """The starts that ignore the seed."""
        sketches = {name: [self.sketch(name, seed) for seed in self._first_seeds] for name in names}
        return fixed_starts(sketches)


def _sketch(leaves: Sequence[np.ndarray]) -> list[float]:
    """Sums over the leaves' log sizes and directions, so that small leaves count fully."""
    sketch = np.zeros(3)
    for position, leaf in enumerate(leaves):
        norm, projections = _measure(leaf.reshape(-1), position)
        if norm > 0:
            sketch += [np.log(norm) * np.cos(position), *(projections / norm)]
    return sketch.tolist()


def _measure(entries: np.ndarray, position: int) -> tuple[float, np.ndarray]:
    """A vector's length, and its products with two fixed vectors that follow no pattern.

    The constants are arbitrary, but checkpoint folders store what they give, so they must stay.
    """
    square, projections = 0.0, np.zeros(2)
    for number, start in enumerate(range(0, entries.size, _BLOCK)):
        block = entries[start : start + _BLOCK]
        block = (block.real + 2 * block.imag if np.iscomplexobj(block) else block).astype(float)
        if not np.isfinite(block).all():
            block = np.nan_to_num(block, nan=3.0, posinf=2.0, neginf=-2.0)
        square += np.einsum("i,i", block, block)
        weight = 1 + np.cos(position + 0.7 * number**2) / 2
        projections += weight * np.einsum("ji,i", _directions()[:, : block.size], block)
    return square**0.5, projections


@functools.cache
def _directions() -> np.ndarray:
    # A formula, because NumPy does not promise the same random numbers in every version.
    return np.cos(np.outer([1.0, 2**0.5], np.arange(1.0, _BLOCK + 1) ** 2))
