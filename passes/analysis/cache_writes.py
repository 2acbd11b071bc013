"""Reads the ways to write rows into a tensor as one thing: new rows, and the index of each along some dimensions."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from ...ir.checks import INTEGERS
from ..graph import Decline, arguments, is_tensor, number, op_name, shape, value
from .access import Access, Index, size_of
from .tracer import Tracer
from .views import advanced_indices


@dataclass
class RowWrite:
    """`target[addresses] = rows`, for every value of the axes.

    Each address replaces the index of one dimension of `target`. It is an integer tensor or a range.
    """

    target: Access
    addresses: dict[int, Access | Index]
    rows: Access
    wrap: bool = False  # negative addresses count from the end


def parse_write(tracer: Tracer, node: fx.Node) -> RowWrite:
    parse = _PARSERS.get(op_name(node))
    if parse is None:
        raise Decline(f"{op_name(node) or 'this call'} is not a plain copy of rows")
    return parse(tracer, node)


def _index_copy(tracer: Tracer, node: fx.Node) -> RowWrite:
    given = arguments(node)
    if value(given["index"]).ndim != 1:
        raise Decline("its index is not a vector")
    rows, _ = tracer.whole(given["source"])
    dim = given["dim"] % len(rows.index)
    return RowWrite(Access(given["self"], rows.index), {dim: Access(given["index"], (rows.index[dim],))}, rows)


def _scatter(tracer: Tracer, node: fx.Node) -> RowWrite:
    given = arguments(node)
    if "reduce" in given or "src" not in given:
        raise Decline("it scatters a number, or accumulates")
    index, _ = tracer.whole(given["index"])
    dim = given["dim"] % len(index.index)
    return RowWrite(Access(given["self"], index.index), {dim: index}, Access(given["src"], index.index))


def _index_put(tracer: Tracer, node: fx.Node) -> RowWrite:
    given = arguments(node)
    indexed, at = advanced_indices(node)
    if given["accumulate"] or any(value(index).dtype not in INTEGERS for index in indexed.values()):
        raise Decline("it accumulates, or selects rows by a mask")
    common = torch.broadcast_shapes(*(value(index).shape for index in indexed.values()))
    picked = [Index.over(tracer.axes(f"picked.{dim}", size)) for dim, size in enumerate(map(number, common))]
    target, _ = tracer.whole(given["self"])
    free = [index for dim, index in enumerate(target.index) if dim not in indexed]
    result = [*free[:at], *picked, *free[at:]]
    padding = [Index()] * max(0, value(given["values"]).ndim - len(result))
    addresses: dict[int, Access | Index] = {dim: tracer.operand(picked, index) for dim, index in indexed.items()}
    return RowWrite(target, addresses, tracer.operand(padding + result, given["values"]), wrap=True)


def _copy(tracer: Tracer, node: fx.Node) -> RowWrite:
    view, source = node.args[:2]
    assert isinstance(view, fx.Node) and isinstance(source, fx.Node)
    whole, _ = tracer.whole(view)
    target = tracer.look(whole)
    leading = list(enumerate(zip(target.index, shape(target.node), strict=True)))[:-1]
    # The tokens lie along the innermost dimension that is written in part or, failing that, at all.
    partial = [dim for dim, (index, size) in leading if not tracer.prover.equal(size_of(index.axes), size)]
    candidates = partial or [dim for dim, (_, size) in leading if size != 1]
    if not candidates or not is_tensor(source):
        raise Decline("it does not copy rows")
    return RowWrite(target, {candidates[-1]: target.index[candidates[-1]]}, tracer.operand(whole.index, source))


_PARSERS: dict[str, Callable[[Tracer, fx.Node], RowWrite]] = {
    "index_copy_": _index_copy,
    "index_put_": _index_put,
    "scatter_": _scatter,
    "copy_": _copy,
}
