"""Replaces routed experts, their weighted sum, the shared experts and their reductions by one `moe` op."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ...ir import Moe, op_class
from ...ir.checks import FLOATS, expect_group
from ...ir.index_checks import CheckIndices
from ...ir.op import named_arguments
from ...ir.reductions import collective, reduction_after, summing_group
from ...ir.verifier import leaves_sum_to_caller, nodes_of
from ..analysis.access import Access, ScaleFactor, size_of
from ..analysis.materialise import Materialiser
from ..analysis.packed_views import packed_view
from ..analysis.tracer import Tracer
from ..analysis.views import COPIES, RESHAPES, SCATTERS
from ..builder import Builder
from ..graph import Decline, Writes, is_pure, is_size, is_tensor, op_name, remove_dead_code, shape, storages, value
from ..manager import Context, Declined
from .called_experts import CalledExperts
from .candidates import combinations
from .counts import Beyond
from .layers import NotExperts, RoutedExperts, is_grouped_product
from .mlps import Axes, Mlp, parse_shared
from .routing import Routing, routers_choice


@dataclass(frozen=True)
class _Tail:
    """What follows the weighted sum, up to `end`."""

    end: fx.Node
    nodes: tuple[fx.Node, ...] = ()
    shared: fx.Node | None = None  # a term that is added, before any reduction of its own
    routed_group: str | None = None
    shared_group: str | None = None


def match_moe(graph: fx.Graph, context: Context) -> int:
    matches = 0
    writes, declined_before = Writes(graph), len(context.declined)
    judged = set()
    for total, product in combinations(graph).items():
        if product not in judged and total.users:
            with contextlib.suppress(NotExperts):
                with context.attempt("experts", total):
                    _rewrite(total, writes, value(product).dtype)
                    matches += 1
                judged.add(product)
    for call in filter(leaves_sum_to_caller, nodes_of(graph, Moe)):
        # It runs as an op in any case, so nothing is reported.
        for tail in reversed(list(_tails(call))[1:]):
            if tail.shared is None or named_arguments(call).get("shared_gate_weight") is None:
                with contextlib.suppress(Decline):
                    _replace(call, tail, writes, value(call).dtype)
                    matches += 1
                    break
    left = next(filter(is_grouped_product, graph.nodes), None)
    if left is not None and len(context.declined) == declined_before:
        reason = (
            "their products do not go straight from a sort into a weighted sum by token; "
            "a bias, a norm or a graph break, as from bincount, may lie between"
        )
        context.declined.append(Declined.at(left, "experts", reason))
    return matches


def _rewrite(total: fx.Node, writes: Writes, products: torch.dtype) -> None:
    """`products` is the type in which the model multiplies."""
    if op_name(total) in SCATTERS:
        tracer = Tracer(total, writes, min(products, value(total).dtype, key=lambda dtype: dtype.itemsize))
        if tracer.constant(RoutedExperts(tracer, total).base) != 0:
            total = _added_apart(total)
    shortest, *longer = _tails(total)
    for tail in reversed(longer):
        with contextlib.suppress(Decline):
            return _replace(total, tail, writes, products)
    _replace(total, shortest, writes, products)


def _added_apart(total: fx.Node) -> fx.Node:
    """Rows that are added to another result, such as a shared expert's, are added to zeros first."""
    build, base = Builder(total), total.all_input_nodes[0]
    routed = build.call(total.target, build.zeros_like(base), *total.args[1:], **total.kwargs)
    build.replace(total, build.add(routed, base))
    total.graph.erase_node(total)
    return routed


