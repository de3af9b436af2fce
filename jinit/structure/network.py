"""`trace`, and the traced model that it returns.

A model can change after it was traced: it is trained, or put in another mode. So a `Network` holds
the user's own objects, and every tool begins with `current` or `bind`, which read them again.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax

from jinit.common.arrays import own_copy
from jinit.common.cache import Cache
from jinit.common.tables import Section, Tabular
from jinit.common.types import Argument, Leaf, Model, PyTree
from jinit.frameworks.adapters import Adapter, adapt, is_nnx_module
from jinit.frameworks.given import check_paths, check_value, with_settings
from jinit.frameworks.snapshots import Snapshot, take_snapshot
from jinit.frameworks.staging import stage_apply, stage_init
from jinit.frameworks.trainable import Trainable
from jinit.frameworks.trees import Flat
from jinit.graph.flattening import flatten
from jinit.graph.identity import ComputationIdentity, identify_jaxpr
from jinit.graph.jaxprs import Jaxpr
from jinit.graph.program import Program
from jinit.structure.analysis import Analysis, analyse
from jinit.structure.display import layer_table, unexamined
from jinit.structure.layer import Layer
from jinit.structure.nodes.reading import Reading, read_model
from jinit.structure.overrides import Override
from jinit.structure.parameters import Parameter, list_parameters


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """The arguments of `trace`. They are the user's own objects, which may change."""

    model: Model
    params: PyTree
    inputs: tuple[PyTree, ...]
    kwargs: Mapping[str, Argument]


