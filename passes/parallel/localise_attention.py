"""Turns an all-gather of a sharded cache, and the attention after it, into attention over this rank's rows and a merge.

What then crosses ranks is one partial result a query, whatever the length of the context.
"""

import math
from typing import Any

import torch
from torch import fx

from ...ir import bind, op_class
from ...ir.attention import Attention
from ...ir.checks import expect_group
from ...ir.op import named_arguments
from ...ir.shards import GatherHeads, GatherShards, MergeShards, Sharding
from ...ir.sizes import expression
from ...ir.verifier import nodes_of
from ..analysis.access import Access, Index
from ..analysis.materialise import Materialiser
from ..analysis.tracer import Tracer
from ..builder import Builder
from ..graph import Decline, Writes, op_name, shape, value
from ..manager import Context

_CACHES = ("latent_cache", "rope_cache", "value_cache")


def localise_attention(graph: fx.Graph, context: Context) -> int:
    if not nodes_of(graph, GatherShards):
        return 0
    writes, matches = Writes(graph), 0
    for node in nodes_of(graph, Attention):
        with context.attempt("sharded attention", node):
            matches += _localise(Materialiser(Tracer(node, writes, rounding=bind(node).q.dtype)), node)
    return matches


def _localise(build: Materialiser, node: fx.Node) -> bool:
    given = {name: argument for name, argument in named_arguments(node).items() if argument is not None}
    shards = {name: _shard_of(build, given[name]) for name in _CACHES if name in given}
    gathers = {found and found[0] for found in shards.values()}
    gather = gathers.pop()
    if gathers:
        raise Decline("its caches do not come from one gather of shards")
    if gather is None or _gather_is_smaller(build.tracer, bind(node), bind(gather)):
        return False
    if "block_table" in given or "query_start_loc" in given:
        raise Decline("it pages or packs the gathered rows")
    gathered = bind(gather)
    ranks, own_heads = expect_group(gathered.group), gathered.own_heads
    keys = _Keys(
        build, Sharding(ranks.size(), ranks.rank(), int(gathered.interleave)), named_arguments(gather).get("shift")
    )
    local = {name: found[1] for name, found in shards.items() if found}
    local |= keys.visibility(given, expression(bind(node).key_limit), shape(local["latent_cache"])[1])
    merging = {"group": gathered.group, "sinks": given.pop("sinks", None), "own_heads": own_heads}
    value_weight = None
    if own_heads:
        if "value_cache" in given or ("mask" in given and shape(given["mask"])[2] != 1):
            raise Decline("the ranks have different heads, and its cache or its mask is per head")
        value_weight = given.pop("value_weight", None)
        local |= _all_heads(build, given.pop("key_weight", None), given, gathered.group)
        given.pop("form", None)

    partial = build.op(op_class(node), **given | local | _absent(given))  # type: ignore[arg-type]
    merged = build.op(MergeShards, out=build.item(partial, 0), lse=build.item(partial, 1), **merging)
    results = [build.item(merged, 0), build.item(merged, 1)]
    if value_weight is not None:
        results[0] = build.einsum("bqhc,hdc->bqhd", [results[0], value_weight])
    for user in list(node.users):
        build.replace(user, results[user.args[1]])  # type: ignore[index]
    return True


def _absent(given: dict[str, Any]) -> dict[str, None]:
    """Arguments that have no default, and so must be given as None."""
    return {name: None for name in ("q_rope", "rope_cache") if name not in given}


