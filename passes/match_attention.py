"""Replaces attention over a latent by `mla_attention` or, under a mask scattered from indices, `sparse_attention`."""

import contextlib
import dataclasses
import math
from typing import Any

import sympy
import torch
from torch import fx

from ..ir import MlaAttention, SparseAttention
from ..ir.checks import FLOATS
from ..ir.torch_internals import FloorDiv
from .analysis.access import Axis, Index, size_of
from .analysis.latent import ExpandedCache, Latent, Term, find_latent, terms_of
from .analysis.lineage import behind, is_product, resembles_mla
from .analysis.materialise import Materialiser
from .analysis.projection import Projection, emit_applied, emit_bias
from .analysis.repetition import without_repeats
from .analysis.roles import Roles, is_compression, latent_roles
from .analysis.scores import emit_mask
from .analysis.selection import Selection, take_selection
from .analysis.softmax_attention import Site, SoftmaxAttention, find_sites, recognise
from .analysis.tracer import Tracer
from .analysis.views import CONCATENATIONS, PADS, inputs_of_cat
from .graph import Decline, Writes, arguments, is_tensor, number, op_name, shape, value
from .manager import Context, Declined


def match_sparse_attention(graph: fx.Graph, context: Context) -> None:
    writes = Writes(graph)
    for site in find_sites(graph):
        # What is not taken here gets another chance, and its reason, as dense attention.
        with contextlib.suppress(Decline):
            _rewrite(site, writes, context, sparse=True)


def match_attention(graph: fx.Graph, context: Context) -> None:
    writes = Writes(graph)
    for site in find_sites(graph):
        try:
            _rewrite(site, writes, context, sparse=False)
        except _Ordinary:
            pass
        except Decline as decline:
            if resembles_mla(site, writes):
                context.declined.append(Declined.at(site.result, "attention", str(decline)))


class _Ordinary(Decline):
    """It was understood, and is not MLA."""


class _BetterDense(Decline):
    """The sparse op would need expanded keys and values, which the dense one does without."""


def _rewrite(site: Site, writes: Writes, context: Context, sparse: bool) -> None:
    dtype = value(site.result).dtype
    if dtype not in FLOATS or not value(site.result).ndim:
        raise Decline(f"it works in {dtype}")
    tracer = Tracer(site.result, writes, rounding=dtype)
    build = Materialiser(tracer)

    def attempt() -> fx.Node:
        whole, selection = recognise(tracer, site), None
        _fix_widths(tracer, site, whole, writes)
        attention = _without_padding(tracer, whole)
        if sparse:
            taken = take_selection(tracer, attention.scores, attention.key)
            if taken is None:
                raise Decline("its mask is not scattered from indices")
            selection, attention = taken[0], dataclasses.replace(attention, scores=taken[1])
        try:
            roles, out = _over_latent(build, writes, attention, selection)
        except Decline as decline:
            if selection is None or isinstance(decline, _BetterDense):
                raise
            roles, out = _over_heads(build, attention, selection)
            if not isinstance(decline, ExpandedCache) and resembles_mla(site, writes):
                context.declined.append(Declined.at(site.result, "up-projection", str(decline)))
        if attention.feature != whole.feature:
            out = build.constant_pad_nd(out, [0, size_of(whole.feature) - size_of(attention.feature)])
        return build.rearranged(out, [*roles.rows, whole.feature], whole.dims)

    build.replace(site.result, tracer.match(attempt))


def _fix_widths(tracer: Tracer, site: Site, attention: SoftmaxAttention, writes: Writes) -> None:
    """With `dynamic=True` even the widths of plain arguments are symbols. Kernels are built per width, not length."""
    value_side = site.operands()[1]
    lengths = size_of([*attention.key, *attention.rows]).free_symbols
    widths = [axis.size for product in attention.scores.products for axis in product.contraction.summed]
    for node in filter(is_tensor, behind(value_side)):
        if is_product(node):
            shapes = (shape(operand) for operand in node.all_input_nodes if is_tensor(operand))
            widths += [s for sizes in shapes if lengths.isdisjoint(sympy.Add(*sizes).free_symbols) for s in sizes]
        # A fixed width that is cut into a symbolic number of heads.
        widths += [size for size in shape(node) if size.func is FloorDiv and size.args[0].is_Integer]
    for product in attention.scores.products:
        for side in (product.contraction.left, product.contraction.right):
            if op_name(side.node) in CONCATENATIONS:
                dim = arguments(side.node)["dim"]
                joins_widths = not side.index[dim].axes.isdisjoint(product.contraction.summed)
                widths += [shape(part)[dim] for part, _ in inputs_of_cat(side.node) if joins_widths]
    widths.append(size_of(attention.feature))
    # Ordinary attention must not gain guards.
    if any(width.free_symbols for width in widths) and resembles_mla(site, writes):
        tracer.fix(widths)


def _without_padding(tracer: Tracer, attention: SoftmaxAttention) -> SoftmaxAttention:
    """Models pad their values with zeros to the keys' width, which some of SDPA's kernels ask for."""
    values = attention.value
    if tracer.computed_by(values) not in PADS or len(attention.feature) != 1:
        return attention
    given, (feature,) = arguments(values.node), attention.feature
    before, after, *others = map(number, given["pad"])
    plain = given.get("mode", "constant") == "constant" and not given["value"] and not (before or any(others))
    if not plain or values.index[-1] != Index.over([feature]) or feature.size != shape(values.node)[-1]:
        return attention
    if not (after.is_positive and (feature.size - after - 1).is_positive):
        return attention
    narrow = Axis(f"{feature.label}:unpadded", feature.size - after)
    dims = [tuple(narrow if axis == feature else axis for axis in dim) for dim in attention.dims]
    values = tracer.look(values.substitute({feature: Index.over([narrow])}))
    return dataclasses.replace(attention, dims=dims, feature=(narrow,), value=values)


