"""Replaces attention over a latent by `mla_attention` or, under a mask scattered from indices, `sparse_attention`."""

import contextlib
import dataclasses
import math

from torch import fx

from ..ir.checks import FLOATS
from .analysis.access import size_of
from .analysis.attention_ops import BetterDense, Ordinary, Unsupported, emit_over_heads, emit_over_latent
from .analysis.biases import emit_expression
from .analysis.conditions import emit_conditions
from .analysis.index_ranges import keep_index_check
from .analysis.latent import ExpandedCache
from .analysis.lineage import resembles_mla
from .analysis.materialise import Materialiser
from .analysis.roles import Roles
from .analysis.selection import take_selection
from .analysis.softmax_attention import Site, SoftmaxAttention, find_sites, recognise, without_padding
from .analysis.tracer import Tracer
from .analysis.weight_only import as_linear
from .analysis.widths import fix_default_scale, fix_widths
from .graph import Decline, Writes, value
from .manager import Context, Declined


def match_sparse_attention(graph: fx.Graph, context: Context) -> int:
    matches = 0
    with as_linear(graph):
        writes = Writes(graph)
        for site in find_sites(graph):
            # What is not taken here gets another chance, and its reason, as dense attention.
            with contextlib.suppress(Decline):
                _rewrite(site, writes, context, sparse=True)
                matches += 1
    return matches


def match_attention(graph: fx.Graph, context: Context) -> int:
    matches = 0
    with as_linear(graph):
        writes = Writes(graph)
        for site in find_sites(graph):
            try:
                _rewrite(site, writes, context, sparse=False)
                matches += 1
            except Ordinary:
                pass
            except Decline as decline:
                if isinstance(decline, Unsupported) or resembles_mla(site, writes):
                    context.declined.append(Declined.at(site.result, "attention", str(decline)))
    return matches


def _rewrite(site: Site, writes: Writes, context: Context, sparse: bool) -> None:
    dtype = value(site.result).dtype
    if dtype not in FLOATS or not value(site.result).ndim:
        raise Decline(f"it works in {dtype}")
    tracer = Tracer(site.result, writes, rounding=dtype)
    build = Materialiser(tracer)

    def attempt() -> fx.Node:
        fix_default_scale(tracer, site, writes)
        whole, selection = recognise(tracer, site), None
        if not whole.feature and site.result is not site.softmax:
            raise Ordinary  # pooling, with a weight for every feature
        fix_widths(tracer, site, whole, writes)
        attention = without_padding(tracer, whole)
        if sparse:
            taken = take_selection(tracer, attention.scores, attention.key)
            if taken is None:
                raise Decline("its mask is not scattered from indices")
            selection, attention = taken[0], dataclasses.replace(attention, scores=taken[1])
        try:
            roles, out = emit_over_latent(build, writes, attention, selection)
        except Decline as decline:
            if selection is None or isinstance(decline, BetterDense):
                raise
            roles, out = emit_over_heads(build, attention, selection)
            # What lies before a cache write is no longer this attention's projection.
            stored = isinstance(decline, ExpandedCache)
            if resembles_mla(site, writes if stored else None):
                context.declined.append(Declined.at(site.result, "cache" if stored else "up-projection", str(decline)))
        out = _with_rows_zeroed(build, attention, roles, out)
        if attention.feature != whole.feature:
            out = build.constant_pad_nd(out, [0, size_of(whole.feature) - size_of(attention.feature)])
        out = build.rearranged(out, [*roles.rows, whole.feature], whole.dims)
        if selection is not None:
            keep_index_check(tracer, selection.node, selection.marks.scatter)
        return out

    build.replace(site.result, tracer.match(attempt))


def _with_rows_zeroed(build: Materialiser, attention: SoftmaxAttention, roles: Roles, out: fx.Node) -> fx.Node:
    """What the model does to whole rows of weights after its softmax."""
    scores = attention.scores
    if attention.rows_kept:
        out = build.where(emit_conditions(build, attention.rows_kept, *roles.rows, ()), out, 0.0)
    if attention.clears_nan and scores.bias and scores.conditions and scores.without_products:
        # A bias of +inf or NaN under an additive mask spoils the model's row, although the op skips that key.
        every = emit_expression(build, scores.without_products, *roles.rows, attention.key)
        out = build.where(build.all(build.lt(every, math.inf), -1, True), out, 0.0)
    return build.nan_to_num(out, 0.0, math.inf, -math.inf) if attention.clears_nan else out
