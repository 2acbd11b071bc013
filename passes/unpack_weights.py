"""Spells a product with a packed weight as `linear` by its values, so that the analyses need to know nothing of it.

`fold_weights` packs it again, into whichever op has come to multiply by it.
"""

from torch import fx

from ..ir import Dequantise, Project, bind
from ..ir.op import named_arguments
from ..ir.verifier import nodes_of
from .builder import Builder
from .graph import op_name, value
from .manager import Context

# A call that sets any other argument is left as it was made.
_PLAIN_ARGUMENTS = {"rows", "weights", "scales", "weight_format", "products"}


def unpack_weights(graph: fx.Graph, context: Context) -> int:
    matches = 0
    for node in nodes_of(graph, Project):
        op, given = bind(node), named_arguments(node)
        settings = {name: getattr(op, name) for name in given.keys() - _PLAIN_ARGUMENTS}
        is_plain = all(setting == getattr(Project, name) for name, setting in settings.items())
        if op.weight_format and op.products != "fp8" and is_plain and all(op_name(u) == "getitem" for u in node.users):
            build, levels = Builder(node), len(op.matrices[0].scales)
            for result in list(node.users):
                number: int = result.args[1] % len(op.weights)  # type: ignore[operator, assignment]
                weight = build.op(
                    Dequantise,
                    codes=given["weights"][number],
                    scales=given["scales"][number * levels : (number + 1) * levels],
                    weight_format=op.weight_format,
                    dtype=value(result).dtype,
                    products=op.products,
                )
                weight.meta["unpacked"] = True
                build.replace(result, build.linear(given["rows"], weight))
                matches += 1
    return matches
