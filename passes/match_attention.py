"""Replaces attention over a latent by `mla_attention` or, under a mask scattered from indices, `sparse_attention`."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import fx

from ..ir import MlaAttention, SparseAttention
from ..ir.checks import FLOATS
from .analysis.access import Access, Axis, size_of
from .analysis.latent import Latent, find_latent, is_compression, terms_of
from .analysis.lineage import nearest_products, resembles_mla
from .analysis.materialise import Materialiser
from .analysis.scores import emit_mask
from .analysis.selection import Selection, take_selection
from .analysis.softmax_attention import Site, SoftmaxAttention, find_sites, recognise
from .analysis.tracer import Tracer
from .graph import Decline, Writes, is_tensor, shape, value
from .manager import Context, Declined


@dataclass
class _Roles:
    batch: list[Axis]
    queries: list[Axis]
    heads: list[Axis]

    @classmethod
    def of(cls, rows: list[Axis], batch: set[Axis], heads: set[Axis]) -> "_Roles":
        groups = batch, set(rows) - batch - heads, heads
        return cls(*([axis for axis in rows if axis in group] for group in groups))

    @property
    def rows(self) -> tuple[list[Axis], ...]:
        return self.batch, self.queries, self.heads


def match_sparse_attention(graph: fx.Graph, context: Context) -> None:
    writes = Writes(graph)
    for site in find_sites(graph):
        # What is not taken here gets another chance, and its reason, as dense attention.
        with contextlib.suppress(Decline):
            _rewrite(site, writes, sparse=True)


def match_attention(graph: fx.Graph, context: Context) -> None:
    writes = Writes(graph)
    for site in find_sites(graph):
        try:
            _rewrite(site, writes, sparse=False)
        except Decline as decline:
            if resembles_mla(site):
                context.declined.append(Declined.at(site.result, "attention", str(decline)))


def _rewrite(site: Site, writes: Writes, sparse: bool) -> None:
    dtype = value(site.result).dtype
    if dtype not in FLOATS or not value(site.result).ndim:
        raise Decline(f"it works in {dtype}")
    tracer = Tracer(site.result, writes, rounding=dtype)
    build = Materialiser(tracer)

    def attempt() -> fx.Node:
        attention, selection = recognise(tracer, site), None
        _fix_widths(tracer, site, attention)
        if sparse:
            taken = take_selection(tracer, attention.scores, attention.key)
            if taken is None:
                raise Decline("its mask is not scattered from indices")
            selection, attention = taken[0], dataclasses.replace(attention, scores=taken[1])
        roles, operands = _operands(build, attention, selection)
        operands |= _visibility(build, attention, selection, roles)
        out = build.item(build.op(SparseAttention if sparse else MlaAttention, **operands), 0)
        return build.rearranged(out, [*roles.rows, attention.feature], attention.dims)

    build.replace(site.result, tracer.match(attempt))


def _fix_widths(tracer: Tracer, site: Site, attention: SoftmaxAttention) -> None:
    """With `dynamic=True` even the widths of plain arguments are symbols. Kernels are built per width, not length."""
    lengths = size_of([*attention.key, *attention.rows]).free_symbols
    widths = [axis.size for _, product in attention.scores.products for axis in product.summed]
    for product in nearest_products(site.operands()[1]) if lengths else ():
        shapes = (shape(operand) for operand in product.all_input_nodes if is_tensor(operand))
        widths += [size for sizes in shapes if all(lengths.isdisjoint(s.free_symbols) for s in sizes) for size in sizes]
    tracer.fix([*widths, size_of(attention.feature)])


def _operands(
    build: Materialiser, attention: SoftmaxAttention, selection: Selection | None
) -> tuple[_Roles, dict[str, Any]]:
    try:
        latent = find_latent(build.tracer, attention)
        roles = _latent_roles(attention, latent, selection)
    except Decline:
        if selection is None:
            raise
        return _per_head_operands(build, attention, selection)

    def computed(access: Access, *groups: Any) -> fx.Node:
        return build.cast(build.tensor(access, *groups), value(build.anchor).dtype)

    content, rope = latent.content, latent.rope
    operands: dict[str, Any] = {
        "q": computed(content.query, *roles.rows, [content.width]),
        "q_rope": None,
        "latent_cache": build.tensor(latent.rows, roles.batch, attention.key, [latent.width]),
        "rope_cache": None,
        "scale": content.factor,
    }
    if rope is not None:
        q_rope = computed(rope.query, *roles.rows, [rope.width])
        operands["q_rope"] = (
            q_rope if rope.factor == content.factor else build.mul(q_rope, rope.factor / content.factor)
        )
        operands["rope_cache"] = build.tensor(rope.key, roles.batch, attention.key, [rope.width])
    if latent.key_weight is not None and latent.value_weight is not None:
        operands["key_weight"] = computed(latent.key_weight, roles.heads, [content.width], [latent.width])
        operands["value_weight"] = computed(latent.value_weight, roles.heads, attention.feature, [latent.width])
    return roles, operands


def _latent_roles(attention: SoftmaxAttention, latent: Latent, selection: Selection | None) -> _Roles:
    """Sequences are what the cache varies along, heads what the weights vary along, and queries the rest."""
    rows = set(attention.rows)
    batch = rows & (latent.rows.axes | (latent.rope.key.axes if latent.rope else set()))
    if latent.key_weight is not None and latent.value_weight is not None:
        heads = rows & (latent.key_weight.axes | latent.value_weight.axes)
    else:
        hiding = [access for access, _ in attention.scores.conditions] + [a for _, a in attention.scores.biases]
        masked = {
            axis
            for part in (*hiding, attention.last_key, selection and selection.indices)
            if part
            for axis in part.axes
        }
        heads = set([a for a in attention.rows if a not in batch | masked and a.size.is_Integer][:1])
    if batch & heads:
        raise Decline("its heads do not share one latent and one rope key")
    if latent.rope and latent.rope.key.axes & (batch - latent.rows.axes):
        raise Decline("its heads do not share one rope key")
    if not latent.content.factor or any(
        t.dtype not in FLOATS for t in (latent.rows, *([latent.rope.key] if latent.rope else []))
    ):
        raise Decline("its scale is 0, or its cache does not hold floats")
    roles = _Roles.of(attention.rows, batch, heads)
    if selection is None and not is_compression(attention, latent, roles.heads):
        raise Decline("its keys and values are not compressed")
    return roles


def _per_head_operands(
    build: Materialiser, attention: SoftmaxAttention, selection: Selection
) -> tuple[_Roles, dict[str, Any]]:
    """Keys and values as the model has them. Reading only the selected rows still saves most of the work."""
    term, *others = terms_of(build.tracer, attention)
    if others:
        raise Decline("its scores are a sum of several products")
    stored = set(attention.rows) & (term.key.axes | attention.value.axes)
    roles = _Roles.of(attention.rows, stored & selection.indices.axes, stored - selection.indices.axes)
    return roles, {
        "q": build.cast(build.tensor(term.query, *roles.rows, [term.width]), value(build.anchor).dtype),
        "q_rope": None,
        "latent_cache": build.tensor(term.key, roles.batch, attention.key, roles.heads, [term.width]),
        "rope_cache": None,
        "value_cache": build.tensor(attention.value, roles.batch, attention.key, roles.heads, attention.feature),
        "scale": term.factor,
    }


def _visibility(
    build: Materialiser, attention: SoftmaxAttention, selection: Selection | None, roles: _Roles
) -> dict[str, Any]:
    operands: dict[str, Any] = {"softcap": attention.scores.softcap}
    mask_rows = roles.rows if selection is None else (roles.batch, roles.queries, [])
    operands["mask"] = emit_mask(build, attention.scores, mask_rows, attention.key)
    if attention.last_key is not None:
        device = value(build.anchor).device
        end = build.positions(attention.last_key.plus(1), roles.batch, roles.queries, device=device)
        operands["key_end"] = build.clamp_max(end, size_of(attention.key))
    if attention.sink is not None:
        operands["sinks"] = build.tensor(attention.sink, roles.heads)
    if selection is not None:
        indices = build.tensor(selection.indices, roles.batch, roles.queries, selection.place)
        operands["indices"] = indices if selection.first == 0 else build.sub(indices, selection.first)
    return operands
