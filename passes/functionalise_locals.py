"""An in-place op on a temporary that nothing else sees afterwards becomes its out-of-place twin."""

from torch import fx

from .builder import Builder
from .graph import aten, is_unseen_after, op_name
from .index_errors import SCATTERS, keep_index_errors
from .manager import Context

_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "relu", "tanh", "exp", "clamp", "clamp_min", "tril", "triu")
_MASKING = ("masked_fill", "scatter", "scatter_add", "logical_and", "logical_or", "logical_not", "bitwise_not")
_OUT_OF_PLACE = {f"{name}_": name for name in (*_ARITHMETIC, *_MASKING, "bitwise_and", "bitwise_or")}
_OUT_OF_PLACE |= {"__iand__": "__and__", "__ior__": "__or__"}


def functionalise_locals(graph: fx.Graph, context: Context) -> int:
    matches = 0
    # Last first, so that a chain of them is not evaluated again for each link.
    for node in [node for node in reversed(graph.nodes) if op_name(node) in _OUT_OF_PLACE]:
        if not is_unseen_after(node):
            continue
        build = Builder(node)
        build.replace(node, build.call(getattr(aten, _OUT_OF_PLACE[op_name(node)]), *node.args, **node.kwargs))
        graph.erase_node(node)
        matches += 1
    keep_index_errors(graph, SCATTERS)
    return matches
