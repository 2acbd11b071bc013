"""Holds symbolic widths at their values. Kernels are built per width, never per length."""

from typing import Any

import sympy

from ...ir.torch_internals import FloorDiv
from ..graph import Writes, arguments, is_tensor, number, op_name, shape
from .access import size_of
from .arithmetic import scaled
from .lineage import behind, is_product, resembles_mla
from .softmax_attention import Site, SoftmaxAttention
from .tracer import Tracer
from .views import CONCATENATIONS, PADS, inputs_of_cat


def fix_default_scale(tracer: Tracer, site: Site, writes: Writes) -> None:
    """SDPA takes it from the keys' width, which must then be known before anything else is read."""
    given: dict[str, Any] = arguments(site.result) if site.result is site.softmax else {"scale": 1}
    if given["scale"] is None and (width := shape(given["key"])[-1]).free_symbols and resembles_mla(site, writes):
        tracer.fix([width])


def fix_widths(tracer: Tracer, site: Site, attention: SoftmaxAttention, writes: Writes) -> None:
    """With `dynamic=True` even the widths of plain arguments are symbols."""
    value_side = site.operands()[1]
    lengths = size_of([*attention.key, *attention.rows]).free_symbols
    widths = [axis.size for product in attention.scores.products for axis in product.contraction.summed]
    for node in filter(is_tensor, behind(value_side)):
        if is_product(node):
            shapes = (shape(operand) for operand in node.all_input_nodes if is_tensor(operand))
            widths += [s for sizes in shapes if lengths.isdisjoint(sympy.Add(*sizes).free_symbols) for s in sizes]
        # A fixed width that is cut into a symbolic number of heads.
        widths += [size for size in shape(node) if size.func is FloorDiv and size.args[0].is_Integer]
    has_two_parts = len(attention.scores.products) > 1
    for product in attention.scores.products:
        for _, side in (scaled(tracer, product.contraction.left), scaled(tracer, product.contraction.right)):
            if op_name(side.node) in CONCATENATIONS:
                dim = arguments(side.node)["dim"]
                if not side.index[dim].axes.isdisjoint(product.contraction.summed):
                    widths += [shape(part)[dim] for part, _ in inputs_of_cat(side.node)]
                    has_two_parts = True
    widths.append(size_of(attention.feature))
    if op_name(attention.value.node) in PADS:
        widths += map(number, arguments(attention.value.node)["pad"][:2])
    widths += [index.offset for index in attention.value.index if not index.axes.isdisjoint(attention.feature)]
    # Ordinary attention must not gain guards.
    if any(width.free_symbols for width in widths) and (has_two_parts or resembles_mla(site, writes)):
        tracer.fix(widths)
