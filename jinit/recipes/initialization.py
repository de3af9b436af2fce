"""Make the parameters that a plan describes."""

import hashlib
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, numpy as jnp

from jinit.initializers.arguments import as_key, default_key_impl
from jinit.initializers.constants import Constant
from jinit.initializers.sampling import one_program_for_all_shapes
from jinit.network import jaxprs
from jinit.network.network import Network, check_shape
from jinit.network.rewriting import fused_bits, rewrite
from jinit.network.trees import Flat
from jinit.recipes.assembly import covers, keep_rest, leaf_initializer
from jinit.recipes.base import RecipeLike
from jinit.recipes.planning import plan
from jinit.recipes.shardings import leaf_shardings


def init(
    key: Array,
    net: Network,
    recipe: RecipeLike | None = None,
    *,
    params: Any = None,
    shardings: Any = None,
) -> Any:
    """Parameters for a traced model, in the form that its own init gives.

    A leaf's weights depend only on the key, its path and its initializer.

    Args:
        key: A JAX key.
        net: From `jinit.trace`.
        recipe: A recipe, an initializer for every kernel, a function from a layer to an
            initializer or None, or a list of these. The default is `recipes.auto()`.
        params: Values for the leaves that the recipe does not claim. Without one, a leaf keeps the
            value that the traced model had, or else gets the model's own initializer.
        shardings: A tree of shardings like the parameters, or a prefix of one. The default is how
            the model's parameters are sharded or annotated.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> jax.tree.map(jnp.shape, jinit.init(jax.random.key(0), net))
    {'params': {'bias': (2,), 'kernel': (4, 2)}}
    """
    key = as_key(key)
    planned, template = plan(net, recipe), net.template
    given = Flat.of(params).by_path()
    if params is not None:
        net.check_paths(given)
    known = net.values | given
    places = leaf_shardings(net, known, shardings)
    lacking = [i for i, p in enumerate(template.paths) if p not in known and not covers(planned[p])]
    known |= _own_values(key, net, lacking, places)

    leaves = []
    for path, wanted, place in zip(template.paths, template.arrays, places, strict=True):
        assignments, leaf = planned[path], None
        if not covers(assignments):
            check_shape(path, leaf := known[path], wanted)
            if shardings is not None and place is not None:
                leaf = jax.device_put(leaf, place)
        if any(x.initializer for x in assignments):
            initializer = leaf_initializer(assignments)
            own_key = _key_for(key, path) if initializer.is_random else key
            with one_program_for_all_shapes():
                drawn = initializer(own_key, wanted.shape, wanted.dtype, place)
            leaf = drawn if leaf is None else keep_rest(assignments, drawn, leaf)
        elif assignments:
            warnings.warn(
                f"{path} was not reset: it is tied to {assignments[0].ties[0]}, and "
                f"{assignments[0].reason}. To reset both uses, pass path={path!r}.",
                stacklevel=2,
            )
        leaves.append(leaf)
    return template.rebuild(leaves)


def _key_for(key: Array, path: str) -> Array:
    """The key's bits, flipped by a hash of the path. Unlike `fold_in`, it compiles nothing."""
    data: Any = jax.random.key_data(key)
    words = np.frombuffer(hashlib.blake2b(path.encode()).digest(), "<u4")[: data.size]
    data = data if isinstance(data, jax.core.Tracer) else np.asarray(data)
    return jax.random.wrap_key_data(data ^ words, impl=jax.random.key_impl(key))


def _own_values(
    key: Array, net: Network, wanted: Sequence[int], places: Sequence[Any]
) -> dict[str, Array]:
    """What the model's own init gives these leaves. Nothing else of it is computed."""
    paths, arrays = net.template.paths, net.template.arrays
    if wanted and net.own_init is None:
        raise ValueError(
            f"No rule claims {paths[wanted[0]]}, and the model was traced without its value. "
            "Pass params=..., or add a rule such as recipes.rule(jinit.zeros, path=...)."
        )
    constants = jaxprs.constant_outputs(net.own_init) if wanted else {}
    values = {
        paths[i]: Constant(np.asarray(constants[i]).item())(
            key, arrays[i].shape, arrays[i].dtype, places[i]
        )
        for i in wanted
        if i in constants
    }
    if drawn := tuple(i for i in wanted if i not in constants):
        own_places = tuple(places[i] for i in drawn)
        if (signature := ("own init", drawn, own_places)) not in net.cache:
            function = rewrite(jaxprs.only_outputs(net.own_init, drawn), fused_bits)
            net.cache[signature] = jax.jit(function, out_shardings=list(own_places))
        inputs = [
            jnp.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x
            for x in net.example.arrays
        ]
        results = net.cache[signature](_as_default_key(key), *inputs)
        values |= zip((paths[i] for i in drawn), results, strict=True)
    return values


def _as_default_key(key: Array) -> Array:
    """The kind of key with which the model's own init was traced."""
    key = jax.random.wrap_key_data(key) if key.dtype == np.uint32 else key
    same = jax.random.key_impl(key) == default_key_impl()
    return key if same else jax.random.key(jax.random.bits(key, (), np.uint32))