class NetworkIdentity(NamedTuple):
    computation: ComputationIdentity
    paths: tuple[str, ...]
    trainable: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Network(Tabular):
    """A traced model. Printing it lists the layers, and the leaves that it could not place.

    >>> net = jinit.trace(nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), jnp.ones((1, 4)))
    >>> [(layer.fan_in, layer.activation) for layer in net.layers], net.unplaced
    ([(4, 'relu'), (8, None)], {})
    """

    call: Call
    adapter: Adapter
    template: Flat
    """The parameters' structure, shapes and shardings."""
    own_init: Jaxpr | None
    """The model's own init, if it has one."""
    jaxpr: Jaxpr
    output_tree: jax.tree_util.PyTreeDef
    reading: Reading
    analysis: Analysis
    snapshot: Snapshot | None
    """Of all that the trace depended on."""
    overrides: tuple[Override, ...] = ()

    @property
    def layers(self) -> list[Layer]:
        """The layers in execution order."""
        return self.analysis.layers

    @property
    def unplaced(self) -> dict[str, str]:
        """The trainable leaves that are no layer's weight or bias, and why not."""
        return self.analysis.unplaced

    @property
    def unexamined(self) -> tuple[str, ...]:
        """In words, the ops that jinit has no rule for, and the used weights of no layer."""
        return unexamined(self.analysis)

    @property
    def branches(self) -> int:
        """The number of residual branches, counting each iteration of a loop."""
        return self.analysis.branches

    @property
    def attentions(self) -> int:
        """The number of attention layers, counting each iteration of a loop."""
        return sum(attention.repeats for attention in self.analysis.attention)

    @functools.cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        """Every leaf by path, with the layers that use it and what its axes mean to each."""
        return list_parameters(self.template, self.trainable, self.analysis)

    @property
    def program(self) -> Program:
        return self.reading.program

    @property
    def trainable(self) -> list[int]:
        """The positions of the leaves that are weights, and not state."""
        return self.reading.trainable

    @functools.cached_property
    def identity(self) -> NetworkIdentity:
        """Equal for networks that compute the same, from leaves of the same names and kinds."""
        return NetworkIdentity(
            computation=identify_jaxpr(self.jaxpr),
            paths=tuple(self.template.paths),
            trainable=tuple(self.trainable),
        )

    @functools.cached_property
    def cache(self) -> Cache:
        """For compiled programs. The key of one for a later trace must hold its identity."""
        return Cache()

    def override(self, path: str, *, block: int | None = None, **facts: Argument) -> "Network":
        """A copy in which the layers under `path` have these facts, such as `fan_in` or `role`.

        What follows from them changes too, such as the next layer's `input_activation`.
        Giving an unplaced leaf a `kind` makes it a layer, of shape `(*window, inputs, outputs)`.
        """
        return self._with_overrides([Override(path, block, facts)])

    def current(self, params: PyTree = None) -> tuple["Network", dict[str, Leaf]]:
        """The network as the model is now, and the values that it and `params` hold, by path."""
        call, given = self.call, Flat.of(params)
        adapter = adapt(call.model)
        example = Flat.of((call.inputs, call.kwargs))
        template, values = self._read_again(adapter, given)
        snapshot = _snapshot(adapter, template, example)

        def retrace() -> Network:
            if adapter.init is None:
                return _trace(call, adapter, template, example, own_init=None)
            own_init, made = stage_init(adapter, example)
            return _trace(call, adapter, made, example, own_init)

        net = self._unless_unchanged("current", snapshot, retrace)
        check_paths(given, net.template)
        if params is not None and not given.by_path():
            raise ValueError("params holds no values. Pass the weights, or leave it out.")
        return net, values

    def bind(
        self, params: PyTree, inputs: Sequence[PyTree], kwargs: Mapping[str, Argument]
    ) -> "Bound":
        """The network as it is now for these arguments, with the values on which to replay it."""
        call, given = self.call, Flat.of(params)
        if len(inputs) != len(call.inputs):
            raise ValueError(
                f"The network was traced with {len(call.inputs)} inputs, but got {len(inputs)}."
            )
        is_the_model = is_nnx_module(params) and is_nnx_module(call.model)
        adapter = adapt(params if is_the_model else call.model)
        template, values = self._read_again(adapter, given)
        if adapter.init is not None:
            now, _ = self.current()
            template = now.template
        check_paths(given, template)
        for path, wanted in zip(template.paths, template.arrays, strict=True):
            if path not in values:
                raise ValueError(f"params has no value for {path}. Pass all that init returns.")
            check_value(path, values[path], wanted)
        leaves = [values[path] for path in template.paths]

        template = template.abstract(leaves)
        example = Flat.of((tuple(inputs), {**call.kwargs, **kwargs}))
        net = self._unless_unchanged(
            "bound",
            _snapshot(adapter, template, example),
            lambda: _trace(call, adapter, template, example, own_init=None),
        )
        return Bound(net=net, leaves=leaves, inputs=example.arrays, given=given)

    def sections(self) -> Iterator[Section]:
        net, _ = self.current()
        yield layer_table(net.layers)
        for path, reason in net.unplaced.items():
            yield f"Not placed: {path} {reason}."
        for unknown in net.analysis.unknown:
            if not unknown.leaves:
                yield f"Not understood: {unknown.what}."

    @functools.cached_property
    def _later_traces(self) -> Cache:
        return Cache()

    def _read_again(self, adapter: Adapter, given: Flat) -> tuple[Flat, dict[str, Leaf]]:
        """The template, and the latest value of each leaf that has one."""
        in_model, in_call = Flat.of(adapter.params), Flat.of(self.call.params)
        if adapter.init is not None:  # Only tracing its init again could show a change.
            template = self.template
            check_paths(in_call, template, owner="The tree that trace was given")
        elif adapter.params is not None:
            check_paths(in_call, in_model, owner="The tree that trace was given")
            template = with_settings(in_model, given, any_form=False).abstract()
        else:
            template = with_settings(in_call, given, any_form=True).abstract()
        return template, in_model.by_path() | in_call.by_path() | given.by_path()

    def _unless_unchanged(
        self, purpose: str, snapshot: Snapshot | None, retrace: Callable[[], "Network"]
    ) -> "Network":
        """A new trace with this one's overrides, unless there is one of the same snapshot."""

        def make() -> Network:
            return retrace()._with_overrides(self.overrides)

        if snapshot is None:
            return make()
        if snapshot == self.snapshot:
            return self
        return self._later_traces.get((purpose, snapshot), make)

    def _with_overrides(self, overrides: Sequence[Override]) -> "Network":
        if not overrides:
            return self
        overrides = (*self.overrides, *overrides)
        analysis = analyse(self.reading, self.template.paths, overrides)
        return dataclasses.replace(self, analysis=analysis, overrides=overrides)


