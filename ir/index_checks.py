"""Keeps the error of a scatter that a rewrite has removed."""

from torch import Tensor, fx

from .checks import INTEGERS, expect_within
from .op import Op, define


@define
class CheckIndices(Op):
    """Raises unless `0 <= indices < size`, wherever values are checked. Elsewhere the lowering removes it."""

    name = "check_indices"
    returns = "()"

    indices: Tensor
    size: int

    def check(self) -> None:
        if self.indices.dtype not in INTEGERS:
            raise ValueError(f"indices has dtype {self.indices.dtype}; expected {' or '.join(map(str, INTEGERS))}")

    def check_values(self) -> None:
        expect_within("the index of a scatter", self.indices, 0, self.size - 1)

    def reference(self) -> None:
        pass


# It has no result and writes nothing, so Inductor would otherwise take it for dead code.
fx.node.has_side_effect(CheckIndices.overload)