def _tails(total: fx.Node) -> Iterator[_Tail]:
    """Ever longer stretches that the op may cover: a reduction, an added term, and a reduction of both."""
    tail = _Tail(_after_views(total))
    yield tail
    while (user := _only_user(tail.end)) is not None:
        if (group := summing_group(user)) and not tail.routed_group and not tail.shared_group:
            wait = _only_user(user)
            if wait is None or collective(wait) != "wait_tensor":
                return
            shared_group = None if tail.shared is None else group
            tail = _Tail(_after_views(wait), (*tail.nodes, user, wait), tail.shared, group, shared_group)
        elif tail.shared is None and (other := _other_term(user, tail.end)) is not None:
            tail = _with_term(dataclasses.replace(tail, end=_after_views(user), nodes=(*tail.nodes, user)), other)
        else:
            return
        yield tail


def _with_term(tail: _Tail, term: fx.Node) -> _Tail:
    wait = term
    while _keeps_order(wait) and len(wait.users) == 1:
        wait = wait.all_input_nodes[0]
    reduction: Any = wait.args[0] if collective(wait) == "wait_tensor" and len(wait.users) == 1 else None
    group = summing_group(reduction)
    if group is None or tail.routed_group not in (None, group):
        return dataclasses.replace(tail, shared=term)
    return _Tail(tail.end, (*tail.nodes, reduction, wait), reduction.args[0], tail.routed_group, group)


def _only_user(node: fx.Node) -> fx.Node | None:
    users = [user for user in node.users if not is_size(user)]
    return users[0] if len(users) == 1 else None


def _keeps_order(node: fx.Node) -> bool:
    if op_name(node) not in RESHAPES | COPIES or not is_pure(node) or not is_tensor(node.args[0]):
        return False
    source, result = value(node.all_input_nodes[0]), value(node)
    rounds = op_name(node) in COPIES and result.dtype in FLOATS
    return source.device == result.device and (source.dtype == result.dtype or rounds)


def _after_views(node: fx.Node) -> fx.Node:
    while (user := _only_user(node)) is not None and _keeps_order(user) and user.args[0] is node:
        node = user
    return node


def _other_term(addition: fx.Node, term: fx.Node) -> fx.Node | None:
    terms = addition.all_input_nodes
    adds = op_name(addition) == "add" or (op_name(addition) == "add_" and addition.args[0] is term)
    if not adds or addition.kwargs or len(terms) != 2 or not all(map(is_tensor, terms)):
        return None
    return terms[terms[0] is term] if shape(terms[0]) == shape(terms[1]) else None


def _replace(total: fx.Node, tail: _Tail, writes: Writes, products: torch.dtype) -> None:
    dtype = _working_dtype(total, tail)
    if products.itemsize > dtype.itemsize:
        raise Decline(f"their result is rounded to {dtype}")
    build = Materialiser(Tracer(tail.end, writes, rounding=products))
    routed = CalledExperts(build.tracer, total) if op_class(total) else RoutedExperts(build.tracer, total)
    if reduction_after(tail.end) is not None:
        raise Decline("their result is summed across ranks in a way that the op cannot take over")
    if isinstance(routed, CalledExperts):
        matrices, operands, working = {}, dict(routed.operands), value(total).dtype
    else:
        matrices = _matrices(build, routed.mlp, routed.experts)
        operands, working = (
            {"activation": routed.mlp.activation, "limit": routed.mlp.limit},
            value(matrices["gate_weight"]).dtype,
        )
    if tail.shared is not None:
        if operands.get("products") == "fp8":
            raise Decline("the op would round the other term's rows too")
        shared = _matrices(build, parse_shared(build.tracer, tail.shared, routed.mlp, routed.tokens))
        views = [packed_view(matrix, tail.end, writes) for matrix in shared.values()]
        if len({view and view.storage for view in views}) > 1:
            raise Decline("the other term's weights are packed in different ways")
        matrices |= {f"shared_{name}": matrix for name, matrix in shared.items()}
    if any(value(matrix).dtype != working for matrix in matrices.values()):
        raise Decline("their weights differ in dtype")
    operands["hidden"] = build.cast(build.tensor(routed.mlp.source, routed.tokens, routed.mlp.size), working)
    routing, proved = _routing(build, routed, tail)
    operands |= matrices | routing
    if len({value(tensor).device for tensor in operands.values() if is_tensor(tensor)}) > 1:
        raise Decline("their tensors are on several devices")
    out = build.op(Moe, **operands)
    out.meta["stack_trace"] = total.meta.get("stack_trace")
    build.replace(tail.end, build.reshaped(out, shape(tail.end)))
    if routed.beyond is Beyond.REJECTED and not proved:
        # The op would skip an id that names no expert, whereas looking up its weights is an error.
        before = Materialiser(Tracer(out, writes))
        ids, experts = before.tensor(routed.ids, routed.tokens, routed.slots), size_of(routed.experts)
        before.op(CheckIndices, indices=ids, size=experts, wrap=routed.wraps, what="an expert")
    remove_dead_code(total.graph, {*routed.spent, *tail.nodes})


