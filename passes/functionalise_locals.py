"""An in-place op on a temporary that nothing else sees afterwards becomes its out-of-place twin."""

from torch import fx

from .analysis.views import RESHAPES, SCATTERS
from .builder import Builder
from .graph import arguments, aten, is_returned, is_unseen_after, op_name, shape, storages, value
from .index_errors import keep_index_errors
from .manager import Context

_ARITHMETIC = (
    "add", "sub", "mul", "div", "neg", "reciprocal", "relu", "silu", "tanh", "exp", "nan_to_num", "clamp", "clamp_min",
    "clamp_max", "tril", "triu",
)  # fmt: skip
_MASKING = ("masked_fill", "logical_and", "logical_or", "logical_not", "bitwise_not", "bitwise_and", "bitwise_or")
_OUT_OF_PLACE = {f"{name}_": name for name in (*_ARITHMETIC, *_MASKING, *SCATTERS)}
_OUT_OF_PLACE |= {"__iand__": "__and__", "__ior__": "__or__"}


def functionalise_locals(graph: fx.Graph, context: Context) -> int:
    matches = 0
    # Last first, so that a chain of them is not evaluated again for each link.
    for node in [node for node in reversed(graph.nodes) if op_name(node) in _OUT_OF_PLACE]:
        whole = node.all_input_nodes[0]
        while not node.users and _is_reshaped_view(whole) and len(whole.users) == 1:
            whole = whole.all_input_nodes[0]
        is_reshaped = whole is not node.all_input_nodes[0]
        if not is_unseen_after(node, whole if is_reshaped else None) or _fills_a_new_cache(node):
            continue
        build = Builder(node)
        result = build.call(getattr(aten, _OUT_OF_PLACE[op_name(node)]), *node.args, **node.kwargs)
        if is_reshaped:
            build.replace_onwards(whole, build.reshaped(result, shape(whole)))
        else:
            build.replace(node, result)
        graph.erase_node(node)
        matches += 1
    keep_index_errors(graph, SCATTERS)
    return matches


def _is_reshaped_view(node: fx.Node) -> bool:
    source = node.all_input_nodes[0] if op_name(node) in RESHAPES else None
    return source is not None and (storages(source), value(source).dtype) == (storages(node), value(node).dtype)


def _fills_a_new_cache(write: fx.Node) -> bool:
    copies_rows = op_name(write) in ("index_copy_", "index_put_") and not arguments(write).get("accumulate")
    return copies_rows and is_returned(write)
