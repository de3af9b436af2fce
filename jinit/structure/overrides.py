"""A user's corrections to what `trace` found."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from jinit.common.arguments import check_choice
from jinit.frameworks import paths
from jinit.graph.program import Op, Program
from jinit.graph.views import View
from jinit.initializers.activations import as_activation
from jinit.initializers.fans import Layout
from jinit.structure.analysis import Analysis
from jinit.structure.layer import Columns, Kind, Layer, Part, Role, Site

_FACTS = [field.name for field in dataclasses.fields(Layer) if field.repr and field.name != "path"]


class Override(NamedTuple):
    """The layers under `path` have these facts."""

    path: str
    block: int | None
    facts: Mapping[str, Any]

    def apply(self, analysis: Analysis, program: Program, leaves: Sequence[str]) -> Analysis:
        """The corrected analysis of a program whose leaves have these paths."""
        path, facts = self.path, _checked(dict(self.facts))
        layers, unplaced = list(analysis.layers), dict(analysis.unplaced)
        for leaf, name in enumerate(leaves):
            if "kind" in facts and name in unplaced and paths.names_leaf(path, name):
                del unplaced[name]
                layers.append(_declared_layer(name, leaf, program))
        chosen = [
            x for x in layers if paths.matches(path, x.path) and self.block in (None, x.block)
        ]
        if not chosen:
            if any(paths.matches(path, name) for name in leaves):
                raise ValueError(f"{path!r} is no layer. To make it one, name it and give a kind.")
            raise ValueError(paths.no_match(path, leaves))
        if "closes_residual" in facts:
            facts.setdefault("ends_branch", facts["closes_residual"])
        layers = [dataclasses.replace(x, **facts) if x in chosen else x for x in layers]
        return analysis._replace(layers=layers, unplaced=unplaced)


def _checked(facts: dict[str, Any]) -> dict[str, Any]:
    checks: dict[str, Callable[[Any], object]] = {
        "kind": lambda kind: check_choice("kind", kind, get_args(Kind)),
        "role": lambda role: check_choice("role", role, (*get_args(Role), None)),
        "fan_in": lambda fan: Layout(fan_in=fan),
        "fan_out": lambda fan: Layout(fan_out=fan),
    }
    for name, value in facts.items():
        check_choice("A fact", name, _FACTS)
        checks.get(name, bool)(value)
    functions = {k: as_activation(v) for k, v in facts.items() if v and k.endswith("activation")}
    return facts | functions


def _declared_layer(path: str, leaf: int, program: Program) -> Layer:
    """A layer that the user vouches for. Replay cannot reach it."""
    value = program.leaves[leaf]
    shape = (1,) * (2 - len(value.shape)) + value.shape
    view = View.of((1, *shape))
    op = Op("declared", [], [value], {}, ())
    site = Site(op, value, value, value, view, (1, 1, shape[-1]), Columns(shape[-1], 0, shape[-1]))
    fan_in, fan_out = (Layout().fan(side, shape) for side in ("fan_in", "fan_out"))
    part = Part(leaf, view)
    return Layer(
        path=path, kind="dense", fan_in=fan_in, fan_out=fan_out, kernel_part=part, site=site
    )
