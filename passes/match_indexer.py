"""Replaces a top-k over ReLU-weighted scores by `indexer_topk`."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from ..ir import IndexerTopk, RankSelection, op_class
from ..ir.checks import FLOATS
from ..ir.formats import FP8
from ..ir.index_checks import CheckIndices
from ..ir.reader import hiding_threshold
from .analysis.access import Access, Axis, size_of
from .analysis.arithmetic import MOST_STEPS, scaled
from .analysis.biases import emit_expression, terms_of
from .analysis.contraction import as_contraction, is_plain_sum, summand
from .analysis.lineage import nearest_products
from .analysis.materialise import Materialiser
from .analysis.scores import emit_mask, parse_mask
from .analysis.tracer import Tracer
from .analysis.views import CASTS
from .graph import Decline, Writes, arguments, descendants, is_pure, is_size, number, op_name, shape, value
from .manager import Context

_MOST_SORTED = 2048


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


def match_indexer(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for node in [node for node in graph.nodes if op_name(node) in ("topk", "sort", "argsort")]:
        source = arguments(node)["self"]
        if value(source).dtype in FLOATS and value(source).ndim and (ranking := _ranking(node, writes)):
            tracer = Tracer(node, writes, rounding=value(source).dtype)
            with context.attempt("indexer", node):
                matches += tracer.match(functools.partial(_rewrite, tracer, ranking))
    return matches


def _ranking(node: fx.Node, writes: Writes) -> _Ranking | None:
    """A top-k, or a sort of which only the start is used. In a short context that start may be all of it."""
    given = arguments(node)
    dim = given["dim"] % value(given["self"]).ndim
    whole: dict[fx.Node, Any] = {node: 1} if op_name(node) == "argsort" else {user: user.args[1] for user in node.users}
    if op_name(node) == "topk":
        return _Ranking(given["self"], dim, number(given["k"]), given["largest"], whole)
    starts = {user: which for result, which in whole.items() for user in result.users if not is_size(user)}
    if writes.to(node):
        return None
    if not all(op_name(user) == "slice" and _keeps_start(user, dim) for user in starts):
        keys = shape(given["self"])[dim]
        is_short = keys.is_Integer and keys <= _MOST_SORTED
        return _Ranking(given["self"], dim, keys, given["descending"], whole) if is_short else None
    lengths = {shape(user)[dim] for user in starts}
    return _Ranking(given["self"], dim, lengths.pop(), given["descending"], starts) if len(lengths) == 1 else None


def _keeps_start(cut: fx.Node, dim: int) -> bool:
    given = arguments(cut)
    return given["dim"] % value(cut).ndim == dim and given["start"] in (0, None) and given["step"] == 1


def _rewrite(tracer: Tracer, ranking: _Ranking) -> bool:
    ranked, dims = tracer.whole(ranking.scores, refinable=True)
    dim = ranking.dim
    key = dims[dim]
    scores = parse_mask(tracer, ranked, seeks=lambda term: _weighted_relu(tracer, term, set()) is not None)
    if not scores.sought:
        return False
    factor, term = scores.sought[0]
    found = _weighted_relu(tracer, term, set())
    # A bare ReLU under a top-k is a sparse activation, and one that does not vary by key is an MLP's.
    if not found or not (found.heads or found.weights):
        return False
    if (key and not found.inner.varies_along(key)) or not nearest_products([found.inner.node]):
        return False

    inner_factor, inner = scaled(tracer, found.inner)
    product = as_contraction(tracer, inner)
    if product is None and not found.heads:
        return False
    if product is None or len(product.summed) != 1:
        raise Decline("the ReLU is not applied to a plain product of queries and keys")
    sides = product.ordered_by(key) if key else (product.ordered_by(found.heads) or (product.left, product.right))[::-1]
    if sides is None or sides[0].varies_along(found.heads):
        raise Decline("its heads do not share their keys")
    (key_factor, keys), queries = scaled(tracer, sides[0]), sides[1]
    inner_factor *= key_factor
    if inner_factor <= 0 or not ranking.largest:
        raise Decline("it ranks negated scores, or keeps the smallest")
    by_key = [weight for weight in found.weights if weight.varies_along(key)]
    if any(not weight.axes <= keys.axes - set(product.summed) for weight in by_key):
        raise Decline("its weights depend on the key, and on the query or the head as well")
    if {part.node for part in terms_of(scores.bias)} & {term.node, *descendants(term.node, is_pure)}:
        raise Decline("its scores are added to a tensor that is computed from them")
    if {keys.dtype, queries.dtype} - set(FLOATS):
        raise Decline("its queries or keys are not floats")
    factor *= found.factor * inner_factor
    working = torch.promote_types(ranked.dtype, torch.float32)
    if not torch.finfo(working).tiny <= abs(factor) <= torch.finfo(working).max:
        raise Decline(f"its scales come to {factor}, which {working} does not hold")
    if scores.graded_fills and _is_used_outside_attention(tracer.anchor):
        raise Decline(
            "its results are used outside attention, and its mask leaves hidden keys in an order of their own"
        )

    build = Materialiser(tracer)
    rows = [axis for group in dims for axis in group if axis not in key]
    groups = [axis for axis in rows if axis in keys.axes], [axis for axis in rows if axis not in keys.axes]
    sizes = [size_of(group) for group in (*groups, found.heads)]
    weights = build.full(sizes, factor, dtype=working, device=value(keys.node).device)
    for weight in (weight for weight in found.weights if weight not in by_key):
        weights = build.mul(weights, build.tensor(weight, *groups, found.heads, broadcast=True))
    scales = [build.tensor(weight, groups[0], key) for weight in by_key]
    scales = [
        scale if value(scale).dtype in FLOATS and len(scales) == 1 else build.cast(scale, working) for scale in scales
    ]
    if working != torch.float64:
        queries, keys = _before_widening(tracer, queries), _before_widening(tracer, keys)
    mask = emit_mask(build, scores, (*groups, ()), key)
    q = build.tensor(queries, *groups, found.heads, product.summed)
    selected = build.op(
        IndexerTopk,
        q=build.cast(q, working) if working == torch.float64 else q,
        weights=weights,
        key_cache=build.tensor(keys, groups[0], key, product.summed),
        k=ranking.k,
        mask=mask,
        scale_cache=functools.reduce(build.mul, scales) if scales else None,
    )
    others = None
    if mask is not None and (scores.bias or scores.unfilled or len(set(scores.fills)) > 1):
        assert scores.without_products is not None
        every = emit_expression(build, scores.without_products, *groups, (), key)
        is_scored = mask if value(mask).dtype == torch.bool else build.gt(mask, hiding_threshold(value(mask).dtype))
        others = build.select(build.where(is_scored, -math.inf, every), 2, 0)
        others = build.cast(build.spanning(others, *groups, key), ranked.dtype)
    ordered = build.op(
        RankSelection,
        scores=build.item(selected, 0),
        indices=build.item(selected, 1),
        fill=max(scores.fills, default=-math.inf) if others is None else -math.inf,
        others=None if scores.unfilled else others,
    )
    results = [build.item(ordered, 0), build.item(ordered, 1)]
    if scores.unfilled:
        # Keys with a finite fill compete with the op's picks, so the model's own ranking decides among both.
        best = build.maximum(build.cast(results[0], ranked.dtype), build.gather(others, 2, results[1]))
        both = build.rearranged(build.scatter(others, 2, results[1], best), [*groups, key], dims)
        tracer.anchor.replace_input_with(ranking.scores, both)
        return True
    place = tracer.axes("place", ranking.k)
    laid_out = [
        build.rearranged(result, [*groups, place], [*dims[:dim], place, *dims[dim + 1 :]]) for result in results
    ]
    for user, which in ranking.results.items():
        build.replace(user, laid_out[which])
    return True


def _before_widening(tracer: Tracer, operand: Access) -> Access:
    """The op reads e4m3 as it is."""
    source = operand.node.all_input_nodes[0] if tracer.computed_by(operand) in CASTS else None
    if source is None or (value(source).dtype, value(source).device) != (FP8, value(operand.node).device):
        return operand
    return tracer.look(Access(source, operand.index))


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
