"""Attention over keys that a `cat` joins, under a mask that is joined alike, becomes one op a part and a merge.

Each part is then read where it lies, and one that is selected from is read only at the selected rows.
"""

import functools
from typing import Any

import sympy
from torch import fx

from ..ir import MlaAttention, SparseAttention
from ..ir.op import named_arguments
from ..ir.verifier import nodes_of
from .analysis.access import Access, Index
from .analysis.index_ranges import keep_index_check
from .analysis.materialise import Materialiser
from .analysis.scores import emit_mask, parse_mask
from .analysis.selection import emit_indices, take_selection
from .analysis.tracer import Tracer
from .analysis.views import CONCATENATIONS, inputs_of_cat
from .graph import Writes, arguments, is_returned, shape, value
from .manager import Context

_BY_KEY = ("latent_cache", "rope_cache", "mask")
_ALIKE_IN_EVERY_PART = ("q", "q_rope", "scale", "softcap", "key_weight", "value_weight")
# Each part is a launch or two.
_MOST_PARTS = 3


def split_joined_keys(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for node in nodes_of(graph, MlaAttention):
        given = {name: argument for name, argument in named_arguments(node).items() if argument is not None}
        if "mask" in given and given.keys() <= {*_BY_KEY, *_ALIKE_IN_EVERY_PART, "sinks"}:
            build = Materialiser(Tracer(node, writes))
            with context.fusing("joined keys", node):
                matches += build.tracer.match(functools.partial(_split, build, given))
    return matches


def _split(build: Materialiser, given: dict[str, Any]) -> bool:
    tracer, node = build.tracer, build.anchor
    keys = shape(given["latent_cache"])[1]
    (joined, cuts), (_, mask_cuts) = _cuts(tracer, given["latent_cache"], 1), _cuts(tracer, given["mask"], 3)
    # A cache that grows by `cat` is joined in any case.
    if not 1 < len(cuts) == len(mask_cuts) <= _MOST_PARTS or is_returned(joined):
        return False
    if not all(map(tracer.equate, [*cuts, keys], [*mask_cuts, shape(given["mask"])[3]])):
        return False
    parts = [_part(build, given, start, stop) for start, stop in zip(cuts, [*cuts[1:], keys], strict=True)]
    # A huge bias rounds the count of a part's keys out of its log-sum-exp, which matters if two have one.
    if sum(is_biased for _, is_biased in parts) > 1:
        return False
    outs, totals = ([build.item(results, place) for results, _ in parts] for place in range(2))
    logits = list(totals)
    if "sinks" in given:
        logits.append(build.expand(build.cast(given["sinks"], value(totals[0]).dtype), list(shape(totals[0]))))
    shares = build._safe_softmax(build.stack(logits, -1), -1)
    terms = [build.mul(out, build.slice(shares, 3, place, place + 1)) for place, out in enumerate(outs)]
    merged = functools.reduce(build.add, terms), functools.reduce(build.logaddexp, totals)
    for user in list(node.users):
        build.replace(user, merged[user.args[1]])  # type: ignore[index]
    return True


def _cuts(tracer: Tracer, tensor: fx.Node, dim: int) -> tuple[fx.Node, list[sympy.Expr]]:
    """The concatenation that joins all of `tensor` along `dim`, and where its parts start. Else there are none."""
    whole, dims = tracer.whole(tensor, refinable=True)
    source = tracer.look(whole)
    if tracer.computed_by(source) in CONCATENATIONS and dims[dim]:
        along = arguments(source.node)["dim"]
        is_whole = tracer.prover.equal(shape(source.node)[along], shape(tensor)[dim])
        if is_whole and source.index[along] == whole.index[dim]:
            return source.node, [start for _, start in inputs_of_cat(source.node)]
    return source.node, []


def _part(build: Materialiser, given: dict[str, Any], start: sympy.Expr, stop: sympy.Expr) -> tuple[fx.Node, bool]:
    """The op over the keys from `start` to `stop`, and whether its mask holds a bias."""
    tracer = build.tracer
    key = tracer.axes(f"keys from {start}", sympy.expand(stop - start))
    operands = {name: given.get(name) for name in (*_ALIKE_IN_EVERY_PART, "rope_cache")}

    def restricted(name: str, dim: int) -> tuple[Access, list[Any]]:
        whole, dims = tracer.whole(given[name], refinable=True)
        return whole.at(dim, Index.over(key).plus(start)), [*dims[:dim], key, *dims[dim + 1 :]]

    for name in given.keys() & {"latent_cache", "rope_cache"}:
        rows, dims = restricted(name, 1)
        operands[name] = build.tensor(rows, *dims)
    mask, (batch, queries, heads, _) = restricted("mask", 3)
    scores = parse_mask(tracer, mask)
    taken = None if heads else take_selection(tracer, scores, key)
    operands["mask"] = emit_mask(build, taken[1] if taken else scores, (batch, queries, heads), key)
    if taken is None:
        return build.op(MlaAttention, **operands), scores.bias is not None
    indices = emit_indices(build, taken[0], batch, queries)
    keep_index_check(tracer, taken[0].node, taken[0].marks.scatter)
    indices = build.expand(indices, [*shape(given["q"])[:2], shape(indices)[2]])
    return build.op(SparseAttention, indices=indices, **operands), scores.bias is not None
