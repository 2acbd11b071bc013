"""Routed experts that the matcher has left in a graph, or that run around it."""

from collections import Counter
from collections.abc import Iterator

import sympy
import torch
from torch import fx

from ...integrations.foreign_modules import remedy_for
from ...ir import Moe, op_class
from ...ir.source import module_of, place_of
from ...ir.verifier import nodes_of
from ...passes import Declined
from ...passes.analysis.lineage import origin
from ...passes.graph import arguments, is_tensor, op_name, shape, value
from .breaks import CompiledCall, has_loop
from .flow import ahead, before, float_arguments, is_heavy, is_opaque, kernel_name, leaves_graph, tensor_arguments
from .modules import IN_A_LOOP, STACK_THEM


def missed_experts(graph: fx.Graph, call: CompiledCall) -> Iterator[Declined]:
    for router in filter(_is_router, graph.nodes):
        reached = ahead(router)
        if any(op_class(node) is Moe for node in reached):
            continue
        count = shape(router.all_input_nodes[0])[-1]
        if reason := _why_not(reached, count):
            yield Declined.at(router, "experts", reason)
        elif leaves_graph(reached) and (cause := call.break_after) and _loops_over(call, count):
            yield cause.cut("experts", IN_A_LOOP, place_of(router), module_of(router))
    if call.break_before is not None and not nodes_of(graph, Moe):
        for kernel in filter(_takes_routes_and_experts, graph.nodes):
            yield Declined.at(kernel, "experts", _in_a_kernel(kernel))


def _is_router(node: fx.Node) -> bool:
    """Whether this is a top-k over the few outputs of one matrix."""
    if op_name(node) != "topk":
        return False
    given = arguments(node)
    sizes = shape(given["self"])
    if not sizes or (given["dim"] + 1) % len(sizes) or not sizes[-1].is_Integer or sizes[-1] < 2:
        return False
    products = filter(is_heavy, before([given["self"]]))
    return any(
        value(matrix).ndim == 2 and sizes[-1] in shape(matrix) for p in products for matrix in tensor_arguments(p)
    )


def _why_not(reached: list[fx.Node], count: sympy.Expr) -> str | None:
    """None unless the router's choice meets `count` experts."""
    weighted = [factor for node in reached if op_name(node) in ("mul", "mul_") for factor in float_arguments(node)]
    # The last product of an expert may be all that the choice meets, when it weights the result.
    heavy = {*filter(is_heavy, reached), *(node for factor in weighted for node in _nearest_heavy(factor))}
    stacks = [node for node in sorted(heavy) if any(_is_stack(a, count) for a in _weights_of(node))]
    if kernel := next(filter(is_opaque, stacks), None):
        return _in_a_kernel(kernel)
    alike = Counter((node.target, *(shape(a)[-1:] for a in tensor_arguments(node))) for node in heavy)
    if max(alike.values(), default=0) >= max(count, 3) - (count == 2) and _is_split_by_expert(reached):
        return f"they run one by one, in a Python loop; {STACK_THEM}"
    if stacks:
        return f"they are not one gated MLP between a gather and a weighted sum, or every expert runs; {STACK_THEM}"
    return None


def _nearest_heavy(node: fx.Node) -> list[fx.Node]:
    node = origin(node)
    if op_name(node) in ("add", "index", "index_select"):
        node = origin(node.all_input_nodes[0])
    return [node] if is_heavy(node) else []


def _weights_of(product: fx.Node) -> Iterator[fx.Node]:
    for operand in map(origin, tensor_arguments(product)):
        yield origin(operand.all_input_nodes[0]) if op_name(operand) in ("index", "index_select") else operand


def _is_stack(node: fx.Node, count: sympy.Expr) -> bool:
    return node.op == "placeholder" and value(node).ndim >= 3 and shape(node)[0] == count


def _is_split_by_expert(reached: list[fx.Node]) -> bool:
    """Whether the choice is compared with several numbers, or spread over the experts."""
    numbers = {node.args[1] for node in reached if op_name(node) == "eq" and isinstance(node.args[1], int)}
    return len(numbers) > 1 or any(op_name(node).startswith(("one_hot", "scatter")) for node in reached)


def _in_a_kernel(kernel: fx.Node) -> str:
    remedy = remedy_for([kernel.meta.get("stack_trace") or ""])
    return f"they run in {kernel_name(kernel)}, which the passes cannot see into{remedy}"


def _takes_routes_and_experts(node: fx.Node) -> bool:
    """Whether this is a kernel of each token's ids and weights, and of two stacks of matrices."""
    given = tensor_arguments(node) if is_opaque(node) else []
    ids = {shape(a) for a in given if value(a).ndim == 2 and value(a).dtype in (torch.int32, torch.int64)}
    stacks = Counter(shape(a)[0] for a in given if is_tensor(a) and value(a).ndim >= 3)
    return any(shape(a) in ids for a in given if value(a).is_floating_point()) and max(stacks.values(), default=0) > 1


def _loops_over(call: CompiledCall, count: sympy.Expr) -> bool:
    """Whether the function that takes the router's choice has a loop, and stacks of `count` matrices."""
    for code, names in call.frames[:2]:
        tensors = [held for held in names.values() if isinstance(held, torch.Tensor)]
        if sum(tensor.ndim == 3 and len(tensor) == count for tensor in tensors) > 1 and has_loop(code):
            return True
    return False
