"""One row of a report, and what plots and trackers need of a whole one."""

from typing import NamedTuple, Protocol

from jinit.diagnosis.finding import Finding
from jinit.diagnosis.statistics import Statistics


class LayerReport(NamedTuple):
    """One layer's statistics. Slice i of a scanned stack is named `path:i`.

    >>> x = jnp.ones((1, 4))
    >>> net = jinit.trace(nn.Dense(2), x)
    >>> params = jinit.init(jax.random.key(0), net, jinit.ones)
    >>> jinit.diagnose(net, params, x).layers[0].activations.mean
    4.0
    """

    name: str
    kind: str
    weights: Statistics
    weight_ratio: float | None
    """A kernel's std over `gain(activation) / √fan_in`."""
    weight_gradients: Statistics
    activations: Statistics | None
    """After the activation that follows the layer, if one does."""
    activation_gradients: Statistics | None
    dead: float | None
    """The share of units that no example activates, for relu and its kin."""
    saturated: float | None
    """The share of activations within 0.5% of their range from a bound."""


class ReportLike(Protocol):
    @property
    def layers(self) -> tuple[LayerReport, ...]: ...
    @property
    def findings(self) -> tuple[Finding, ...]: ...
    @property
    def loss(self) -> float | None: ...
    @property
    def ok(self) -> bool: ...
