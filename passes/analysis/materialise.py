"""Turns accesses back into tensors, and tensors into the layout of the node that they replace."""

from collections.abc import Sequence

import sympy
import torch
from torch import fx

from ..builder import Builder
from ..graph import Decline, shape
from .access import ONE, ZERO, Access, Axis, Index, ScaleFactor, size_of
from .tracer import Tracer

Group = Sequence[Axis]
# How to view one dimension: the start and length to keep, then each factor's axis, size and start.
_Plan = tuple[sympy.Expr, sympy.Expr, list[tuple[Axis | None, sympy.Expr, sympy.Expr]]]


class Materialiser(Builder):
    """A builder that also emits the views which an access stands for."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer.anchor)
        self.tracer = tracer

    def tensor(self, access: Access, *groups: Group, broadcast: bool = False) -> fx.Node:
        """`access` with one dimension for each group of axes.

        With `broadcast`, a group along which nothing varies has size 1; otherwise it is expanded.
        """
        order = [axis for group in groups for axis in group]
        trail = list(self.tracer.trail(access))
        # An earlier tensor may hold the same elements in a way that no view can pick out.
        for source in reversed(trail):
            plans = [self._plan(index, size) for index, size in zip(source.index, shape(source.node), strict=True)]
            present = [axis for plan in plans if plan for axis, _, _ in plan[2] if axis]
            if None not in plans and len(set(present)) == len(present) and set(present) <= set(order):
                break
        else:
            raise Decline("an operand varies along an axis that this op does not have")

        node = source.node
        for dim, plan in enumerate(plans):
            assert plan is not None
            node = self._narrowed(node, dim, plan[0], plan[1])
        factors = [factor for plan in plans if plan for factor in plan[2]]
        node = self.reshaped(node, [size for _, size, _ in factors])
        for dim, (axis, _, start) in enumerate(factors):
            node = self._narrowed(node, dim, start, axis.size if axis else ONE)
        node = self.reshaped(node, [axis.size for axis in present])
        node = self._permuted(node, [present.index(axis) for axis in order if axis in present])

        kept = [group if not broadcast or set(group) & set(present) else () for group in groups]
        if any(axis not in present for group in kept for axis in group):
            order = [axis for group in kept for axis in group]
            node = self.reshaped(node, [axis.size if axis in present else ONE for axis in order])
            node = self.expand(node, [axis.size for axis in order])
        return self.reshaped(node, map(size_of, kept))

    def positions(self, index: Index, *groups: Group, device: torch.device) -> fx.Node:
        """The values that `index` takes, broadcast along the groups that it does not depend on."""
        total = self.full([1] * len(groups), index.offset, dtype=torch.int64, device=device)
        for axis, step in sorted(index.terms, key=lambda term: term[0].label):
            counted = Access(self.arange(axis.size, device=device), (Index.over([axis]),))
            total = self.add(total, self.mul(self.tensor(counted, *groups, broadcast=True), step))
        return total

    def scaled_by(self, node: fx.Node, factor: float, scale_factors: Sequence[ScaleFactor], *groups: Group) -> fx.Node:
        """`node`, whose dimensions hold `groups`, times `factor` and `scale_factors`."""
        for access, divides in scale_factors:
            node = (self.div if divides else self.mul)(node, self.tensor(access, *groups, broadcast=True))
        return node if factor == 1 else self.mul(node, factor)

    def spanning(self, node: fx.Node, *last: Group) -> fx.Node:
        """`node` with its last dimensions at the full sizes of `last`."""
        full = (*shape(node)[: -len(last)], *map(size_of, last))
        return node if full == shape(node) else self.expand(node, list(full))

    def rearranged(self, node: fx.Node, groups: Sequence[Group], wanted: Sequence[Group]) -> fx.Node:
        """`node`, whose dimensions hold `groups`, with dimensions that hold `wanted`."""
        axes = [axis for group in groups for axis in group]
        node = self.reshaped(node, [axis.size for axis in axes])
        node = self._permuted(node, [axes.index(axis) for group in wanted for axis in group])
        return self.reshaped(node, map(size_of, wanted))

    def _plan(self, index: Index, size: sympy.Expr) -> _Plan | None:
        """Where the offset is no multiple of the steps, the dimension is cut before it is split."""
        reach = max((step * axis.size for axis, step in index.terms), key=self.tracer.prover.example, default=ONE)
        for cut in (ZERO, index.offset, size - reach):
            fits = cut == 0 or (self.tracer.prover.at_most(0, cut) and self.tracer.prover.at_most(cut, index.offset))
            if fits and (plan := self._split(index.plus(-cut), size - cut)) is not None:
                return plan[0] + cut, *plan[1:]
        return None

    def _split(self, index: Index, size: sympy.Expr) -> _Plan | None:
        prover = self.tracer.prover
        terms = sorted(index.terms, key=lambda term: prover.example(term[1]))
        if len(terms) <= 1 and all(step == 1 for _, step in terms):
            length = size_of(index.axes)
            return index.offset, length, [(terms[0][0] if terms else None, length, sympy.Integer(0))]
        factors: list[tuple[Axis | None, sympy.Expr, sympy.Expr]] = []
        axis, covered = None, ONE
        for outer_axis, step in terms:
            within = prover.quotient(step, covered)
            parts = None if within is None else self.tracer.divide(index, within)
            if parts is None or parts[1].axes != ({axis} if axis else set()):
                return None
            factors.append((axis, within, parts[1].offset))
            axis, covered, index = outer_axis, step, parts[0]
        assert axis is not None
        start, length = index.offset * covered, axis.size * covered
        if not prover.at_most(start + length, size):
            return None
        return start, length, [(axis, axis.size, sympy.Integer(0)), *reversed(factors)]

    def _narrowed(self, node: fx.Node, dim: int, start: sympy.Expr, length: sympy.Expr) -> fx.Node:
        if start == 0 and self.tracer.prover.equal(length, shape(node)[dim]):
            return node
        return self.slice(node, dim, start, start + length)

    def _permuted(self, node: fx.Node, order: list[int]) -> fx.Node:
        return node if order == sorted(order) else self.permute(node, order)
