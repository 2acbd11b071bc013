"""Proves that a tensor holds the same values all along an axis, as when a key is rotated after it is repeated."""

import functools
from collections.abc import Iterable

from torch import fx

from ..graph import arguments, is_pointwise, is_tensor, shape, value
from .access import Access, Axis, Index
from .tracer import Tracer
from .views import CONCATENATIONS, COPIES, RESHAPES

_MOST_DEPTH = 16


def without_repeats(tracer: Tracer, access: Access, axes: Iterable[Axis]) -> Access:
    """`access`, held at 0 in each dimension that runs along some of `axes` and only repeats itself."""

    @functools.cache
    def repeats(node: fx.Node, dim: int, depth: int) -> bool:
        if dim < 0 or shape(node)[dim] == 1:
            return True
        whole, dims = tracer.whole(node)
        source = tracer.look(whole)
        along = [place for place, index in enumerate(source.index) if not index.axes.isdisjoint(dims[dim])]
        if source.node is not node:
            return all(repeats(source.node, place, depth) for place in along)
        inputs = _aligned_inputs(tracer, whole, dim) if depth else None
        return inputs is not None and all(repeats(tensor, place, depth - 1) for tensor, place in inputs)

    for dim, index in enumerate(access.index):
        if not index.axes.isdisjoint(axes) and repeats(access.node, dim, _MOST_DEPTH):
            access = access.at(dim, Index())
    return access


def _aligned_inputs(tracer: Tracer, whole: Access, dim: int) -> list[tuple[fx.Node, int]] | None:
    """The inputs of an op that treats every position along `dim` alike, each with its own number for `dim`."""
    node, name, rank = whole.node, tracer.computed_by(whole), len(whole.index)
    if not name:
        return None
    tensors = list(filter(is_tensor, node.all_input_nodes))
    if is_pointwise(node):
        return [(tensor, dim - rank + value(tensor).ndim) for tensor in tensors]
    if name in CONCATENATIONS or name == "stack":
        joined = arguments(node)["dim"] % rank
        place = dim - (name == "stack" and joined < dim)
        return None if joined == dim or any(value(t).ndim <= place for t in tensors) else [(t, place) for t in tensors]
    keeps_leading = name in RESHAPES | COPIES or (name in ("view_as_real", "view_as_complex") and dim < rank - 1)
    if keeps_leading and shape(tensors[0])[: dim + 1] == shape(node)[: dim + 1]:
        return [(tensors[0], dim)] if name in COPIES or dim < rank - 1 else None
    return None
