"""`program -> graph of layers`, with a use for every trainable leaf that is understood."""

import dataclasses
from collections.abc import Collection, Iterable

from jinit.graph.primitives import SUMS
from jinit.graph.program import Program, Value, origin
from jinit.structure.kinds import Kind
from jinit.structure.nodes.condensing import WeightRead, condense
from jinit.structure.nodes.graph import Graph, Node, Unknown
from jinit.structure.nodes.steps import Explainer
from jinit.structure.patterns.applications import Recognizer
from jinit.structure.patterns.norms import StateKind, find_norms
from jinit.structure.patterns.pointwise import Regions
from jinit.structure.patterns.uses import Use, find_uses, whole_leaf
from jinit.structure.weights.forms import OPAQUE, PLAIN, Form
from jinit.structure.weights.reader import WeightReader
from jinit.structure.weights.signals import Signals


@dataclasses.dataclass(frozen=True)
class Reading:
    """What is read off a program once, before any fact is derived or overridden."""

    program: Program
    graph: Graph
    uses: dict[Use, Node | None]
    """Each with its node. For a table, a slope or a loose bias, that is the node that reads it."""
    trainable: list[int]
    state: dict[int, StateKind]
    unplaced: dict[int, str]
    """The trainable leaves that no layer has, and why."""


def read_model(program: Program, trainable: Collection[int]) -> Reading:
    signals = Signals(program, trainable)
    norms = find_norms(program, signals)
    signals.forget(norms.state)
    regions = Regions(program, signals)
    reader = WeightReader(signals, regions, norms.by_op)
    recognizer = Recognizer(signals=signals, regions=regions, norms=norms, reader=reader)

    outputs = [value for value in program.outputs if value not in norms.updates]
    steps = Explainer(recognizer, find_uses(program, recognizer)).explain_all(outputs)
    graph, weight_reads = condense(program, steps, recognizer)

    estimates: dict[int, StateKind] = dict.fromkeys(reader.estimates, "estimate")
    state = norms.state | estimates
    reasons: dict[int, str] = {}
    for unknown in graph.unknown:
        reasons |= dict.fromkeys(unknown.leaves, _why_unknown(unknown, recognizer))
    uses: dict[Use, Node | None] = {}
    for node in graph.nodes + graph.adapters:
        uses |= dict.fromkeys(node.uses, node)
    taken = _leaves_in(uses) | state.keys() | reasons.keys()
    if not taken.issuperset(trainable):
        uses |= _extras(program, weight_reads, recognizer, taken)

    weights = sorted(set(trainable) - state.keys())
    unplaced = {}
    for leaf in sorted(set(weights) - _leaves_in(uses)):
        is_used = bool(program.leaves[leaf].consumers)
        unplaced[leaf] = reasons.get(leaf, "is used, but by no layer" if is_used else "is not used")
    return Reading(
        program=program, graph=graph, uses=uses, trainable=weights, state=state, unplaced=unplaced
    )


def _leaves_in(uses: Iterable[Use]) -> set[int]:
    leaves = set()
    for use in uses:
        gain = use.form.gain.part if use.form.gain else None
        leaves |= {part.leaf for part in (use.part, use.bias_part, gain) if part}
    return leaves


def _extras(
    program: Program, weight_reads: list[WeightRead], recognizer: Recognizer, taken: set[int]
) -> dict[Use, Node | None]:
    """A use for each leaf that a known node reads, or that the model returns."""
    signals, taken = recognizer.signals, set(taken)
    found: dict[Use, Node | None] = {}

    def add(weight: Value, read: WeightRead | None) -> None:
        for position in sorted(signals.leaves_of(weight) - taken):
            is_leaf = origin(weight) in signals.positions
            taken.add(position)
            leaf = program.leaves[position]
            form = PLAIN if is_leaf else _form_of(weight, position, recognizer)
            kind = _kind_of_extra(leaf, read, recognizer)
            found[whole_leaf(kind, position, leaf, form)] = read.node if read else None

    for read in weight_reads:
        add(read.weight, read)
    for output in signals.weights_among(program.outputs):
        add(output, None)
    return found


def _form_of(weight: Value, leaf: int, recognizer: Recognizer) -> Form:
    understood = recognizer.reader.read(weight)
    for term in understood.terms if understood else ():
        if term.leaf == leaf and term.form.is_affine and not term.form.gain:
            return Form(factor=term.form.factor, offset=term.form.offset)
    return OPAQUE


def _kind_of_extra(leaf: Value, read: WeightRead | None, recognizer: Recognizer) -> Kind:
    if read and read.weight in recognizer.regions.slopes.values():
        return "slope"
    weight = recognizer.reader.read(read.weight) if read else None
    varying = len(weight.varying_axes) if weight else sum(size > 1 for size in leaf.shape)
    is_added = read is not None and read.op is not None and read.op.name in SUMS
    return "bias" if is_added and varying <= 1 else "table"


def _why_unknown(unknown: Unknown, recognizer: Recognizer) -> str:
    op = unknown.node.op
    for weight in recognizer.signals.weights_among(op.inputs if op else []):
        if recognizer.reader.read(weight) is None:
            last = origin(weight).made_by
            return f"goes through {last} before it meets the signal, as no known weight does"
    return f"meets the signal in {unknown.what}, as no known layer does"
