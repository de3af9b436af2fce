"""`python -m benchmarks survey`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

import jinit
from benchmarks.output import Output
from benchmarks.survey import equinox_models, haiku_models, keras_models
from benchmarks.survey.subject import Expected, Subject

Source = Literal["keras", "keras-hub", "haiku", "jraph", "equimo", "flowjax"]

_SOURCES = {
    "keras": keras_models.applications,
    "keras-hub": keras_models.backbones,
    "haiku": haiku_models.nets,
    "jraph": haiku_models.graph_networks,
    "equimo": equinox_models.vision_models,
    "flowjax": equinox_models.flows,
}


def survey(sources: tuple[Source, ...] = get_args(Source), out: Path = Path("results")) -> None:
    """Trace other projects' models, and compare with what their own layer classes say.

    Args:
        sources: The projects. docs/survey.md says how to install them.
        out: Each run makes a new folder in here.
    """
    output = Output(out, "survey")
    rows, mistakes = [], []
    for source in sources:
        for name, load in _SOURCES[source]().items():
            subject = load()
            net = subject.trace()
            mistakes += [f"{name}: {mistake}" for mistake in find_mistakes(subject, net)]
            rows.append({"source": source, "model": name, **_figures(subject, net)})
    output.table(rows)
    if mistakes:
        output.say("\n".join(mistakes))
        sys.exit(1)


def find_mistakes(subject: Subject, net: jinit.Network) -> Iterator[str]:
    for path in _misread(subject, net):
        yield f"{path} should be {subject.leaves[path]}, but is {_found(net.parameters[path])}"
    for sentence in net.unexamined:
        yield f"not examined: {sentence}"
    if (net.branches, net.attentions) != subject.parts:
        yield f"{net.branches} branches and {net.attentions} attentions, for {subject.parts}"


def _figures(subject: Subject, net: jinit.Network) -> dict[str, str]:
    used = [each for each in net.parameters.values() if each.is_trainable and each.is_used]
    placed = [parameter for parameter in used if parameter.uses]
    right = len(subject.leaves) - len(_misread(subject, net))
    return {
        "used weights placed": f"{len(placed)} of {len(used)}",
        "kinds and fans right": f"{right} of {len(subject.leaves)}",
        "branches": f"{net.branches} of {subject.parts.branches}",
        "attentions": f"{net.attentions} of {subject.parts.attentions}",
    }


def _misread(subject: Subject, net: jinit.Network) -> list[str]:
    return [
        path
        for path, expected in subject.leaves.items()
        if expected not in _found(net.parameters[path])
    ]


def _found(parameter: jinit.Parameter) -> set[Expected]:
    if not parameter.is_trainable:
        return {Expected("state")}
    found = set()
    for layer, what, _ in parameter.uses:
        if what == "weight":
            found.add(Expected(layer.kind, fan_in=layer.fan_in if layer.is_kernel else None))
        else:
            found.add(Expected(what))
    return found
