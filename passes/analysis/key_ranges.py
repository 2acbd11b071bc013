"""Recognises conditions that only say from where, or up to where, keys are visible."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from ...ir.checks import INTEGERS
from ..graph import arguments, number, op_name, value
from .access import Access, Axis, Index, size_of
from .conditions import Condition
from .materialise import Group, Materialiser
from .tracer import Tracer

# As (whether the left side is the smaller, whether strictly).
_ORDERS = {"lt": (True, True), "le": (True, False), "gt": (False, True), "ge": (False, False)}
_ORDERS |= {
    "less": _ORDERS["lt"],
    "less_equal": _ORDERS["le"],
    "greater": _ORDERS["gt"],
    "greater_equal": _ORDERS["ge"],
}
_SIGNS = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1)}
_MOST_TERMS = 15


@dataclass
class Linear:
    """`slope * key + sum(sign * term)` in int64, where no term depends on the key."""

    slope: int = 0
    terms: list[tuple[int, Access | Index]] = field(default_factory=list)

    @property
    def may_wrap(self) -> bool:
        """Whether it holds a tensor, whose values may be any."""
        return any(isinstance(term, Access) for _, term in self.terms)

    def plus(self, other: "Linear", sign: int = 1) -> "Linear":
        return Linear(self.slope + sign * other.slope, self.terms + [(sign * s, term) for s, term in other.terms])

    @classmethod
    def of(cls, index: Index, key: Sequence[Axis]) -> "Linear | None":
        rest = index.substitute(dict.fromkeys(key, Index()))
        along = index.terms - rest.terms
        return cls(int(bool(along)), [(1, rest)]) if along in (frozenset(), Index.over(key).terms) else None

    @classmethod
    def number(cls, constant: Any) -> "Linear":
        return cls(0, [(1, Index(offset=sympy.sympify(constant)))])


class KeyRanges:
    """Collects, as `[batch, queries]` tensors, the bounds that the conditions given to it amount to."""

    def __init__(self, build: Materialiser, rows: Sequence[Group], key: Sequence[Axis], device: torch.device) -> None:
        self.starts: list[fx.Node] = []
        self.ends: list[fx.Node] = []
        self._build, self._tracer = build, build.tracer
        self._rows, self._key, self._device = rows, key, device

    def take(self, condition: Condition) -> bool:
        """Whether `condition` is now covered by the bounds."""
        access, truth = condition
        if not self._key or not access.axes <= {*self._key, *(axis for group in self._rows for axis in group)}:
            return False
        if not access.varies_along(self._key):
            holds = self._build.cast(self._build.tensor(access, *self._rows, broadcast=True), torch.bool)
            self.ends.append(self._build.mul(holds if truth else self._build.logical_not(holds), size_of(self._key)))
            return True
        name = self._tracer.computed_by(access)
        if name in ("tril", "triu"):
            filled = self._tracer.constant(Access(access.node.all_input_nodes[0], access.index))
            return bool(filled) and self.take_triangle(access, truth)
        if name not in _ORDERS and (name, truth) not in (("eq", True), ("ne", False)):
            return False
        sides = [self._tracer.argument(access, argument) for argument in access.node.args]
        if name not in _ORDERS:
            return self._take_segment(*sides) or self._take_segment(*reversed(sides))
        left_is_smaller, strict = _ORDERS[name]
        if not self._tracer.look(sides[0]).varies_along(self._key):
            sides, left_is_smaller = sides[::-1], not left_is_smaller
        form = linear_form(self._tracer, sides[0], self._key) if isinstance(sides[0], Access) else None
        if form is None or abs(form.slope) != 1 or (limit := self._limit(sides[1], sides[0].dtype)) is None:
            return False
        # To be greater is to be not at most.
        self._take_below(form, limit, strict == left_is_smaller, truth == left_is_smaller)
        return True

    def take_triangle(self, access: Access, inside: bool) -> bool:
        """For keys that are visible inside, or else outside, the triangle that a `tril` or `triu` keeps."""
        row, column = (Linear.of(index, self._key) for index in access.index[-2:])
        if row is None or column is None or not access.axes <= {*self._key, *(a for g in self._rows for a in g)}:
            return False
        above, is_lower = column.plus(row, -1), op_name(access.node) == "tril"
        if abs(above.slope) != 1 or (limit := self._limit(arguments(access.node)["diagonal"], torch.int64)) is None:
            return False
        self._take_below(above, limit, not is_lower, inside == is_lower)
        return True

    def _limit(self, operand: Any, dtype: torch.dtype) -> fx.Node | None:
        """In int64, an integer that is the same for every key, as a comparison with a tensor of `dtype` reads it."""
        build = self._build
        if not isinstance(operand, Access):
            scalar = number(operand)
            if not scalar.is_integer or abs(self._tracer.prover.example(scalar)) > torch.iinfo(dtype).max:
                return None
            return build.full([1] * len(self._rows), scalar, dtype=torch.int64, device=self._device)
        if operand.dtype not in INTEGERS or self._tracer.look(operand).varies_along(self._key):
            return None
        limit = build.tensor(operand, *self._rows, broadcast=True)
        # A tensor without dimensions does not widen the comparison. It wraps round.
        return build.cast(limit if operand.index else build.cast(limit, dtype), torch.int64)

    def _take_below(self, form: Linear, limit: fx.Node, strict: bool, truth: bool) -> None:
        """For keys that are visible where `form < limit`, or `<=` if not `strict`, has the given `truth`."""
        build, keys, first = self._build, size_of(self._key), self._total(form)
        if form.slope == -1:
            # The complement reverses the order, and unlike the negation it never overflows.
            first, limit, strict, truth = build.bitwise_not(first), build.bitwise_not(limit), not strict, not truth
        # The limit is clamped first, so that the difference cannot overflow.
        if not form.may_wrap:
            near = build.minimum(build.maximum(limit, build.sub(first, 1)), build.add(first, keys))
            (self.ends if truth else self.starts).append(build.add(build.sub(near, first), int(not strict)))
            return
        room = build.clamp_max(build.rsub(build.clamp_min(first, 0), torch.iinfo(torch.int64).max), keys)
        below = build.sub(build.minimum(build.maximum(limit, first), build.add(first, room)), first)
        below = below if strict else build.add(below, build.ge(limit, first))
        # From this key on, if there is one, eager's sum has wrapped round to below the limit.
        wrapped = build.add(room, 1)
        if truth:
            is_apart = build.logical_and(build.eq(below, 0), build.lt(wrapped, keys))
            self.starts.append(build.mul(wrapped, is_apart))
            self.ends.append(build.where(build.logical_or(is_apart, build.eq(below, wrapped)), keys, below))
        else:
            self.starts.append(below)
            self.ends.append(wrapped)

    def _total(self, form: Linear) -> fx.Node:
        build = self._build
        total = build.zeros([1] * len(self._rows), dtype=torch.int64, device=self._device)
        for sign, term in form.terms:
            if isinstance(term, Access):
                total = build.add(total, build.tensor(term, *self._rows, broadcast=True), alpha=sign)
            elif term.terms:
                total = build.add(total, build.positions(term, *self._rows, device=self._device), alpha=sign)
            elif term.offset != 0:
                total = build.add(total, sign * term.offset)
        return total

    def _take_segment(self, labels: Any, wanted: Any) -> bool:
        """Keys whose label is the query's, where labels never fall: sequences packed into one row."""
        if not isinstance(labels, Access) or not isinstance(wanted, Access):
            return False
        labels, wanted = self._tracer.look(labels), self._tracer.look(wanted)
        if self._tracer.computed_by(labels) != "cumsum" or wanted.varies_along(self._key):
            return False
        given = arguments(labels.node)
        batch, queries = self._rows
        if (
            value(given["self"]).dtype != torch.bool
            or {labels.dtype, wanted.dtype} != {torch.int64}
            or labels.at(given["dim"], Index()).varies_along(self._key)
            or labels.varies_along(queries)
        ):
            return False
        build = self._build
        ordered, sought = (
            build.contiguous(build.tensor(a, batch, g)) for a, g in ((labels, self._key), (wanted, queries))
        )
        self.starts.append(build.searchsorted(ordered, sought))
        self.ends.append(build.searchsorted(ordered, sought, right=True))
        return True


