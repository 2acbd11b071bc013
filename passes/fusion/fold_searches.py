"""A `searchsorted` in consecutive integers becomes a subtraction, so that those integers need never be stored."""

import torch
from torch import fx

from ..analysis.key_ranges import linear_form
from ..analysis.tracer import Tracer
from ..builder import Builder
from ..graph import Decline, Writes, arguments, is_tensor, op_name, shape, value
from ..manager import Context


def fold_searches(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for node in [node for node in graph.nodes if op_name(node) == "searchsorted"]:
        given = arguments(node)
        ordered, sought = given["sorted_sequence"], given["self"]
        if given["sorter"] is not None or "out" in given or not is_tensor(sought) or not shape(sought):
            continue
        with context.fusing("searchsorted", node):
            if {value(ordered).dtype, value(sought).dtype} != {torch.int64} or not _counts_up(node, ordered, writes):
                raise Decline("it does not search in consecutive int64 values")
            build, size = Builder(node), shape(ordered)[-1]
            first = build.slice(ordered, -1, 0, 1)
            # Clamped first, so that the difference cannot overflow.
            near = build.minimum(build.maximum(sought, build.sub(first, 1)), build.add(first, size))
            place = build.add(build.sub(near, first), int(given["right"] or given["side"] == "right"))
            build.replace(node, build.clamp(place, 0, size))
            matches += 1
    return matches


def _counts_up(search: fx.Node, ordered: fx.Node, writes: Writes) -> bool:
    tracer = Tracer(search, writes)
    access, dims = tracer.whole(ordered)
    source = tracer.look(access)
    if not dims[-1] or writes.to(source.node) or not tracer.prover.at_most(1, shape(ordered)[-1]):
        return False
    # As it was made: the counter that it started from may have advanced since.
    form = linear_form(Tracer(source.node.next, writes), source, dims[-1])
    return form is not None and form.slope == 1
