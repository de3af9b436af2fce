"""Each node's role, from what the other passes found. Where several fit, the first here wins."""

from collections.abc import Container, Iterable, Mapping

from jinit.structure.kinds import Role
from jinit.structure.nodes.graph import Graph, Node, upstream
from jinit.structure.passes.attention import Softmaxes, attention_outputs
from jinit.structure.passes.recurrence import find_recurrent
from jinit.structure.passes.residuals import Branch


def find_roles(
    graph: Graph,
    kernels: set[Node],
    branches: list[Branch],
    owners: Mapping[Node, Branch],
    softmaxes: Softmaxes,
    normalized: Container[Node],
    declared: Mapping[Node, Role | None],
) -> dict[Node, Role | None]:
    """`owners` has each node's innermost branch, and `declared` the roles that the user gave."""
    roles = dict(declared)

    def assign(role: Role, nodes: Iterable[Node]) -> None:
        for node in nodes:
            roles.setdefault(node, role)

    assign("adapter", graph.adapters)
    assign("shortcut", (branch.shortcut for branch in branches if branch.shortcut))
    for attention in softmaxes.attention:
        assign("query", attention.queries)
        assign("key", attention.keys)
        assign("value", attention.values)
        assign("relative_position", (node for node in attention.biases if node.kind == "embedding"))
    assign("router", softmaxes.routers)
    joins = {branch.join for branch in branches}
    assign("attention_output", attention_outputs(graph, softmaxes.attention, joins))
    for branch in branches:
        own = [node for node in branch.members if node in kernels and owners.get(node) is branch]
        attends = any(roles.get(node) in ("query", "attention_output") for node in own)
        if branch.depth > 1 and not attends and all(map(_is_dense, own)):
            assign("feed_forward", own)
    assign("recurrent", find_recurrent(graph, in_branches=owners))
    assign("position", filter(_is_position, graph.nodes))

    closers = {node for branch in branches for node in branch.closers}
    last = last_nodes(graph, kernels) & kernels
    assign(
        "head", (node for node in last - closers if node not in owners and node not in normalized)
    )
    return roles


def last_nodes(graph: Graph, kernels: Container[Node]) -> set[Node]:
    """The nodes after which comes no kernel, and nothing that may be one."""
    mixing = [node for node in graph.nodes if node in kernels or node.hides_kernel]
    hidden = upstream(edge.node for node in mixing for edge in node.edges)
    return set(graph.nodes) - hidden


def _is_dense(node: Node) -> bool:
    return all(use.kind == "dense" for use in node.uses)


def _is_position(node: Node) -> bool:
    """An embedding of indices that do not depend on the data, which is added to the signal."""
    is_added = any(reader.kind == "sum" for reader in node.readers)
    return node.kind == "embedding" and not node.controls and is_added
