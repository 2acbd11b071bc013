"""Reads the arithmetic that gives a row, such as a norm or RoPE, as a formula with eager's roundings.

No spelling is a pattern here. The row is cut into runs of columns until each run passes whole through every
concatenation and reshape, and what remains is pointwise arithmetic and sums over columns.
"""

import math
from collections.abc import Callable
from typing import Any

import sympy
import torch

from ...ir.formula import Call, Columns, Formula, Term, width_of
from ..analysis.access import Access, Axis, Index
from ..analysis.constants import held_in
from ..analysis.index_ranges import keep_index_check
from ..analysis.scatters import parse_scatter
from ..analysis.tracer import Tracer
from ..analysis.views import CONCATENATIONS, RESHAPES
from ..graph import Decline, arguments, is_tensor, only_feeds, shape, value

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_POINTWISE = ("add", "sub", "mul", "div", "neg", "sqrt", "rsqrt")
_MOST_RUNS = 8
_MOST_TERMS = 256
# A formula's text repeats each term that is used twice, and Python parses only so many nested calls.
_MOST_CALLS = 2048
_MOST_NESTING = 24
_LANE = "lane"


class _Cut(Exception):
    """The run must be read in two parts, which these slices pick."""

    def __init__(self, *parts: slice) -> None:
        self.parts = parts


