"""Keeps one of each set of identical computations, so that bounds and slots are made once a step, not once a layer."""

from typing import Any

import torch
from torch import fx

from ..ir.reader import Reader
from ..ir.verifier import nodes_of
from .analysis.views import VIEWS
from .graph import Writes, is_pure, op_name, shape, storages, value
from .manager import Context

# These return their argument itself where they can, and later uses of that tensor then hang on them.
_MAY_DO_NOTHING = ("contiguous", "to", "type_as", "atleast_1d", "atleast_2d", "atleast_3d")


def share_metadata(graph: fx.Graph, context: Context) -> int:
    writes, before = Writes(graph), len(graph.nodes)
    returned = {memory for node in graph.output_node().all_input_nodes for memory in storages(node)}
    first_seen: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if not is_pure(node) or node.users.keys() & {graph.output_node()}:
            continue
        is_view = op_name(node) in VIEWS and storages(node) <= storages(node.all_input_nodes[0])
        if not is_view and (writes.to(node) or not returned.isdisjoint(storages(node))):
            continue
        if is_view and op_name(node) in _MAY_DO_NOTHING and shape(node) == shape(node.all_input_nodes[0]):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
            continue
        # The dtype tells apart the same call inside and outside autocast.
        signature = node.target, _hashable(node.args), _hashable(node.kwargs), getattr(value(node), "dtype", None)
        earlier = first_seen.setdefault(signature, node)
        if earlier is node:
            continue
        if is_view or not any(writes.between(source, earlier, node) for source in node.all_input_nodes):
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)
        else:
            first_seen[signature] = node
    return before - len(graph.nodes)


def share_operands(graph: fx.Graph, context: Context) -> int:
    """The same before matching, for a model that computes its latent or its addresses once for each use."""
    # Ops that are called directly may have equal addresses, which `separate_addresses` has yet to keep apart.
    return 0 if nodes_of(graph, Reader) else share_metadata(graph, context)


def _hashable(argument: Any) -> Any:
    if isinstance(argument, dict):
        return tuple((name, _hashable(item)) for name, item in argument.items())
    if isinstance(argument, (list, tuple)):
        return tuple(map(_hashable, argument))
    # By text, since 1 == 1.0 == True and 0.0 == -0.0.
    return argument if isinstance(argument, (fx.Node, torch.Tensor)) else repr(argument)
