"""What GradInit minimizes, as functions of the logarithms of the tensors' scales."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.calibration.regions import rescale
from jinit.graph.replay import evaluate, substitute
from jinit.structure.layer import Part, Region, number_pieces, part_name
from jinit.structure.network import Bound


@dataclasses.dataclass(frozen=True, eq=False)
class FirstStep:
    """A model's first optimizer step. A batch is `(inputs, targets)`."""

    bound: Bound
    loss: Callable[[Any, Any], Array]
    is_sgd: bool
    rate: float
    gamma: float

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        """Each weight and bias once, by name."""
        named: dict[Region, tuple[str, Part]] = {}
        for layer in self.bound.net.layers:
            for path, part in ((layer.path, layer.kernel_part), (layer.bias, layer.bias_part)):
                if path is not None and part is not None:
                    named[part.region] = part_name(path, layer.block, None), part
        pieces = number_pieces(named.values())
        return {
            part_name(name, None, pieces.get((name, region))): part
            for region, (name, part) in named.items()
        }

    @property
    def edges(self) -> np.ndarray:
        """Where each part's scales end in the vector of all. A stack has one for each slice."""
        return np.cumsum([part.view.shape[0] for part in self.parts.values()])

    def scaled(self, logs: Array, leaves: list[Array]) -> list[Array]:
        factors = jnp.split(jnp.exp(logs), self.edges[:-1].tolist())
        return rescale(leaves, zip(self.parts.values(), factors, strict=True))

    def log_norms(self, logs: Array, leaves: list[Array], batch: Any) -> tuple[Array, Any]:
        """Of the whole gradient, and of the kernels' alone. Also gives the loss and gradient."""
        net, leaves = self.bound.net, self.scaled(logs, leaves)
        weights = {i: leaves[i] for i in net.analysis.trainable}
        loss, grads = jax.value_and_grad(self._loss)(weights, leaves, batch)
        kernels = sorted({x.kernel_part.leaf for x in net.layers if x.is_kernel} or grads)
        norms = [self._log_norm([grads[i] for i in chosen]) for chosen in (grads, kernels)]
        return jnp.stack(norms), (loss, grads)

    def loss_after(
        self, logs: Array, leaves: list[Array], batch: Any, grads: dict[int, Array], log_norm: Array
    ) -> Array:
        """After one step along a gradient that is taken as given."""
        leaves, moved = self.scaled(logs, leaves), {}
        for i, grad in grads.items():
            direction = self.gamma * grad * jnp.exp(-log_norm) if self.is_sgd else jnp.sign(grad)
            moved[i] = leaves[i] - (self.rate * direction).astype(grad.dtype)
        return self._loss(moved, leaves, batch)

    def _log_norm(self, arrays: list[Array]) -> Array:
        """Scaled by the largest entry, so that squares neither overflow nor underflow."""
        flat = jnp.concatenate([x.ravel().astype(float) for x in arrays])
        largest = jnp.maximum(jax.lax.stop_gradient(jnp.abs(flat).max()), 1e-37)
        norm = jnp.linalg.norm(flat / largest, 2 if self.is_sgd else 1)
        return jnp.log(largest) + jnp.log(jnp.maximum(norm, 1))

    def _loss(self, weights: dict[int, Array], leaves: list[Array], batch: Any) -> Array:
        net, inputs = self.bound.net, jax.tree.leaves(batch[0])
        keywords = self.bound.inputs[len(inputs) :]
        outputs = evaluate(net.program, substitute(leaves, weights) + inputs + keywords)
        return jnp.mean(self.loss(jax.tree.unflatten(net.output_tree, outputs), batch[1]))
