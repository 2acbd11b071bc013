"""Turns the arithmetic that only feeds one argument of an op into that op's formula."""

from typing import Any

import sympy

from ...ir.checks import FLOATS
from ...ir.formula import ROW, Call, Columns, Term, format_formula, operand_name, reads
from ...ir.op import named_arguments
from ..analysis.access import Index
from ..analysis.materialise import Materialiser
from ..analysis.tracer import Tracer
from ..graph import Decline, shape, storages, value, written_by
from .row_terms import RowReader


def formula_arguments(tracer: Tracer, field: str) -> dict[str, Any]:
    """The arguments of the tracer's anchor that change; none if its `field` takes no arithmetic."""
    given = named_arguments(tracer.anchor)

    def read() -> Any:
        rows, dims = tracer.whole(given[field], refinable=True)
        reader = RowReader(tracer)
        return reader.formula(rows), reader.sources, dims[:-1]

    formula, sources, tokens = tracer.match(read)
    if len(formula) == 1 and isinstance(formula[0][1], Columns):
        return {}

    spans: dict[str, list[range]] = {}
    for columns in (columns for _, term in formula for columns in reads(term)):
        spans.setdefault(columns.name, []).append(columns.span)
    build, caches = Materialiser(tracer), {memory for cache in written_by(tracer.anchor) for memory in storages(cache)}
    row, operands = None, list(given.get("operands") or ())
    places: dict[str, tuple[str, int]] = {}
    for name, runs in spans.items():
        access, dim = sources[int(name)]
        first, last = min(run[0] for run in runs), max(run[-1] for run in runs)
        axes = tracer.axes(f"source.{name}", sympy.Integer(last + 1 - first))
        if dim is not None:
            access = access.at(dim, Index.over(axes).plus(first))
        tensor = build.tensor(access, *tokens, axes, broadcast=True)
        if storages(tensor) & caches:
            raise Decline("it reads the cache that it writes")
        if row is None and shape(tensor) == shape(given[field]) and value(tensor).dtype in FLOATS:
            row, places[name] = tensor, (ROW, first)
        else:
            places[name] = operand_name(len(operands)), first
            operands.append(tensor)
    if row is None:
        raise Decline("no operand has the row's shape")
    text = format_formula(tuple((span, _placed(term, places)) for span, term in formula))
    return {field: row, f"{field}_formula": text, "operands": operands or None}


def _placed(term: Term, places: dict[str, tuple[str, int]]) -> Term:
    """`places` gives each source's name in the op, and the first of its columns that the op is given."""
    if isinstance(term, Call):
        return Call(term.function, tuple(_placed(argument, places) for argument in term.arguments))
    if not isinstance(term, Columns):
        return term
    (name, first), span = places[term.name], term.span
    return Columns(name, range(span.start - first, span.stop - first, span.step))
