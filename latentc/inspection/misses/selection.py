"""Indexers, and the selections that they make, that the matchers have left in a graph."""

from collections.abc import Iterator

from torch import fx

from ...ir import IndexerTopk, MlaAttention, SparseAttention, op_class
from ...ir.op import named_arguments
from ...ir.source import module_of, place_of
from ...ir.verifier import nodes_of
from ...passes import Declined
from ...passes.analysis.lineage import origin
from ...passes.analysis.scores import parse_mask
from ...passes.analysis.selection import marks_that_select_nothing
from ...passes.analysis.tracer import Tracer
from ...passes.graph import Writes, arguments, is_tensor, maker, op_name, shape, value
from .breaks import CompiledCall
from .flow import ahead, before, float_arguments, is_heavy, is_matrix_product, is_opaque, kernel_name, leaves_graph
from .modules import up_projection_of

RANKINGS = ("topk", "sort", "argsort")
_PARTED = "lies between its scores and their top-k"
_SCATTERS = ("scatter", "scatter_add", "scatter_reduce")


def missed_indexers(graph: fx.Graph, call: CompiledCall) -> Iterator[Declined]:
    in_latent_module = call.any_break is not None and any(map(up_projection_of, call.running_modules))
    for node in graph.nodes:
        if op_name(node) in RANKINGS and value(scores := node.all_input_nodes[0]).is_floating_point():
            sources, reached = list(before([scores])), ahead(node)
            selects = any(op_class(user) in (SparseAttention, MlaAttention) for user in reached)
            if not selects and not (in_latent_module and leaves_graph(reached)):
                continue
            if call.break_before is not None and _are_begun_elsewhere(scores, sources, in_latent_module):
                yield call.break_before.cut("indexer", _PARTED, place_of(node), module_of(node))
            elif any(is_opaque(source) or _scores_keys(source) for source in sources):
                yield Declined.at(node, "indexer", _why_not(node, sources))
        elif call.break_after is not None and _sums_heads(node):
            reached = ahead(node)
            if leaves_graph(reached) and not any(is_heavy(user) or op_name(user) in RANKINGS for user in reached):
                yield call.break_after.cut("indexer", _PARTED, place_of(node), module_of(node))


def _are_begun_elsewhere(scores: fx.Node, sources: list[fx.Node], in_latent_module: bool) -> bool:
    """Whether the products of queries and keys are inputs of the graph, for each head or, in a known block, summed."""
    heavy = list(filter(is_heavy, sources))
    starts = list(before(operand for node in heavy for operand in float_arguments(node))) if heavy else sources
    inputs = [
        node for node in starts if node.op == "placeholder" and is_tensor(node) and value(node).is_floating_point()
    ]
    by_key = [node for node in inputs if shape(node)[-1:] == shape(scores)[-1:]]
    return any(value(node).ndim > value(scores).ndim for node in by_key) or (
        in_latent_module and not heavy and bool(by_key)
    )


def _scores_keys(node: fx.Node) -> bool:
    return is_matrix_product(node) and len(float_arguments(node, 3)) == 2


def _sums_heads(node: fx.Node) -> bool:
    """Whether this is a sum, perhaps weighted, of the ReLUs of products of queries and keys."""
    if op_name(node) != "sum" and not is_matrix_product(node):
        return False
    for term in map(origin, float_arguments(node)):
        while op_name(term) in ("mul", "mul_"):
            term = origin(max(float_arguments(term) or term.all_input_nodes, key=lambda f: shape(f) == shape(term)))
        if op_name(term) in ("relu", "relu_") and any(map(_scores_keys, before([term]))):
            # Attention with a ReLU for its softmax sums over the keys, which are the last axis.
            return shape(node)[-1:] == shape(term)[-1:]
    return False


def _why_not(ranking: fx.Node, sources: list[fx.Node]) -> str:
    names = [op_name(node) for node in sources if is_tensor(node) and value(node).is_floating_point()]
    if kernel := next(filter(is_opaque, sources), None):
        return f"its scores come from {kernel_name(kernel)}, which the passes cannot see into"
    if any(op_name(node) in ("masked_fill", "where") and float("inf") in node.args for node in sources):
        return "it forces keys in with a score of +inf, which the op cannot do"
    if "amax" in names or "max" in names:
        return "it ranks maxima of its scores, where the op ranks a weighted sum of ReLUs"
    if op_name(ranking) != "topk" and {"relu", "relu_"} & set(names):
        return "its scores are not a weighted sum of ReLUs, or more than one start of their sort is used"
    return "its scores could not be read as a weighted sum, over heads, of the ReLUs of products of queries and keys"


def missed_selections(graph: fx.Graph, call: CompiledCall) -> Iterator[Declined]:
    for attention in nodes_of(graph, MlaAttention):
        mask = named_arguments(attention).get("mask")
        sources = list(before([mask])) if mask is not None else []
        is_ranked = any(op_class(node) is IndexerTopk or op_name(node) in RANKINGS for node in sources)
        scatters = set(filter(_scatters_keys, sources))
        if scatters and not is_ranked:
            tracer = Tracer(attention, Writes(graph))
            scatters -= marks_that_select_nothing(tracer, parse_mask(tracer, tracer.whole(sources[0])[0]))
        if scatters:
            picks = "what its indexer picks" if is_ranked else "the list of its keys"
            reason = (
                f"{picks} stays a mask, so the attention reads every key; "
                "make that mask by one scatter of a constant into False or -inf, with the same indices for all heads"
            )
            yield Declined.at(attention, "selection", reason)
    if call.break_after is not None:
        for indexer in nodes_of(graph, IndexerTopk):
            reached = ahead(indexer)
            masks = [] if any(map(is_heavy, reached)) else filter(_scatters_keys, reached)
            if any(leaves_graph(ahead(mask)) for mask in masks):
                effect = "lies between the mask that is made from it and the attention, which then reads every key"
                yield call.break_after.cut("selection", effect, place_of(indexer), module_of(indexer))


def _scatters_keys(node: fx.Node) -> bool:
    """Whether this marks, for each query, some places along the last axis."""
    name = op_name(node).removesuffix("_")
    if name not in (*_SCATTERS, "index_put") or value(node).ndim < 2:
        return False
    given = arguments(node)
    dim = len(given["indices"]) - 1 if name == "index_put" else given["dim"]
    # A mask that is kept from step to step has its new keys' places written.
    return (dim + 1) % value(node).ndim == 0 and maker(node).op != "placeholder"
