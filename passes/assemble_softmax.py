"""A softmax that is spelt out with `exp` becomes a `softmax`."""

from typing import Any

from torch import fx

from .analysis.access import Index
from .analysis.tracer import Tracer
from .builder import Builder
from .graph import Writes, arguments, is_tensor, op_name, shape, value
from .manager import Context


def assemble_softmax(graph: fx.Graph, context: Context) -> None:
    writes = Writes(graph)
    for node in [node for node in graph.nodes if op_name(node) in ("exp", "div", "true_divide")]:
        found = _logits(Tracer(node, writes), node) if is_tensor(node) and value(node).is_floating_point() else None
        if found is not None:
            build = Builder(node)
            build.replace(node, build.softmax(*found))


def _logits(tracer: Tracer, node: fx.Node) -> tuple[fx.Node, int] | None:
    """What `node` is the softmax of, and along which dimension."""
    first: Any = node.args[0]
    if not is_tensor(first) or not tracer.computed_by(tracer.whole(first)[0]) or shape(first) != shape(node):
        return None
    if op_name(node) == "exp" and op_name(first) == "log_softmax":
        logits, dim = arguments(first)["self"], arguments(first)["dim"]
    elif op_name(node) == "exp" and op_name(first) == "sub" and not first.kwargs:
        logits, dim = first.args[0], _reduced_along(tracer, first, "logsumexp")
    elif op_name(node) != "exp" and op_name(first) == "exp" and not node.kwargs:
        logits, dim = first.args[0], _reduced_along(tracer, node, "sum")
    else:
        return None
    return None if dim is None or value(logits).dtype != value(node).dtype else (logits, dim)


def _reduced_along(tracer: Tracer, node: fx.Node, reduction: str) -> int | None:
    """The dimension, if the second argument of `node` is that reduction of its first, broadcast back."""
    whole: Any = node.args[0]
    reduced: Any = node.args[1]
    if not is_tensor(whole) or not is_tensor(reduced):
        return None
    access, _ = tracer.whole(node)
    total = tracer.look(tracer.operand(access.index, reduced))
    given = arguments(total.node) if tracer.computed_by(total) == reduction else {}
    if shape(whole) != shape(node) or given.get("self") is not whole or len(given.get("dim") or ()) != 1:
        return None
    dim = given["dim"][0] % len(access.index)
    others = (*access.index[:dim], *[Index()] * bool(given["keepdim"]), *access.index[dim + 1 :])
    return dim if total.index == others and total.dtype == access.dtype else None
