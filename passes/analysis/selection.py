"""Recognises a mask that is scattered from indices."""

import dataclasses
from typing import NamedTuple

from ..graph import arguments, shape
from .access import Access, Axis, Index
from .scores import HIDING_SCORE, Scores
from .tracer import Tracer


class Selection(NamedTuple):
    """A key is visible only if it is among `indices - first`."""

    indices: Access
    place: tuple[Axis, ...]
    first: object


def take_selection(tracer: Tracer, scores: Scores, key: tuple[Axis, ...]) -> tuple[Selection, Scores] | None:
    """The first scattered mask in `scores`, and `scores` without it."""
    for condition in scores.conditions:
        found = _scattered(tracer, condition.access, key)
        if found and bool(found[1]) != condition.truth and bool(found[2]) == condition.truth:
            rest = [other for other in scores.conditions if other is not condition]
            return found[0], dataclasses.replace(scores, conditions=rest)
    for bias in scores.biases:
        found = _scattered(tracer, bias[1], key)
        if found and bias[0] * found[1] <= HIDING_SCORE and found[2] == 0:
            return found[0], dataclasses.replace(scores, biases=[other for other in scores.biases if other is not bias])
    return None


def _scattered(tracer: Tracer, access: Access, key: tuple[Axis, ...]) -> tuple[Selection, float, float] | None:
    """The indices, the value away from them and the value at them."""
    if tracer.computed_by(access) != "scatter":
        return None
    given = arguments(access.node)
    dim, indices = given["dim"] % len(access.index), given["index"]
    written = given["value"] if "value" in given else tracer.whole(given["src"])[0]
    background, foreground = tracer.constant(Access(given["self"], access.index)), tracer.constant(written)
    sizes = enumerate(zip(shape(indices), shape(access.node), strict=True))
    if (
        background is None
        or foreground is None
        or "reduce" in given
        or access.index[dim].terms != Index.over(key).terms
        or access.at(dim, Index()).varies_along(key)
        or not all(d == dim or tracer.prover.equal(a, b) for d, (a, b) in sizes)
    ):
        return None
    place = tracer.axes("place", shape(indices)[dim])
    listed = tracer.look(Access(indices, access.index).at(dim, Index.over(place)))
    return Selection(listed, place, access.index[dim].offset), background, foreground
