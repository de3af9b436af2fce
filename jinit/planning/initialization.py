"""Make the parameters that a plan describes."""

import warnings
from collections.abc import Mapping, Sequence

import jax
from jax import Array

from jinit.common.arguments import as_key
from jinit.common.arrays import own_copy, shape_of
from jinit.common.types import Leaf, PyTree
from jinit.frameworks.given import check_value
from jinit.frameworks.trees import Flat
from jinit.planning.assembly import covers, keep_rest, leaf_initializer
from jinit.planning.gains import keeps_some_gains, normalized_forms, with_gains
from jinit.planning.keys import key_for, uncommit
from jinit.planning.own_values import own_values
from jinit.planning.plans import Assignment, Plan, make_plan
from jinit.planning.shardings import Place, leaf_shardings, on_mesh
from jinit.recipes.base import RecipeLike
from jinit.structure.network import Network, check_network


def init(
    key: Array,
    net: Network,
    recipe: RecipeLike | None = None,
    *,
    params: PyTree = None,
    shardings: PyTree = None,
) -> PyTree:
    """Parameters for a traced model, in the form that its own init gives.

    A leaf's weights depend only on the key, its path and its initializer. The result shares no
    buffer with the arguments, so it is safe to donate.

    Args:
        key: A JAX key. If it was put on a device, so are the leaves that have no sharding.
        net: From `jinit.trace`.
        recipe: A recipe, an initializer for every kernel, a function from a layer to an
            initializer or None, or a list of these. The default keeps all that is in `params`, and
            gives the rest `recipes.auto()`.
        params: Values for some or all leaves, such as trained weights. A leaf that the model does
            not have is an error. A leaf that is neither given nor claimed by the recipe keeps the
            value that the model has now, or else gets the model's own initializer.
        shardings: A tree of shardings like the parameters, or a prefix of one. The default is how
            the model's parameters are sharded or annotated.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> jax.tree.map(jnp.shape, jinit.init(jax.random.key(0), net))
    {'params': {'bias': (2,), 'kernel': (4, 2)}}
    """
    now, known = check_network(net).current(params)
    planned = make_plan(now, recipe, given=Flat.of(params).by_path())
    return carry_out(key, now, planned, known, shardings)


def carry_out(
    key: Array, net: Network, planned: Plan, known: Mapping[str, Leaf], shardings: PyTree = None
) -> PyTree:
    """The parameters of an up-to-date network, from its plan and the values that it has."""
    key, keys_device = uncommit(as_key(key))
    paths, arrays = net.template.paths, net.template.arrays
    places = leaf_shardings(net, known, shardings)
    gain_paths = [path for path in paths if normalized_forms(planned[path])]
    unclaimed = {path for path in paths if not covers(planned[path])}
    unclaimed.update(path for path in gain_paths if keeps_some_gains(planned, path))
    lacking = [i for i, path in enumerate(paths) if path in unclaimed and path not in known]
    made = own_values(key, net, lacking, [on_mesh(place) for place in places])

    leaves: list[Leaf] = []
    for path, wanted, place in zip(paths, arrays, places, strict=True):
        place = keys_device if place is None else place
        kept = made.get(path)
        if kept is None and path in unclaimed:
            check_value(path, known[path], wanted)
            keeps_own_sharding = shardings is None and on_mesh(place) is not None
            kept = own_copy(known[path], None if keeps_own_sharding else place)
        leaf = _make_leaf(key, path, planned[path], wanted, kept, place)
        leaves.append(jax.device_put(leaf, place) if _is_one_device(place) else leaf)
    if gain_paths:
        changed = with_gains(key, planned, leaves)
        leaves = [_put_like(new, old) for new, old in zip(changed, leaves, strict=True)]
    return net.template.rebuild(leaves)


def _put_like(new: Array, old: Array) -> Array:
    sharding = shape_of(old).sharding
    return new if new is old or sharding is None else jax.device_put(new, sharding)


def _make_leaf(
    key: Array,
    path: str,
    assignments: Sequence[Assignment],
    wanted: jax.ShapeDtypeStruct,
    kept: Array | None,
    place: Place,
) -> Array | None:
    """What the assignments draw, with `kept` wherever they do not reach."""
    for assignment in assignments:
        if assignment.initializer is None:
            warnings.warn(
                f"{path} was not reset: {assignment.reason}. To reset it, pass path={path!r}.",
                stacklevel=4,
            )
    if not any(assignment.initializer for assignment in assignments):
        return kept
    if kept is not None and normalized_forms(assignments):  # `with_gains` changes what it must.
        return kept
    initializer = leaf_initializer(assignments)
    own_key = key_for(key, path) if initializer.is_random else key
    if _is_one_device(place):
        own_key = jax.device_put(own_key, place)
    drawn = initializer(own_key, wanted.shape, wanted.dtype, on_mesh(place))
    return drawn if kept is None else keep_rest(assignments, drawn, kept)


def _is_one_device(place: Place) -> bool:
    return place is not None and on_mesh(place) is None
