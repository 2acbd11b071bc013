"""A new tensor that is filled slice by slice becomes a `cat`."""

import sympy
from torch import fx

from .analysis.tracer import Tracer
from .builder import Builder
from .graph import ALLOCATIONS, Writes, aliases, is_size, op_name, shape, value
from .manager import Context


def assemble_cat(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for buffer in [node for node in graph.nodes if op_name(node) in ALLOCATIONS]:
        copies = writes.to(buffer)
        if copies and all(op_name(copy) == "copy_" for copy in copies):
            matches += _assemble(buffer, copies, writes)
    return matches


def _assemble(buffer: fx.Node, copies: list[fx.Node], writes: Writes) -> bool:
    last = copies[-1]
    tracer = Tracer(last.next, writes, in_place=True)
    # A model without a rope part still copies one, of width 0.
    runs = {copy: _run_written(tracer, buffer, copy) for copy in copies if 0 not in shape(copy)}
    placed = [(*run, copy) for copy, run in runs.items() if run is not None]
    if len(placed) < len(runs) or len({dim for dim, *_ in placed}) != 1:
        return False
    placed.sort(key=lambda run: tracer.prover.example(run[1]))
    dim, edge = placed[0][0], sympy.Integer(0)
    for _, start, size, _ in placed:
        if not tracer.prover.equal(start, edge):
            return False
        edge += size
    filling = [node for node in aliases(buffer) if not last < node]
    # Nothing may read the tensor before it is full, nor later through one of the slices.
    outside = [(node, user) for node in filling for user in node.users if user not in filling and not is_size(user)]
    sources: list[fx.Node] = [copy.args[1] for *_, copy in placed]  # type: ignore[misc]
    if (
        not tracer.prover.equal(edge, shape(buffer)[dim])
        or any(node is not buffer or user < last for node, user in outside)
        or any(user < last for node in filling for user in node.users if is_size(user))
        or any(source in filling or value(source).device != value(buffer).device for source in sources)
        or any(writes.between(copy.args[1], copy, last) for copy in copies)  # type: ignore[arg-type]
    ):
        return False

    build = Builder(last.next, last)
    parts = [
        build.expand(build.cast(source, value(buffer).dtype), list(shape(copy)))
        for source, (*_, copy) in zip(sources, placed, strict=True)
    ]
    whole = build.cat(parts, dim)
    for node in reversed(filling[1:]):
        if not node.users:
            buffer.graph.erase_node(node)
    build.replace(buffer, whole)
    return True


def _run_written(tracer: Tracer, buffer: fx.Node, copy: fx.Node) -> tuple[int, sympy.Expr, sympy.Expr] | None:
    """The dimension, start and size of what `copy` writes, if that is one slice of `buffer`."""
    target: fx.Node = copy.args[0]  # type: ignore[assignment]
    whole, _ = tracer.whole(target)
    written = tracer.look(whole)
    if written.node is not buffer or [i.terms for i in written.index] != [i.terms for i in whole.index]:
        return None
    partial = [dim for dim, size in enumerate(shape(target)) if not tracer.prover.equal(size, shape(buffer)[dim])]
    partial = partial or list(range(len(shape(target))))[-1:]
    return (partial[0], written.index[partial[0]].offset, shape(target)[partial[0]]) if len(partial) == 1 else None
