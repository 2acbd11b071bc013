"""Keys whose products a finite fill has replaced, as in `masked_fill(hidden, -1e9)`.

The ops leave them out, yet they count: a query with no other key attends to them alone. Their scores need no product,
so plain ATen ops find their part of the result.
"""

import math
from collections.abc import Callable

import torch
from torch import fx

from ...ir.reader import hiding_threshold
from ..graph import value
from .biases import emit_expression
from .conditions import emit_conditions
from .materialise import Group, Materialiser
from .scores import Scores
from .softmax_attention import SoftmaxAttention


def _emit_split_scores(build: Materialiser, scores: Scores, *groups: Group) -> tuple[fx.Node, fx.Node]:
    """The scores of the filled keys, and the bias of the others. Each is -inf at the other's keys."""
    assert scores.without_products is not None
    every = emit_expression(build, scores.without_products, *groups)
    unfilled = emit_conditions(build, scores.unfilled, *groups)
    filled, others = build.where(unfilled, -math.inf, every), build.where(unfilled, every, -math.inf)
    return build.spanning(filled, groups[-1]), build.spanning(others, groups[-1])


def with_filled_keys(
    build: Materialiser,
    attention: SoftmaxAttention,
    rows: tuple[Group, ...],
    out: fx.Node,
    lse: fx.Node,
    mix: Callable[[fx.Node], fx.Node],
) -> fx.Node:
    """Merges them into the other keys' `out`. `mix` applies weights `[batch, queries, heads, keys]` to the values."""
    groups, dtype = (*rows, attention.key), value(lse).dtype
    filled, others = (
        build.masked_fill(build.cast(part, dtype), build.le(part, hiding_threshold(value(part).dtype)), -math.inf)
        for part in _emit_split_scores(build, attention.scores, *groups)
    )
    top = build.clamp_min(build.amax(filled, [-1], True), torch.finfo(dtype).min)
    powers = build.exp(build.sub(filled, top))
    total = build.sum(powers, [-1], True)

    rest = build.sub(build.unsqueeze(lse, -1), top)
    if attention.scores.bias is not None:
        # A bias as low as the fill may round away the products, and in `lse` the count of its keys as well.
        spacing = build.mul(build.abs(top), torch.finfo(dtype).eps)
        drowned = build.logical_and(build.gt(spacing, 16), build.le(build.abs(rest), build.mul(spacing, 2)))
        rest = build.where(drowned, build.logsumexp(build.sub(others, top), [-1], True), rest)
    if attention.sink is not None:
        rest = build.logaddexp(rest, build.sub(attention.emit_sink(build, *rows, (), broadcast=True), top))
    share = build.sigmoid(build.sub(build.log(total), rest))

    weights = build.div(powers, build.clamp_min(total, 1))
    if (kept := emit_conditions(build, attention.not_zeroed, *groups)) is not None:
        weights = build.mul(weights, kept)
    merged = build.add(build.mul(out, build.rsub(share, 1)), build.mul(mix(weights), share))
    return build.where(build.gt(share, 0), merged, out)
