"""What the model itself gives the leaves that have neither a rule nor a value."""

import sys
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, NamedSharding, P, numpy as jnp

from jinit.common.arguments import default_key_impl
from jinit.common.arrays import is_typed_key
from jinit.common.types import Function
from jinit.frameworks.adapters import is_nnx_module
from jinit.frameworks.trees import Flat
from jinit.graph import jaxprs
from jinit.graph.rewriting import fused_bits, rewrite
from jinit.initializers.constants import Constant
from jinit.planning.keys import key_for
from jinit.structure.network import Network


def own_values(
    key: Array,
    net: Network,
    wanted: Sequence[int],
    places: Sequence[NamedSharding | P | None],
) -> dict[str, Array]:
    """The values of the leaves at these positions, by path. Nothing else is computed."""
    if not wanted:
        return {}
    paths, arrays = net.template.paths, net.template.arrays
    if net.own_init is None:
        constants = _nnx_constants(net) | _running_statistics(net)
    else:
        constants = jaxprs.constant_outputs(net.own_init)

    values, drawn = {}, []
    for i in wanted:
        path, array = paths[i], arrays[i]
        if i in constants:
            constant = Constant(np.asarray(constants[i]).item())
            values[path] = constant(key, array.shape, array.dtype, places[i])
        elif net.own_init is not None:
            drawn.append(i)
        elif is_typed_key(array):
            values[path] = jax.device_put(new_keys(key_for(key, path), array), places[i])
        else:
            raise ValueError(
                f"No rule claims {path}, and the model was traced without its value. "
                "Pass params=..., or a list of recipes that ends in recipes.auto() or in a rule "
                f"such as recipes.rule(jinit.zeros, path={path!r})."
            )
    if drawn:
        results = _run_own_init(key, net, drawn, [places[i] for i in drawn])
        values.update(zip((paths[i] for i in drawn), results, strict=True))
    return values


def new_keys(key: Array, like: jax.ShapeDtypeStruct) -> Array:
    """Keys of this shape and kind, drawn from `key`."""
    shape = jax.eval_shape(jax.random.key_data, like).shape
    return jax.random.wrap_key_data(jax.random.bits(key, shape, jnp.uint32), dtype=like.dtype)


def _running_statistics(net: Network) -> dict[int, int]:
    starts = {"running mean": 0, "running variance": 1}
    return {leaf: starts[state] for leaf, state in net.reading.state.items() if state in starts}


def _nnx_constants(net: Network) -> dict[int, int]:
    """How NNX starts its own state. An abstract module has forgotten that."""
    model = net.call.model
    if not is_nnx_module(model):
        return {}
    nnx = sys.modules["flax.nnx"]
    by_path: dict[str, int] = {}
    for keys, node in nnx.iter_graph(model):
        prefix = "".join(f"{key}/" for key in keys)
        if isinstance(node, nnx.BatchNorm):
            by_path |= {f"{prefix}mean": 0, f"{prefix}var": 1}
        elif isinstance(node, nnx.RngCount):
            by_path[prefix.removesuffix("/")] = 0
    return {i: by_path[path] for i, path in enumerate(net.template.paths) if path in by_path}


def _run_own_init(
    key: Array, net: Network, drawn: list[int], places: list[NamedSharding | P | None]
) -> Sequence[Array]:
    def compile_init() -> Function:
        function = rewrite(jaxprs.only_outputs(net.own_init, drawn), fused_bits)
        return jax.jit(function, out_shardings=places)

    compiled = net.cache.get(("own init", *drawn, *places), compile_init)
    inputs = []
    for array in Flat.of((net.call.inputs, net.call.kwargs)).arrays:
        is_abstract = isinstance(array, jax.ShapeDtypeStruct)
        inputs.append(jnp.zeros(array.shape, array.dtype) if is_abstract else array)
    return compiled(_as_default_key(key), *inputs)


def _as_default_key(key: Array) -> Array:
    """The kind of key with which the model's own init was traced."""
    key = jax.random.wrap_key_data(key) if key.dtype == np.uint32 else key
    same = jax.random.key_impl(key) == default_key_impl()
    return key if same else jax.random.key(jax.random.bits(key, (), np.uint32))
