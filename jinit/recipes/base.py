"""A recipe is a stream of opinions about a network's weights. The first on each weight wins."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, Concatenate, NamedTuple, ParamSpec, TypeAlias

from jinit.common.arguments import as_count, as_real, as_scale, spell
from jinit.graph.views import View
from jinit.initializers.base import Initializer, Scale
from jinit.recipes.wrappers import as_initializer
from jinit.structure.layer import Layer, Part
from jinit.structure.network import Network

_P = ParamSpec("_P")

# A recipe's argument with one of these types is checked as soon as the recipe is made.
Factor: TypeAlias = Annotated[Scale, as_scale]
Number: TypeAlias = Annotated[Scale, as_real]
Count: TypeAlias = Annotated[int, as_count]

Choice: TypeAlias = Callable[..., Any]
"""An initializer, or a function from a layer to an initializer or to None."""


class Opinion(NamedTuple):
    part: Part
    initializer: Initializer | None
    """None keeps the weights as they are."""
    reason: str
    layer: Layer | None = None

    @property
    def is_kernel(self) -> bool:
        """Whether it is about a layer's weight, and not its bias or a loose leaf."""
        return self.layer is not None and self.part is self.layer.kernel_part


@dataclasses.dataclass(frozen=True, repr=False)
class Recipe:
    """Says which initializer each weight of a network gets. It prints as the call that made it.

    >>> jinit.recipes.zero_residual(scale=0.1)
    recipes.zero_residual(scale=0.1)
    """

    maker: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    def opinions(self, net: Network) -> Iterable[Opinion]:
        return self.maker.__wrapped__(net, *self.args, **dict(self.kwargs))

    def __repr__(self) -> str:
        return spell(f"recipes.{self.maker.__name__}", self.args, dict(self.kwargs))


RecipeLike: TypeAlias = Recipe | Choice | Sequence["RecipeLike"]


def recipe(
    opinions: Callable[Concatenate[Network, _P], Iterable[Opinion]],
) -> Callable[_P, Recipe]:
    """Turn `f(net, **options) -> opinions` into `f(**options) -> Recipe`."""
    signature = inspect.signature(opinions)
    signature = signature.replace(
        parameters=list(signature.parameters.values())[1:], return_annotation=Recipe
    )

    @functools.wraps(opinions)
    def maker(*args: _P.args, **kwargs: _P.kwargs) -> Recipe:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            for check in getattr(signature.parameters[name].annotation, "__metadata__", ()):
                check(name, value)
        return Recipe(maker, args, tuple(kwargs.items()))

    maker.__signature__ = signature  # type: ignore[attr-defined]
    return maker


def opinions_of(given: RecipeLike, net: Network) -> Iterator[Opinion]:
    """The opinions of a recipe, an initializer, a function of a layer, or a list of these."""
    if isinstance(given, Recipe):
        yield from given.opinions(net)
    elif isinstance(given, list | tuple):
        for each in given:
            yield from opinions_of(each, net)
    else:
        check_choosable("recipe", given)
        assert callable(given)
        if is_initializer(given):
            layers = require(kernels(net), repr(given), "dense or conv layer")
            yield from weights(layers, given, "for every kernel")
        else:
            yield from weights(net.layers, given, "chosen by a function")


def weights(layers: Iterable[Layer], choice: Choice, reason: str) -> Iterator[Opinion]:
    """Give these layers' weights an initializer, with their true fans."""
    for layer in layers:
        if (initializer := _choose(choice, layer)) is not None:
            fitted = initializer.for_layer(layer.fan_in, layer.fan_out, layer.groups)
            yield Opinion(layer.kernel_part, fitted, reason, layer)


def biases(layers: Iterable[Layer], choice: Choice, reason: str) -> Iterator[Opinion]:
    """Give these layers' biases an initializer, with the fans of their kernels."""
    for layer in layers:
        if layer.bias_part and (initializer := _choose(choice, layer)) is not None:
            leaf, view = layer.bias_part
            part = Part(leaf, view.with_axes((view.axes[0], (), view.axes[1])))
            yield Opinion(
                part, initializer.for_layer(layer.fan_in, layer.fan_out, 1), reason, layer
            )


def leaves(net: Network, paths: Iterable[str], choice: Choice, reason: str) -> Iterator[Opinion]:
    """Give whole leaves an initializer, which sees only their shapes."""
    wanted = set(paths)
    for leaf, (path, array) in enumerate(zip(net.template.paths, net.template.arrays, strict=True)):
        if path in wanted:
            yield Opinion(Part(leaf, View.of(array.shape)), as_initializer(choice), reason)


def kernels(net: Network) -> list[Layer]:
    return [layer for layer in net.layers if layer.is_kernel]


def of_kind(net: Network, *kinds: str) -> list[Layer]:
    return [layer for layer in net.layers if layer.kind in kinds]


def with_role(net: Network, *roles: str) -> list[Layer]:
    return [layer for layer in net.layers if layer.role in roles]


def require(layers: list[Layer], who: str, what: str) -> list[Layer]:
    """Refuse a recipe that does not fit the model."""
    if not layers:
        raise ValueError(
            f"{who} does not fit this model, which has no {what}. print(net) shows what was "
            "found, and net.override corrects it."
        )
    return layers


def is_initializer(function: Any) -> bool:
    """Whether a function takes a key and a shape, and not one argument."""
    if isinstance(function, Initializer):
        return True
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [p.default is p.empty for p in positional][1:2] == [True]


def check_choosable(name: str, given: Any) -> None:
    """Refuse what is no initializer or function, and a constructor that was not called."""
    if not callable(given):
        raise TypeError(
            f"{name} must be an initializer such as jinit.he_normal(), a recipe such as "
            f"jinit.recipes.auto(), or a function; got {given!r}."
        )
    module = getattr(given, "__module__", None) or ""
    from_jax = module.endswith("nn.initializers") and "<locals>" not in given.__qualname__
    ours = module.startswith("jinit.") and hasattr(given, "__wrapped__")
    if ours or (from_jax and given.__name__ not in ("zeros", "ones")):
        raise TypeError(f"{name} is {given.__name__} itself. Call it: {given.__name__}().")


def _choose(choice: Choice, layer: Layer) -> Initializer | None:
    chosen = choice if is_initializer(choice) else choice(layer)
    if chosen is None:
        return None
    check_choosable(f"The choice for {layer.path}", chosen)
    return as_initializer(chosen)
