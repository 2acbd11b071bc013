"""Clears what a gather of pages picks up besides a sequence's own rows."""

import torch
from torch import Tensor

from .checks import FLOATS, expect
from .op import Op, define


@define
class ZeroUnused(Op):
    """`rows` `[sequences, keys, ...]`, with 0 where `unused` `[sequences, keys]`. Attention must hide those keys.

    An op that reads the pool itself never loads a hidden key, so `fold_gathers` leaves this out.
    """

    name = "zero_unused"
    returns = "Tensor"

    rows: Tensor
    unused: Tensor

    def check(self) -> None:
        expect("rows", self.rows, ("sequences", "keys", *["width"] * max(self.rows.ndim - 2, 1)), FLOATS)
        expect("unused", self.unused, self.rows.shape[:2], [torch.bool])

    def empty_outputs(self) -> Tensor:
        return self.rows.new_empty(self.rows.shape)

    def reference(self) -> Tensor:
        unused = self.unused.view(*self.unused.shape, *[1] * (self.rows.ndim - 2))
        return self.rows.masked_fill(unused, 0).contiguous()
