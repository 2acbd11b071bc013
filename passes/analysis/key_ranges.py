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
from .materialise import Group, Materialiser
from .scores import Condition
from .tracer import Tracer

# As (whether the left side is the smaller, whether strictly).
_ORDERS = {"lt": (True, True), "le": (True, False), "gt": (False, True), "ge": (False, False)}
_ORDERS |= {
    "less": _ORDERS["lt"],
    "less_equal": _ORDERS["le"],
    "greater": _ORDERS["gt"],
    "greater_equal": _ORDERS["ge"],
}


@dataclass
class Linear:
    """`slope * key + sum(sign * term)`, where no term depends on the key."""

    slope: int = 0
    terms: list[tuple[int, Access | Index]] = field(default_factory=list)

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
        left, right = (linear_form(self._tracer, side, self._key) for side in sides)
        if left is None or right is None:
            return False
        left_is_smaller, strict = _ORDERS[name]
        return self._take_negative(left.plus(right, -1) if left_is_smaller else right.plus(left, -1), strict, truth)

    def take_triangle(self, access: Access, inside: bool) -> bool:
        """For keys that are visible inside, or else outside, the triangle that a `tril` or `triu` keeps."""
        row, column = (Linear.of(index, self._key) for index in access.index[-2:])
        if row is None or column is None or not access.axes <= {*self._key, *(a for g in self._rows for a in g)}:
            return False
        above = column.plus(row, -1).plus(Linear.number(number(arguments(access.node)["diagonal"])), -1)
        return self._take_negative(above if op_name(access.node) == "tril" else Linear().plus(above, -1), False, inside)

    def _take_negative(self, form: Linear, strict: bool, truth: bool) -> bool:
        """For keys that are visible where `form < 0`, or `<= 0` if not `strict`, has the given `truth`."""
        if not truth:
            form, strict = Linear().plus(form, -1), not strict
        if not strict:
            form = form.plus(Linear.number(1), -1)
        if form.slope == 1:
            self.ends.append(self._total(Linear().plus(form, -1)))
        elif form.slope == -1:
            self.starts.append(self._total(form.plus(Linear.number(1))))
        return abs(form.slope) == 1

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
    if not isinstance(operand, Access):
        return Linear.number(number(operand)) if number(operand).is_integer else None
    access = tracer.look(operand)
    if access.dtype not in INTEGERS:
        return None
    if not access.varies_along(key):
        return Linear(0, [(1, access)])
    if (counted := tracer.as_range(access)) is not None:
        return Linear.of(counted, key)
    name = tracer.computed_by(access)
    given = arguments(access.node) if name else {}
    if name in ("add", "sub", "rsub") and given["alpha"] == 1:
        first, second = (linear_form(tracer, tracer.argument(access, given[side]), key) for side in ("self", "other"))
        if first is not None and second is not None:
            return second.plus(first, -1) if name == "rsub" else first.plus(second, 1 if name == "add" else -1)
    return None
