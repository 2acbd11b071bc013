"""`dist.all_reduce(x)` arrives as a functional all-reduce and a copy back into `x`. For a temporary, the copy goes."""

from torch import fx

from ...ir.reductions import collective
from ..builder import Builder
from ..graph import is_unseen_after, op_name, shape, value
from ..manager import Context


def functionalise_reductions(graph: fx.Graph, context: Context) -> int:
    matches = 0
    for copy in [node for node in graph.nodes if op_name(node) == "copy_"]:
        result = copy.args[1]
        if not isinstance(result, fx.Node) or collective(result) != "wait_tensor" or len(result.users) > 1:
            continue
        same_kind = shape(result) == shape(copy) and value(result).device == value(copy).device
        if same_kind and is_unseen_after(copy):
            Builder(copy).replace(copy, result)
            graph.erase_node(copy)
            matches += 1
    return matches
