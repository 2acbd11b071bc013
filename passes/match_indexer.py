"""Replaces a top-k over ReLU-weighted scores by `indexer_topk`."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from ..ir import IndexerTopk, RankSelection, op_class
from ..ir.checks import FLOATS
from ..ir.index_checks import CheckIndices
from ..ir.reader import hiding_threshold
from .analysis.access import Access, Axis, size_of
from .analysis.arithmetic import MOST_STEPS, scaled
from .analysis.biases import emit_expression
from .analysis.contraction import as_contraction, is_plain_sum, summand
from .analysis.lineage import nearest_products
from .analysis.materialise import Materialiser
from .analysis.scores import Scores, emit_mask, parse_mask
from .analysis.tracer import Tracer
from .graph import Decline, Writes, arguments, descendants, is_pure, is_size, number, op_name, shape, value
from .manager import Context


@dataclass(frozen=True)
class _WeightedRelu:
    """`factor * sum over heads of product(weights) * relu(inner)`."""

    inner: Access
    factor: float = 1.0
    weights: tuple[Access, ...] = ()
    heads: tuple[Axis, ...] = ()


class _Ranking(NamedTuple):
    """The first `k` of `scores` along `dim`. `results` are the nodes that hold their values (0) or indices (1)."""

    scores: fx.Node
    dim: int
    k: Any
    largest: bool
    results: dict[fx.Node, int]


def match_indexer(graph: fx.Graph, context: Context) -> None:
    writes = Writes(graph)
    for node in [node for node in graph.nodes if op_name(node) in ("topk", "sort", "argsort")]:
        source = arguments(node)["self"]
        if value(source).dtype in FLOATS and value(source).ndim and (ranking := _ranking(node, writes)):
            tracer = Tracer(node, writes, rounding=value(source).dtype)
            with context.attempt("indexer", node):
                tracer.match(functools.partial(_rewrite, tracer, ranking))


def _ranking(node: fx.Node, writes: Writes) -> _Ranking | None:
    """A top-k, or a sort of which only the start is used."""
    given = arguments(node)
    dim = given["dim"] % value(given["self"]).ndim
    whole: dict[fx.Node, Any] = {node: 1} if op_name(node) == "argsort" else {user: user.args[1] for user in node.users}
    if op_name(node) == "topk":
        return _Ranking(given["self"], dim, number(given["k"]), given["largest"], whole)
    starts = {user: which for result, which in whole.items() for user in result.users if not is_size(user)}
    if writes.to(node) or not all(op_name(user) == "slice" and _keeps_start(user, dim) for user in starts):
        return None
    lengths = {shape(user)[dim] for user in starts}
    return _Ranking(given["self"], dim, lengths.pop(), given["descending"], starts) if len(lengths) == 1 else None


def _keeps_start(cut: fx.Node, dim: int) -> bool:
    given = arguments(cut)
    return given["dim"] % value(cut).ndim == dim and given["start"] in (0, None) and given["step"] == 1


def _rewrite(tracer: Tracer, ranking: _Ranking) -> None:
    ranked, dims = tracer.whole(ranking.scores, refinable=True)
    dim = ranking.dim
    key = dims[dim]
    scores = parse_mask(tracer, ranked, seeks=lambda term: _weighted_relu(tracer, term, set()) is not None)
    factor, term = next(iter(scores.sought), (1.0, None))
    found = term and _weighted_relu(tracer, term, set())
    # A bare ReLU under a top-k is a sparse activation, and one that does not vary by key is an MLP's.
    if not found or not (found.heads or found.weights):
        return
    if (key and not found.inner.varies_along(key)) or not nearest_products([found.inner.node]):
        return

    inner_factor, inner = scaled(tracer, found.inner)
    product = as_contraction(tracer, inner)
    if product is None and not found.heads:
        return
    if product is None or len(product.summed) != 1:
        raise Decline("the ReLU is not applied to a plain product of queries and keys")
    sides = product.ordered_by(key) if key else (product.ordered_by(found.heads) or (product.left, product.right))[::-1]
    if sides is None or sides[0].varies_along(found.heads):
        raise Decline("its heads do not share their keys")
    (key_factor, keys), queries = scaled(tracer, sides[0]), sides[1]
    inner_factor *= key_factor
    if inner_factor <= 0 or not ranking.largest:
        raise Decline("it ranks negated scores, or keeps the smallest")
    if any(weight.varies_along(key) for weight in found.weights):
        raise Decline("its weights depend on the key")
    if {keys.dtype, queries.dtype} - set(FLOATS):
        raise Decline("its queries or keys are not floats")
    factor *= found.factor * inner_factor
    working = torch.promote_types(ranked.dtype, torch.float32)
    if not torch.finfo(working).tiny <= abs(factor) <= torch.finfo(working).max:
        raise Decline(f"its scales come to {factor}, which {working} does not hold")
    is_seen = _is_used_outside_attention(tracer.anchor)
    if is_seen and scores.graded_fills:
        raise Decline(
            "its results are used outside attention, and its mask leaves hidden keys in an order of their own"
        )

    build = Materialiser(tracer)
    rows = [axis for group in dims for axis in group if axis not in key]
    groups = [axis for axis in rows if axis in keys.axes], [axis for axis in rows if axis not in keys.axes]
    sizes = [size_of(group) for group in (*groups, found.heads)]
    weights = build.full(sizes, factor, dtype=working, device=value(keys.node).device)
    for weight in found.weights:
        weights = build.mul(weights, build.tensor(weight, *groups, found.heads, broadcast=True))
    mask = emit_mask(build, scores, (*groups, ()), key)
    q = build.tensor(queries, *groups, found.heads, product.summed)
    selected = build.op(
        IndexerTopk,
        q=build.cast(q, working) if working == torch.float64 else q,
        weights=weights,
        key_cache=build.tensor(keys, groups[0], key, product.summed),
        k=ranking.k,
        mask=mask,
    )
    # The op gives every key that it skips one score. Where the model does not, its own ranking decides among them.
    ranks_again = scores.unfilled or (is_seen and len(set(scores.fills)) + bool(scores.bias) > 1)
    fill = -math.inf if ranks_again else max(scores.fills, default=-math.inf)
    ordered = build.op(RankSelection, scores=build.item(selected, 0), indices=build.item(selected, 1), fill=fill)
    results = [build.item(ordered, 0), build.item(ordered, 1)]
    if ranks_again:
        assert mask is not None and scores.without_products is not None
        every = emit_expression(build, scores.without_products, *groups, (), key)
        is_scored = mask if value(mask).dtype == torch.bool else build.gt(mask, hiding_threshold(value(mask).dtype))
        filled = build.select(build.where(is_scored, -math.inf, every), 2, 0)
        filled = build.cast(build.spanning(filled, *groups, key), ranked.dtype)
        best = build.maximum(build.cast(results[0], ranked.dtype), build.gather(filled, 2, results[1]))
        both = build.rearranged(build.scatter(filled, 2, results[1], best), [*groups, key], dims)
        tracer.anchor.replace_input_with(ranking.scores, both)
        return
    if mask is not None and scores.bias and 0 in ranking.results.values():
        results[0] = _with_mask_values(build, results[0], results[1], mask, fill)
    place = tracer.axes("place", ranking.k)
    laid_out = [
        build.rearranged(result, [*groups, place], [*dims[:dim], place, *dims[dim + 1 :]]) for result in results
    ]
    for user, which in ranking.results.items():
        build.replace(user, laid_out[which])


def _weighted_relu(tracer: Tracer, access: Access, tried: set[fx.Node]) -> _WeightedRelu | None:
    factor, access = scaled(tracer, access)
    if access.node in tried or len(tried) > MOST_STEPS or not access.dtype.is_floating_point:
        return None
    tried.add(access.node)
    name = tracer.computed_by(access)
    options: list[tuple[Access, tuple[Access, ...], tuple[Axis, ...]]] = []
    if name in ("relu", "clamp", "clamp_min", "clip", "maximum"):
        source, *limits = (tracer.argument(access, argument) for argument in arguments(access.node).values())
        is_relu = not limits or (tracer.constant(limits[0]) == 0 and limits[1:] in ([], [None]))
        return _WeightedRelu(source, factor) if is_relu else None
    if (product := as_contraction(tracer, access)) is not None:
        options = [(product.left, (product.right,), product.summed), (product.right, (product.left,), product.summed)]
    elif name == "sum" and is_plain_sum(tracer, access):
        terms, heads = summand(tracer, access)
        options = [(terms, (), heads)]
    elif name == "mul":
        first, second = (tracer.argument(access, argument) for argument in access.node.args)
        options = (
            [(first, (tracer.look(second),), ()), (second, (tracer.look(first),), ())]
            if isinstance(second, Access)
            else []
        )
    for inner, weights, heads in options:
        if (found := _weighted_relu(tracer, inner, tried)) is not None:
            return _WeightedRelu(found.inner, factor * found.factor, weights + found.weights, heads + found.heads)
    return None


def _is_used_outside_attention(node: fx.Node) -> bool:
    reached = descendants(node, lambda user: is_pure(user) and op_class(user) is None)
    return any(not is_pure(user) and op_class(user) is not CheckIndices for user in reached)


def _with_mask_values(build: Materialiser, scores: fx.Node, indices: fx.Node, mask: fx.Node, fill: float) -> fx.Node:
    """A key that an additive mask hides has the mask's value as its score."""
    # Not `take_along_dim`, which would hold every symbolic size at its present value.
    rows = build.expand(build.select(mask, 2, 0), [*shape(indices)[:2], -1])
    added = build.cast(build.gather(rows, 2, indices), value(scores).dtype)
    hidden = build.logical_and(build.eq(scores, fill), build.le(added, hiding_threshold(value(mask).dtype)))
    return build.where(hidden, build.clamp_min(added, fill), scores)
