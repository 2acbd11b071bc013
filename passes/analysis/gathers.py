"""Reads the ways to pick rows from a tensor as one thing: the tensor, and the index of each along some dimensions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from ...ir.checks import INTEGERS
from ..graph import arguments, number, shape, value
from .access import Access, Axis, Index
from .materialise import Group, Materialiser
from .tracer import Tracer
from .views import GATHERS, advanced_indices


@dataclass
class Gather:
    """`pool[addresses]`. Each address replaces the index of one dimension of `pool`, which is 0 here."""

    pool: Access
    addresses: dict[int, Access | Index]
    wrap: bool = False  # negative addresses count from the end

    def across(self, axes: Collection[Axis]) -> "Gather":
        """The same, with the dimensions of the pool that run along `axes` as further addresses."""
        ranges = {dim: index for dim, index in enumerate(self.pool.index) if not index.axes.isdisjoint(axes)}
        pool = Access(self.pool.node, tuple(Index() if dim in ranges else i for dim, i in enumerate(self.pool.index)))
        return Gather(pool, dict(sorted((self.addresses | ranges).items())), self.wrap)


def parse_gather(tracer: Tracer, access: Access) -> Gather | None:
    name, index = tracer.computed_by(access), access.index
    if name not in GATHERS:
        return None
    given = arguments(access.node)
    source = given["weight" if name == "embedding" else "self"]
    rank = value(source).ndim
    if name == "index":
        indexed, at = advanced_indices(access.node)
        picked = max(value(tensor).ndim for tensor in indexed.values())
        if any(value(tensor).dtype not in INTEGERS for tensor in indexed.values()):
            return None
        free = iter((*index[:at], *index[at + picked :]))
        pool = Access(source, tuple(Index() if dim in indexed else next(free) for dim in range(rank)))
        addresses = {dim: tracer.operand(index[at : at + picked], tensor) for dim, tensor in indexed.items()}
    elif name == "embedding":
        pool, addresses = Access(source, (Index(), index[-1])), {0: Access(given["indices"], index[:-1])}
    elif given["dim"] is None or not rank:
        return None
    else:
        dim, tensor = given["dim"] % rank, given["indices" if name == "take_along_dim" else "index"]
        pool = tracer.operand(index, source).at(dim, Index())
        addresses = {dim: tracer.operand([index[dim]] if name == "index_select" else index, tensor)}
    if any(value(address.node).device != value(source).device for address in addresses.values()):
        return None
    # A pool that was expanded to every sequence is still one pool.
    steps = map(number, value(source).stride())
    pool = Access(source, tuple(Index() if step == 0 else i for i, step in zip(pool.index, steps, strict=True)))
    wrap = name in ("index", "take_along_dim")
    return Gather(pool, {dim: tracer.look(address) for dim, address in addresses.items()}, wrap)


def row_numbers(build: Materialiser, gather: Gather, groups: Sequence[Group]) -> fx.Node:
    """The addresses as one number, which counts through the indexed dimensions as if they were flattened."""
    total, rows = None, 1
    for dim, address in gather.addresses.items():
        size = shape(gather.pool.node)[dim]
        rows *= size
        if isinstance(address, Index):
            numbers = build.spanning(build.positions(address, *groups, device=value(gather.pool.node).device), *groups)
        else:
            numbers = build.tensor(address, *groups)
        if gather.wrap:
            numbers = build.wrapped(numbers, size)
        if total is not None:
            # An offset outside its page must not become a row of another page.
            inside = build.logical_and(build.ge(numbers, 0), build.lt(numbers, size))
            numbers = build.where(inside, build.add(build.mul(build.cast(total, torch.int64), size), numbers), rows)
        total = numbers
    assert total is not None
    return total
