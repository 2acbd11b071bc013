"""`dist.all_reduce(x)` arrives as a functional all-reduce and a copy back into `x`. For a temporary, the copy goes."""

from torch import fx

from ...ir.reductions import collective
from ..builder import Builder
from ..graph import aliases, is_pure, is_size, op_name, shape, value
from ..manager import Context


def functionalise_reductions(graph: fx.Graph, context: Context) -> None:
    for copy in [node for node in graph.nodes if op_name(node) == "copy_"]:
        result = copy.args[1]
        if not isinstance(result, fx.Node) or collective(result) != "wait_tensor" or len(result.users) > 1:
            continue
        earlier = [alias for alias in aliases(copy) if alias < copy]
        read_later = any(copy < user and not is_size(user) for alias in earlier for user in alias.users)
        same_kind = shape(result) == shape(copy) and value(result).device == value(copy).device
        if is_pure(earlier[0]) and same_kind and not read_later:
            Builder(copy).replace(copy, result)
            graph.erase_node(copy)
