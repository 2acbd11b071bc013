"""Reads the parts of a softmax that is spelt out: the divisor of its powers, and the shift of its logits."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from ..graph import arguments, value
from .access import Access, Axis, Index, size_of
from .conditions import as_replaced
from .constants import held_in
from .contraction import is_plain_sum, summand
from .tracer import Tracer

# How many guards and sinks deep a sum or a maximum is sought.
_MOST_DEPTH = 4


@dataclass(frozen=True)
class Reduction:
    """Of `terms`, along `key`. That is the dimension `dim` of their tensor, which may have size 1."""

    terms: Access
    key: tuple[Axis, ...]
    dim: int

    def covers(self, tracer: Tracer, access: Access, key: tuple[Axis, ...]) -> bool:
        """Whether it runs over just the elements that `access` has along `key`."""
        terms = self.terms.substitute(dict.fromkeys(self.key, Index.over(key)))
        return tracer.prover.equal(size_of(self.key), size_of(key)) and tracer.look(terms) == tracer.look(access)


@dataclass(frozen=True)
class Denominator:
    total: Reduction
    added: tuple[Access | float, ...] = ()
    guarded: bool = False  # against 0, in a way that leaves any sum from 1 up as it is


@dataclass(frozen=True)
class Maximum:
    """A row's maximum, raised to `floor` and to `beside`. With `finite`, some number stands in for -inf."""

    row: Reduction
    floor: float = -math.inf
    beside: tuple[Access, ...] = ()
    finite: bool = False


def as_reduction(tracer: Tracer, access: Access, names: tuple[str, ...]) -> Reduction | None:
    """`access` as one of the reductions `names`, over one dimension."""
    access = tracer.look(access)
    if tracer.computed_by(access) == "getitem" and access.node.args[1] == 0:
        access = Access(access.node.all_input_nodes[0], access.index)
    given = arguments(access.node) if tracer.computed_by(access) in names else {}
    dims = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim") or []
    if len(dims) != 1 or not value(given["self"]).ndim:
        return None
    terms, key = summand(tracer, access)
    source = tracer.look(terms)
    if key and Index.over(key) in source.index:
        return Reduction(source, key, source.index.index(Index.over(key)))
    return Reduction(terms, key, dims[0] % len(terms.index))


def as_denominator(tracer: Tracer, access: Access | Any, depth: int = _MOST_DEPTH) -> Denominator | None:
    if not isinstance(access, Access) or not depth or not access.dtype.is_floating_point:
        return None
    access = tracer.look(access)
    name = tracer.computed_by(access)
    if name == "sum":
        total = as_reduction(tracer, access, ("sum",)) if is_plain_sum(tracer, access) else None
        return Denominator(total) if total else None
    if name == "add" and arguments(access.node)["alpha"] == 1:
        sides = [tracer.argument(access, argument) for argument in access.node.args[:2]]
        for inner, other in (sides, sides[::-1]):
            if (found := as_denominator(tracer, inner, depth - 1)) is not None:
                term = held_in(tracer.constant(other), access.dtype)
                return dataclasses.replace(found, added=(*found.added, other if term is None else term))
    if (raised := _as_raised(tracer, access)) is not None:
        inner, least = raised[0], held_in(tracer.constant(raised[1]), access.dtype)
        is_harmless = least is not None and 0 < least <= 1
    elif (replaced := _as_stand_in(tracer, access, 0.0)) is not None:
        inner, is_harmless = replaced[0], replaced[1] != 0
    else:
        return None
    found = as_denominator(tracer, inner, depth - 1) if is_harmless else None
    return found and dataclasses.replace(found, guarded=True)


def as_maximum(tracer: Tracer, access: Access | Any, depth: int = _MOST_DEPTH) -> Maximum | None:
    if not isinstance(access, Access) or not depth:
        return None
    access = tracer.look(access)
    if (row := as_reduction(tracer, access, ("amax", "max"))) is not None:
        return Maximum(row)
    if (raised := _as_raised(tracer, access)) is not None:
        for inner, other in (raised, raised[::-1]):
            if (found := as_maximum(tracer, inner, depth - 1)) is None:
                continue
            if (floor := held_in(tracer.constant(other), access.dtype)) is not None:
                return dataclasses.replace(found, floor=max(found.floor, floor)) if not math.isnan(floor) else None
            return dataclasses.replace(found, beside=(*found.beside, tracer.look(other))) if other else None
        return None
    if tracer.computed_by(access) == "nan_to_num":
        inner = tracer.argument(access, access.node.args[0])
    elif (replaced := _as_stand_in(tracer, access, -math.inf)) is not None:
        inner = replaced[0]
    else:
        return None
    found = as_maximum(tracer, inner, depth - 1)
    return found and dataclasses.replace(found, finite=True)


def is_negligible(term: float, dtype: torch.dtype) -> bool:
    """Whether adding it moves a sum from 1 up by no more than its rounding, or the order of its terms, would."""
    accumulator = torch.promote_types(dtype, torch.float32)
    return 0 <= term <= max(torch.finfo(dtype).eps / 2, 10 * torch.finfo(accumulator).eps)


def _as_raised(tracer: Tracer, access: Access) -> tuple[Any, Any] | None:
    """`access` as the larger of two."""
    name = tracer.computed_by(access)
    given = arguments(access.node) if name in ("clamp", "clamp_min", "clip", "maximum", "max") else {}
    other = given.get("min", given.get("other"))
    if other is None or given.get("max") is not None:
        return None
    return tracer.argument(access, given["self"]), tracer.argument(access, other)


def _as_stand_in(tracer: Tracer, access: Access, lowest: float) -> tuple[Access, float] | None:
    """`access` as a tensor in which a finite number replaces `lowest`, the least that it can hold, and that number."""
    if (replaced := as_replaced(tracer, access)) is None:
        return None
    inner, (test, kept_if), stand_in = replaced
    test = tracer.look(test)
    while tracer.computed_by(test) in ("bitwise_not", "logical_not") and test.dtype == torch.bool:
        test, kept_if = tracer.look(tracer.argument(test, test.node.args[0])), not kept_if
    name = tracer.computed_by(test)
    if not name or not test.node.args:
        return None
    tested, *limit = (tracer.argument(test, argument) for argument in test.node.args)
    if limit:
        is_lowest = {"eq": True, "le": True, "ne": False, "gt": False} if tracer.constant(limit[0]) == lowest else {}
    else:
        is_lowest = {"isneginf": True, "isinf": True, "isfinite": False} if lowest == -math.inf else {}
    if name not in is_lowest or is_lowest[name] == kept_if or not math.isfinite(stand_in):
        return None
    return (inner, stand_in) if tracer.look(tested) == tracer.look(inner) else None