@dataclasses.dataclass(frozen=True)
class Bound:
    """A network, and the values on which to replay it."""

    net: Network
    leaves: list[Leaf]
    inputs: list[Leaf]
    given: Flat

    def as_params(self, leaves: Sequence[Leaf]) -> PyTree:
        """New leaves in the form that the old ones came in, or in full if that lacks one."""
        template = self.net.template
        changed = {}
        for path, new, old in zip(template.paths, leaves, self.leaves, strict=True):
            if new is not old:
                changed[path] = new
        form = self.given if changed.keys() <= set(self.given.paths) else template
        values = dict(zip(template.paths, self.leaves, strict=True))
        return form.rebuild(
            [changed[path] if path in changed else own_copy(values[path]) for path in form.paths]
        )


def trace(model: Model, *inputs: PyTree, params: PyTree = None, **kwargs: Argument) -> Network:
    """Read a model's layers from its computation. Only shapes are used.

    Args:
        model: A linen module, an NNX module, or a function `f(params, *inputs, **kwargs)`.
        *inputs: Example inputs, as arrays or `jax.ShapeDtypeStruct`s.
        params: The pytree of a function. Leaves that no recipe claims keep these values.
        **kwargs: Passed on to the model, such as `train=True`.

    >>> net = jinit.trace(lambda w, x: jnp.tanh(x @ w["a"]), jnp.ones(4), params={"a": jnp.eye(4)})
    >>> net.layers[0].path, net.layers[0].activation
    ('a', 'tanh')
    """
    adapter = adapt(model)
    example = Flat.of((inputs, kwargs))
    own_init = None
    if adapter.init is not None:
        own_init, template = stage_init(adapter, example)
    elif adapter.params is not None:
        template = Flat.of(adapter.params).abstract()
    elif params is not None:
        template = Flat.of(params).abstract()
    else:
        raise TypeError(
            "A function needs its parameters: trace(f, *inputs, params=params), where "
            "f(params, *inputs) runs the model."
        )
    check_paths(Flat.of(params), template)
    call = Call(model=model, params=params, inputs=inputs, kwargs=kwargs)
    return _trace(call, adapter, template, example, own_init)


def check_network(net: object) -> Network:
    if not isinstance(net, Network):
        raise TypeError(f"net must come from jinit.trace(model, x); got a {type(net).__name__}.")
    return net


def _trace(
    call: Call, adapter: Adapter, template: Flat, example: Flat, own_init: Jaxpr | None
) -> Network:
    jaxpr, output_tree = stage_apply(adapter, template, example)
    program = flatten(jaxpr, leaves=len(template.arrays))
    reading = read_model(program, Trainable(adapter, template).positions)
    return Network(
        call=call,
        adapter=dataclasses.replace(adapter, params=None),  # So that no old weights stay alive.
        template=template,
        own_init=own_init,
        jaxpr=jaxpr,
        output_tree=output_tree,
        reading=reading,
        analysis=analyse(reading, template.paths, overrides=()),
        snapshot=_snapshot(adapter, template, example),
    )


def _snapshot(adapter: Adapter, template: Flat, example: Flat) -> Snapshot | None:
    trees = template, example.abstract()
    # Their structures hold static fields and boxes' metadata, and their leaves all else.
    roots = [(tree.structure, tree.leaves) for tree in trees]
    return take_snapshot(adapter.definition, *roots, leaves=len(template.arrays))
