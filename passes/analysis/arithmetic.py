"""Reads pointwise arithmetic: multiples of a tensor, and sums."""

from collections.abc import Sequence
from typing import Any

import torch

from ..graph import arguments
from .access import Access, Axis, ScaleFactor
from .contraction import CONTRACTIONS, Contraction, as_fused_sum
from .tracer import Tracer

_DIVISIONS = ("div", "true_divide", "divide")
# How many ops deep any walk goes. What lies further back is left to the model's own ops.
MOST_STEPS = 100
# A factor beyond this, or its inverse, stays in its place: without it even an fp32 product may be out of range.
_MOST_FACTOR = 2.0**32


def look_exactly(tracer: Tracer, access: Access) -> Access:
    """As `tracer.look`, but not through a cast that rounds."""
    for step in tracer.trail(access):
        if step.dtype != access.dtype and torch.promote_types(step.dtype, access.dtype) != access.dtype:
            break
        access = step
    return access


def _factors(tracer: Tracer, access: Access) -> list[tuple[Access, object, bool]]:
    """Each way to read `access` as a float tensor times something, or over it."""
    name = tracer.computed_by(access)
    if name not in ("mul", "multiply", *_DIVISIONS) or arguments(access.node).get("rounding_mode"):
        return []
    first, second = (tracer.argument(access, argument) for argument in access.node.args[:2])
    readings = [(first, second, True)] if name in _DIVISIONS else [(first, second, False), (second, first, False)]
    return [reading for reading in readings if isinstance(reading[0], Access) and reading[0].dtype.is_floating_point]


def scaled(tracer: Tracer, access: Access, furthest: float = _MOST_FACTOR) -> tuple[float, Access]:
    """`access` as a number times the earliest tensor that it is a multiple of."""
    factor, access = 1.0, tracer.look(access)
    for _ in range(MOST_STEPS):
        step = _multiple(tracer, access)
        if step is None or not 1 / furthest <= abs(factor * step[0]) <= furthest:
            break
        factor, access = factor * step[0], tracer.look(step[1])
    return factor, access


def _multiple(tracer: Tracer, access: Access) -> tuple[float, Access] | None:
    if tracer.computed_by(access) == "neg" and access.dtype.is_floating_point:
        return -1.0, tracer.argument(access, access.node.args[0])
    for tensor, other, divides in _factors(tracer, access):
        if multiplier := tracer.constant(other):
            return 1 / multiplier if divides else multiplier, tensor
    return None


def as_scaled_by_tensor(tracer: Tracer, access: Access, key: Sequence[Axis]) -> tuple[Access, ScaleFactor] | None:
    """`access` as a tensor times, or over, another that is the same for every key."""
    readings = [
        (tracer.look(tensor), ScaleFactor(tracer.look(other), divides))
        for tensor, other, divides in _factors(tracer, access)
        if isinstance(other, Access) and not tracer.look(other).varies_along(key)
    ]

    def likelihood(way: tuple[Access, ScaleFactor]) -> tuple[int, bool, bool]:
        is_product = tracer.computed_by(scaled(tracer, way[0])[1]) in CONTRACTIONS
        return len(way[0].axes), is_product, bool(tracer.computed_by(way[0]))

    # With a single key either factor would do, so the likelier one is taken: the larger, a product, a computed one.
    return max(readings, key=likelihood, default=None)


def as_branches(tracer: Tracer, access: Access) -> tuple[Access, Any, Any] | None:
    """The test of a `where` or a `masked_fill`, what it gives where that holds, and what it gives elsewhere."""
    name = tracer.computed_by(access)
    if name not in ("masked_fill", "where") or len(access.node.args) != 3:
        return None
    first, second, third = (tracer.argument(access, argument) for argument in access.node.args)
    return (first, second, third) if name == "where" else (second, third, first)


def as_sum(tracer: Tracer, access: Access) -> list[tuple[float, Access | Contraction]]:
    """The terms of an addition, a subtraction or a matrix product with a bias, each with its factor. Else none."""
    name = tracer.computed_by(access)
    if name not in ("add", "sub", "subtract"):
        return as_fused_sum(tracer, access)
    first, second = (tracer.argument(access, argument) for argument in access.node.args[:2])
    alpha = tracer.constant(arguments(access.node).get("alpha", 1))
    if not isinstance(first, Access) or not isinstance(second, Access):
        return []
    if alpha is None or not access.dtype.is_floating_point:
        return []
    return [(1.0, first), (alpha if name == "add" else -alpha, second)]
