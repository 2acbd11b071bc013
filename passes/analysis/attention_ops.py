"""Builds the op for a recognised attention. Its result is `[batch, queries, heads, feature]`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ...ir import MlaAttention, SparseAttention
from ...ir.checks import FLOATS
from ..graph import Decline, Writes, value
from .access import size_of
from .filled_keys import with_filled_keys
from .latent import Latent, Term, find_latent, terms_of
from .materialise import Materialiser
from .projection import Monomial, Projection, emit_applied, emit_bias
from .repetition import without_repeats
from .roles import Roles, is_compression, latent_roles
from .scores import emit_mask
from .selection import Selection, emit_indices
from .softmax_attention import SoftmaxAttention


class Ordinary(Decline):
    """It was understood, and is not MLA."""


class Unsupported(Decline):
    """It is certainly MLA, but no op computes it."""


class BetterDense(Decline):
    """The sparse op would need expanded keys and values, which the dense one does without."""


def emit_over_latent(
    build: Materialiser, writes: Writes, attention: SoftmaxAttention, selection: Selection | None
) -> tuple[Roles, fx.Node]:
    tracer = build.tracer
    latent = find_latent(tracer, attention)
    roles = latent_roles(tracer, attention, latent, selection)
    content, keys, values = latent.content, latent.keys, latent.values
    if not content.factor or not math.isfinite(content.factor) or latent.rows.dtype not in FLOATS:
        raise Decline("its scale is 0, or its cache does not hold floats")
    if selection is None and not is_compression(tracer, writes, attention, latent, roles):
        raise Ordinary
    if selection is not None and not selection.axes.isdisjoint(roles.heads):
        raise BetterDense

    dtype = _working_dtype(build, [term for term in (content, latent.rope) if term], keys, values)
    operands = _rope(build, attention, latent, roles, dtype) | {"scale": content.factor}
    # A bias on the keys adds the same number to all of a query's scores, which a plain softmax does not notice.
    if keys and keys.bias and (attention.sink or attention.scores.softcap or attention.scores.unfilled):
        raise Unsupported("its keys have a bias, which matters under a soft cap, or beside a sink or a finite fill")
    operands["latent_cache"] = cache = build.tensor(latent.rows, roles.batch, attention.key, [latent.width])
    q = _query(build, content, roles, dtype)
    # The op chooses where to apply plain matrices. Anything else is absorbed here.
    if keys and values and keys.is_one_matrix and values.is_one_matrix:
        operands["key_weight"], operands["value_weight"] = (_matrix(build, x, roles, dtype) for x in (keys, values))
        operands["q"] = build.cast(_scaled_by(build, q, keys, roles), dtype)
        results = _attend(build, attention, selection, roles, operands)
        out = _scaled_by(build, build.item(results, 0), values, roles)
    else:
        operands["q"] = build.cast(emit_applied(build, keys, q, roles.rows, backwards=True), dtype) if keys else q
        results = _attend(build, attention, selection, roles, operands)
        out = emit_applied(build, values, build.item(results, 0), roles.rows) if values else build.item(results, 0)
    bias = emit_bias(build, values, dtype, *roles.rows, attention.feature) if values and values.bias else None
    if bias is not None:
        out = build.add(out, build.mul(bias, _total_weight(build, attention, roles, build.item(results, 1))))

    def mix(weights: fx.Node) -> fx.Node:
        mixed = build.cast(_weighted_sum(build, "bqhk,bkc->bqhc", weights, cache), dtype)
        mixed = emit_applied(build, values, mixed, roles.rows) if values else mixed
        return mixed if bias is None else build.add(mixed, build.mul(bias, build.sum(weights, [-1], True)))

    if attention.scores.unfilled:
        out = with_filled_keys(build, attention, roles.rows, out, build.item(results, 1), mix)
    return roles, out


def _working_dtype(build: Materialiser, terms: Sequence[Term], *projections: Projection | None) -> torch.dtype:
    """The attention's own, unless that is fp16 and a scale changes places, which may be what keeps a value in range."""
    parts: list[Term | Monomial] = [*terms, *(monomial for side in projections if side for monomial in side.weight)]
    factors = [term.factor / terms[0].factor for term in terms[1:]] + [part.factor for part in parts[len(terms) :]]
    moves = any(part.scale_factors or part.exceeds_fp16 for part in parts) or not all(
        math.isclose(abs(f), 1) for f in factors
    )
    dtype = value(build.anchor).dtype
    return torch.float32 if dtype == torch.float16 and moves else dtype


def _weighted_sum(build: Materialiser, equation: str, weights: fx.Node, rows: fx.Node) -> fx.Node:
    dtype = torch.promote_types(value(build.anchor).dtype, value(rows).dtype)
    return build.einsum(equation, [build.cast(weights, dtype), build.cast(rows, dtype)])


