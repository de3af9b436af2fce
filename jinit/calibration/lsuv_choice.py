"""Which weights LSUV can scale, and why not the others."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jinit.calibration.rescaling import Tensor
from jinit.graph.program import Value
from jinit.graph.replay import can_tap
from jinit.structure.layer import Layer
from jinit.structure.network import Network
from jinit.structure.overlaps import overlapping
from jinit.structure.parts import Region


class Scalable(NamedTuple):
    """One weight."""

    layers: tuple[Layer, ...]
    """Its uses, in execution order."""
    merged_adapters: tuple[Layer, ...]
    """The up matrices that are added to it before it is applied."""

    @property
    def first(self) -> Layer:
        return self.layers[0]

    def tensors(self) -> Iterator[Tensor]:
        """All that must be multiplied for the layers' outputs to be."""
        adapters = () if self.first.form.normalization else self.merged_adapters
        for layer in self.layers + adapters:
            yield Tensor(layer.kernel_part, layer.form)
            if layer.bias_part and layer.site.includes_bias:
                yield Tensor(layer.bias_part)


def choose_weights(net: Network, chosen: Sequence[Layer]) -> tuple[list[Scalable], dict[str, str]]:
    """The weights to scale, and by name the reasons for leaving the other chosen ones alone."""
    by_region: dict[Region, list[Layer]] = defaultdict(list)
    for layer in net.layers:
        by_region[layer.kernel_part.region].append(layer)
    sharing = _Sharing(net.layers)
    wanted = set(chosen)
    weights, left_alone = [], {}
    for layers in by_region.values():
        if wanted.isdisjoint(layers):
            continue
        first = layers[0]
        reason = _obstacle(layers, sharing) if first in wanted else f"is first used as {first.kind}"
        if reason:
            left_alone[first.name] = reason
        else:
            weights.append(Scalable(tuple(layers), tuple(sharing.adapters[first.site.output])))
    return weights, left_alone


class _Sharing:
    """What each layer has in common with others."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.entries = overlapping(layer.kernel_part for layer in layers)
        self.adapters: dict[Value, list[Layer]] = defaultdict(list)
        self._outputs = Counter(
            (layer.site.output, layer.site.columns) for layer in layers if not layer.adapter
        )
        self._kernels_by_bias: dict[Region, set[Region]] = defaultdict(set)
        for layer in layers:
            if layer.adapter == "up":
                self.adapters[layer.site.output].append(layer)
            if layer.bias_part:
                self._kernels_by_bias[layer.bias_part.region].add(layer.kernel_part.region)

    def shares_output_or_bias(self, layer: Layer) -> bool:
        if self._outputs[layer.site.output, layer.site.columns] > 1:
            return True
        if layer.block is not None and self.adapters[layer.site.output]:
            return True
        return bool(layer.bias_part and len(self._kernels_by_bias[layer.bias_part.region]) > 1)


def _obstacle(layers: list[Layer], sharing: _Sharing) -> str | None:
    first = layers[0]
    if first.role == "recurrent":
        return "is recurrent, and first sees an empty state"
    if first.role == "adapter":
        return "is an adapter"
    if first.form.obstacle:
        return first.form.obstacle
    if first.kernel_part.region in sharing.entries:
        return "shares some of its entries with another weight"
    if not all(can_tap(site.output) for layer in layers for site in layer.sites):
        return "lies where replay cannot reach"
    if any(map(sharing.shares_output_or_bias, layers)):
        return "shares its output or bias with another weight"
    return None
