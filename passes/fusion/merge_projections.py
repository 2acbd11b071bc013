"""Runs the projections of a decode step's few rows as `project`, in one launch where they share the rows."""

import math
from collections import defaultdict

from torch import fx

from ...ir.project import FEW_ROWS, HALF_FLOATS, MOST_WEIGHTS, Project
from ..builder import Builder
from ..graph import Decline, Writes, arguments, is_tensor, op_name, shape, value
from ..manager import Context
from .steps import StepSizes

# The outputs from which a projection alone beats cuBLAS, with up to 16 rows and with more.
_ENOUGH_OUTPUTS = 2048, 5120


def merge_projections(graph: fx.Graph, context: Context) -> int:
    writes, sizes, matches = Writes(graph), StepSizes(graph), 0
    sharing: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in [node for node in graph.nodes if op_name(node) == "linear" and _is_small(node, sizes)]:
        with context.fusing("projection", node):
            rows, weight = node.all_input_nodes[0], arguments(node)["weight"]
            first = next(iter(sharing[rows]), node)
            if arguments(node)["bias"] is not None or not value(weight).is_contiguous():
                raise Decline("it has a bias, or its weight is not contiguous")
            if not weight < first or any(writes.between(operand, first, node) for operand in (rows, weight)):
                raise Decline("its operands are made or changed after the first projection of the same rows")
            sharing[rows].append(node)
    for linears in filter(None, sharing.values()):
        *leading, outputs = shape(linears[0])
        if len(linears) > 1 or outputs >= _ENOUGH_OUTPUTS[sizes.count(leading) > 16]:
            _merge(linears[:MOST_WEIGHTS])
            matches += 1
    return matches


def _is_small(node: fx.Node, sizes: StepSizes) -> bool:
    given = arguments(node)
    rows, weight = given["input"], given["weight"]
    if "out" in given or not all(map(is_tensor, (node, rows, weight))):
        return False
    return (
        value(node).dtype in HALF_FLOATS
        and value(rows).dtype == value(weight).dtype == value(node).dtype
        and all(size.is_Integer and size > 0 for size in shape(weight))
        and 0 < sizes.count(shape(rows)[:-1]) <= FEW_ROWS
        and value(weight).ndim == 2
    )


def _merge(linears: list[fx.Node]) -> None:
    build, given = Builder(linears[0]), [arguments(node) for node in linears]
    *leading, width = shape(given[0]["input"])
    rows = build.contiguous(build.reshaped(given[0]["input"], [math.prod(leading), width]))
    results = build.op(Project, rows=rows, weights=[each["weight"] for each in given])
    for number, node in enumerate(linears):
        build.replace(node, build.reshaped(build.item(results, number), shape(node)))
