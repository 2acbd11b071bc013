"""Moves the arithmetic that only feeds a `kv_update`, such as the norm and RoPE, into its launch."""

from typing import Any

import sympy
from torch import fx

from ...ir import KvUpdate
from ...ir.checks import FLOATS
from ...ir.formula import ROW, Call, Columns, Term, format_formula, operand_name, reads
from ...ir.op import named_arguments
from ...ir.verifier import nodes_of
from ..analysis.access import Index
from ..analysis.materialise import Materialiser
from ..analysis.tracer import Tracer
from ..graph import Decline, Writes, shape, storages, value, written_by
from ..manager import Context
from .row_terms import RowReader


def fuse_cache_writes(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for node in nodes_of(graph, KvUpdate):
        for field in ("latent", "rope"):
            given = named_arguments(node)
            rows = given.get(field)
            if rows is not None and not given.get(f"{field}_formula") and value(given["latent_cache"]).ndim == 3:
                with context.fusing(f"{field} into its cache write", node):
                    fused = _fused(Tracer(node, writes), field)
                    node.args, node.kwargs = (), given | fused
                    matches += bool(fused)
    return matches


def _fused(tracer: Tracer, field: str) -> dict[str, Any]:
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
