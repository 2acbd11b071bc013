"""A router's small `topk` becomes a sort, which Inductor fuses with the softmax or sigmoid before it.

A stable sort breaks ties as `topk` does on a GPU, in favour of the lowest index.
"""

from collections.abc import Iterator

from torch import fx

from ...ir import Moe, op_class
from ...ir.op import named_arguments
from ...ir.verifier import nodes_of
from ..builder import Builder
from ..graph import Decline, Writes, arguments, is_pure, op_name, shape, value
from ..manager import Context
from .steps import StepSizes
from .store_operands import stored

# Inductor fuses a sort on these only.
DEVICES = ("cuda",)
_MOST_EXPERTS = 256
_MOST_SCORES = 64 * _MOST_EXPERTS
_TOO_LARGE = f"it needs at most {_MOST_EXPERTS} experts and {_MOST_SCORES} scores, and unwritten results"
_PRODUCTS = ("linear", "matmul", "mm", "addmm", "bmm", "einsum", "embedding")


def sort_routes(graph: fx.Graph, context: Context) -> int:
    matches = 0
    writes, sizes, seen = Writes(graph), StepSizes(graph), set[fx.Node]()
    for moe in nodes_of(graph, Moe):
        for node in list(_router(named_arguments(moe)["expert_ids"], seen)):
            if op_name(node) == "topk" and value(node.all_input_nodes[0]).device.type in DEVICES:
                with context.fusing("router's top-k", node):
                    if not _is_small(node, sizes) or writes.to(node):
                        raise Decline(_TOO_LARGE)
                    _sort(node, writes)
                    matches += 1
    return matches


def _router(ids: fx.Node, seen: set[fx.Node]) -> Iterator[fx.Node]:
    """What lies between the router's logits and its choice."""
    pending = [ids]
    while pending:
        node = pending.pop()
        if node not in seen and is_pure(node) and op_name(node) not in ("", *_PRODUCTS):
            seen.add(node)
            pending += node.all_input_nodes
            yield node


def _is_small(node: fx.Node, sizes: StepSizes) -> bool:
    given = arguments(node)
    scores = shape(given["self"])
    return (
        isinstance(given["k"], int)
        and 1 < sizes.count(scores) <= _MOST_SCORES
        and scores[given["dim"]].is_Integer
        and 1 < scores[given["dim"]] <= _MOST_EXPERTS
        and all(op_name(user) == "getitem" for user in node.users)
    )


def _sort(node: fx.Node, writes: Writes) -> None:
    given, build = arguments(node), Builder(node)
    ordered = build.sort(given["self"], stable=True, dim=given["dim"], descending=given["largest"])
    for result in list(node.users):
        whole = build.item(ordered, result.args[1])  # type: ignore[arg-type]
        if len(result.users) == 1 and _scales(user := next(iter(result.users))) and not writes.to(user):
            # On the whole row it joins the sort's launch.
            result, whole = user, build.mul(whole, user.args[1])
        if all(op_class(user) is Moe for user in result.users):
            result.replace_all_uses_with(build.slice(stored(build, whole), given["dim"], 0, given["k"]))
        else:
            build.replace(result, build.slice(whole, given["dim"], 0, given["k"]))


def _scales(node: fx.Node) -> bool:
    return op_name(node) == "mul" and isinstance(node.args[1], (int, float))
