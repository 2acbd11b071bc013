"""A decode step's narrowest projections, such as a router's, become sums of products.

cuBLAS takes two slow launches for each. Inductor takes one, and fuses the casts before it and the arithmetic after it.
"""

import torch
from torch import fx

from ..builder import Builder
from ..graph import Decline, arguments, is_tensor, op_name, shape, value
from ..manager import Context
from .steps import StepSizes

DEVICES = ("cuda",)
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# Every row reads the weight again, from the L2 cache.
_MOST_PRODUCTS = 1 << 23
_MOST_OUTPUTS = 512


def sum_narrow_projections(graph: fx.Graph, context: Context) -> int:
    sizes, matches = StepSizes(graph), 0
    for node in [node for node in graph.nodes if op_name(node) == "linear" and _is_narrow(node, sizes)]:
        with context.fusing("narrow projection", node):
            build, given = Builder(node), arguments(node)
            if given["bias"] is not None:
                raise Decline("it has a bias")
            rows, weight = (build.cast(given[name], torch.float32) for name in ("input", "weight"))
            build.replace(node, build.sum(build.mul(build.unsqueeze(rows, -2), weight), [-1]))
            matches += 1
    return matches


def _is_narrow(node: fx.Node, sizes: StepSizes) -> bool:
    given = arguments(node)
    rows, weight = given["input"], given["weight"]
    if "out" in given or not all(map(is_tensor, (node, rows, weight))):
        return False
    return (
        value(node).device.type in DEVICES
        and value(node).dtype in _FLOATS
        and value(rows).dtype == value(weight).dtype == value(node).dtype
        and all(size.is_Integer for size in shape(weight))
        and value(weight).ndim == 2
        and shape(weight)[0] <= _MOST_OUTPUTS
        and 0 < sizes.count(shape(rows)) * shape(weight)[0] <= _MOST_PRODUCTS
    )
