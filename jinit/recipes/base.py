"""A recipe is a stream of opinions about a network's weights. The first on each weight wins.

An opinion is about the weight that the layer applies. The plan works out what to store for it.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Concatenate, Literal, NamedTuple, ParamSpec, TypeAlias

from jinit.common.arguments import as_count, as_real, as_scale, spell
from jinit.common.types import Argument, Function, Scale
from jinit.frameworks.foreign import as_initializer, is_initializer
from jinit.graph.views import View
from jinit.initializers.base import Initializer
from jinit.initializers.constants import zeros
from jinit.structure.kinds import Kind, Role
from jinit.structure.layer import Layer
from jinit.structure.network import Network
from jinit.structure.parts import Part

_Options = ParamSpec("_Options")

# A recipe's argument with one of these types is checked as soon as the recipe is made.
Factor: TypeAlias = Annotated[Scale, as_scale]
Number: TypeAlias = Annotated[Scale, as_real]
Count: TypeAlias = Annotated[int, as_count]

Choice: TypeAlias = Function
"""An initializer, or a function from a layer to an initializer or to None."""


class Opinion(NamedTuple):
    """That one weight should get an initializer, and why. `recipes.weights` makes them.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> [(each.target, each.initializer) for each in jinit.recipes.neutral().opinions(net)]
    [('bias', zeros)]
    """

    target: Literal["weight", "bias", "leaf"]
    """A layer's weight or bias as it is applied, or entries of a leaf as they are stored."""
    part: Part
    initializer: Initializer | None
    """None keeps the weights as they are, with the reason as a warning."""
    reason: str
    layer: Layer | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Recipe:
    """Says which initializer each weight of a network gets. It prints as the call that made it.

    >>> jinit.recipes.zero_residual(scale=0.1)
    recipes.zero_residual(scale=0.1)
    """

    maker: Function
    args: tuple[Argument, ...]
    kwargs: tuple[tuple[str, Argument], ...]

    def opinions(self, net: Network) -> Iterable[Opinion]:
        return inspect.unwrap(self.maker)(net, *self.args, **dict(self.kwargs))

    def __repr__(self) -> str:
        prefix = "recipes." if self.maker.__module__.startswith("jinit.") else ""
        return spell(prefix + self.maker.__name__, self.args, dict(self.kwargs))


RecipeLike: TypeAlias = Recipe | Choice | Sequence["RecipeLike"]


def recipe(
    opinions: Callable[Concatenate[Network, _Options], Iterable[Opinion]],
) -> Callable[_Options, Recipe]:
    """Turn `f(net, **options) -> opinions` into `f(**options) -> Recipe`.

    >>> @jinit.recipes.recipe
    ... def small_head(net, stddev=0.01):
    ...     heads = [layer for layer in net.layers if layer.role == "head"]
    ...     yield from jinit.recipes.weights(heads, jinit.normal(stddev), "a small head")
    ...     yield from jinit.recipes.auto().opinions(net)
    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> jinit.plan(net, small_head(0.1))["params/kernel"][0].initializer
    normal(0.1)
    """
    _, *options = inspect.signature(opinions).parameters.values()
    signature = inspect.Signature(options, return_annotation=Recipe)

    @functools.wraps(opinions)
    def maker(*args: _Options.args, **kwargs: _Options.kwargs) -> Recipe:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            for check in getattr(signature.parameters[name].annotation, "__metadata__", ()):
                check(name, value)
        return Recipe(maker=maker, args=args, kwargs=tuple(kwargs.items()))

    maker.__signature__ = signature  # type: ignore[attr-defined]
    return maker


def opinions_of(given: RecipeLike, net: Network) -> Iterator[Opinion]:
    """The opinions of a recipe, an initializer, a function of a layer, or a list of these."""
    if isinstance(given, Recipe):
        yield from given.opinions(net)
        return
    if isinstance(given, list | tuple):
        for each in given:
            yield from opinions_of(each, net)
        return
    check_choosable("recipe", given)
    assert callable(given)
    if is_initializer(given):
        layers = kernels(net) + adapters(net, "down")
        check_model_has(layers, repr(given), "dense or conv layer")
        yield from weights(layers, given, "for every kernel")
        yield from weights(adapters(net, "up"), zeros, "an adapter changes nothing at first")
    else:
        layers = [layer for layer in net.layers if layer.is_main]
        yield from weights(layers, given, "chosen by a function")


