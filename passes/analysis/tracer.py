"""Follows an access back through views, copies, casts, concatenations and `+ 0`, as far as is provably safe."""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx

from ...ir.checks import INTEGERS
from ..graph import Writes, arguments, is_pure, is_tensor, number, op_name, shape, storages, value
from .access import ZERO, Access, Axis, Index
from .constants import held_in
from .indexing import IndexSolver
from .views import CONCATENATIONS, inputs_of_cat, step_back

# How many casts, roots or additions back a constant or a range is sought.
_MOST_STEPS = 32
# A step through an index traces each of its index tensors, which may be indexed in turn.
_MOST_NESTING = 2
# The second argument with which an op gives back its first.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "true_divide": 1, "pow": 1}
_CONSTANTS = ("zeros", "ones", "full", "scalar_tensor", "lift_fresh_copy")


class Tracer(IndexSolver):
    """Reasons about values as they will be read at `anchor`. `in_place` follows views only, as a write needs."""

    def __init__(
        self, anchor: fx.Node, writes: Writes, rounding: torch.dtype | None = None, in_place: bool = False
    ) -> None:
        super().__init__(anchor.graph, rounding)
        self.anchor, self.in_place, self._writes, self._nesting = anchor, in_place, writes, 0

    def is_stable(self, node: fx.Node) -> bool:
        """Whether `node` still equals its op applied to its arguments, at the anchor."""
        involved = (node, *node.all_input_nodes)
        return not any(self._writes.between(tensor, node, self.anchor) for tensor in involved)

    def computed_by(self, access: Access) -> str:
        """The op whose arguments may be examined in place of `access`, or ""."""
        return op_name(access.node) if is_pure(access.node) and self.is_stable(access.node) else ""

    def trail(self, access: Access) -> Iterator[Access]:
        current: Access | None = access
        while current is not None:
            yield current
            current = self._step(current)

    def look(self, access: Access) -> Access:
        """The same elements, in the earliest tensor that holds them."""
        *_, last = self.trail(access)
        return last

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
            if (name := op_name(access.node)) in _NEUTRAL:
                source = self._through_identity(access, _NEUTRAL[name])
            else:
                source = self._through_index(access) if name == "index" else step_back(self, access)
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

    def _through_identity(self, access: Access, neutral: int) -> Access | None:
        node = access.node
        if node.kwargs or len(node.args) != 2:
            return None
        for kept, other in (node.args, node.args[::-1]) if op_name(node) in ("add", "mul") else (node.args,):
            # Asking for the value of any other tensor would make every step a search.
            name = op_name(other).removeprefix("new_").removesuffix("_like") if isinstance(other, fx.Node) else None
            if name in (None, *_CONSTANTS) and isinstance(kept, fx.Node) and is_tensor(kept):
                is_alike = (value(kept).dtype, value(kept).device) == (access.dtype, value(node).device)
                if is_alike and self.constant(self.argument(access, other)) == neutral:
                    return self.operand(access.index, kept)
        return None

    def _through_index(self, access: Access) -> Access | None:
        """Indexing every dimension by a range, as mask builders do, only rearranges."""
        source, indices = access.node.all_input_nodes[0], arguments(access.node)["indices"]
        if value(source).device != value(access.node).device or len(indices) != value(source).ndim:
            return None
        if not all(i is not None and value(i).dtype == torch.int64 for i in indices):
            return None
        located = []
        for tensor, size in zip(indices, shape(source), strict=True):
            index = self.as_range(self.operand(access.index, tensor))
            if index is None or not self.lies_in(index, size):
                return None
            located.append(index)
        return Access(source, tuple(located))

    def constant(self, access: Access | Any, steps: int = _MOST_STEPS) -> float | None:
        """The value of an access or a scalar argument, if it is the same everywhere and known now."""
        if not isinstance(access, Access):
            # Converting a symbolic float makes the graph's guards hold it at this value.
            scalar = value(access) if isinstance(access, fx.Node) else access
            return float(scalar) if isinstance(scalar, (bool, int, float, torch.SymFloat)) else None
        trail = list(self.trail(access))
        found = self._made_from(trail[-1], steps) if steps else None
        for step in reversed(trail):
            found = held_in(found, step.dtype)
        return found

    def _made_from(self, access: Access, steps: int) -> float | None:
        name, node = self.computed_by(access).removeprefix("new_").removesuffix("_like"), access.node
        if name in ("zeros", "ones"):
            return float(name == "ones")
        if name in ("full", "scalar_tensor"):
            return self.constant(arguments(node)["fill_value" if name == "full" else "s"])
        if name in ("to", "_to_copy"):
            return self.constant(Access(node.all_input_nodes[0], access.index), steps - 1)
        if name in ("sqrt", "rsqrt"):
            square = self.constant(Access(node.all_input_nodes[0], access.index), steps - 1)
            return square ** (0.5 if name == "sqrt" else -0.5) if square is not None and square > 0 else None
        return self.literal(node)

    def as_range(self, access: Access, steps: int = _MOST_STEPS) -> Index | None:
        """The values of an integer `access` that counts up in steps of 1."""
        access = self.look(access)
        name = self.computed_by(access) if steps and access.dtype in INTEGERS else ""
        given = arguments(access.node) if name in ("arange", "add") else {}
        counted = None
        if name == "arange" and given.get("step", 1) == 1 and number(given.get("start", 0)).is_integer:
            counted = access.index[0].plus(number(given.get("start", 0)))
        elif (
            name == "add"
            and given["alpha"] == 1
            and not is_tensor(given["other"])
            and number(given["other"]).is_integer
        ):
            inner = self.as_range(self.operand(access.index, given["self"]), steps - 1)
            counted = inner and inner.plus(number(given["other"]))
        return counted if counted and self.is_far_from_wrapping(counted, access.dtype) else None
