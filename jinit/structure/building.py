"""Put each layer together from its own ops, the facts about its node, and the user's overrides."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from jinit.common.rounding import significant
from jinit.common.types import Argument
from jinit.structure.facts import Declared, Facts
from jinit.structure.kinds import Kind, Role
from jinit.structure.layer import Feed, Layer
from jinit.structure.nodes.graph import Graph, Node
from jinit.structure.overrides import Overridden
from jinit.structure.parts import Region, number_pieces, part_name
from jinit.structure.passes.sources import Source, find_sources
from jinit.structure.patterns.uses import Use
from jinit.structure.sites import unsealed
from jinit.structure.weights.forms import PLAIN


def build_layers(
    graph: Graph, paths: Sequence[str], facts: Facts, overridden: Overridden
) -> dict[Use, Layer]:
    """In execution order."""
    builder = _LayerBuilder(graph, paths, facts, overridden.nodes, overridden.declared)
    return {use: builder.layer(use) for use in builder.uses}


class _LayerBuilder:
    def __init__(
        self,
        graph: Graph,
        paths: Sequence[str],
        facts: Facts,
        nodes: Mapping[Use, Node | None],
        declared: Mapping[Use, Declared],
    ) -> None:
        self._paths = paths
        self._facts = facts
        self._nodes = nodes
        self._declared = declared
        self._adapters = set(graph.adapters)
        self._score_biases = {node for each in facts.attention for node in each.biases}
        self._output_factors = _output_factors(graph)
        self.uses = sorted(nodes, key=self._execution_order)
        self._positions = {use: position for position, use in enumerate(self.uses)}
        self._pieces = number_pieces((self._name(use), use.part) for use in self.uses)
        self._users: dict[Region, dict[tuple[Kind, Role | None], int]] = defaultdict(dict)
        for use in self.uses:
            users, user = self._users[use.part.region], self._kind_and_role(use)
            users[user] = users.get(user, 0) + 1

    def layer(self, use: Use) -> Layer:
        kind, role = self._kind_and_role(use)
        users = self._users[use.part.region]
        others = [user for user, count in users.items() if count > 1 or user != (kind, role)]
        declared = self._declared.get(use, {})
        fields: dict[str, Argument] = {
            "path": self._paths[use.part.leaf],
            "kind": kind,
            "role": role,
            "fan_in": use.fan_in,
            "fan_out": use.fan_out,
            "bias": self._paths[use.bias_part.leaf] if use.bias_part else None,
            "gain": self._paths[use.form.gain.part.leaf] if use.form.gain else None,
            "adapter": use.adapter,
            "ties": tuple(f"{kind} ({role})" if role else kind for kind, role in others),
            "block": use.block,
            "piece": self._pieces.get((self._name(use), use.part.region)),
            "stack": use.stack,
            "groups": use.groups,
            "transposed": use.transposed,
            "kernel_part": use.part,
            "form": PLAIN if "kind" in declared and use.form.is_opaque else use.form,
            "bias_part": use.bias_part,
            "bias_factor": use.bias_factor,
            "tied_kinds": frozenset(kind for kind, _ in others),
            "sites": (use.site,),
        }
        node = self._nodes[use]
        if node and node.stands_for(use) and not use.adapter:
            fields |= self._from_node(use, node)
        elif node and use.kind == "bias":
            fields["norm"] = node.inputs[0].node.norm if node.inputs else node.norm
        if declared.get("closes_residual") and not fields.get("branch_depth"):
            fields["branch_depth"] = 1
        return Layer(**{**fields, **declared})

    def _from_node(self, use: Use, node: Node) -> dict[str, Argument]:
        facts = self._facts
        activation = facts.activations.get(node)
        branch = facts.owners.get(node)
        edge = node.inputs[0] if node.inputs else None
        fields: dict[str, Argument] = {
            "activation": activation.activation if activation else None,
            "activated": unsealed(activation.output) if activation else None,
            "output_factor": _rounded(self._output_factors.get(node, 1.0)),
            "norm": use.norm or facts.norms.get(node),
            "closes_residual": node in facts.closers,
            "ends_branch": node in facts.last_kernels,
            "branch_depth": branch.depth if branch else 0,
            "depth": facts.depths[node],
            "repeats": facts.repeats(node),
            "head_size": facts.head_sizes.get(node),
            "cell": facts.cells.get(node),
        }
        if edge:
            fields["input_activation"] = facts.input_activations.get(edge.node)
            fields["first_input_activation"] = facts.first_input_activations.get(edge.node)
            fields["input_factor"] = _rounded(edge.factor)
        if use in node.uses:
            position = node.uses.index(use)
            fields["sites"] = (use.site, *(copy[position].site for copy in node.copies))
        if node in self._adapters:
            fields["adapter"] = "up" if edge and edge.node in self._adapters else "down"
        elif node.kind == "linear":
            sources = find_sources(node)
            fields |= {"feed": self._feed(sources.first), "later_feed": self._feed(sources.later)}
        return fields

    def _feed(self, source: Source | None) -> Feed | None:
        if source is None:
            return None
        return Feed(position=self._positions[source.node.uses[0]], spacing=source.spacing)

    def _name(self, use: Use) -> str:
        return part_name(self._paths[use.part.leaf], use.block, piece=None)

    def _execution_order(self, use: Use) -> tuple[float, int]:
        node = self._nodes[use]
        return (node.output.index if node else float("inf")), use.block or 0

    def _kind_and_role(self, use: Use) -> tuple[Kind, Role | None]:
        declared = self._declared.get(use, {})
        return declared.get("kind", use.kind), declared.get("role", self._role(use))

    def _role(self, use: Use) -> Role | None:
        node = self._nodes[use]
        if node is None:
            return None
        if use.adapter:
            return "adapter"
        if node.stands_for(use):
            return self._facts.roles.get(node)
        if use.kind != "table" or node.is_layer or node.hides_kernel:
            return None
        if node in self._score_biases:
            return "relative_position"
        if node.kind in ("constant", "join", "choice", "loop"):
            return "token"
        return "position" if node.kind == "shift" else None


def _output_factors(graph: Graph) -> dict[Node, float]:
    """For each node whose readers all take it with the same factor."""
    factors = defaultdict(set)
    edges = [edge for node in graph.nodes + graph.adapters for edge in node.edges]
    for edge in edges + graph.outputs + graph.adapter_outputs:
        factors[edge.node].add(edge.factor)
    return {node: min(found) for node, found in factors.items() if len(found) == 1}


def _rounded(factor: float) -> float:
    """To float32's digits, so that the order of the factors does not show."""
    return significant(factor, digits=6)
