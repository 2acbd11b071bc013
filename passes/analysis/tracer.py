"""Follows an access back through views, copies, casts and concatenations, as far as that is provably safe."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import sympy
import torch
from torch import fx

from ...ir.sizes import Prover
from ..graph import (
    Decline,
    Writes,
    arguments,
    fake_mode_of,
    is_pure,
    is_tensor,
    op_name,
    shape,
    storages,
)
from .access import ONE, ZERO, Access, Axis, Index
from .constants import constant_of, range_of
from .views import CONCATENATIONS, inputs_of_cat, step_back

T = TypeVar("T")

_MOST_ATTEMPTS = 12
# A step through an index traces each of its index tensors, which may be indexed in turn.
_MOST_NESTING = 2


class _Restart(Exception):
    """The tracer has learnt something about the axes, so the match starts again."""


class Tracer:
    """Reasons about values as they will be read at `anchor`.

    `rounding` is the precision that the pattern works in. Casts to it may be skipped, since a kernel may round
    elsewhere than eager does; any other cast that loses information is a real computation.
    `in_place` follows views only, as the target of a write needs.
    """

    def __init__(
        self, anchor: fx.Node, writes: Writes, rounding: torch.dtype | None = None, in_place: bool = False
    ) -> None:
        self.in_place = in_place
        self.anchor = anchor
        self.rounding = rounding
        self.prover = Prover(fake_mode_of(anchor.graph).shape_env)
        self._writes = writes
        self._refined: dict[Axis, tuple[sympy.Expr, sympy.Expr]] = {}
        self._refinable: set[Axis] = set()
        self._nesting = 0

    def match(self, attempt: Callable[[], T]) -> T:
        for _ in range(_MOST_ATTEMPTS):
            with contextlib.suppress(_Restart):
                return attempt()
        raise Decline("its axes are merged and split in too many ways")

    def fix(self, sizes: Sequence[sympy.Expr]) -> None:
        """Holds `sizes` at their present values, by a guard."""
        if any([self.prover.fix(symbol) for size in sizes for symbol in size.free_symbols]):
            raise _Restart

    def axes(self, label: str, size: sympy.Expr, refinable: bool = False) -> tuple[Axis, ...]:
        """The axes that span a dimension, outermost first: none for size 1, several if it is a merged one."""
        axis = Axis(label, size)
        if size == 1:
            return ()
        if axis in self._refined:
            outer, inner = self._refined[axis]
            return self.axes(f"{label}/0", outer, True) + self.axes(f"{label}/1", inner, True)
        if refinable:
            self._refinable.add(axis)
        return (axis,)

    def whole(self, node: fx.Node, refinable: bool = False) -> tuple[Access, list[tuple[Axis, ...]]]:
        """All of `node`, and the axes of each of its dimensions."""
        dims = [self.axes(f"{node.name}.{dim}", size, refinable) for dim, size in enumerate(shape(node))]
        return Access(node, tuple(map(Index.over, dims))), dims

    def is_stable(self, node: fx.Node) -> bool:
        """Whether `node` still equals its op applied to its arguments, at the anchor."""
        involved = (node, *node.all_input_nodes)
        return not any(self._writes.between(tensor, node, self.anchor) for tensor in involved)

    def computed_by(self, access: Access) -> str:
        """The op whose arguments may be examined in place of `access`, or ""."""
        return op_name(access.node) if is_pure(access.node) and self.is_stable(access.node) else ""

    def operand(self, index: Sequence[Index], argument: fx.Node) -> Access:
        """The element of a broadcast `argument` that meets `index`."""
        sizes = shape(argument)
        aligned = index[len(index) - len(sizes) :]
        return Access(argument, tuple(Index() if size == 1 else i for size, i in zip(sizes, aligned, strict=True)))

    def trail(self, access: Access) -> Iterator[Access]:
        current: Access | None = access
        while current is not None:
            yield current
            current = self._step(current)

    def look(self, access: Access) -> Access:
        """The same elements, in the earliest tensor that holds them."""
        *_, last = self.trail(access)
        return last

    def constant(self, access: Access | Any) -> float | None:
        """The value of an access or a scalar argument, if it is the same everywhere and known now."""
        return constant_of(self, access)

    def literal(self, node: fx.Node) -> float | None:
        """The value of a one-element constant of the graph that nothing writes."""
        literal = node.meta.get("literal")
        return None if not isinstance(literal, (int, float)) or self._writes.to(node) else float(literal)

    def argument(self, access: Access, argument: Any) -> Access | Any:
        """A pointwise op's argument: an access for a tensor, and a scalar as it is."""
        return self.operand(access.index, argument) if is_tensor(argument) else argument

    def pieces(self, access: Access, axis: Axis) -> list[tuple[sympy.Expr, sympy.Expr]]:
        """The start and size of each run along `axis` that comes from one input of a concatenation."""
        access = self.look(access)
        cuts = [ZERO]
        if self.computed_by(access) in CONCATENATIONS:
            index = access.index[arguments(access.node)["dim"]]
            if index.terms == Index.over([axis]).terms:
                starts = (start - index.offset for _, start in inputs_of_cat(access.node))
                cuts += [
                    start for start in starts if start.is_Integer and axis.size.is_Integer and 0 < start < axis.size
                ]
        return [(start, stop - start) for start, stop in zip(cuts, [*cuts[1:], axis.size], strict=True)]

    def _step(self, access: Access) -> Access | None:
        if self._nesting > _MOST_NESTING:
            return None
        self._nesting += 1
        try:
            source = step_back(self, access)
        finally:
            self._nesting -= 1
        return source if source is not None and self._holds_the_same(access.node, source.node) else None

    def _holds_the_same(self, node: fx.Node, source: fx.Node) -> bool:
        if not is_pure(node):
            return False
        if storages(node) == storages(source):
            return True
        # An anchor that writes would overwrite the source of a copy while it reads it.
        return not self.in_place and self.is_stable(node) and self.anchor not in self._writes.declared_to(source)

    def as_range(self, access: Access) -> Index | None:
        """The values of an integer `access` that counts up in steps of 1."""
        return range_of(self, access)

    def divide(self, index: Index, size: sympy.Expr) -> tuple[Index, Index] | None:
        """`divmod(index, size)`, if both parts are again linear in the axes."""
        outer, inner = [], []
        for axis, step in index.terms:
            whole_steps = self.prover.quotient(step, size)
            if whole_steps is not None:
                outer.append((axis, whole_steps))
                continue
            inner.append((axis, step))
            within = self.prover.quotient(size, step)
            across = None if within is None else self.prover.quotient(axis.size, within)
            if axis in self._refinable and across is not None and across != ONE:
                # The axis is two, merged by a reshape.
                self._refined[axis] = across, within
                raise _Restart
        if index.offset.is_Integer and size.is_Integer:
            carried = index.offset // size
        else:
            carried = self.prover.quotient(index.offset, size) or ZERO
        remainder = Index(frozenset(inner), sympy.expand(index.offset - carried * size))
        if not self.prover.at_most(remainder.largest, size - 1):
            return None
        return Index(frozenset(outer), carried), remainder
