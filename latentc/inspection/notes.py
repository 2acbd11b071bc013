"""Advice about a graph that the passes cannot improve as it is."""

from torch import fx

from ..ir.source import place_of
from ..passes.graph import descendants


def notes_on(graph: fx.Graph) -> list[str]:
    """`graph` is Dynamo's."""
    return [
        f"the experts at {place_of(node)} run in a Python loop, which breaks the graph; "
        'load the model with experts_implementation="grouped_mm" to get one moe op a layer'
        for node in graph.nodes
        if _called(node) == "one_hot" and _lists_experts_for_a_loop(node)
    ]


def _called(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)) if node.op.startswith("call") else ""


def _lists_experts_for_a_loop(one_hot: fx.Node) -> bool:
    """Whether the graph ends with a mask `[experts, ...]` of each token's choices, and with which experts have any."""
    masks = [user for user in one_hot.users if _called(user) == "permute" and any(u.op == "output" for u in user.users)]
    return any(_called(node) in ("greater", "gt", "any") for mask in masks for node in descendants(mask, bool))
