"""Rough data flow: what a value reaches, or comes from, short of the nearest products."""

from collections.abc import Iterable, Iterator

from torch import fx

from ...ir import RankSelection, op_class
from ...ir import torch_internals as internals
from ...passes.analysis.contraction import CONTRACTIONS
from ...passes.graph import descendants, is_size, is_tensor, op_name, value

_TRANSPARENT = ("aten", "prims", "latentc", "_c10d_functional", "c10d")


def is_opaque(node: fx.Node) -> bool:
    """Whether this is a kernel whose arithmetic the graph does not show."""
    if node.op != "call_function" or not hasattr(node.target, "namespace"):
        return False
    name = op_name(node)
    is_library_kernel = name.startswith("_") and ("attention" in name or "_mm" in name)
    return is_library_kernel or node.target.namespace not in _TRANSPARENT


def is_matrix_product(node: fx.Node) -> bool:
    return op_name(node) in CONTRACTIONS and op_name(node) != "sum"


def is_heavy(node: fx.Node) -> bool:
    """Whether this is a product, an attention or a kernel, beyond which a value is no longer itself."""
    if op_class(node) is not None:
        return op_class(node) is not RankSelection
    return is_matrix_product(node) or is_opaque(node) or op_name(node) == "scaled_dot_product_attention"


def ahead(start: fx.Node) -> list[fx.Node]:
    """In graph order, the heavy nodes included."""
    return sorted(descendants(start, lambda node: not is_heavy(node) and not is_size(node)))


def before(starts: Iterable[fx.Node]) -> Iterator[fx.Node]:
    """`starts` and what leads to them, nearest first, the heavy nodes included."""
    pending = list(starts)
    seen = set(pending)
    for node in pending:
        yield node
        if not is_heavy(node) and not is_size(node):
            pending += [source for source in node.all_input_nodes if source not in seen]
            seen.update(node.all_input_nodes)


def leaves_graph(reached: Iterable[fx.Node]) -> bool:
    return any(node.op == "output" for node in reached)


def tensor_arguments(node: fx.Node) -> list[fx.Node]:
    """In their order, with repeats."""
    return list(filter(is_tensor, internals.tree_leaves((node.args, node.kwargs))))


def float_arguments(node: fx.Node, least_rank: int = 0) -> list[fx.Node]:
    floats = (argument for argument in tensor_arguments(node) if value(argument).is_floating_point())
    return [argument for argument in floats if value(argument).ndim >= least_rank]


def kernel_name(node: fx.Node) -> str:
    name = str(node.target).removesuffix(".default")
    return "a Triton kernel" if name.startswith("triton_kernel_wrapper") else name
