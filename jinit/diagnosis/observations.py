"""What one pass saw, in the form that the checks read."""

import dataclasses
import functools
from typing import NamedTuple

from jinit.diagnosis.statistics import Summary
from jinit.graph.program import origin
from jinit.structure.layer import Layer
from jinit.structure.network import Network


class Observed(NamedTuple):
    """One layer, or one slice of a stack."""

    name: str
    layer: Layer
    weights: Summary
    weight_gradients: Summary
    activations: Summary | None
    activation_gradients: Summary | None


class AttentionEntropy(NamedTuple):
    """One attention's mean entropy, and what even attention over the unmasked keys would have."""

    layers: tuple[str, ...]
    entropy: float
    even: float
    keys: int


@dataclasses.dataclass(frozen=True)
class Measured:
    net: Network
    layers: list[Observed]
    inputs: list[Summary]
    """Of the inputs that hold real numbers."""
    features: Summary | None
    feature_gradients: Summary | None
    attention: list[AttentionEntropy]
    loss: float | None
    blank_loss: float | None
    """The loss if all outputs were equal, which is ln(classes) for a classifier."""

    @functools.cached_property
    def kernels(self) -> list[Observed]:
        return [seen for seen in self.layers if seen.layer.is_kernel]

    @functools.cached_property
    def input_readers(self) -> list[Observed]:
        """The kernels that read the first input as it is. Others are often times or masks."""
        first = self.net.program.inputs[:1] if self.inputs else []
        return [seen for seen in self.kernels if origin(seen.layer.site.input) in first]

    @property
    def input_rms(self) -> float:
        """Taken as 1 if the model prepares its input itself."""
        return self.inputs[0].rms if self.input_readers else 1.0

    @property
    def has_variety(self) -> bool:
        """Whether the batch holds enough different examples to judge their differences."""
        rows = self.features.rows if self.features else 0
        return rows >= 8 and (not self.inputs or self.inputs[0].variation > 0.1)
