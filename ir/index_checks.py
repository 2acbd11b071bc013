"""Keeps the error of a lookup or a scatter that a rewrite has removed."""

from torch import Tensor, fx

from .checks import INTEGERS, expect_within
from .op import Op, define


@define
class CheckIndices(Op):
    """Raises unless `0 <= indices < size`, wherever values are checked. Elsewhere the passes remove it.

    With `wrap`, an index may count from the end. `what` names the op that it stands for.
    """

    name = "check_indices"
    returns = "()"

    indices: Tensor
    size: int
    wrap: bool = False
    what: str = "a scatter"

    def check(self) -> None:
        if self.indices.dtype not in INTEGERS:
            raise ValueError(f"indices has dtype {self.indices.dtype}; expected {' or '.join(map(str, INTEGERS))}")

    def check_values(self) -> None:
        expect_within(f"the index of {self.what}", self.indices, -self.size if self.wrap else 0, self.size - 1)

    def reference(self) -> None:
        pass


# It has no result and writes nothing, so Inductor would otherwise take it for dead code.
fx.node.has_side_effect(CheckIndices.overload)
