"""Set the gains of normalized weights, so that each layer applies the weight that was drawn.

Under weight norm the layer applies `gain × v / |v|`. That is v itself if the gain is `|v|`.
"""

from collections.abc import Sequence

from jax import Array, numpy as jnp

from jinit.initializers.independent import normal
from jinit.planning.assembly import covers
from jinit.planning.keys import key_for
from jinit.planning.plans import Assignment, Plan
from jinit.planning.storing import SizeOf
from jinit.structure.weights.forms import Form


def normalized_forms(assignments: Sequence[Assignment]) -> list[Form]:
    """The forms of the weights whose gains lie in this leaf."""
    initializers = [assignment.initializer for assignment in assignments]
    return [initializer.form for initializer in initializers if isinstance(initializer, SizeOf)]


def keeps_some_gains(plan: Plan, path: str) -> bool:
    """Whether the leaf has gains for a weight of which only some blocks are drawn."""
    paths = list(plan)
    gains = [form.gain for form in normalized_forms(plan[path]) if form.gain]
    directions = [plan[paths[gain.direction.leaf]] for gain in gains]
    return any(assignments and not covers(assignments) for assignments in directions)


def with_gains(key: Array, plan: Plan, leaves: Sequence[Array]) -> list[Array]:
    leaves, paths = list(leaves), list(plan)
    for assignments in plan.values():
        for form in normalized_forms(assignments):
            assert form.gain is not None
            gain, direction = form.gain, form.gain.direction
            path = paths[direction.leaf]
            entries = direction.read(leaves)
            sizes = form.sizes(entries)
            updated = {gain.part.leaf: gain.write(leaves, sizes / form.factor)}
            if plan[path] and not covers(plan[path]):
                is_drawn = form.sizes(_drawn_entries(plan[path], form, leaves)) > 0
                stored = jnp.where(is_drawn, gain.part.read(updated), gain.part.read(leaves))
                updated[gain.part.leaf] = gain.part.write(leaves, stored)
            leaves[gain.part.leaf] = updated[gain.part.leaf]

            # A weight of zero has no direction, so it gets a random one beside its gain of zero.
            spare = normal(1.0)(key_for(key, f"{path} direction"), entries.shape, entries.dtype)
            spare /= (entries.size / sizes.size) ** 0.5
            leaves[direction.leaf] = direction.write(leaves, jnp.where(sizes > 0, entries, spare))
    return leaves


def _drawn_entries(assignments: Sequence[Assignment], form: Form, leaves: list[Array]) -> Array:
    """One where the plan draws the weight, and zero elsewhere."""
    assert form.gain is not None
    leaf = form.gain.direction.leaf
    marks = {leaf: jnp.zeros_like(leaves[leaf])}
    for assignment in assignments:
        if assignment.initializer is not None:
            marks[leaf] = assignment.part.write(marks, jnp.ones(assignment.part.view.shape))
    return form.gain.direction.read(marks)
