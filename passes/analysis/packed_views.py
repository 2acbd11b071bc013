"""Reads a view of a dequantised matrix as the same view of its codes and scales."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from torch import fx

from ...ir import Dequantise, op_class
from ...ir.op import named_arguments
from ...ir.weights import WeightFormat
from ..builder import Builder
from ..graph import Writes, is_tensor, maker, shape, value


@dataclass(frozen=True)
class PackedView:
    """For each of `heads`, `rows` whole rows of the matrix. Head h starts at row `first + h * step`."""

    matrix: fx.Node
    first: int
    rows: int
    heads: int | None  # None for a view of two dimensions
    step: int

    @property
    def _given(self) -> dict[str, Any]:
        return named_arguments(self.matrix)

    @property
    def products(self) -> str:
        return self._given.get("products", "wide")

    @property
    def inputs(self) -> list[fx.Node]:
        return self.matrix.all_input_nodes

    @property
    def format(self) -> WeightFormat:
        """With the largest blocks in which no head starts halfway."""
        stored = WeightFormat.parse(self._given["weight_format"])
        if stored.block_rows is None:
            return stored
        step = self.step if (self.heads or 1) > 1 else 0
        return dataclasses.replace(stored, block_rows=math.gcd(stored.block_rows, self.first, step))

    @property
    def storage(self) -> tuple[Any, ...]:
        """Equal for views that one kernel can read alike."""
        return self.format, *(value(level).dtype for level in self._given["scales"])

    def emit(self, build: Builder, wanted: WeightFormat | None = None) -> tuple[fx.Node, list[fx.Node]]:
        """The codes and the scales, in `format` or in blocks of fewer rows."""
        block, stored = (wanted or self.format).block_rows, WeightFormat.parse(self._given["weight_format"]).block_rows
        scales, *factors = self._given["scales"]
        if block is None or stored is None:
            scales = self._for_each_head(build, scales)
        else:
            scales = self._rows_of(
                build, scales if block == stored else build.repeat_interleave(scales, stored // block, 0), block
            )
        return self._rows_of(build, self._given["codes"], 1), [
            scales,
            *(self._for_each_head(build, f) for f in factors),
        ]

    def _for_each_head(self, build: Builder, node: fx.Node) -> fx.Node:
        return node if self.heads is None else build.expand(node, [self.heads, *shape(node)])

    def _rows_of(self, build: Builder, node: fx.Node, block: int) -> fx.Node:
        """`node` has one row for each `block` rows of the matrix."""

        def narrowed(tensor: fx.Node, dim: int, start: int, count: int) -> fx.Node:
            return (
                tensor if (start, count) == (0, shape(tensor)[dim]) else build.slice(tensor, dim, start, start + count)
            )

        first, count, step = self.first // block, -(-self.rows // block), self.step // block
        if (self.heads or 1) == 1:
            return self._for_each_head(build, narrowed(node, 0, first, count))
        assert self.heads is not None
        by_head = build.unflatten(narrowed(node, 0, first - first % step, self.heads * step), 0, [self.heads, step])
        return narrowed(by_head, 1, first % step, count)


def packed_view(node: Any, reader: fx.Node, writes: Writes) -> PackedView | None:
    """`node`, if it is such a view, and nothing that it is made from changes before `reader` runs."""
    if not is_tensor(node) or op_class(matrix := maker(node)) is not Dequantise or writes.to(matrix):
        return None
    view, (height, width) = value(node), value(matrix).shape
    sizes, strides, offset = view.shape, view.stride(), view.storage_offset()
    if (
        view.ndim not in (2, 3)
        or view.dtype != value(matrix).dtype
        or not all(isinstance(number, int) for number in (*sizes, *strides, offset, height, width))
        or (sizes[-1], strides[-1], offset % width) != (width, 1, 0)
        or (sizes[-2] > 1 and strides[-2] != width)
        or any(writes.between(source, matrix, reader) for source in matrix.all_input_nodes)
    ):
        return None
    first, rows = offset // width, sizes[-2]
    if view.ndim == 2 or sizes[0] == 1:
        return PackedView(matrix, first, rows, None if view.ndim == 2 else 1, height)
    step, rest = divmod(strides[0], width)
    fits = step and not rest and first % step + rows <= step and first - first % step + sizes[0] * step <= height
    return PackedView(matrix, first, rows, sizes[0], step) if fits else None
