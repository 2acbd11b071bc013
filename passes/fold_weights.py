"""Gives the ops that multiply by a dequantised matrix its codes and scales instead, so that it is never made."""

import dataclasses
import math
from collections import defaultdict
from typing import Any

from torch import fx

from ..ir import Dequantise, Moe, Project, ProjectHeads
from ..ir.attention import Attention
from ..ir.op import named_arguments
from ..ir.project import MOST_WEIGHTS
from ..ir.verifier import nodes_of
from .analysis.contraction import parse_equation
from .analysis.packed_views import PackedView, packed_view
from .builder import Builder
from .graph import Writes, arguments, op_name, remove_dead_code, shape
from .manager import Context, Declined

_LEFT_WHOLE = (
    "a packed weight is dequantised whole on every call, because no op here multiplies by its rows as they lie"
)


def fold_weights(graph: fx.Graph, context: Context) -> int:
    if not (weights := len(nodes_of(graph, Dequantise))):
        return 0
    writes = Writes(graph)
    for node in nodes_of(graph, Attention):
        _into_attention(node, writes)
    for node in nodes_of(graph, Moe):
        _into_shared_experts(node, writes)
    for node in [node for node in graph.nodes if op_name(node) == "einsum"]:
        _into_heads(node, writes)
    for linears in _linears_by_rows(graph, writes):
        _into_project(linears)
    remove_dead_code(graph)
    # A call that the model makes itself, for the values alone, is no miss.
    left = [node for node in nodes_of(graph, Dequantise) if node.meta.get("unpacked")]
    context.declined += [Declined.at(node, "weight", _LEFT_WHOLE) for node in left]
    return weights - len(nodes_of(graph, Dequantise))


def _views(node: fx.Node, names: list[str], writes: Writes) -> list[PackedView] | None:
    views = [packed_view(named_arguments(node).get(f"{name}_weight"), node, writes) for name in names]
    return [view for view in views if view] if all(views) else None


def _set_arguments(node: fx.Node, views: dict[str, PackedView], stored: Any, **settings: Any) -> None:
    for name, view in views.items():
        settings[f"{name}_weight"], settings[f"{name}_scales"] = view.emit(Builder(node), stored)
    node.args, node.kwargs = (), named_arguments(node) | settings


def _into_attention(node: fx.Node, writes: Writes) -> None:
    if (views := _views(node, ["key", "value"], writes)) is None:
        return
    keys, values = (view.format for view in views)
    if keys.block_rows and values.block_rows:
        rows = math.gcd(keys.block_rows, values.block_rows)
        keys, values = (dataclasses.replace(each, block_rows=rows) for each in (keys, values))
    if keys == values:
        _set_arguments(node, {"key": views[0], "value": views[1]}, keys, weight_format=str(keys))


def _into_shared_experts(node: fx.Node, writes: Writes) -> None:
    names = ["shared_gate", "shared_up", "shared_down"]
    if (views := _views(node, names, writes)) and len({view.storage for view in views}) == 1:
        wide = {"products": "wide"} if any(view.products == "wide" for view in views) else {}
        _set_arguments(node, dict(zip(names, views, strict=True)), None, shared_format=str(views[0].format), **wide)


def _into_heads(node: fx.Node, writes: Writes) -> None:
    """An adapter, or a cache that spans ranks, has the up-projections applied outside the attention."""
    given = arguments(node)
    (subscripts, output), operands = parse_equation(given["equation"]), given["tensors"]
    if [len(set(letters)) for letters in subscripts] != [4, 3] or not (view := packed_view(operands[1], node, writes)):
        return
    (*leading, head, summed), matrix = list(subscripts[0]), subscripts[1]
    kept = output[-1:]
    if (
        output == "".join([*leading, head, kept])
        and matrix in (head + kept + summed, head + summed + kept)
        and kept not in subscripts[0]
        and shape(operands[0])[2:] == (shape(operands[1])[0], shape(operands[1])[matrix.index(summed)])
    ):
        build = Builder(node)
        codes, scales = view.emit(build)
        stored = {"weight": codes, "scales": scales, "weight_format": str(view.format)}
        build.replace(node, build.op(ProjectHeads, rows=operands[0], **stored, transposed=matrix[1] == summed))


def _linears_by_rows(graph: fx.Graph, writes: Writes) -> list[dict[fx.Node, PackedView]]:
    """Groups that can run as one op, in the place of their first."""
    groups: dict[Any, list[dict[fx.Node, PackedView]]] = defaultdict(list)
    for node in graph.nodes:
        given = arguments(node) if op_name(node) == "linear" else {}
        if (view := packed_view(given.get("weight"), node, writes)) and given["bias"] is None and "out" not in given:
            alike = groups[given["input"], view.storage, view.products]
            first = next(iter(alike[-1])) if alike and len(alike[-1]) < MOST_WEIGHTS else node
            sources = [given["input"], *view.inputs]
            if first is not node and all(s < first and not writes.between(s, first, node) for s in sources):
                alike[-1][node] = view
            else:
                alike.append({node: view})
    return [group for alike in groups.values() for group in alike]


def _into_project(linears: dict[fx.Node, PackedView]) -> None:
    first, view = next(iter(linears.items()))
    build, source = Builder(first), arguments(first)["input"]
    *leading, width = shape(source)
    stored = [each.emit(build) for each in linears.values()]
    results = build.op(
        Project,
        rows=build.contiguous(build.reshaped(source, [math.prod(leading), width])),
        weights=[codes for codes, _ in stored],
        scales=[level for _, scales in stored for level in scales],
        weight_format=str(view.format),
        products=view.products,
    )
    for number, node in enumerate(linears):
        build.replace(node, build.reshaped(build.item(results, number), shape(node)))