def weights(layers: Iterable[Layer], choice: Choice, reason: str) -> Iterator[Opinion]:
    """Opinions that give these layers' weights an initializer, with their true fans.

    `choice` is an initializer, or a function from a layer to an initializer or to None.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> next(jinit.recipes.weights(net.layers, jinit.he_normal(), "as He did")).reason
    'as He did'
    """
    for layer in layers:
        initializer = _choose(choice, layer)
        if initializer is not None:
            yield Opinion(
                target="weight",
                part=layer.kernel_part,
                initializer=initializer.for_layer(layer.fan_in, layer.fan_out, layer.groups),
                reason=reason,
                layer=layer,
            )


def biases(layers: Iterable[Layer], choice: Choice, reason: str) -> Iterator[Opinion]:
    """Like `weights`, for the layers that have a bias. It sees the fans of their kernels.

    >>> net = jinit.trace(nn.Dense(2), jnp.ones((1, 4)))
    >>> next(jinit.recipes.biases(net.layers, jinit.ones, "keeps the units alive")).target
    'bias'
    """
    for layer in layers:
        initializer = _choose(choice, layer) if layer.bias_part else None
        if layer.bias_part and initializer is not None:
            leaf, view = layer.bias_part
            slices, outputs = view.axes
            yield Opinion(
                target="bias",
                part=Part(leaf, view.with_axes((slices, (), outputs))),
                initializer=initializer.for_layer(layer.fan_in, layer.fan_out, groups=1),
                reason=reason,
                layer=layer,
            )


def leaves(net: Network, paths: Iterable[str], choice: Choice, reason: str) -> Iterator[Opinion]:
    """Give whole leaves an initializer, which sees only their shapes."""
    wanted = set(paths)
    for leaf, (path, array) in enumerate(zip(net.template.paths, net.template.arrays, strict=True)):
        if path in wanted:
            part = Part(leaf, View.of(array.shape))
            yield Opinion(
                target="leaf", part=part, initializer=as_initializer(choice), reason=reason
            )


def kernels(net: Network) -> list[Layer]:
    """The dense and conv layers, without adapters."""
    return of_kind(net, "dense", "conv")


def of_kind(net: Network, *kinds: Kind) -> list[Layer]:
    """Without adapters."""
    return [layer for layer in net.layers if layer.kind in kinds and layer.role != "adapter"]


def with_role(net: Network, *roles: Role) -> list[Layer]:
    return [layer for layer in net.layers if layer.role in roles]


def adapters(net: Network, side: Literal["down", "up"]) -> list[Layer]:
    return [layer for layer in with_role(net, "adapter") if layer.adapter == side]


def check_model_has(layers: Sequence[Layer], who: str, what: str) -> None:
    """Refuse a recipe that finds none of the layers that it is about."""
    if not layers:
        raise ValueError(
            f"{who} does not fit this model, which has no {what}. print(net) shows what was "
            "found, and net.override corrects it."
        )


def check_choosable(name: str, given: Argument) -> None:
    """Refuse what is no initializer or function, and a constructor that was not called."""
    if not callable(given):
        raise TypeError(
            f"{name} must be an initializer such as jinit.he_normal(), a recipe such as "
            f"jinit.recipes.auto(), or a function; got {given!r}."
        )
    if _is_constructor(given):
        raise TypeError(f"{name} is {given.__name__} itself. Call it: {given.__name__}().")


def _is_constructor(function: Function) -> bool:
    module = getattr(function, "__module__", None) or ""
    if module.endswith("nn.initializers") and "<locals>" not in function.__qualname__:
        return function.__name__ not in ("zeros", "ones")
    if not hasattr(function, "__wrapped__"):
        return False
    return module.startswith("jinit.") or inspect.signature(function).return_annotation is Recipe


def _choose(choice: Choice, layer: Layer) -> Initializer | None:
    chosen = choice if is_initializer(choice) else choice(layer)
    if chosen is None:
        return None
    check_choosable(f"The choice for {layer.path}", chosen)
    return as_initializer(chosen)
