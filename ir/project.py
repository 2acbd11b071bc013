"""Products of rows with weights, which may be packed, and the op that stands for a packed weight's values."""

import torch
from torch import Tensor

from .checks import FLOATS, expect
from .formula import check_formula, check_operands, evaluate_formula, formula_inputs
from .op import Op, added, define
from .weights import Weight, check_products

HALF_FLOATS = (torch.bfloat16, torch.float16)
MOST_WEIGHTS = 4
# With more rows the products take longer than reading the weights, and cuBLAS is better at them.
FEW_ROWS = 32


@define
class Project(Op):
    """`rows @ weight.T` for each of `weights`, which are read where they lie if they are contiguous.

    With a `weight_format`, `weights` holds codes, and `scales` the scales of one weight after those of another.
    Without one, a `rows_formula` may compute what is projected from `rows` and `operands`, in the type of `rows`.
    """

    name = "project"
    returns = "Tensor[]"

    rows: Tensor
    weights: list[Tensor]
    scales: list[Tensor] | None = added(None)
    weight_format: str = added("")
    products: str = added("wide")
    batch_invariant: bool = added(False)
    rows_formula: str = added("")
    operands: list[Tensor] | None = added(None)

    @property
    def matrices(self) -> list[Weight]:
        scales = self.scales or []
        levels = len(scales) // len(self.weights)
        return [
            Weight.of(codes, scales[number * levels : (number + 1) * levels], self.weight_format)
            for number, codes in enumerate(self.weights)
        ]

    def check(self) -> None:
        expect("rows", self.rows, ("tokens", "width"), FLOATS if self.weight_format else HALF_FLOATS)
        if not 1 <= len(self.weights) <= MOST_WEIGHTS:
            raise ValueError(f"weights holds {len(self.weights)} tensors; expected 1 to {MOST_WEIGHTS}")
        if len(self.scales or ()) % len(self.weights):
            raise ValueError("scales must hold equally many tensors for each of weights")
        for weight in self.matrices:
            weight.check("weights", ("outputs", self.rows.shape[1]), self.rows)
        if len({tuple(level.dtype for level in weight.scales) for weight in self.matrices}) > 1:
            raise ValueError("the scales of all weights must be of the same types")
        check_products(self.products, self.matrices, self.rows)
        check_operands(self.operands, self.rows.shape[:1], self.device)
        if self.rows_formula:
            if self.weight_format:
                raise ValueError("rows_formula needs weights that are not packed")
            check_formula("rows_formula", self.rows_formula, formula_inputs(self.rows, self.operands))

    def empty_outputs(self) -> list[Tensor]:
        return [self.rows.new_empty((self.rows.shape[0], weight.shape[0])) for weight in self.weights]

    def reference(self) -> list[Tensor]:
        rows = self.rows
        if self.rows_formula:
            rows = evaluate_formula(self.rows_formula, formula_inputs(rows, self.operands)).to(rows.dtype)
        return [weight.project(rows, self.products) for weight in self.matrices]


@define
class ProjectHeads(Op):
    """`rows` `[batch, queries, heads, width]` by each head's `weight.T` or, if `transposed`, by its `weight`."""

    name = "project_heads"
    returns = "Tensor"

    rows: Tensor
    weight: Tensor
    scales: list[Tensor] | None = None
    weight_format: str = ""
    transposed: bool = False
    batch_invariant: bool = False

    @property
    def matrices(self) -> Weight:
        return Weight.of(self.weight, self.scales, self.weight_format)

    def check(self) -> None:
        expect("rows", self.rows, ("batch", "queries", "heads", "width"), FLOATS)
        heads, width = self.rows.shape[2:]
        self.matrices.check(
            "weight", (heads, width, "outputs") if self.transposed else (heads, "outputs", width), self.rows
        )

    def empty_outputs(self) -> Tensor:
        return self.rows.new_empty((*self.rows.shape[:3], self.matrices.shape[2 if self.transposed else 1]))

    def reference(self) -> Tensor:
        out = self.empty_outputs()
        by_head = self.matrices.project_heads(self.rows.flatten(0, 1).transpose(0, 1), self.transposed)
        return out.copy_(by_head.transpose(0, 1).unflatten(0, out.shape[:2]))


@define
class Dequantise(Op):
    """The values of a packed matrix. The passes reason about this, and then fold it into the ops that multiply by it.

    `products` is for those ops.
    """

    name = "dequantise"
    returns = "Tensor"

    codes: Tensor
    scales: list[Tensor]
    weight_format: str
    dtype: torch.dtype
    products: str = "wide"

    @property
    def matrix(self) -> Weight:
        return Weight.of(self.codes, self.scales, self.weight_format)

    def check(self) -> None:
        if self.dtype not in FLOATS or not self.weight_format:
            raise ValueError("it needs a weight_format and a floating-point dtype")
        self.matrix.check("codes", ("rows", "columns"), self.codes)

    def empty_outputs(self) -> Tensor:
        return self.codes.new_empty(self.matrix.shape, dtype=self.dtype)

    def reference(self) -> Tensor:
        return self.matrix.values(self.dtype).contiguous()
