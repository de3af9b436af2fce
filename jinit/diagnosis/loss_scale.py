"""How much a loss has to gain, which is the yardstick for progress and for setbacks.

The loss's own value cannot serve: adding a constant changes it, and changes nothing in training.
"""

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.graph.losses import Loss, stand_in_for
from jinit.graph.replay import substitute

_DISTANCES = 2.0 ** np.arange(-20, 20.1, 0.5, dtype=np.float32)  # Each an rms over the outputs.
_LEVELLED_OFF = 1.01


def room_to_fall(loss: Loss, captured: list[Array], outputs: list[Array]) -> float:
    """How far the loss falls if the outputs move freely down its gradient.

    For cross-entropy and squared errors, that is about the loss itself. A loss with no floor, such
    as a policy gradient's, is followed for a distance of 1.
    """
    falls = np.asarray(_falls(loss, captured, outputs))
    falls = np.where(np.isfinite(falls), falls, 0).clip(min=0)
    has_floor = falls[-1] <= _LEVELLED_OFF * falls[:-2].max()
    return float(falls.max() if has_floor else falls[_DISTANCES <= 1].max())


def check_loss(loss: Loss, captured: list[Array], outputs: list[Array]) -> None:
    """Refuse a loss from which no weights could learn."""
    stand_ins = [stand_in_for(output) for output in outputs]
    value, slopes = _value_and_slopes(loss, captured, stand_ins)
    if not np.isfinite(value):
        raise ValueError(
            "The loss is not finite whatever the model's outputs are. Look for labels outside the "
            "model's classes, NaN in the targets, or a mask that leaves no example."
        )
    if not all(np.isfinite(slope).all() for slope in slopes.values()):
        raise ValueError(
            "The loss's gradient is not finite whatever the model's outputs are. Look for NaN in "
            "masked targets, or for a root, a norm or a logarithm at zero."
        )
    if not any(slope.any() for slope in slopes.values()):
        raise ValueError(
            "The loss has no gradient with respect to the model's outputs. Look for argmax, "
            "rounding or stop_gradient in it, or for labels outside the model's classes."
        )


def _value_and_slopes(
    loss: Loss, captured: list[Array], outputs: list[Array]
) -> tuple[Array, dict[int, Array]]:
    """The loss, and its gradient for each output that has one."""
    varied = {
        position: output
        for position, output in enumerate(outputs)
        if jnp.issubdtype(output.dtype, jnp.inexact)
    }
    value, slopes = jax.value_and_grad(lambda new: loss(captured, substitute(outputs, new)))(varied)
    return value, jax.tree.map(jnp.conj, slopes)


def _falls(loss: Loss, captured: list[Array], outputs: list[Array]) -> Array:
    @jax.jit
    def search(captured: list[Array], outputs: list[Array]) -> Array:
        first, slopes = _value_and_slopes(loss, captured, outputs)
        flat = jnp.concatenate([jnp.abs(slope).ravel().astype(float) for slope in slopes.values()])
        size = jnp.sqrt(jnp.mean(flat**2))

        def fall(distance: Array) -> Array:
            moved = list(outputs)
            for i, slope in slopes.items():
                moved[i] -= (distance / size * slope).astype(slope.dtype)
            return first - loss(captured, moved)

        return jax.lax.map(fall, _DISTANCES)

    return search(captured, outputs)
