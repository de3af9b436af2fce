"""Another recipe, with factors for groups of layers."""

from collections.abc import Iterator

from jinit.recipes.base import Count, Factor, Opinion, RecipeLike, opinions_of, recipe, require
from jinit.recipes.wrappers import rescaled
from jinit.structure.layer import Layer
from jinit.structure.network import Network

_ATTENTION = ("query", "key", "value", "attention_output")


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
    layers = net.layers
    near = [x for x in layers if x.kind == "embedding" or (x.is_kernel and x.depth <= input_depth)]
    groups = {
        "layer near the input": (input, near),
        "residual branch": (closers, [x for x in layers if x.closes_residual]),
        "attention": (attention, [x for x in layers if x.role in _ATTENTION]),
        "feed-forward layer": (feed_forward, [x for x in layers if x.role == "feed_forward"]),
    }
    factors: dict[Layer | None, Factor] = {}
    for what, (factor, members) in groups.items():
        if not (isinstance(factor, float | int) and factor == 1):
            for layer in require(members, "recipes.scaled()", what):
                factors[layer] = factors.get(layer, 1.0) * factor
    for opinion in opinions_of(recipe, net):
        if opinion.initializer is not None and opinion.is_kernel:
            factor = factors.get(opinion.layer, 1.0)
            opinion = opinion._replace(initializer=rescaled(opinion.initializer, factor))
        yield opinion
