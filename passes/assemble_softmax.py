"""A softmax that is spelt out with `exp` becomes a `softmax`."""

from typing import Any

from torch import fx

from .analysis.access import Index
from .analysis.contraction import as_contraction, summand
from .analysis.tracer import Tracer
from .builder import Builder
from .graph import Writes, arguments, is_pure, is_tensor, op_name, shape, value
from .manager import Context


def assemble_softmax(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for node in [node for node in graph.nodes if op_name(node) in ("exp", "div", "true_divide")]:
        found = _logits(Tracer(node, writes), node) if is_tensor(node) and value(node).is_floating_point() else None
        if found is not None:
            build = Builder(node)
            build.replace(node, build.softmax(*found))
            matches += 1
        elif op_name(node) != "exp" and len(node.args) == 2 and not node.kwargs and all(map(is_tensor, node.args)):
            matches += _normalise_first(Tracer(node, writes), node)
    return matches


def _normalise_first(tracer: Tracer, quotient: fx.Node) -> bool:
    """`exp(x) @ values / exp(x).sum()` becomes `softmax(x) @ values`."""
    access, _ = tracer.whole(quotient)
    mixed, total = (tracer.look(tracer.argument(access, argument)) for argument in quotient.args)
    product = as_contraction(tracer, mixed) if tracer.computed_by(total) == "sum" else None
    if product is None or len(product.summed) != 1 or not value(total.node.all_input_nodes[0]).ndim:
        return False
    terms, summed = summand(tracer, total)
    if len(summed) != 1 or not tracer.prover.equal(summed[0].size, product.summed[0].size):
        return False
    powers, along = terms.substitute({summed[0]: Index.over(product.summed)}), Index.over(product.summed)
    numerator: Any = quotient.args[0]
    if (
        tracer.computed_by(powers) != "exp"
        or [product.left.node, product.right.node].count(powers.node) != 1
        or powers not in (product.left, product.right)
        or len({value(node).dtype for node in (powers.node.all_input_nodes[0], total.node, numerator, quotient)}) > 1
        or shape(numerator) != shape(quotient)
        or len(powers.node.users) != 2
        or not all(_leads_only_to(start, quotient) for start in powers.node.users)
    ):
        return False
    build = Builder(powers.node.next, powers.node)
    weights = build.softmax(powers.node.args[0], powers.index.index(along))
    build.replace(powers.node, weights)
    Builder(quotient).replace(quotient, quotient.all_input_nodes[0])
    return True


def _leads_only_to(node: fx.Node, end: fx.Node) -> bool:
    """Whether the path from `node` to `end` has no fork."""
    while node is not end and is_pure(node) and len(node.users) == 1:
        node = next(iter(node.users))
    return node is end


def _logits(tracer: Tracer, node: fx.Node) -> tuple[fx.Node, int] | None:
    """What `node` is the softmax of, and along which dimension."""
    first: Any = node.args[0]
    if (
        not is_tensor(first)
        or not shape(node)
        or not tracer.computed_by(tracer.whole(first)[0])
        or shape(first) != shape(node)
    ):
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
