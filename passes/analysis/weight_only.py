"""Other libraries' kernels that multiply unrounded rows by a packed matrix, read as `linear` by that matrix."""

import contextlib
from collections.abc import Iterator

import torch
from torch import fx

from ..builder import Builder
from ..graph import arguments, is_weight_only_product, shape, value


@contextlib.contextmanager
def as_linear(graph: fx.Graph) -> Iterator[None]:
    """Afterwards each kernel is back in place. Its matrix, which is its product with the identity, is made only if
    something else has come to use it."""
    linears = {kernel: _linear_for(kernel) for kernel in list(filter(is_weight_only_product, graph.nodes))}
    for kernel, linear in linears.items():
        kernel.replace_all_uses_with(linear)
    try:
        yield
    finally:
        for kernel, linear in linears.items():
            linear.replace_all_uses_with(kernel)


def _linear_for(kernel: fx.Node) -> fx.Node:
    build, given = Builder(kernel), arguments(kernel)
    (first, rows), bias = next(iter(given.items())), given.get("bias")
    identity = build.call(
        torch.ops.aten.eye.default, shape(rows)[-1], dtype=value(rows).dtype, device=value(rows).device
    )
    unbiased = given | {first: identity} | ({} if bias is None else {"bias": None})
    matrix = build.contiguous(build.t(build.call(kernel.target, *unbiased.values())))
    linear = build.linear(rows, matrix, bias and build.cast(bias, value(rows).dtype))
    result = build.cast(linear, value(kernel).dtype)
    # So that a write to the kernel's result is one to this too.
    result.meta["val"] = value(kernel)
    return result
