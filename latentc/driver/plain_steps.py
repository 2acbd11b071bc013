"""Recognises the rewritten graphs that `CapturedStep` can replay: decode steps that never need the host."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from ..ir import op_class
from ..ir import torch_internals as internals
from ..ir.checks import INTEGERS
from ..ir.op import named_arguments
from ..ir.reader import Reader
from ..ir.torch_internals import example_of
from ..ir.verifier import nodes_of
from ..passes.analysis.views import VIEWS
from ..passes.graph import arguments, op_name, written_by
from ..runtime.capture import DEFERRING_OPS, MOST_TOKENS, PlainStep
from .host_integers import can_move, is_integer

# With the pointwise ops, these are known neither to wait for the device nor to read the host's memory.
_CAPTURABLE = VIEWS | frozenset({
    "__and__", "__or__", "_safe_softmax", "add_", "all", "amax", "amin", "any", "arange", "argmax", "bmm", "cat",
    "copy_", "cummax", "cumsum", "diff", "einsum", "embedding", "floor_divide", "full", "full_like", "gather", "index",
    "index_copy_", "index_select", "layer_norm", "linear", "masked_fill", "matmul", "max", "mean", "min", "mm",
    "new_full", "new_ones", "new_zeros", "ones", "ones_like", "outer", "pad", "polar", "repeat_interleave", "rms_norm",
    "roll", "scalar_tensor", "scatter", "scatter_add", "searchsorted", "softmax", "sort", "stack", "sum", "topk",
    "unfold", "view_as_complex", "view_as_real", "where", "zeros", "zeros_like",
})  # fmt: skip


def plain_step(graph: fx.Graph, held: Collection[fx.Node] = ()) -> PlainStep | None:
    """Whoever has `held` inputs at fixed addresses captures the step anew for each set of sizes and integers."""
    queries = [example_of(named_arguments(node)["q"]) for node in nodes_of(graph, Reader)]
    if not queries or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    device, inputs = queries[0].device, dict(enumerate(graph.find_nodes(op="placeholder")))
    if not all(node.op == "output" or _is_capturable(node, device, bool(held)) for node in graph.nodes):
        return None
    if any(math.prod(q.shape[bool(held) : 2]) > MOST_TOKENS for q in queries) or not _has_own_results(graph):
        return None
    integers = [place for place, node in inputs.items() if is_integer(node)]
    inputs = {place: node for place, node in inputs.items() if place not in integers}
    changed = {_memory(target) for node in graph.nodes for target in written_by(node)}
    written = [place for place, node in inputs.items() if _memory(node) in changed]
    on_host = [place for place, node in inputs.items() if _is_for_the_host(node)]
    fixed = [place for place, node in inputs.items() if internals.has_static_address(node) or node in held]
    fixed = sorted({*fixed, *on_host})
    copied = sorted(inputs.keys() - fixed)
    if any(place in written or not example_of(inputs[place]).is_contiguous() for place in copied):
        return None
    sharers = Counter(map(_memory, inputs.values()))
    alone = [place for place in written if place not in on_host and sharers[_memory(inputs[place])] == 1]
    counters = [place for place in alone if example_of(inputs[place]).numel() == 1]
    return PlainStep(device, fixed, copied, on_host, written, counters, integers)


def _memory(node: fx.Node) -> torch.UntypedStorage:
    return example_of(node).untyped_storage()


def _has_own_results(graph: fx.Graph) -> bool:
    """Whether a copy of each result serves as well as the result."""
    results = graph.output_node().args[0]
    if not isinstance(results, (tuple, list)) or not all(isinstance(node, fx.Node) for node in results):
        return False
    tensors: list[Any] = [node for node in results if not is_integer(node)]
    dense = {_memory(node) for node in tensors if example_of(node).is_contiguous()}
    given = {_memory(node) for node in graph.find_nodes(op="placeholder") if not is_integer(node)}
    return len(dense - given) == len(tensors)


def _is_for_the_host(node: fx.Node) -> bool:
    return node.op == "placeholder" and bool(node.users) and {user.target for user in node.users} <= DEFERRING_OPS


def _is_capturable(node: fx.Node, device: torch.device, by_sizes: bool) -> bool:
    if node.target in DEFERRING_OPS:
        return True
    if node.target is internals.SET_GRAD_ENABLED:
        return node.args[0] is torch.is_grad_enabled()
    if is_integer(node):
        return by_sizes or can_move(node)
    given = example_of(node)
    for tensor in () if given is None and op_class(node) else internals.tree_leaves(given):
        if not isinstance(tensor, Tensor):
            return False
        if not by_sizes and not all(isinstance(n, int) for n in (*tensor.shape, *tensor.stride())):
            return False
        if tensor.device != device and not _is_for_the_host(node):
            return False
    if op_class(node):
        return not named_arguments(node).get("checked")
    if op_name(node) in ("index", "index_put"):
        return all(index is None or example_of(index).dtype in INTEGERS for index in arguments(node)["indices"])
    if node.op == "placeholder" or node.target in (internals.keep_in_memory(), torch.tensor):
        return True
    return op_name(node) in _CAPTURABLE or torch.Tag.pointwise in getattr(node.target, "tags", ())
