"""Arithmetic on indices, which splits an axis in two where it finds that a reshape has merged them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

import sympy
import torch
from torch import fx

from ...ir.sizes import Prover
from ..graph import Decline, fake_mode_of, shape
from .access import ONE, ZERO, Access, Axis, Index

T = TypeVar("T")
_MOST_ATTEMPTS = 12


class _Restart(Exception):
    """Something was learnt about the axes, so the match starts again."""


class IndexSolver:
    """`rounding` is the precision that the pattern works in.

    Casts to it may be skipped, since a kernel may round elsewhere than eager does. Any other cast that loses
    information is a real computation.
    """

    def __init__(self, graph: fx.Graph, rounding: torch.dtype | None) -> None:
        self.rounding = rounding
        self.prover = Prover(fake_mode_of(graph).shape_env)
        self._refined: dict[Axis, tuple[sympy.Expr, sympy.Expr]] = {}
        self._refinable: set[Axis] = set()
        self._can_restart = False

    def match(self, attempt: Callable[[], T]) -> T:
        self._can_restart = True
        try:
            for _ in range(_MOST_ATTEMPTS):
                with contextlib.suppress(_Restart):
                    return attempt()
        finally:
            self._can_restart = False
        raise Decline("its axes are merged and split in too many ways")

    def fix(self, sizes: Sequence[sympy.Expr]) -> None:
        """Holds `sizes` at their present values, by a guard."""
        if any([self.prover.fix(symbol) for size in sizes for symbol in size.free_symbols]):
            self._start_afresh()

    def equate(self, a: sympy.Expr, b: sympy.Expr) -> bool:
        """Whether two sizes are equal. During a match, symbols that are so now are held so, by a guard."""
        if self.prover.equal(a, b):
            return True
        if self._can_restart and self.prover.hold_equal(a, b):
            self._start_afresh()
        return False

    def _start_afresh(self) -> NoReturn:
        # The axes that were split so far have their sizes in symbols that the new guard has replaced.
        self._refined.clear()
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

    def operand(self, index: Sequence[Index], argument: fx.Node) -> Access:
        """The element of a broadcast `argument` that meets `index`."""
        sizes = shape(argument)
        aligned = index[len(index) - len(sizes) :]
        return Access(argument, tuple(Index() if size == 1 else i for size, i in zip(sizes, aligned, strict=True)))

    def lies_in(self, index: Index, size: sympy.Expr) -> bool:
        return self.prover.at_most(0, index.offset) and self.prover.at_most(index.largest, size - 1)

    def is_far_from_wrapping(self, index: Index, dtype: torch.dtype) -> bool:
        """With room for a sum of a few such values. A symbol is taken to stay near its present value, as sizes do."""
        return all(
            abs(self.prover.example(end)) < torch.iinfo(dtype).max // 16 for end in (index.offset, index.largest)
        )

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
