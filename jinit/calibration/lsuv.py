"""Layer-sequential unit variance (Mishkin and Matas 2015, arxiv.org/abs/1511.06422)."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax import Array

from jinit.calibration.lsuv_choice import choose_weights
from jinit.calibration.lsuv_pass import Measurement, measure
from jinit.calibration.rescaling import rescale
from jinit.common.arguments import as_scale
from jinit.common.tables import Section, Tabular, table
from jinit.common.types import Argument, PyTree, Scale
from jinit.graph.convolutions import compile_for_backend
from jinit.recipes.rules import Names, Selection, select
from jinit.structure.layer import Layer
from jinit.structure.network import Network, check_network


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class LsuvInfo(Tabular):
    """What `lsuv` did, by layer name. A stack has one figure for each slice.

    >>> net = jinit.trace(lambda w, x: x @ w, jnp.ones((2, 1)), params=jnp.ones((1, 1)))
    >>> _, info = jinit.lsuv(net, jnp.zeros((1, 1)), jnp.array([[1.0], [-1.0]]))
    >>> info.skipped
    {'': 'is zero'}
    """

    stds: dict[str, Array]
    """Each layer's output std once the layers before it were scaled, and it was not yet."""
    factors: dict[str, Array]
    zeros: dict[str, Array]
    """Whether the weights were all zero, and so were left alone."""
    unscalable: tuple[tuple[str, str], ...] = dataclasses.field(metadata={"static": True})
    unexamined: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    """What the trace did not understand."""

    @property
    def skipped(self) -> dict[str, str]:
        """The layers and the unplaced weights that were left alone, and why."""
        zeros = {name: "is zero" for name, is_zero in self.zeros.items() if np.any(is_zero)}
        return dict(self.unscalable) | zeros

    def sections(self) -> Iterator[Section]:
        rows = [
            (name, f"{np.mean(self.stds[name]):.4g}", f"{np.mean(factor):.4g}")
            for name, factor in self.factors.items()
        ]
        yield table(("layer", "std found", "factor"), rows)
        for name, reason in self.skipped.items():
            yield f"Left alone: {name} {reason}."
        for sentence in self.unexamined:
            yield f"Not examined: {sentence}."


def lsuv(
    net: Network,
    params: PyTree,
    *inputs: PyTree,
    target: Scale = 1.0,
    path: Names = None,
    kind: Names = None,
    role: Names = None,
    where: Callable[[Layer], bool] | None = None,
    **kwargs: Argument,
) -> tuple[PyTree, LsuvInfo]:
    """Scale each layer, in execution order, so that its output has unit std.

    A layer is linear in its kernel and bias together, so both are divided by the std that they
    gave, and no iteration is needed. A shared weight is scaled at its first use. Recurrent kernels
    and zeros are left alone. The paper starts from `jinit.init(key, net, jinit.orthogonal())`.

    Args:
        net: From `jinit.trace`.
        params: The start to scale.
        *inputs: A batch of real data, of any size.
        target: The std to reach.
        path: With `kind`, `role` and `where`, chooses layers as `recipes.rule` does.
        **kwargs: Passed on to the model.

    >>> x = jax.random.normal(jax.random.key(0), (32, 4))
    >>> model = nn.Dense(8)
    >>> net = jinit.trace(model, x)
    >>> params, info = jinit.lsuv(net, jinit.init(jax.random.key(1), net), x)
    >>> round(float(model.apply(params, x).std()), 3)
    1.0
    """
    target = as_scale("target", target)
    if isinstance(target, float) and target == 0:
        raise ValueError("target must be above zero. For zero weights, use jinit.zeros in a rule.")
    bound = check_network(net).bind(params, inputs, kwargs)
    now = bound.net
    chosen = select(now, Selection(path=path, kind=kind, role=role, where=where))
    weights, left_alone = choose_weights(now, chosen)
    for unknown in now.analysis.unknown:
        left_alone |= {name: now.unplaced[name] for name in unknown.leaves if name in now.unplaced}

    names = tuple(weight.first.name for weight in weights)
    compiled = net.cache.get(
        ("lsuv", now.identity, names),
        lambda: compile_for_backend(functools.partial(measure, now, weights), now.program),
    )
    measurements = _checked(names, compiled(bound.leaves, bound.inputs, target))

    factors = {}  # By region, so that what several layers share is scaled once.
    for weight, measurement in zip(weights, measurements, strict=True):
        for tensor in weight.tensors():
            factors[tensor.part.region] = tensor, measurement.factor
    by_name = list(zip(names, measurements, strict=True))
    info = LsuvInfo(  # JAX sorts a plain dict's keys.
        stds=OrderedDict((name, each.std) for name, each in by_name),
        factors=OrderedDict((name, each.factor) for name, each in by_name),
        zeros=OrderedDict((name, each.is_zero) for name, each in by_name),
        unscalable=tuple(left_alone.items()),
        unexamined=now.unexamined,
    )
    return bound.as_params(rescale(bound.leaves, factors.values())), info


def _checked(names: Sequence[str], measurements: list[Measurement]) -> list[Measurement]:
    """The same, unless a factor is unusable. Under `jit`, the error comes when the program runs."""

    def check(measurements: list[Measurement]) -> list[Measurement]:
        for name, measurement in zip(names, measurements, strict=True):
            if not np.isfinite(measurement.std).all():
                raise ValueError(
                    f"lsuv cannot scale {name}: its output is not finite. Look for NaN or infinity "
                    "in the batch and in the weights."
                )
            if not np.isfinite(measurement.factor).all():
                raise ValueError(
                    f"lsuv cannot scale {name}: its input is zero, or its output does not vary. "
                    "Pass a batch of real data, or leave this layer out with where=."
                )
        return measurements

    if not any(isinstance(each.factor, jax.core.Tracer) for each in measurements):
        return check(measurements)
    shapes = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), measurements
    )
    return jax.pure_callback(check, shapes, measurements, vmap_method="broadcast_all")