def linear_form(tracer: Tracer, operand: Any, key: Sequence[Axis]) -> Linear | None:
    """Only a sum in int64 may hold tensors, and only through them may it wrap round."""
    form, pending = Linear(), [(1, operand, torch.int64)]
    for _ in range(2 * _MOST_TERMS):
        sign, operand, dtype = pending.pop()
        access = tracer.look(operand) if isinstance(operand, Access) else None
        if access is None:
            term = Linear.number(number(operand)) if number(operand).is_integer else None
        elif access.dtype not in INTEGERS:
            return None
        elif (counted := tracer.as_range(access)) is not None:
            term = Linear.of(counted, key)
        elif not access.varies_along(key):
            term = Linear(0, [(1, access)]) if dtype == torch.int64 else None
        elif (name := tracer.computed_by(access)) in _SIGNS and (given := arguments(access.node))["alpha"] == 1:
            narrowest = min(dtype, access.dtype, key=lambda each: each.itemsize)
            sides = (tracer.argument(access, given[side]) for side in ("self", "other"))
            pending += [(sign * own, side, narrowest) for own, side in zip(_SIGNS[name], sides, strict=True)]
            continue
        else:
            return None
        if term is None or not all(
            isinstance(t, Access) or tracer.is_far_from_wrapping(t, dtype) for _, t in term.terms
        ):
            return None
        form = form.plus(term, sign)
        if not pending:
            return form
    return None