def _shard_of(build: Materialiser, cache: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The gather whose first keys `cache` holds, and the same columns of this rank's rows."""
    tracer = build.tracer
    access, (sequences, keys, *row) = tracer.whole(cache)
    source = tracer.look(access)
    gather: Any = source.node.args[0] if op_name(source.node) == "getitem" else None
    if gather is None or op_class(gather) is not GatherShards:
        return None
    in_order = source.index[:2] == (Index.over(sequences), Index.over(keys))
    if not in_order or shape(cache)[0] != shape(source.node)[0]:
        raise Decline("it reorders or drops the gathered sequences or keys")
    if not tracer.is_stable(gather) or not tracer.is_stable(source.node):
        raise Decline("the rows change between the gather and the attention")
    shard = named_arguments(gather)[("latent", "rope")[source.node.args[1]]]  # type: ignore[index]
    rows = tracer.axes("rows", shape(shard)[1])
    return gather, build.tensor(Access(shard, source.index).at(1, Index.over(rows)), sequences, rows, *row)


def _gather_is_smaller(tracer: Tracer, op: Attention, gathered: GatherShards) -> bool:
    """Whether, as in a long prefill, the partial results outweigh this rank's rows."""
    per_head = op.value_width
    if gathered.own_heads:
        per_head = 2 * op.latent_width + op.rope_width
    rows = sum(math.prod(field.shape[1:]) for field in (gathered.latent, gathered.rope))
    return tracer.prover.at_most(expression(rows), expression(op.q.shape[1] * op.q.shape[2] * per_head))


def _all_heads(build: Builder, key_weight: fx.Node | None, given: dict[str, Any], group: str) -> dict[str, fx.Node]:
    """The queries of every rank's heads. Each rank has only its own weights, so they travel absorbed."""
    q = given["q"] if key_weight is None else build.einsum("bqhd,hdc->bqhc", [given["q"], key_weight])
    if "q_rope" not in given:
        return {"q": build.op(GatherHeads, group=group, q=q)}
    both, width = build.op(GatherHeads, group=group, q=build.cat([q, given["q_rope"]], -1)), shape(q)[-1]
    return {"q": build.slice(both, 3, 0, width), "q_rope": build.slice(both, 3, width, shape(both)[-1])}


class _Keys:
    """Emits `Sharding`'s maps, between keys of the gathered cache and this rank's rows."""

    def __init__(self, build: Builder, sharding: Sharding, shift: fx.Node | None) -> None:
        self.build, self.sharding, self.shift = build, sharding, shift

    def visibility(self, given: dict[str, Any], key_limit: Any, rows: Any) -> dict[str, fx.Node]:
        build, device = self.build, value(given["q"]).device
        end = given.get("key_end") or build.full([1, 1], key_limit, dtype=torch.int32, device=device)
        local = {"key_end": self._bound(build.clamp_max(end, key_limit), rows)}
        if "key_start" in given:
            local["key_start"] = self._bound(given["key_start"], rows)
        if "indices" in given:
            local["indices"] = self._selection(given["indices"])
        if "mask" in given:
            keys = self._shifted(self._positions(build.reshaped(build.arange(rows, device=device), [1, 1, 1, rows])), 1)
            local["mask"] = self._columns(given["mask"], keys)
        return local

    def _columns(self, mask: fx.Node, keys: fx.Node) -> fx.Node:
        # Not `take_along_dim`, which would hold every symbolic size at its present value.
        build, (batch, queries, heads, width) = self.build, shape(mask)
        rows = [shape(keys)[0] if batch == 1 else batch, queries, heads, -1]
        keys = build.clamp_max(build.clamp_min(keys, 0), width - 1)
        return build.gather(build.expand(mask, rows), 3, build.expand(keys, rows))

    def _shifted(self, numbers: fx.Node, sign: int) -> fx.Node:
        if self.shift is None:
            return numbers
        shift = self.build.reshaped(self.shift, [*shape(self.shift), *[1] * (value(numbers).ndim - 1)])
        return self.build.add(numbers, shift, alpha=sign)

    def _whole_turns(self, positions: fx.Node) -> fx.Node:
        return self.build.mul(self.build.floor_divide(positions, self.sharding.turn), self.sharding.interleave)

    def _into_turn(self, positions: fx.Node) -> fx.Node:
        """How far each position lies past the start of this rank's run in the same turn."""
        first = self.sharding.rank * self.sharding.interleave
        return self.build.sub(self.build.remainder(positions, self.sharding.turn), first)

    def _bound(self, keys: fx.Node, rows: Any) -> fx.Node:
        build = self.build
        positions = build.clamp_min(self._shifted(keys, -1), 0)
        last_turn = build.clamp(self._into_turn(positions), 0, self.sharding.interleave)
        return build.cast(build.clamp_max(build.add(self._whole_turns(positions), last_turn), rows), torch.int32)

    def _selection(self, keys: fx.Node) -> fx.Node:
        """The op takes -1 anywhere, so nothing is packed. A key before position 0 gives a negative row."""
        build, positions = self.build, self._shifted(keys, -1)
        offset = self._into_turn(positions)
        owned = build.logical_and(build.ge(offset, 0), build.lt(offset, self.sharding.interleave))
        return build.where(
            build.logical_and(owned, build.ge(keys, 0)), build.add(self._whole_turns(positions), offset), -1
        )

    def _positions(self, rows: fx.Node) -> fx.Node:
        build, (interleave, rank) = self.build, (self.sharding.interleave, self.sharding.rank)
        turns = build.mul(build.floor_divide(rows, interleave), self.sharding.turn)
        return build.add(build.add(turns, build.remainder(rows, interleave)), rank * interleave)