def _working_dtype(total: fx.Node, tail: _Tail) -> Any:
    """The narrowest dtype on the way from the sum to the end of the tail."""
    node, dtypes = total, [value(total).dtype]
    while node is not tail.end:
        node = _only_user(node) or tail.end
        dtypes.append(value(node).dtype)
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def _matrices(build: Materialiser, mlp: Mlp, experts: Axes | None = None) -> dict[str, Any]:
    def viewed(weight: Access, *groups: Axes) -> fx.Node:
        matrix = build.tensor(weight, *([] if experts is None else [experts]), *groups)
        held = {storage for step in build.tracer.trail(weight) for storage in storages(step.node)}
        if not storages(matrix) <= held or weight.dtype not in FLOATS:
            raise Decline("their weights cannot be viewed as one matrix of floats an expert")
        return build.cast(matrix, weight.dtype)

    return {
        "gate_weight": viewed(mlp.gate, mlp.width, mlp.size),
        "up_weight": viewed(mlp.up, mlp.width, mlp.size),
        "down_weight": viewed(mlp.down, mlp.size, mlp.width),
    }


def _routing(build: Materialiser, routed: RoutedExperts | CalledExperts, tail: _Tail) -> tuple[dict[str, Any], bool]:
    """The op's arguments, and whether the ids are proved to be a router's choice."""
    local, experts = Routing(routed.ids, routed.weights), size_of(routed.experts)
    operands: dict[str, Any] = {}
    choice = None
    if group := tail.routed_group or tail.shared_group:
        sharding = "partial" if tail.routed_group else "replicated"
        # A further weight might be this rank's own.
        if tail.routed_group and experts.is_Integer and not routed.further_weights:
            ranks = expect_group(group)
            looked_up = routed.beyond is not Beyond.SKIPPED
            choice = routers_choice(build.tracer, local, int(experts), ranks.rank(), ranks.size(), looked_up)
        operands = {"group": group, "sharding": "experts" if choice else sharding}
        operands["shared_partial"] = tail.shared_group is not None
    if choice is None and experts.is_Integer:
        choice = routers_choice(build.tracer, local, int(experts))
    ids, weights = (build.tensor(part, routed.tokens, routed.slots) for part in choice or local)
    if routed.further_weights or routed.factor != 1 or value(weights).dtype not in FLOATS:
        weights = build.cast(weights, torch.promote_types(value(build.anchor).dtype, torch.float32))
        further = [ScaleFactor(weight) for weight in routed.further_weights]
        weights = build.scaled_by(weights, routed.factor, further, routed.tokens, routed.slots)
    if choice is None and routed.beyond is Beyond.LAST:
        ids = build.where(build.eq(ids, experts), build.sub(ids, 1), ids)
    if choice is None and routed.wraps:
        # Indexing counts a negative id from the end, whereas the op would skip it.
        ids = build.wrapped(ids, experts)
    return operands | {"expert_ids": ids, "expert_weights": weights}, choice is not None
