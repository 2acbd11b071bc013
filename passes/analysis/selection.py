"""Recognises a mask that is scattered from indices."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import fx

from ..graph import arguments, shape, value
from .access import Access, Axis, Index
from .arithmetic import look_exactly
from .constants import held_in
from .scores import Scores
from .tracer import Tracer


class Selection(NamedTuple):
    """A key is visible only if it is among `indices - first`, at a place where `counts` is true."""

    indices: Access
    place: tuple[Axis, ...]
    first: object
    scatter: fx.Node
    counts: Access | None = None


def take_selection(tracer: Tracer, scores: Scores, key: tuple[Axis, ...]) -> tuple[Selection, Scores] | None:
    """The first scattered mask in `scores`, and `scores` without it."""
    for condition in scores.conditions:
        found = _scattered(tracer, _tested_for_zero(tracer, condition.access), key)
        if found and bool(found[1]) != condition.truth and bool(found[2]) == condition.truth:
            rest = tuple(other for other in scores.conditions if other != condition)
            return found[0], dataclasses.replace(scores, conditions=rest)
    return None


def _tested_for_zero(tracer: Tracer, test: Access) -> Access:
    """What is nonzero exactly where `test` is true."""
    name, inputs = tracer.computed_by(test), test.node.args
    if test.dtype != torch.bool or name not in ("to", "ne", "gt"):
        return test
    tested = look_exactly(tracer, tracer.argument(test, inputs[0]))
    if name == "to" or (name == "ne" and tracer.constant(tracer.argument(test, inputs[1])) == 0):
        return tested
    is_count = tracer.computed_by(tested) == "scatter_add"
    return tested if name == "gt" and is_count and tracer.constant(tracer.argument(test, inputs[1])) == 0 else test


def _scattered(tracer: Tracer, access: Access, key: tuple[Axis, ...]) -> tuple[Selection, float, float] | None:
    """The indices, the value away from them and the value at them. A count is given as infinite."""
    name = tracer.computed_by(access)
    if name not in ("scatter", "scatter_add"):
        return None
    given = arguments(access.node)
    dim, indices = given["dim"] % len(access.index), given["index"]
    sizes = enumerate(zip(shape(indices), shape(access.node), strict=True))
    if (
        "reduce" in given
        or access.index[dim].terms != Index.over(key).terms
        or access.at(dim, Index()).varies_along(key)
        or not all(d == dim or tracer.prover.equal(a, b) for d, (a, b) in sizes)
    ):
        return None
    place = tracer.axes("place", shape(indices)[dim])
    listed = Access(indices, access.index).at(dim, Index.over(place))
    selection = Selection(tracer.look(listed), place, access.index[dim].offset, access.node)
    written = given["value"] if "value" in given else look_exactly(tracer, Access(given["src"], listed.index))
    background = tracer.constant(Access(given["self"], access.index))
    foreground = held_in(tracer.constant(written), access.dtype)
    if name == "scatter":
        return None if background is None or foreground is None else (selection, background, foreground)
    # Narrow counts could wrap round to 0.
    if background != 0 or access.dtype.itemsize < 4:
        return None
    if tracer.computed_by(written) == "to" and value(flags := written.node.all_input_nodes[0]).dtype == torch.bool:
        return selection._replace(counts=Access(flags, written.index)), 0, math.inf
    return (selection, 0, math.inf) if foreground == 1 else None
