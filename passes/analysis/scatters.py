"""Reads the ways to put values at listed places as one thing: what was there, the indices, and what they bring."""

from dataclasses import dataclass
from typing import Any

import sympy
import torch

from ...ir.checks import INTEGERS
from ..graph import arguments, is_tensor, shape, value
from .access import ONE, Access, Axis, Index, size_of
from .contraction import summand
from .tracer import Tracer
from .views import CASTS, SCATTERS, advanced_indices

_COMBINATIONS = {None: "set", "add": "sum", "multiply": "prod"}


@dataclass(frozen=True)
class Scatter:
    """An element is `base`, combined with `source` for each `place` at which `indices` equals `position`."""

    base: Access | float
    position: Index
    indices: Access
    place: tuple[Axis, ...]
    source: Access | Any
    combination: str  # "set", or the name of a reduction
    size: sympy.Expr | None  # an index outside it is an error, unless this is None
    wrap: bool = False  # negative indices count from the end


def parse_scatter(tracer: Tracer, access: Access) -> Scatter | None:
    name = tracer.computed_by(access)
    if name in ("any", "sum", "amax"):
        return _from_matches(tracer, access)
    if name not in SCATTERS or not access.index:
        return None
    if name == "index_put":
        return _from_assignment(tracer, access)
    given = arguments(access.node)
    dim, listed, sizes = given["dim"] % len(access.index), given["index"], shape(access.node)
    by_element = name.startswith("scatter")
    if given.get("alpha", 1) != 1 or value(listed).ndim != (len(sizes) if by_element else 1):
        return None
    if by_element and not all(d == dim or tracer.equate(size, sizes[d]) for d, size in enumerate(shape(listed))):
        return None
    place = tracer.axes(f"{access.node.name}:place", shape(listed)[dim if by_element else 0])
    moved = access.at(dim, Index.over(place)).index
    source = next(given[each] for each in ("src", "source", "value") if each in given)
    reduction = "add" if name.endswith("_add") else given.get("reduce")
    return Scatter(
        base=Access(given["self"], access.index),
        position=access.index[dim],
        indices=Access(listed, moved if by_element else (moved[dim],)),
        place=place,
        source=tracer.operand(moved, source) if is_tensor(source) else source,
        combination=_COMBINATIONS.get(reduction, str(reduction)),
        size=sizes[dim],
        wrap=name == "index_fill",
    )


def _from_assignment(tracer: Tracer, access: Access) -> Scatter | None:
    """As in `mask[sequences, queries, picks] = 0`, where all indices but one count through their dimension."""
    given, sizes = arguments(access.node), shape(access.node)
    indexed, at = advanced_indices(access.node)
    if any(value(tensor).dtype not in INTEGERS for tensor in indexed.values()):
        return None
    picked = []
    for back in range(max(value(tensor).ndim for tensor in indexed.values()), 0, -1):
        lengths = (shape(tensor)[-back] for tensor in indexed.values() if value(tensor).ndim >= back)
        picked.append(tracer.axes(f"{access.node.name}:place{back}", next((n for n in lengths if n != 1), ONE)))
    where = list(map(Index.over, picked))
    counting: dict[Axis, Index] = {}
    listing = []
    for dim, tensor in indexed.items():
        counted = tracer.as_range(tracer.operand(where, tensor))
        axes = list(counted.axes - counting.keys()) if counted else []
        if len(axes) <= 1 and counted == Index.over(axes) and tracer.equate(size_of(axes), sizes[dim]):
            counting |= dict.fromkeys(axes, access.index[dim])
        else:
            listing.append(dim)
    if len(listing) != 1:
        return None
    (dim,) = listing
    where = [index.substitute(counting) for index in where]
    free = [index for d, index in enumerate(access.index) if d not in indexed]
    padding = [Index()] * value(given["values"]).ndim
    return Scatter(
        base=Access(given["self"], access.index),
        position=access.index[dim],
        indices=tracer.operand(where, indexed[dim]),
        place=tuple(axis for axes in picked for axis in axes if axis not in counting),
        source=tracer.operand([*padding, *free[:at], *where, *free[at:]], given["values"]),
        combination="sum" if given["accumulate"] else "set",
        size=sizes[dim],
        wrap=True,
    )


def _from_matches(tracer: Tracer, access: Access) -> Scatter | None:
    """As in `one_hot(picks).sum(-2)` and `(picks[..., None] == keys).any(-2)`."""
    if not value(access.node.all_input_nodes[0]).ndim:
        return None
    matches, place = summand(tracer, access)
    matches = tracer.look(matches)
    # Every type holds 0 and 1.
    while tracer.computed_by(matches) in CASTS:
        matches = tracer.look(Access(matches.node.all_input_nodes[0], matches.index))
    name, combination = tracer.computed_by(matches), "sum" if tracer.computed_by(access) == "sum" else "amax"
    tensors = list(filter(is_tensor, matches.node.all_input_nodes))
    if name == "one_hot":
        indices = Access(tensors[0], matches.index[:-1])
        readings = [(indices, matches.index[-1], shape(matches.node)[-1])]
    elif name == "eq" and [value(side).dtype in INTEGERS for side in tensors] == [True, True]:
        sides = [tracer.argument(matches, side) for side in matches.node.args]
        ranges = [(one, tracer.as_range(other)) for one, other in (sides, sides[::-1])]
        readings = [(indices, position, None) for indices, position in ranges if position is not None]
    else:
        return None
    for indices, position, size in readings:
        if position.axes.isdisjoint(place) and indices.dtype != torch.bool:
            return Scatter(0.0, position, indices, place, 1.0, combination, size)
    return None
