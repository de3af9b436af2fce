"""`trace`, and the traced model that it returns."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_args

import jax
from jax import numpy as jnp

from jinit.initializers.activations import as_activation
from jinit.initializers.arguments import check_choice
from jinit.initializers.fans import Layout
from jinit.network import jaxprs, paths
from jinit.network.adapters import Adapter, adapt
from jinit.network.analysis import Analysis, analyse
from jinit.network.layer import Columns, Kind, Layer, Part, Role, Site
from jinit.network.program import Op, Program
from jinit.network.trees import Flat, shape_of
from jinit.network.views import View
from jinit.tables import Tabular, table

_FACTS = [field.name for field in dataclasses.fields(Layer) if field.repr and field.name != "path"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Network(Tabular):
    """A traced model. Printing it lists the layers, and the leaves that it could not place.

    >>> net = jinit.trace(nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), jnp.ones((1, 4)))
    >>> [(layer.fan_in, layer.activation) for layer in net.layers], net.unplaced
    ([(4, 'relu'), (8, None)], {})
    """

    adapter: Adapter
    template: Flat
    """The parameters' structure, shapes and shardings."""
    values: dict[str, Any]
    """The parameters that the model or the caller already had, by path."""
    example: Flat
    """The `(inputs, kwargs)` that were traced."""
    own_init: Any
    """The jaxpr of the model's own init, if it has one."""
    program: Program
    output_tree: Any
    analysis: Analysis
    overrides: tuple[tuple[str, int | None, Mapping[str, Any]], ...] = ()

    @property
    def layers(self) -> list[Layer]:
        """The layers in execution order."""
        return self.analysis.layers

    @property
    def unplaced(self) -> dict[str, str]:
        """The trainable leaves that are no layer's weight or bias, and why not."""
        return self.analysis.unplaced

    @property
    def branches(self) -> int:
        """The number of residual branches, counting each iteration of a scan."""
        found = sum(branch.join.repeats for branch in self.analysis.branches)
        return found or sum(x.site.op.repeats for x in self.layers if x.closes_residual)

    def override(self, path: str, *, block: int | None = None, **facts: Any) -> "Network":
        """A copy in which the layers under `path` have these facts, such as `fan_in` or `role`.

        Giving an unplaced leaf a `kind` makes it a layer, of shape `(*window, inputs, outputs)`.
        """
        facts = _checked(facts)
        layers, unplaced = list(self.layers), dict(self.unplaced)
        for leaf, name in enumerate(self.template.paths):
            if "kind" in facts and name in unplaced and paths.names_leaf(path, name):
                del unplaced[name]
                layers.append(_declared_layer(name, leaf, self.program))
        chosen = [x for x in layers if paths.matches(path, x.path) and block in (None, x.block)]
        if not chosen:
            if any(paths.matches(path, name) for name in self.template.paths):
                raise ValueError(f"{path!r} is no layer. To make it one, name it and give a kind.")
            raise ValueError(paths.no_match(path, self.template.paths))
        if "closes_residual" in facts:
            facts.setdefault("ends_branch", facts["closes_residual"])
        layers = [dataclasses.replace(x, **facts) if x in chosen else x for x in layers]
        analysis = self.analysis._replace(layers=layers, unplaced=unplaced)
        overrides = (*self.overrides, (path, block, facts))
        return dataclasses.replace(self, analysis=analysis, overrides=overrides)

    def bind(self, params: Any, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> "Bound":
        """This network at the shapes of these inputs, with the arguments of its program."""
        given = Flat.of(params)
        self.check_paths(by_path := given.by_path())
        known = self.values | by_path
        for path, wanted in zip(self.template.paths, self.template.arrays, strict=True):
            if path not in known:
                raise ValueError(f"params has no value for {path}. Pass all that init returns.")
            check_shape(path, known[path], wanted)
        traced_inputs, traced_kwargs = self.example.tree
        if len(inputs) != len(traced_inputs):
            raise ValueError(
                f"The network was traced with {len(traced_inputs)} inputs, but got {len(inputs)}."
            )
        example = Flat.of((tuple(inputs), {**traced_kwargs, **kwargs}))
        leaves = [known[path] for path in self.template.paths]
        return Bound(self._retraced(example, leaves), leaves, example.arrays, given)

    def check_paths(self, given: Mapping[str, Any]) -> None:
        """Refuse parameters that belong to another model, or lack their outer collection."""
        if self.template.paths and given.keys().isdisjoint(self.template.paths):
            raise ValueError(
                f"params has paths like {next(iter(given), None)!r}, but the model's are like "
                f"{self.template.paths[0]!r}. Pass the whole tree, in the form that init returns."
            )

    def sections(self) -> Iterator[Any]:
        headers = (
            "layer",
            "kind",
            "stack",
            "fan in",
            "fan out",
            "norm",
            "activation",
            "role",
            "notes",
        )
        yield table(headers, map(_row, self.layers))
        for path, reason in self.unplaced.items():
            yield f"Not placed: {path} {reason}."

    @functools.cached_property
    def cache(self) -> dict[Any, Any]:
        """For what is costly to derive from this network, such as compiled functions."""
        return {}

    def _retraced(self, example: Flat, leaves: list[Any]) -> "Network":
        signature = _signature(example, leaves)
        if signature == _signature(self.example, self.template.arrays):
            return self
        if signature not in self.cache:
            template = Flat.of(self.template.rebuild(leaves)).abstract()
            net = _trace(self.adapter, template, self.values, example.abstract(), self.own_init)
            for path, block, facts in self.overrides:
                net = net.override(path, block=block, **facts)
            self.cache[signature] = net
        return self.cache[signature]


@dataclasses.dataclass(frozen=True)
class Bound:
    """A network, and the values on which to replay it."""

    net: Network
    leaves: list[Any]
    inputs: list[Any]
    given: Flat

    def as_params(self, leaves: Sequence[Any]) -> Any:
        """New leaves in the form that the old ones came in, or in full if that lacks one."""
        triples = zip(self.net.template.paths, leaves, self.leaves, strict=True)
        changed = {path: new for path, new, old in triples if new is not old}
        if changed.keys() <= set(self.given.paths):
            return self.given.rebuild(list(map(changed.get, self.given.paths, self.given.arrays)))
        return self.net.template.rebuild(leaves)


def trace(model: Any, *inputs: Any, params: Any = None, **kwargs: Any) -> Network:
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
    adapter, example, own_init = adapt(model), Flat.of((inputs, kwargs)), None
    values = Flat.of(adapter.params).by_path() | (given := Flat.of(params).by_path())
    if (init := adapter.init) is not None:

        def initialize(key: Any, arrays: list[Any]) -> Any:
            inputs, kwargs = example.rebuild(arrays)
            return init(key, *inputs, **kwargs)

        key = jax.eval_shape(lambda: jax.random.key(0))
        own_init, tree = jax.make_jaxpr(initialize, return_shape=True)(key, _shapes(example))
    elif (tree := params if adapter.params is None else adapter.params) is None:
        raise TypeError(
            "A function needs its parameters: trace(f, *inputs, params=params), where "
            "f(params, *inputs) runs the model."
        )
    net = _trace(adapter, Flat.of(tree).abstract(), values, example, own_init)
    if params is not None and given:
        net.check_paths(given)
    return net


def check_network(net: Any) -> Network:
    if not isinstance(net, Network):
        raise TypeError(f"net must come from jinit.trace(model, x); got a {type(net).__name__}.")
    return net


def check_shape(path: str, value: Any, wanted: jax.ShapeDtypeStruct) -> None:
    if value.shape != wanted.shape:
        raise ValueError(f"{path} has shape {value.shape}, but the model needs {wanted.shape}.")


def _trace(
    adapter: Adapter, template: Flat, values: dict[str, Any], example: Flat, own_init: Any
) -> Network:
    def apply(leaves: list[Any], arrays: list[Any]) -> Any:
        inputs, kwargs = example.rebuild(arrays)
        return adapter.apply(template.rebuild(leaves), jax.random.key(0), *inputs, **kwargs)[0]

    jaxpr, outputs = jax.make_jaxpr(apply, return_shape=True)(template.arrays, _shapes(example))
    program = jaxprs.flatten(jaxpr, len(template.arrays))
    trainable = {
        leaf
        for leaf, (array, box) in enumerate(zip(template.arrays, template.boxes, strict=True))
        if jnp.issubdtype(array.dtype, jnp.inexact) and adapter.is_trainable(*box)
    }
    analysis = analyse(program, template.paths, trainable)
    tree = jax.tree.structure(outputs)
    return Network(adapter, template, values, example, own_init, program, tree, analysis)


def _shapes(example: Flat) -> list[jax.ShapeDtypeStruct]:
    return list(map(shape_of, example.arrays))


def _signature(example: Flat, leaves: Sequence[Any]) -> Any:
    canonical = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    settings = repr(example.rebuild([None] * len(example.arrays)))
    return settings, *((x.shape, canonical(x.dtype)) for x in (*example.arrays, *leaves))


def _checked(facts: dict[str, Any]) -> dict[str, Any]:
    checks: dict[str, Callable[[Any], object]] = {
        "kind": lambda kind: check_choice("kind", kind, get_args(Kind)),
        "role": lambda role: check_choice("role", role, (*get_args(Role), None)),
        "fan_in": lambda fan: Layout(fan_in=fan),
        "fan_out": lambda fan: Layout(fan_out=fan),
    }
    for name, value in facts.items():
        check_choice("A fact", name, _FACTS)
        checks.get(name, bool)(value)
    functions = {k: as_activation(v) for k, v in facts.items() if v and k.endswith("activation")}
    return facts | functions


def _declared_layer(path: str, leaf: int, program: Program) -> Layer:
    """A layer that the user vouches for. Replay cannot reach it."""
    value = program.leaves[leaf]
    shape = (1,) * (2 - len(value.shape)) + value.shape
    view = View.of((1, *shape))
    op = Op("declared", [], [value], {}, ())
    site = Site(op, value, value, value, view, (1, 1, shape[-1]), Columns(shape[-1], 0, shape[-1]))
    fan_in, fan_out = (Layout().fan(side, shape) for side in ("fan_in", "fan_out"))
    part = Part(leaf, view)
    return Layer(
        path=path, kind="dense", fan_in=fan_in, fan_out=fan_out, kernel_part=part, site=site
    )


def _row(layer: Layer) -> tuple[object, ...]:
    notes = ["closes a residual"] * layer.closes_residual
    notes += [f"tied to {tie}" for tie in dict.fromkeys(layer.ties)]
    fans = (f"{layer.fan_in:g}", f"{layer.fan_out:g}") if layer.is_kernel else (None, None)
    stack = " × ".join(map(str, layer.stack))
    facts = layer.norm, layer.activation, layer.role, ", ".join(notes)
    return layer.name, layer.kind, stack, *fans, *facts
