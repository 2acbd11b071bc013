"""Joins the write of a latent and the write of its rope part, which share their slots, into one `kv_update`."""

from typing import Any

from torch import fx

from ..ir import KvUpdate
from ..ir.attention import Attention
from ..ir.op import named_arguments
from ..ir.verifier import nodes_of
from .builder import Builder
from .graph import Writes, shape
from .manager import Context


def merge_cache_writes(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    updates = set(nodes_of(graph, KvUpdate))
    for reader in map(named_arguments, nodes_of(graph, Attention)):
        partner = reader.get("rope_cache") or reader.get("value_cache")
        if partner is None:
            continue
        for latent in writes.to(reader["latent_cache"]):
            for rope in writes.to(partner):
                if latent is not rope and {latent, rope} <= updates and _merge(latent, rope, writes):
                    updates -= {latent, rope}
                    matches += 1
    return matches


def _merge(latent_node: fx.Node, rope_node: fx.Node, writes: Writes) -> bool:
    latent, rope = named_arguments(latent_node), named_arguments(rope_node)
    first, last = sorted((latent_node, rope_node))
    delayed = named_arguments(first)["latent_cache"]
    if (
        not (_is_plain(latent) and _is_plain(rope))
        or latent["slot_mapping"] is not rope["slot_mapping"]
        or shape(latent["latent_cache"])[:-1] != shape(rope["latent_cache"])[:-1]
        # The order of writes to one buffer matters, and so it does if the second stores what the first wrote.
        or any(writes.may_overlap(delayed, source) for source in last.all_input_nodes)
        or not writes.can_delay(first, last)
    ):
        return False
    Builder(last).op(KvUpdate, **latent | {"rope_cache": rope["latent_cache"], "rope": rope["latent"]})
    for node in (first, last):
        node.graph.erase_node(node)
    return True


def _is_plain(given: dict[str, Any]) -> bool:
    return given["rope"] is None and given.get("cache_format", "plain") == "plain" and not given.get("latent_formula")