def _matrix(build: Materialiser, projection: Projection, roles: Roles, dtype: torch.dtype) -> fx.Node:
    (matrix,) = projection.weight[0].matrices
    return build.cast(build.tensor(matrix, roles.heads, projection.outputs, [projection.width]), dtype)


def _scaled_by(build: Materialiser, rows: fx.Node, projection: Projection, roles: Roles) -> fx.Node:
    """Scales on a projection's outputs move to the queries or the result, so that no weight is copied."""
    (monomial,) = projection.weight
    return build.scaled_by(rows, monomial.factor, monomial.scale_factors, *roles.rows, projection.outputs)


def _query(build: Materialiser, term: Term, roles: Roles, dtype: torch.dtype, factor: float = 1.0) -> fx.Node:
    groups = *roles.rows, [term.width]
    query = build.tensor(term.query, *groups)
    if factor != 1 or term.scale_factors:
        query = build.cast(query, torch.promote_types(value(query).dtype, dtype))
    return build.cast(build.scaled_by(query, factor, term.scale_factors, *groups), dtype)


def _rope(
    build: Materialiser, attention: SoftmaxAttention, latent: Latent, roles: Roles, dtype: torch.dtype
) -> dict[str, Any]:
    if (rope := latent.rope) is None:
        return {"q_rope": None, "rope_cache": None}
    unshared = [*roles.heads, *roles.queries]
    key = without_repeats(build.tracer, rope.key, unshared)
    if key.varies_along(unshared):
        raise Decline("its heads do not share one rope key")
    if key.dtype not in FLOATS:
        raise Decline("its rope keys are not floats")
    return {
        "q_rope": _query(build, rope, roles, dtype, rope.factor / latent.content.factor),
        "rope_cache": build.tensor(key, roles.batch, attention.key, [rope.width]),
    }


def _total_weight(build: Materialiser, attention: SoftmaxAttention, roles: Roles, lse: fx.Node) -> fx.Node:
    """What a query's softmax weights add up to: 1, less beside a sink, and 0 if it sees no key."""
    total = build.ne(lse, -torch.inf)
    if attention.sink is not None:
        total = build.where(total, build.sigmoid(build.sub(lse, attention.emit_sink(build, roles.heads))), 0.0)
    return build.unsqueeze(total, -1)


def emit_over_heads(build: Materialiser, attention: SoftmaxAttention, selection: Selection) -> tuple[Roles, fx.Node]:
    """Keys and values as the model has them. Reading only the selected rows still saves most of the work."""
    term, *others = terms_of(build.tracer, attention)
    if others or not {term.key.dtype, attention.value.dtype} <= set(FLOATS):
        raise Decline("its scores are a sum of several products, or its cache does not hold floats")
    stored = set(attention.rows) & (term.key.axes | attention.value.axes)
    roles = Roles.of(attention.rows, stored & selection.axes, stored - selection.axes)
    operands: dict[str, Any] = {
        "q": _query(build, term, roles, _working_dtype(build, [term])),
        "q_rope": None,
        "latent_cache": build.tensor(term.key, roles.batch, attention.key, roles.heads, [term.width]),
        "rope_cache": None,
        "value_cache": build.tensor(attention.value, roles.batch, attention.key, roles.heads, attention.feature),
        "scale": term.factor,
    }
    results = _attend(build, attention, selection, roles, operands)
    out = build.item(results, 0)
    if attention.scores.unfilled:
        mix = functools.partial(_weighted_sum, build, "bqhk,bkhc->bqhc", rows=operands["value_cache"])
        out = with_filled_keys(build, attention, roles.rows, out, build.item(results, 1), mix)
    return roles, out


def _attend(
    build: Materialiser,
    attention: SoftmaxAttention,
    selection: Selection | None,
    roles: Roles,
    operands: dict[str, Any],
) -> fx.Node:
    mask_rows = roles.rows if selection is None else (roles.batch, roles.queries, [])
    operands["softcap"] = attention.scores.softcap
    operands["mask"] = emit_mask(build, attention.scores, mask_rows, attention.key)
    if attention.last_key is not None:
        device = value(build.anchor).device
        end = build.positions(attention.last_key.plus(1), roles.batch, roles.queries, device=device)
        operands["key_end"] = build.clamp_max(end, size_of(attention.key))
    if attention.sink is not None:
        sinks = attention.emit_sink(build, roles.heads)
        operands["sinks"] = sinks if value(sinks).dtype in FLOATS else build.cast(sinks, torch.float32)
    if selection is None:
        return build.op(MlaAttention, **operands)
    return build.op(SparseAttention, indices=emit_indices(build, selection, roles.batch, roles.queries), **operands)
