"""Reads the sorts, gathers and scatters by which rows are grouped by expert and put back."""

from typing import Any

from torch import fx

from ..analysis.access import Access
from ..analysis.tracer import Tracer
from ..graph import ALLOCATIONS, arguments, op_name, shape, value


def scattered(tracer: Tracer, node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The index and the rows, where `node` is a new tensor with `tensor[index] = rows`."""
    name = op_name(node).removesuffix("_")
    if name not in ("index_copy", "index_put") or not tracer.is_stable(node):
        return None
    given = arguments(node)
    indices, rows = (given["indices"], given["values"]) if name == "index_put" else ([given["index"]], given["source"])
    fresh = op_name(given["self"]) in ALLOCATIONS and len(given["self"].users) == 1
    if not fresh or len(indices) != 1 or given.get("dim") or given.get("accumulate"):
        return None
    # Assigning to a single element drops its dimension.
    if shape(rows) != shape(node) and shape(node) != (1,):
        return None
    return indices[0], rows


def gathered(tracer: Tracer, access: Access) -> tuple[fx.Node, Access] | None:
    """`table` and the index, where `access` is in `table[index]` for a one-dimensional index."""
    name = tracer.computed_by(access)
    if name not in ("index", "index_select"):
        return None
    given = arguments(access.node)
    indices = given["indices"] if name == "index" else [given["index"]]
    if len(indices) != 1 or given.get("dim") or value(indices[0]).ndim != 1 or value(indices[0]).itemsize < 4:
        return None
    return given["self"], Access(indices[0], access.index[:1])


def sorted_by(tracer: Tracer, order: fx.Node, result: int = 1) -> fx.Node | None:
    """What was sorted, ascending, to give the permutation `order` or, with `result` 0, these values."""
    sort: Any = order
    if op_name(order) == "getitem" and order.args[1] == result:
        sort = order.args[0]
    if op_name(sort) != ("argsort" if sort is order and result else "sort") or arguments(sort)["descending"]:
        return None
    stable = tracer.is_stable(sort) and tracer.is_stable(order)
    return sort.args[0] if stable and value(order).ndim == 1 else None


def uncast(tracer: Tracer, node: fx.Node) -> fx.Node:
    """Ids and counts are small enough to survive a cast to any dtype of 32 bits."""
    while op_name(node) in ("to", "_to_copy") and value(node).itemsize >= 4 and tracer.is_stable(node):
        node = node.all_input_nodes[0]
    return node
