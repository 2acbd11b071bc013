"""Keeps the error of a scatter that a rewrite removes, unless its indices are sure to be in range."""

import sympy
from torch import fx

from ...ir import op_class
from ...ir.checks import INTEGERS
from ...ir.index_checks import CheckIndices
from ...ir.op import named_arguments
from ..builder import Builder
from ..graph import arguments, number, op_name, shape
from .access import Access
from .conditions import Condition, conjuncts
from .scatters import Scatter
from .tracer import Tracer


def keep_index_check(tracer: Tracer, node: fx.Node, scatter: Scatter) -> None:
    indices, size = scatter.indices.node, scatter.size
    if size is None or lies_within(tracer, tracer.whole(indices)[0], size):
        return
    # The tensor whose shape an `expand_as` takes must not be kept alive by the check.
    while op_name(indices) in ("expand", "expand_as"):
        indices = indices.all_input_nodes[0]
    checks = (named_arguments(user) for user in indices.users if op_class(user) is CheckIndices)
    is_checked = any(number(check["size"]) == size and (scatter.wrap or not check.get("wrap")) for check in checks)
    if not (is_checked and tracer.is_stable(indices)):
        Builder(node).op(CheckIndices, indices=indices, size=size, wrap=scatter.wrap)


def lies_within(tracer: Tracer, access: Access, size: sympy.Expr) -> bool:
    """Whether the indices are sure to be in `range(size)`: they count up, come from a sort, or are guarded."""
    if (counted := tracer.as_range(access)) is not None:
        return tracer.prover.at_most(0, counted.offset) and tracer.prover.at_most(counted.largest, size - 1)
    access = tracer.look(access)
    # Narrowed to 32 bits, an index below the size stays what it is.
    while tracer.computed_by(access) == "to" and access.dtype in INTEGERS:
        access = tracer.look(Access(access.node.all_input_nodes[0], access.index))
    name, node = tracer.computed_by(access), access.node
    if name == "argsort" or (name == "getitem" and node.args[1] == 1):
        ranking = node if name == "argsort" else node.all_input_nodes[0]
        given = arguments(ranking) if op_name(ranking) in ("topk", "sort", "argsort") else {}
        sizes = shape(given["self"]) if given else ()
        return bool(sizes) and tracer.prover.at_most(sizes[given["dim"]], size)
    if name != "where" or len(node.args) != 3 or access.dtype not in INTEGERS:
        return False
    # As in `where((indices >= 0) & (indices < keys), indices, keys)`, which sends the rest to a spare column.
    test, kept, spare = (tracer.argument(access, argument) for argument in node.args)
    if not isinstance(kept, Access) or isinstance(spare, Access):
        return False
    limits = {}
    for holds, truth in conjuncts(tracer, Condition(test)):
        if truth and (comparison := tracer.computed_by(holds)) in ("ge", "lt"):
            compared, limit = (tracer.argument(holds, argument) for argument in holds.node.args)
            if tracer.look(compared) == tracer.look(kept) and not isinstance(limit, Access):
                limits[comparison] = number(limit)
    order = [
        (0, limits.get("ge", -1)),
        (limits.get("lt", size + 1), size),
        (0, number(spare)),
        (number(spare), size - 1),
    ]
    return all(tracer.prover.at_most(low, high) for low, high in order)
