"""Follows rows that are sorted by expert back to the pair of a token and a slot that each stands for."""

import dataclasses
from typing import Any

from torch import fx

from ...ir.checks import INTEGERS
from ..analysis.access import Access, Axis, Index, size_of
from ..analysis.gathers import parse_gather
from ..analysis.scatters import parse_scatter
from ..analysis.tracer import Tracer
from ..analysis.views import CASTS
from ..graph import arguments, is_tensor, number, op_name, shape, value

# How many lookups and divisions deep a row's number is sought.
_MOST_DEPTH = 6


@dataclasses.dataclass(frozen=True)
class PairRows:
    """If there is an `order`, the row at `row` is that of the pair `order[row]`. That pair's number is `pair`."""

    tracer: Tracer
    pair: Index = dataclasses.field(default_factory=Index)
    row: Index = dataclasses.field(default_factory=Index)
    order: fx.Node | None = None

    @property
    def sorted_ids(self) -> Access:
        assert self.order is not None
        return self.tracer.look(Access(sorted_by(self.tracer, self.order), (self.pair,)))  # type: ignore[arg-type]

    def by_pair(self, access: Access, depth: int = _MOST_DEPTH) -> Access:
        """The same elements, from before the sort and any lookup by a row's number, as far as that goes."""
        tracer, access = self.tracer, self.tracer.look(access)
        if self.order is not None and access.index == (self.row,):
            values = sorted_by(tracer, access.node, result=0)
            if values is not None and tracer.look(Access(values, (self.pair,))) == self.sorted_ids:
                return self.sorted_ids
        if not depth or (gather := parse_gather(tracer, access)) is None:
            return access
        found = gather.pool
        for dim, address in gather.addresses.items():
            index = self.number(address, depth - 1)  # type: ignore[arg-type]
            if index is None or not tracer.lies_in(index, shape(found.node)[dim]):
                return access
            found = found.at(dim, index)
        return self.by_pair(found, depth - 1)

    def number(self, access: Access, depth: int = _MOST_DEPTH) -> Index | None:
        """The values of an integer tensor, if they are a function of the pair such as its token's number."""
        tracer, access = self.tracer, self.by_pair(uncast(self.tracer, access), depth)
        if self.order is not None and access == Access(self.order, (self.row,)):
            return self.pair
        if (counted := tracer.as_range(access)) is not None:
            return counted if counted.axes.isdisjoint(self.row.axes) else None
        name = tracer.computed_by(access) if depth and access.dtype in INTEGERS else ""
        if name not in ("floor_divide", "__floordiv__", "div", "remainder", "fmod") or is_tensor(access.node.args[1]):
            return None
        dividend, divisor = self.number(tracer.argument(access, access.node.args[0]), depth - 1), access.node.args[1]
        if dividend is None or not number(divisor).is_integer or not tracer.prover.at_most(0, dividend.offset):
            return None
        # The remainder is proved to lie below the divisor, so that is positive.
        parts = tracer.divide(dividend, number(divisor)) if number(divisor) != 0 else None
        return parts and parts[name in ("remainder", "fmod")]


def unsorted(tracer: Tracer, access: Access, pairs: list[Index]) -> tuple[PairRows, Access] | None:
    """Where `access` undoes a sort of one of `pairs`: the sorted rows, and the same elements among them."""
    if (scatter := parse_scatter(tracer, access)) is not None:
        overwrites = scatter.combination == "set" or (
            scatter.combination == "sum" and tracer.constant(scatter.base) == 0
        )
        order = uncast(tracer, scatter.indices)
        rows = PairRows(tracer, scatter.position, Index.over(scatter.place), order.node)
        is_order = order.index == (rows.row,) and tracer.prover.equal(size_of(scatter.place), size_of(rows.pair.axes))
        if overwrites and is_order and isinstance(scatter.source, Access) and _is_sort_of(rows, pairs):
            return rows, scatter.source
        return None
    gather = parse_gather(tracer, access)
    if gather is None or len(gather.addresses) != 1:
        return None
    ((dim, address),) = gather.addresses.items()
    inverse = uncast(tracer, address)  # type: ignore[arg-type]
    if len(inverse.index) != 1:
        return None
    if (order_node := sorted_by(tracer, inverse.node)) is not None:
        rows = PairRows(tracer, inverse.index[0], Index.over(tracer.axes("sorted", shape(order_node)[0])), order_node)
    elif op_name(inverse.node) != op_name(access.node) and (found := unsorted(tracer, inverse, pairs)):
        rows = found[0]
        if tracer.as_range(uncast(tracer, found[1])) != rows.row:
            return None
    else:
        return None
    return (rows, gather.pool.at(dim, rows.row)) if _is_sort_of(rows, pairs) else None


def _is_sort_of(rows: PairRows, pairs: list[Index]) -> bool:
    assert rows.order is not None
    if rows.pair not in pairs or sorted_by(rows.tracer, rows.order) is None:
        return False
    return rows.tracer.prover.equal(shape(rows.order)[0], size_of(rows.pair.axes))


def order_behind(tracer: Tracer, indices: fx.Node, rows: tuple[Axis, ...]) -> fx.Node | None:
    """The nearest sort of as many numbers as there are `rows` that `indices` are computed from."""
    level = [indices]
    for _ in range(3 * _MOST_DEPTH):
        for node in level:
            if sorted_by(tracer, node) is not None:
                return node if tracer.prover.equal(shape(node)[0], size_of(rows)) else None
        sources = (source for node in level for source in node.all_input_nodes if is_tensor(source))
        level = list(dict.fromkeys(source for source in sources if value(source).dtype in INTEGERS))
    return None


def sorted_by(tracer: Tracer, order: fx.Node, result: int = 1) -> fx.Node | None:
    """What was sorted, ascending, to give the permutation `order` or, with `result` 0, these values."""
    sort: Any = order
    if op_name(order) == "getitem" and order.args[1] == result:
        sort = order.args[0]
    if op_name(sort) != ("argsort" if sort is order and result else "sort") or arguments(sort)["descending"]:
        return None
    stable = tracer.is_stable(sort) and tracer.is_stable(order)
    return sort.args[0] if stable and value(order).ndim == 1 else None


def uncast(tracer: Tracer, access: Access) -> Access:
    """Ids and counts are small enough to survive a cast to any dtype of 32 bits."""
    access = tracer.look(access)
    while tracer.computed_by(access) in CASTS and access.dtype.itemsize >= 4:
        source = access.node.all_input_nodes[0]
        if value(source).device != value(access.node).device:
            break
        access = tracer.look(Access(source, access.index))
    return access
