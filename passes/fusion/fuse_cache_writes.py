"""Moves the arithmetic that only feeds a `kv_update`, such as the norm and RoPE, into its launch."""

from torch import fx

from ...ir import KvUpdate
from ...ir.op import named_arguments
from ...ir.verifier import nodes_of
from ..analysis.tracer import Tracer
from ..graph import Writes, value
from ..manager import Context
from .formula_arguments import formula_arguments


def fuse_cache_writes(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for node in nodes_of(graph, KvUpdate):
        for field in ("latent", "rope"):
            given = named_arguments(node)
            rows = given.get(field)
            if rows is not None and not given.get(f"{field}_formula") and value(given["latent_cache"]).ndim == 3:
                with context.fusing(f"{field} into its cache write", node):
                    fused = formula_arguments(Tracer(node, writes), field)
                    node.args, node.kwargs = (), given | fused
                    matches += bool(fused)
    return matches
