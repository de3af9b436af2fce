"""Another recipe, with factors for groups of layers."""

from collections.abc import Iterator

from jinit.initializers.rescaled import rescaled
from jinit.recipes.base import (
    Count,
    Factor,
    Opinion,
    RecipeLike,
    check_model_has,
    kernels,
    of_kind,
    opinions_of,
    recipe,
    with_role,
)
from jinit.structure.network import Network
from jinit.structure.sites import Site


@recipe
def scaled(
    net: Network,
    recipe: RecipeLike,
    *,
    input: Factor = 1.0,
    closers: Factor = 1.0,
    attention: Factor = 1.0,
    feed_forward: Factor = 1.0,
    input_depth: Count = 1,
) -> Iterator[Opinion]:
    """Multiply the weights that `recipe` gives. The factors may be traced, and they compound.

    Args:
        recipe: The start to adjust.
        input: For embeddings, and for kernels at most `input_depth` layers from the input.
        closers: For the closers of residual branches.
        attention: For queries, keys, values and attention outputs.
        feed_forward: For feed-forward layers.
        input_depth: How many layers count as near the input.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> start = jinit.recipes.scaled(jinit.he_normal(), input=0.5)
    >>> jinit.plan(net, start)["params/kernel"][0].initializer
    0.5 * he_normal()
    """
    near_input = of_kind(net, "embedding")
    near_input += [layer for layer in kernels(net) if layer.depth <= input_depth]
    groups = {
        "layer near the input": (input, near_input),
        "residual branch": (closers, [layer for layer in net.layers if layer.closes_residual]),
        "attention": (attention, with_role(net, "query", "key", "value", "attention_output")),
        "feed-forward layer": (feed_forward, with_role(net, "feed_forward")),
    }
    # By site, because a recipe may draw a layer in another arrangement, or slice by slice.
    factors: dict[Site, Factor] = {}
    for what, (factor, members) in groups.items():
        if isinstance(factor, float | int) and factor == 1:
            continue
        check_model_has(members, "recipes.scaled()", what)
        for member in members:
            factors[member.site] = factors.get(member.site, 1.0) * factor
    for opinion in opinions_of(recipe, net):
        layer = opinion.layer
        if layer and opinion.part == layer.kernel_part and opinion.initializer is not None:
            factor = factors.get(layer.site, 1.0)
            opinion = opinion._replace(initializer=rescaled(opinion.initializer, factor))
        yield opinion