class RowReader:
    """Follows only what dies with the tracer's anchor. The rest become `sources`, which the terms name by number.

    A source is an access at column 0, and the dimension that holds its columns.
    """

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.sources: list[tuple[Access, int | None]] = []
        self._depth = self._terms = self._nesting = 0

    def formula(self, rows: Access) -> Formula:
        """For the last dimension of `rows`."""
        pending = [range(_known(shape(rows.node)[-1]))]
        pieces: list[tuple[range, Term]] = []
        while pending:
            if len(pending) + len(pieces) > _MOST_RUNS:
                raise Decline("its columns are rearranged in too many runs")
            span, self._terms, self._nesting = pending.pop(0), 0, 0
            try:
                pieces.append((span, self._term(rows.at(-1, self._lanes(len(span)).times(span.step).plus(span.start)))))
            except _Cut as cut:
                pending += [span[part] for part in cut.parts]
        return tuple(pieces)

    def _lanes(self, count: int) -> Index:
        return Index.over(self.tracer.axes(f"{_LANE}{self._depth}", sympy.Integer(count)))

    def _run(self, index: Index) -> range | None:
        """The values of an index that depends on the present lane alone."""
        if len(index.terms) != 1 or not index.offset.is_Integer:
            return None
        ((axis, step),) = index.terms
        if axis.label != f"{_LANE}{self._depth}" or not step.is_Integer:
            return None
        return range(int(index.offset), int(index.largest) + 1, int(step))

    def _term(self, access: Access) -> Term:
        self._terms += 1
        self._nesting += 1
        term = self._read(access) if self._terms <= _MOST_TERMS and self._nesting <= _MOST_NESTING else None
        if term is None or _count_calls(term) > _MOST_CALLS:
            raise Decline("it takes too much arithmetic")
        self._nesting -= 1
        return term

    def _read(self, access: Access) -> Term:
        access = self.tracer.look(access)
        name = self.tracer.computed_by(access)
        if access.dtype not in (*_FLOATS, torch.bool):
            raise Decline(f"it computes in {access.dtype}")
        if name in ("zeros", "new_zeros", "zeros_like"):
            return 0.0
        if name and access.dtype in _FLOATS and only_feeds(access.node, self.tracer.anchor):
            term = self._picked(access, name)
            if term is not None:
                return term
            term = self._computed(access, name)
            if term is not None:
                return _rounded(term, access.dtype)
        return self._source(access)

    def _source(self, access: Access) -> Columns:
        along = [dim for dim, index in enumerate(access.index) if any(map(_is_lane, index.axes))]
        span = self._run(access.index[along[0]]) if along else range(1)
        if span is None or len(along) > 1:
            raise Decline("an operand's columns are not one run")
        source = (access.at(along[0], Index()), along[0]) if along else (access, None)
        if source not in self.sources:
            self.sources.append(source)
        return Columns(str(self.sources.index(source)), span)

    def _picked(self, access: Access, name: str) -> Term | None:
        """For ops that only move values. Raises `_Cut` where the run takes them from several places."""
        node = access.node
        if name == "stack":
            index = list(access.index)
            which = index.pop(arguments(node)["dim"])
            if not which.terms and which.offset.is_Integer:
                return self._term(Access(arguments(node)["tensors"][which.offset], tuple(index)))
            self._cut_where(which, lambda column: column)
        elif name in CONCATENATIONS:
            dim, parts = arguments(node)["dim"], arguments(node)["tensors"]
            sizes = [_known(shape(part)[dim]) for part in parts if value(part).ndim == value(node).ndim]
            ends = [sum(sizes[: count + 1]) for count in range(len(sizes))]
            self._cut_where(access.index[dim], lambda column: sum(column >= end for end in ends))
        elif name in RESHAPES and access.index:
            inner = _known(next((size for size in reversed(shape(node.all_input_nodes[0])) if size != 1), 1))
            span = self._run(access.index[-1])
            if inner == 2 and span is not None and span.step == 1 and not self._depth:
                raise _Cut(slice(0, None, 2), slice(1, None, 2))
            self._cut_where(access.index[-1], lambda column: column // inner)
        return None

    def _cut_where(self, index: Index, origin: Callable[[int], int]) -> None:
        span = self._run(index) or range(0)
        lane = next((lane for lane, column in enumerate(span) if origin(column) != origin(span[0])), None)
        if lane is not None and not self._depth:
            raise _Cut(slice(lane), slice(lane, None))

    def _computed(self, access: Access, name: str) -> Term | None:
        """The result of an arithmetic op before it is rounded to its dtype, or None for any other op."""
        node = access.node
        given = arguments(node) if name != "getitem" else {}
        tensors = list(filter(is_tensor, node.all_input_nodes))
        if any(value(tensor).device != value(node).device for tensor in tensors):
            return None

        def operand(argument: Any) -> Term:
            if is_tensor(argument):
                term = self._term(self.tracer.operand(access.index, argument))
                # A tensor without dimensions does not widen the result, and is rounded first.
                return term if value(argument).ndim else _rounded(term, access.dtype)
            return self._number(argument)

        if name in ("to", "_to_copy", "type_as"):
            return operand(node.args[0]) if value(tensors[0]).dtype in _FLOATS else None
        if name in _POINTWISE and given.get("alpha", 1) == 1 and given.get("rounding_mode") is None:
            return Call(name, tuple(operand(given[side]) for side in ("self", "other") if side in given))
        if name == "square" or (name == "pow" and given["exponent"] == 2):
            return _square(operand(given["self"]))
        if name == "masked_fill":
            return _call("where", operand(given["mask"]), operand(given["value"]), operand(given["self"]))
        if name == "where" and "other" in given:
            known = self._truth(self.tracer.operand(access.index, given["condition"]))
            if known is not None:
                return operand(given["self" if known else "other"])
            return _call("where", *(operand(given[side]) for side in ("condition", "self", "other")))
        if name == "scatter_add" and shape(node) and shape(node)[given["dim"]] == 1:
            # With one place to go, 0 is the only valid index.
            scatter = parse_scatter(self.tracer, access)
            if scatter is None or not shape(given["index"]) == shape(given["src"]) == shape(node):
                return None
            keep_index_check(self.tracer, node, scatter)
            return _call("add", operand(given["self"]), operand(given["src"]))
        if name in ("mean", "sum") and len(given.get("dim") or ()) == 1 and given.get("dtype") is None:
            return self._reduction(access, name, given)
        if name in ("layer_norm", "rms_norm") and len(given["normalized_shape"]) == 1 and given["eps"] is not None:
            normalised = self._norm(Access(given["input"], access.index), name == "layer_norm", given["eps"])
            for function, argument in (("mul", given["weight"]), ("add", given.get("bias"))):
                normalised = normalised if argument is None else _call(function, normalised, operand(argument))
            return normalised
        return None

    def _number(self, argument: Any) -> float:
        number = self.tracer.constant(argument)
        if number is None or held_in(number, torch.float32) in (-math.inf, math.inf) or math.isnan(number):
            raise Decline("a number in it is not known or not finite")
        return number

    def _truth(self, condition: Access) -> bool | None:
        """The value of a comparison with `arange` that is the same for the whole run."""
        condition = self.tracer.look(condition)
        if self.tracer.computed_by(condition) != "eq" or not isinstance(condition.node.args[1], int):
            return None
        counted = Access(condition.node.all_input_nodes[0], condition.index)
        position = self.tracer.as_range(counted) if counted.dtype == torch.int64 else None
        if position is None or position.terms or not position.offset.is_Integer:
            return None
        return bool(position.offset == int(condition.node.args[1]))

    def _reduction(self, access: Access, name: str, given: dict[str, Any]) -> Term | None:
        source, index = given["self"], list(access.index)
        if not shape(source):
            return None
        dim = given["dim"][0] % value(source).ndim
        if not given["keepdim"]:
            index.insert(dim, Index())
        terms, count = self._along(Access(source, tuple(index)), dim)
        return _call("sum", terms) if name == "sum" else _mean(terms, count)

    def _along(self, access: Access, dim: int) -> tuple[Term, int]:
        """All of one dimension, and its size."""
        count = _known(shape(access.node)[dim])
        self._depth += 1
        terms = self._term(access.at(dim, self._lanes(count)))
        self._depth -= 1
        if width_of(terms) != count:
            raise Decline("it adds up copies of one value")
        return terms, count

    def _norm(self, rows: Access, centred: bool, epsilon: Any) -> Term:
        own, (whole, count) = self._term(rows), self._along(rows, -1)
        if centred:
            own, whole = (_call("sub", term, _mean(whole, count)) for term in (own, whole))
        return _call("mul", own, _call("rsqrt", _call("add", _mean(_square(whole), count), self._number(epsilon))))


def _known(size: Any) -> int:
    if not sympy.sympify(size).is_Integer or size == 0:
        raise Decline("a width is symbolic or zero")
    return int(size)


def _is_lane(axis: Axis) -> bool:
    return axis.label.startswith(_LANE) and axis.label.removeprefix(_LANE).isdigit()


def _call(function: str, *terms: Term) -> Term:
    return Call(function, terms)


def _count_calls(term: Term) -> int:
    return 1 + sum(map(_count_calls, term.arguments)) if isinstance(term, Call) else 0


def _square(term: Term) -> Term:
    return _call("mul", term, term)


def _mean(terms: Term, count: int) -> Term:
    return _call("div", _call("sum", terms), float(count))


def _rounded(term: Term, dtype: torch.dtype) -> Term:
    function = str(dtype).removeprefix("torch.")
    return term if dtype == torch.float32 or getattr(term, "function", None) == function else _call(function, term)
