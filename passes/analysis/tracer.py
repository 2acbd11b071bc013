"""Follows an access back through views, copies, casts and concatenations, as far as that is provably safe."""

import contextlib
import operator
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
    number,
    op_name,
    shape,
    storages,
    value,
)
from .access import ONE, ZERO, Access, Axis, Index

T = TypeVar("T")

RESHAPES = frozenset({
    "view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze",
    "atleast_1d", "atleast_2d", "atleast_3d", "ravel",
})  # fmt: skip
COPIES = frozenset(
    {"alias", "detach", "contiguous", "clone", "dropout", "to", "_to_copy", "type_as", "lift_fresh_copy"}
)
BROADCASTS = frozenset({"expand", "expand_as", "broadcast_to", "repeat"})
TRANSPOSES = frozenset({"transpose", "swapaxes", "swapdims", "permute", "t", "numpy_T", "mT", "movedim", "moveaxis"})
SPLITS = frozenset({"split", "split_with_sizes", "chunk", "tensor_split", "unbind"})
CONCATENATIONS = frozenset({"cat", "concat", "concatenate"})
VIEWS = RESHAPES | COPIES | BROADCASTS | TRANSPOSES | SPLITS | {"getitem", "slice", "narrow", "select"}

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MOST_ATTEMPTS = 12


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
        if not isinstance(access, Access):
            # Converting a symbolic float makes the graph's guards hold it at this value.
            scalar = value(access) if isinstance(access, fx.Node) else access
            return float(scalar) if isinstance(scalar, (bool, int, float, torch.SymFloat)) else None
        access = self.look(access)
        name, node = self.computed_by(access).removeprefix("new_").removesuffix("_like"), access.node
        if name in ("zeros", "ones"):
            return float(name == "ones")
        if name in ("full", "scalar_tensor"):
            return self.constant(arguments(node)["fill_value" if name == "full" else "s"])
        if name in ("to", "_to_copy"):
            # Every dtype holds these two exactly.
            before = self.constant(Access(node.all_input_nodes[0], access.index))
            return before if before in (0, 1) else None
        literal = node.meta.get("literal")
        return None if literal is None or self._writes.to(node) else float(literal)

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
                starts = (start - index.offset for _, start in self._inputs_of_cat(access.node))
                cuts += [
                    start for start in starts if start.is_Integer and axis.size.is_Integer and 0 < start < axis.size
                ]
        return [(start, stop - start) for start, stop in zip(cuts, [*cuts[1:], axis.size], strict=True)]

    def _step(self, access: Access) -> Access | None:
        node, name = access.node, op_name(access.node)
        if name not in VIEWS and name not in CONCATENATIONS and name != "index":
            return None
        source = self._source(access, name)
        if source is None or not is_pure(node):
            return None
        shares_memory = storages(node) == storages(source.node)
        return source if shares_memory or (not self.in_place and self.is_stable(node)) else None

    def _source(self, access: Access, name: str) -> Access | None:
        node, index = access.node, access.index
        if name in CONCATENATIONS:
            return self._through_cat(access)
        if name == "index":
            return self._through_index(access)
        source: Any = node.args[0]
        if name == "getitem":
            return self._through_split(access) if op_name(source) in SPLITS else None
        if not is_tensor(source) or value(source).device != value(node).device:
            return None
        if name in COPIES:
            return Access(source, index) if self._keeps_values(value(source).dtype, access.dtype) else None
        if value(source).dtype != access.dtype:
            return None
        if name in RESHAPES:
            return self._through_reshape(access, source)
        if name in BROADCASTS:
            sizes = zip(reversed(shape(source)), reversed(shape(node)), strict=False)
            return self.operand(index, source) if all(a == 1 or self.prover.equal(a, b) for a, b in sizes) else None
        if name in TRANSPOSES:
            order = _permutation(node)
            return Access(source, tuple(index[order.index(dim)] for dim in range(len(order))))
        given = arguments(node)
        dim = given["dim"] % value(source).ndim
        size = shape(source)[dim]
        start = given["index" if name == "select" else "start"]
        first = None if is_tensor(start) else self._from_front(number(start or 0), size)
        if first is None:
            return None
        if name == "select":
            return Access(source, (*index[:dim], Index(offset=first), *index[dim:]))
        return Access(source, index).at(dim, index[dim].times(number(given.get("step", 1))).plus(first))

    def _keeps_values(self, source: torch.dtype, result: torch.dtype) -> bool:
        if source in _FLOATS and result in _FLOATS:
            return result in (self.rounding, torch.promote_types(source, result))
        return source == result or (source, result) == (torch.int32, torch.int64)

    def _from_front(self, position: sympy.Expr, size: sympy.Expr) -> sympy.Expr | None:
        if self.prover.at_most(0, position):
            return position
        return (
            size + position if self.prover.at_most(position, -1) and self.prover.at_most(0, size + position) else None
        )

    def _through_index(self, access: Access) -> Access | None:
        """Indexing every dimension by a range, as mask builders do, only rearranges."""
        source, indices = arguments(access.node).values()
        if len(indices) != value(source).ndim or not all(
            i is not None and value(i).dtype == torch.int64 for i in indices
        ):
            return None
        located = []
        for tensor, size in zip(indices, shape(source), strict=True):
            index = self.as_range(self.operand(access.index, tensor))
            if index is None or not (
                self.prover.at_most(0, index.offset) and self.prover.at_most(index.largest, size - 1)
            ):
                return None
            located.append(index)
        return Access(source, tuple(located))

    def as_range(self, access: Access) -> Index | None:
        """The values of an integer `access` that counts up in steps of 1."""
        access = self.look(access)
        name = self.computed_by(access)
        given = arguments(access.node) if name in ("arange", "add") else {}
        if name == "arange" and given.get("step", 1) == 1 and number(given.get("start", 0)).is_integer:
            return access.index[0].plus(number(given.get("start", 0)))
        if name == "add" and given["alpha"] == 1 and not is_tensor(given["other"]):
            inner = self.as_range(Access(given["self"], access.index))
            return inner and inner.plus(number(given["other"]))
        return None

    def _through_split(self, access: Access) -> Access:
        split: Any = access.node.args[0]
        position: Any = access.node.args[1]
        source, index = split.args[0], access.index
        dim = arguments(split)["dim"] % value(source).ndim
        position %= len(value(split))
        if op_name(split) == "unbind":
            return Access(source, (*index[:dim], Index(offset=sympy.Integer(position)), *index[dim:]))
        first = sum((number(piece.shape[dim]) for piece in value(split)[:position]), ZERO)
        return Access(source, index).at(dim, index[dim].plus(first))

    def _inputs_of_cat(self, node: fx.Node) -> Iterator[tuple[fx.Node, sympy.Expr]]:
        given, start = arguments(node), ZERO
        for tensor in given["tensors"]:
            # A one-dimensional empty tensor joins anything.
            if value(tensor).ndim == value(node).ndim and shape(tensor)[given["dim"]] != 0:
                yield tensor, start
                start += shape(tensor)[given["dim"]]

    def _through_cat(self, access: Access) -> Access | None:
        dim = arguments(access.node)["dim"]
        index = access.index[dim]
        for tensor, start in self._inputs_of_cat(access.node):
            stop = start + shape(tensor)[dim]
            if self.prover.at_most(start, index.offset) and self.prover.at_most(index.largest, stop - 1):
                return Access(tensor, access.index).at(dim, index.plus(-start))
        return None

    def _through_reshape(self, access: Access, source: fx.Node) -> Access | None:
        """Dimensions are paired off in runs of equal size, from the inside. Each run's position is split anew."""
        results = [(size, index) for size, index in zip(shape(access.node), access.index, strict=True) if size != 1]
        sources = [(size, dim) for dim, size in enumerate(shape(source)) if size != 1]
        if any(size == 0 for size, _ in results):
            return None
        located = [Index()] * value(source).ndim
        while results and sources:
            (result_size, flat), run = results.pop(), [sources.pop()]
            source_size = run[0][0]
            while not self.prover.equal(result_size, source_size):
                if results and (not sources or self.prover.example(result_size) < self.prover.example(source_size)):
                    size, index = results.pop()
                    flat, result_size = flat + index.times(result_size), result_size * size
                elif sources:
                    run.append(sources.pop())
                    source_size *= run[-1][0]
                else:
                    return None
            for size, dim in run[:-1]:
                parts = self.divide(flat, size)
                if parts is None:
                    return None
                flat, located[dim] = parts
            located[run[-1][1]] = flat
        return None if results or sources else Access(source, tuple(located))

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


def _permutation(node: fx.Node) -> list[int]:
    """For each dimension of a transposing op's result, the dimension of its input."""
    rank = value(node).ndim
    # Running the op on a tensor whose sizes number its dimensions covers every such op and overload.
    numbered = torch.empty(tuple(range(rank)), device="meta")
    call: Callable[..., Any] = node.target  # type: ignore[assignment]
    return list(map(operator.index, call(numbered, *node.args[1:], **node.kwargs).shape))
