"""Hands `searchsorted` a real buffer. On a GPU, Inductor 2.11 crashes if the sorted sequence is an expanded view."""

from torch import fx

from ..ir import Materialise
from .builder import Builder
from .graph import op_name
from .manager import Context


def protect_searchsorted(graph: fx.Graph, context: Context) -> int:
    matches = 0
    for node in [node for node in graph.nodes if op_name(node) == "searchsorted"]:
        if node.all_input_nodes[0].op != "placeholder":
            node.update_arg(0, Builder(node).op(Materialise, tensor=node.args[0]))
            matches += 1
    return matches
