"""Where each parameter belongs."""

import sys
from collections.abc import Mapping
from typing import TypeAlias

import jax
from jax import NamedSharding, P
from jax.sharding import Sharding

from jinit.common.arrays import shape_of
from jinit.common.types import Argument, Leaf, PyTree
from jinit.frameworks.adapters import is_box
from jinit.frameworks.trees import Flat
from jinit.structure.network import Network

Place: TypeAlias = Sharding | P | None


def leaf_shardings(net: Network, known: Mapping[str, Leaf], shardings: PyTree) -> list[Place]:
    """The caller's `shardings`, or else the values', the model's, or its boxes' annotations."""
    template = net.template
    if shardings is not None:
        return _spread(Flat.of(shardings).leaves, template)
    places: list[Place] = []
    for path, array, (_, box) in zip(template.paths, template.arrays, template.boxes, strict=True):
        of_value = shape_of(known[path]).sharding if path in known else None
        places.append(of_value or _annotated(box) or array.sharding)
    return places


def on_mesh(place: Place) -> NamedSharding | P | None:
    """The place, unless it is a single device."""
    return place if isinstance(place, NamedSharding | P) else None


def _spread(shardings: Mapping[str, Place], template: Flat) -> list[Place]:
    """Each array takes the sharding at its own path, or at the nearest path above it."""
    in_model = {prefix for path in template.leaves for prefix in _prefixes(path)}
    for path, sharding in shardings.items():
        if sharding is not None and path not in in_model:
            raise ValueError(f"shardings has an entry for {path!r}, which the model does not have.")
    places = []
    for path in template.paths:
        above = [prefix for prefix in _prefixes(path) if prefix in shardings]
        if not above:
            raise ValueError(f"shardings has no entry for {path!r}. Give it a sharding, or None.")
        place = shardings[above[-1]]
        if not (place is None or isinstance(place, Sharding | P)):
            raise TypeError(f"The sharding for {path!r} must be a Sharding or a PartitionSpec.")
        places.append(place)
    return places


def _prefixes(path: str) -> list[str]:
    """From the root down to the path itself."""
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts) + 1)]


def _annotated(box: Argument) -> NamedSharding | None:
    """What `with_partitioning` asks for, if there is a mesh to put it on."""
    if not is_box(box):
        return None
    mesh = getattr(box, "mesh", None) or jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return None
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(box, nnx.Variable):
        spec = jax.tree.leaves(nnx.get_partition_spec(box))[0]
    else:
        linen = sys.modules["flax.linen"]
        spec = linen.get_partition_spec(box)
        if isinstance(box, linen.LogicallyPartitioned):
            spec = linen.logical_to_mesh_axes(spec, box.rules)
    names = jax.tree.leaves(tuple(spec or ()))
    return NamedSharding(mesh, spec) if names and set(names) <= set(mesh.axis_names) else None
