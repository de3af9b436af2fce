"""What GradInit minimizes, as functions of the logarithms of the tensors' scales."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.calibration.rescaling import Tensor, rescale
from jinit.common.types import PyTree
from jinit.graph.replay import evaluate, substitute
from jinit.structure.network import Bound
from jinit.structure.parts import Region, number_pieces, part_name


class Batch(NamedTuple):
    inputs: tuple[PyTree, ...]
    targets: PyTree


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FirstStep:
    """A model's first optimizer step."""

    bound: Bound
    loss: Callable[[PyTree, PyTree], Array]
    is_sgd: bool
    rate: float
    gamma: float

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Each weight and bias once, by name."""
        named: dict[Region, tuple[str, Tensor]] = {}
        for layer in self.bound.net.layers:
            if layer.is_main and not layer.form.obstacle:
                name = part_name(layer.path, layer.block, piece=None)
                named[layer.kernel_part.region] = name, Tensor(layer.kernel_part, layer.form)
            if layer.bias is not None and layer.bias_part:
                name = part_name(layer.bias, layer.block, piece=None)
                named[layer.bias_part.region] = name, Tensor(layer.bias_part)
        pieces = number_pieces((name, tensor.part) for name, tensor in named.values())
        return {
            part_name(name, block=None, piece=pieces.get((name, region))): tensor
            for region, (name, tensor) in named.items()
        }

    @property
    def ends(self) -> np.ndarray:
        """Where each tensor's scales end in the vector of all. A stack has one for each slice."""
        return np.cumsum([tensor.part.view.shape[0] for tensor in self.tensors.values()])

    def scaled(self, logs: Array, leaves: list[Array]) -> list[Array]:
        factors = jnp.split(jnp.exp(logs), self.ends[:-1].tolist())
        return rescale(leaves, zip(self.tensors.values(), factors, strict=True))

    def log_norms(
        self, logs: Array, leaves: list[Array], batch: Batch
    ) -> tuple[Array, tuple[Array, dict[int, Array]]]:
        """Of the whole gradient, and of the kernels' alone. Also gives the loss and gradient."""
        net = self.bound.net
        leaves = self.scaled(logs, leaves)
        weights = {leaf: leaves[leaf] for leaf in net.trainable}
        loss, gradients = jax.value_and_grad(self._loss)(weights, leaves, batch)
        kernels = {layer.kernel_part.leaf for layer in net.layers if layer.is_kernel}
        of_all = self._log_norm(list(gradients.values()))
        of_kernels = self._log_norm([gradients[leaf] for leaf in sorted(kernels or gradients)])
        return jnp.stack([of_all, of_kernels]), (loss, gradients)

    def loss_after(
        self,
        logs: Array,
        leaves: list[Array],
        batch: Batch,
        gradients: dict[int, Array],
        log_norm: Array,
    ) -> Array:
        """After one step along a gradient that is taken as given."""
        leaves = self.scaled(logs, leaves)
        moved = {}
        for leaf, gradient in gradients.items():
            if self.is_sgd:
                direction = self.gamma * gradient * jnp.exp(-log_norm)
            else:
                direction = jnp.sign(gradient)
            moved[leaf] = leaves[leaf] - (self.rate * direction).astype(gradient.dtype)
        return self._loss(moved, leaves, batch)

    def _log_norm(self, arrays: list[Array]) -> Array:
        """Scaled by the largest entry, so that squares neither overflow nor underflow."""
        flat = jnp.concatenate([array.ravel().astype(float) for array in arrays])
        largest = jnp.maximum(jax.lax.stop_gradient(jnp.abs(flat).max()), 1e-37)
        norm = jnp.linalg.norm(flat / largest, 2 if self.is_sgd else 1)
        return jnp.log(largest) + jnp.log(jnp.maximum(norm, 1))

    def _loss(self, weights: dict[int, Array], leaves: list[Array], batch: Batch) -> Array:
        net = self.bound.net
        inputs = jax.tree.leaves(batch.inputs)
        keywords = self.bound.inputs[len(inputs) :]
        outputs = evaluate(net.program, substitute(leaves, weights) + inputs + keywords)
        return jnp.mean(self.loss(jax.tree.unflatten(net.output_tree, outputs), batch.targets))