def _over_latent(
    build: Materialiser, writes: Writes, attention: SoftmaxAttention, selection: Selection | None
) -> tuple[Roles, fx.Node]:
    tracer, dtype = build.tracer, value(build.anchor).dtype
    latent = find_latent(tracer, attention)
    roles = latent_roles(tracer, attention, latent, selection)
    content, keys, values = latent.content, latent.keys, latent.values
    if not content.factor or not math.isfinite(content.factor) or latent.rows.dtype not in FLOATS:
        raise Decline("its scale is 0, or its cache does not hold floats")
    # A bias on the keys adds the same number to all of a query's scores, which a plain softmax does not notice.
    if keys and keys.bias and (attention.sink or attention.scores.softcap):
        raise Decline("its keys have a bias, which matters under a soft cap or beside a sink")
    if selection is None and not is_compression(tracer, writes, attention, latent, roles):
        raise _Ordinary
    if selection is not None and selection.indices.varies_along(roles.heads):
        raise _BetterDense

    operands = _rope(build, attention, latent, roles) | {"scale": content.factor}
    operands["latent_cache"] = build.tensor(latent.rows, roles.batch, attention.key, [latent.width])
    q = _query(build, content, roles)
    # The op chooses where to apply plain matrices. Anything else is absorbed here.
    if keys and values and len(keys.weight) == len(values.weight) == 1:
        operands["key_weight"], operands["value_weight"] = (_matrix(build, side, roles) for side in (keys, values))
        operands["q"] = build.cast(_gained(build, q, keys, roles), dtype)
        results = _attend(build, attention, selection, roles, operands)
        out = _gained(build, build.item(results, 0), values, roles)
    else:
        operands["q"] = build.cast(emit_applied(build, keys, q, roles.rows, backwards=True), dtype) if keys else q
        results = _attend(build, attention, selection, roles, operands)
        out = emit_applied(build, values, build.item(results, 0), roles.rows) if values else build.item(results, 0)
    if values and values.bias:
        bias = emit_bias(build, values, *roles.rows, attention.feature)
        out = build.add(out, build.mul(bias, _total_weight(build, attention, roles, build.item(results, 1))))
    return roles, out


def _matrix(build: Materialiser, projection: Projection, roles: Roles) -> fx.Node:
    matrix = build.tensor(projection.weight[0].matrices[0], roles.heads, projection.outputs, [projection.width])
    return build.cast(matrix, value(build.anchor).dtype)


def _gained(build: Materialiser, rows: fx.Node, projection: Projection, roles: Roles) -> fx.Node:
    """Scales on a projection's outputs move to the queries or the result, so that no weight is copied."""
    (monomial,) = projection.weight
    return build.gained(rows, monomial.factor, monomial.gains, *roles.rows, projection.outputs)


def _query(build: Materialiser, term: Term, roles: Roles, factor: float = 1.0) -> fx.Node:
    groups = *roles.rows, [term.width]
    return build.cast(
        build.gained(build.tensor(term.query, *groups), factor, term.gains, *groups), value(build.anchor).dtype
    )


def _rope(build: Materialiser, attention: SoftmaxAttention, latent: Latent, roles: Roles) -> dict[str, Any]:
    if (rope := latent.rope) is None:
        return {"q_rope": None, "rope_cache": None}
    unshared = [*roles.heads, *roles.queries]
    key = without_repeats(build.tracer, rope.key, unshared)
    if key.varies_along(unshared):
        raise Decline("its heads do not share one rope key")
    if key.dtype not in FLOATS:
        raise Decline("its rope keys are not floats")
    return {
        "q_rope": _query(build, rope, roles, rope.factor / latent.content.factor),
        "rope_cache": build.tensor(key, roles.batch, attention.key, [rope.width]),
    }


def _total_weight(build: Materialiser, attention: SoftmaxAttention, roles: Roles, lse: fx.Node) -> fx.Node:
    """What a query's softmax weights add up to: 1, less beside a sink, and 0 if it sees no key."""
    total = build.ne(lse, -torch.inf)
    if attention.sink is not None:
        total = build.where(total, build.sigmoid(build.sub(lse, build.tensor(attention.sink, roles.heads))), 0.0)
    return build.unsqueeze(total, -1)


def _over_heads(build: Materialiser, attention: SoftmaxAttention, selection: Selection) -> tuple[Roles, fx.Node]:
    """Keys and values as the model has them. Reading only the selected rows still saves most of the work."""
    term, *others = terms_of(build.tracer, attention)
    if others or not {term.key.dtype, attention.value.dtype} <= set(FLOATS):
        raise Decline("its scores are a sum of several products, or its cache does not hold floats")
    stored = set(attention.rows) & (term.key.axes | attention.value.axes)
    roles = Roles.of(attention.rows, stored & selection.indices.axes, stored - selection.indices.axes)
    operands = {
        "q": _query(build, term, roles),
        "q_rope": None,
        "latent_cache": build.tensor(term.key, roles.batch, attention.key, roles.heads, [term.width]),
        "rope_cache": None,
        "value_cache": build.tensor(attention.value, roles.batch, attention.key, roles.heads, attention.feature),
        "scale": term.factor,
    }
    return roles, build.item(_attend(build, attention, selection, roles, operands), 0)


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
        operands["sinks"] = build.tensor(attention.sink, roles.heads)
    if selection is None:
        return build.op(MlaAttention, **operands)
    indices = build.tensor(selection.indices, roles.batch, roles.queries, selection.place)
    return build.op(
        SparseAttention, indices=indices if selection.first == 0 else build.sub(indices, selection.first), **operands
    )
