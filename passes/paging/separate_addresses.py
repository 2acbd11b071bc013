"""Keeps a paged indexer's addresses in nodes of their own.

With equal page sizes, the indexer and the attention may derive equal tables and slots. `share_metadata` then
computes them once, which the verifier could not tell from one group borrowing the other's.
"""

from torch import fx

from ...ir import IndexerTopk, KvUpdate
from ...ir.op import named_arguments
from ...ir.verifier import nodes_of, storage_of
from ..builder import Builder
from ..graph import op_name
from ..manager import Context


def separate_addresses(graph: fx.Graph, context: Context) -> int:
    paged = [node for node in nodes_of(graph, IndexerTopk) if named_arguments(node).get("block_table") is not None]
    caches = {storage_of(named_arguments(node)["key_cache"]) for node in paged}
    writers = [n for n in nodes_of(graph, KvUpdate) if storage_of(named_arguments(n)["latent_cache"]) in caches]
    for nodes, name in ((paged, "block_table"), (writers, "slot_mapping")):
        for node in nodes:
            given = named_arguments(node)
            node.args, node.kwargs = (), given | {name: indexers_own(Builder(node), given[name])}
    return len(paged) + len(writers)


def indexers_own(build: Builder, addresses: fx.Node) -> fx.Node:
    """A view, which costs nothing at run time."""
    return addresses if op_name(addresses) == "alias" else build.alias(addresses)
