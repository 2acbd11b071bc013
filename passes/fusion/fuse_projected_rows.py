"""Moves the arithmetic that only feeds one token's `project`, such as a norm, into its launch."""

from torch import fx

from ...ir import Project
from ...ir.op import named_arguments
from ...ir.verifier import nodes_of
from ..analysis.tracer import Tracer
from ..graph import Decline, Writes, shape, value
from ..manager import Context
from .formula_arguments import formula_arguments

# Every program repeats the arithmetic. Up to this width it does so once, while its weights are on their way.
_MOST_WIDTH = 2048


def fuse_projected_rows(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for node in nodes_of(graph, Project):
        given = named_arguments(node)
        tokens, width = shape(given["rows"])
        is_plain = not given.get("weight_format") and not given.get("rows_formula")
        if is_plain and tokens == 1 and width.is_Integer and width <= _MOST_WIDTH:
            with context.fusing("rows into their projection", node):
                if fused := formula_arguments(Tracer(node, writes), "rows"):
                    if value(fused["rows"]).dtype != value(given["rows"]).dtype:
                        raise Decline("they are computed from rows of another type")
                    node.args, node.kwargs = (), given | fused
                    matches += 1
    return matches
