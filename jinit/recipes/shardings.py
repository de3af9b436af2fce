"""Where each parameter belongs."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
from jax import NamedSharding, P

from jinit.network.adapters import is_box
from jinit.network.network import Network
from jinit.network.trees import shape_of


def leaf_shardings(
    net: Network, known: Mapping[str, Any], shardings: Any
) -> list[NamedSharding | P | None]:
    """The caller's `shardings`, or else the values', the model's, or its boxes' annotations."""
    template = net.template
    if shardings is not None:
        spread = jax.tree.broadcast(_unboxed(shardings), _unboxed(template.tree))
        return jax.tree.leaves(spread, is_leaf=lambda x: x is None)
    return [
        (shape_of(known[path]).sharding if path in known else None)
        or _annotated(box)
        or array.sharding
        for path, array, (_, box) in zip(
            template.paths, template.arrays, template.boxes, strict=True
        )
    ]


def _unboxed(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.tree.leaves(x)[0] if is_box(x) else x, tree, is_leaf=is_box)


def _annotated(box: Any) -> NamedSharding | None:
    """What `with_partitioning` asks for, if there is a mesh to put it on."""
    if not is_box(box):
        return None
    mesh = getattr(box, "mesh", None) or jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return None
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(box, nnx.Variable):
        spec = jax.tree.leaves(nnx.get_partition_spec(box))[0]
    else:
        linen = sys.modules["flax.linen"]
        spec = linen.get_partition_spec(box)
        if isinstance(box, linen.LogicallyPartitioned):
            spec = linen.logical_to_mesh_axes(spec, box.rules)
    names = jax.tree.leaves(tuple(spec or ()))
    return NamedSharding(mesh, spec) if names and set(names) <= set(mesh.axis_names) else None
