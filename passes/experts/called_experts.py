"""Routed experts that the model already runs as a `moe` op, whose sum across ranks it has kept for itself."""

from torch import fx

from ...ir import bind
from ...ir.op import named_arguments
from ..analysis.access import Access, Index
from ..analysis.tracer import Tracer
from ..graph import Decline, shape
from .counts import Beyond
from .mlps import Mlp


class CalledExperts:
    """Answers what `RoutedExperts` does, from the op's arguments."""

    beyond, wraps = Beyond.SKIPPED, False  # the op skips an id that names no expert already
    spent = further_weights = ()
    factor = 1.0

    def __init__(self, tracer: Tracer, call: fx.Node) -> None:
        op, given = bind(call), named_arguments(call)
        if not tracer.is_stable(call):
            raise Decline("their arguments change before their result is complete")
        self.operands = {name: argument for name, argument in given.items() if name != "sharding"}
        hidden, (self.tokens, size) = tracer.whole(given["hidden"])
        self.slots = tracer.axes("slots", shape(given["expert_ids"])[1])
        self.experts = tracer.axes("experts", shape(given["gate_weight"])[0])
        pair = Index.over(self.tokens), Index.over(self.slots)
        self.ids, self.weights = (Access(given[name], pair) for name in ("expert_ids", "expert_weights"))
        # Only the input and the arithmetic are compared with a shared expert's.
        self.mlp = Mlp(hidden, hidden, hidden, hidden, size, (), op.activation, op.limit)
