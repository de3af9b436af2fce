"""The rewritten convolutions against `lax`'s own."""

import jax
import numpy as np
import pytest
from jax import lax

from jinit.graph.convolutions import with_fast_convolutions


@pytest.mark.parametrize("seed", range(16))
def test_values_and_gradients_are_unchanged(seed):
    draw = np.random.default_rng(seed)
    rank = seed % 3 + 1
    strides, spread, spacing, window = draw.integers(1, 4, (4, rank)).tolist()
    padding = draw.integers(-1, 4, (rank, 2)).tolist()
    inputs, outputs = draw.choice([1, 3, 16, 20], 2).tolist()
    space = "DHW"[:rank]
    layout = (f"NC{space}", f"OI{space}", f"NC{space}")
    x = draw.standard_normal((2, inputs, *draw.integers(9, 12, rank)), "f")
    kernel = draw.standard_normal((outputs, inputs, *window), "f")
    spread = spread if seed % 2 else None

    def both_passes(x, kernel):
        def convolve(x, kernel):
            return lax.conv_general_dilated(x, kernel, strides, padding, spread, spacing, layout)

        y, backward = jax.vjp(convolve, x, kernel)
        return y, *backward(y)

    rewritten = jax.jit(with_fast_convolutions(both_passes))(x, kernel)
    for ours, theirs in zip(rewritten, jax.jit(both_passes)(x, kernel), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
