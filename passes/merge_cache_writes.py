"""Joins the write of a latent and the write of its rope part, which share their slots, into one `kv_update`."""

from torch import fx

from ..ir import KvUpdate
from ..ir.attention import Attention
from ..ir.op import named_arguments
from ..ir.verifier import nodes_of
from .builder import Builder
from .graph import Writes, aliases, shape, storages
from .manager import Context


def merge_cache_writes(graph: fx.Graph, context: Context) -> None:
    writes = Writes(graph)
    updates = set(nodes_of(graph, KvUpdate))
    for reader in map(named_arguments, nodes_of(graph, Attention)):
        partner = reader.get("rope_cache") or reader.get("value_cache")
        if partner is None:
            continue
        for latent in writes.to(reader["latent_cache"]):
            for rope in writes.to(partner):
                if latent is not rope and {latent, rope} <= updates and _merge(latent, rope, writes):
                    updates -= {latent, rope}


def _merge(latent_node: fx.Node, rope_node: fx.Node, writes: Writes) -> bool:
    latent, rope = named_arguments(latent_node), named_arguments(rope_node)
    first, last = sorted((latent_node, rope_node))
    delayed = named_arguments(first)
    views = aliases(delayed["latent_cache"])
    if (
        any(given["rope"] is not None or given.get("cache_format", "plain") != "plain" for given in (latent, rope))
        or latent["slot_mapping"] is not rope["slot_mapping"]
        or shape(latent["latent_cache"])[:-1] != shape(rope["latent_cache"])[:-1]
        # Writes to one buffer might overlap, and then their order matters.
        or storages(latent["latent_cache"]) == storages(rope["latent_cache"])
        or any(first < user < last and user not in views for view in views for user in view.users)
        or any(writes.between(delayed[name], first, last) for name in ("latent", "slot_mapping"))
        or any(writes.between(view, first, last) for view in views[:1])
        or storages(delayed["latent_cache"]) == storages(named_arguments(last)["latent"])
    ):
        return False
    Builder(last).op(KvUpdate, **latent | {"rope_cache": rope["latent_cache"], "rope": rope["latent"]})
    for node in (first, last):
        node.graph.erase_node(node)
    return True
