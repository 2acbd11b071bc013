"""What the kernels of a `project` with plain weights are given."""

from torch import Tensor

from ..ir.project import Project
from ..kernels.launchers import Arguments, strided
from ..kernels.specs import Hook
from .formulas import apply_formulas


def projection_arguments(op: Project, outs: list[Tensor]) -> tuple[list[Tensor], tuple[Hook, ...], Arguments]:
    """Also the weights as they are read, and the hook of a formula."""
    weights, arguments = (
        [weight.contiguous() for weight in op.weights],
        strided("rows", op.rows.contiguous()[None], "btc"),
    )
    hooks, more = apply_formulas({"rows": op.rows_formula}, arguments, [each[None] for each in op.operands or ()])
    for number, (weight, out) in enumerate(zip(weights, outs, strict=True)):
        arguments |= {f"weight{number}": weight, f"weight{number}_out": out, f"weight{number}_columns": len(weight)}
    return weights, hooks, arguments | more
