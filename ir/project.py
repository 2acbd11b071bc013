"""Several projections of the same few rows, as one op."""

import torch
from torch import Tensor

from .checks import expect
from .op import Op, define

HALF_FLOATS = (torch.bfloat16, torch.float16)
MOST_WEIGHTS = 4


@define
class Project(Op):
    """`rows @ weight.T` for each of `weights`, which are read where they lie if they are contiguous."""

    name = "project"
    returns = "Tensor[]"

    rows: Tensor
    weights: list[Tensor]

    def check(self) -> None:
        expect("rows", self.rows, ("tokens", "width"), HALF_FLOATS)
        if not 1 <= len(self.weights) <= MOST_WEIGHTS:
            raise ValueError(f"weights holds {len(self.weights)} tensors; expected 1 to {MOST_WEIGHTS}")
        for weight in self.weights:
            expect("weights", weight, ("outputs", self.rows.shape[1]), [self.rows.dtype])
            if weight.device != self.rows.device:
                raise ValueError(f"weights are on {weight.device}, but rows is on {self.rows.device}")

    def empty_outputs(self) -> list[Tensor]:
        return [self.rows.new_empty((self.rows.shape[0], weight.shape[0])) for weight in self.weights]

    def reference(self) -> list[Tensor]:
        return [torch.nn.functional.linear(self.rows, weight) for weight in self.weights]
