"""Proves that the offsets of a grouped product are where each expert's sorted rows end."""

import enum

import sympy
from torch import fx

from ..analysis.access import Access, Axis, Index, size_of
from ..analysis.scatters import parse_scatter
from ..graph import arguments, number, shape
from .permutations import PairRows, uncast


class Beyond(enum.Enum):
    """What becomes of an id beyond the last expert's."""

    SKIPPED = enum.auto()
    REJECTED = enum.auto()
    LAST = enum.auto()  # the first such id goes to the last expert, as a histogram's upper edge does


def counts_rows(rows: PairRows, offsets: fx.Node, experts: sympy.Expr) -> Beyond | None:
    """None if they are anything else."""
    tracer = rows.tracer
    if len(shape(offsets)) != 1 or not tracer.prover.equal(shape(offsets)[0], experts):
        return None
    expert = Index.over(tracer.axes("experts", experts))
    ends = uncast(tracer, Access(offsets, (expert,)))
    name = tracer.computed_by(ends) if ends.index == (expert,) and ends.dtype.itemsize >= 4 else ""
    given = arguments(ends.node) if name else {}
    if name == "cumsum":
        return _counts(rows, uncast(tracer, Access(given["self"], (expert,))), expert, experts)
    if name != "searchsorted" or given["sorter"] is not None or not isinstance(given["self"], fx.Node):
        return None
    sought = tracer.as_range(uncast(tracer, Access(given["self"], (expert,))))
    is_right = given["right"] or given["side"] == "right"
    listed = given["sorted_sequence"]
    if sought != expert.plus(0 if is_right else 1) or shape(listed) != shape(rows.order):  # type: ignore[arg-type]
        return None
    return Beyond.SKIPPED if _are_sorted_ids(rows, Access(listed, (rows.row,))) else None


def _counts(rows: PairRows, counts: Access, expert: Index, experts: sympy.Expr) -> Beyond | None:
    tracer = rows.tracer
    if counts.dtype.itemsize < 4:
        return None
    if tracer.computed_by(counts) == "histc" and counts.index == (expert,):
        given = arguments(counts.node)
        counted, dims = tracer.whole(given["self"])
        edges = [number(given[name]) for name in ("bins", "min", "max")]
        beyond = {(experts, 0, experts - 1): Beyond.SKIPPED, (experts, 0, experts): Beyond.LAST}.get(tuple(edges))
        return beyond if _lists_each_id(rows, counted, [axis for dim in dims for axis in dim]) else None
    scatter = parse_scatter(tracer, counts)
    if scatter is None or (scatter.combination, scatter.position) != ("sum", expert):
        return None
    if (tracer.constant(scatter.base), tracer.constant(scatter.source)) != (0, 1):
        return None
    if not _lists_each_id(rows, scatter.indices, list(scatter.place)):
        return None
    return Beyond.REJECTED if scatter.size == experts else Beyond.SKIPPED


def _are_sorted_ids(rows: PairRows, access: Access) -> bool:
    return uncast(rows.tracer, rows.by_pair(uncast(rows.tracer, access))) == uncast(rows.tracer, rows.sorted_ids)


def _lists_each_id(rows: PairRows, listed: Access, place: list[Axis]) -> bool:
    """Whether `listed` has the id of every pair once along `place`, sorted or not."""
    tracer = rows.tracer
    if not tracer.prover.equal(size_of(place), size_of(rows.pair.axes)):
        return False
    if len(place) == 1 and _are_sorted_ids(rows, listed.substitute({place[0]: rows.row})):
        return True
    rest, spread = rows.pair, {}
    for axis in reversed(place[1:]):
        if (parts := tracer.divide(rest, axis.size)) is None:
            return False
        rest, spread[axis] = parts
    return _are_sorted_ids(rows, listed.substitute(spread | dict.fromkeys(place[:1], rest)))
