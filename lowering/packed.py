"""Describes packed weights to the kernels, and rounds the rows of e4m3 products."""

import dataclasses
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..ir import Moe, Project
from ..ir.formats import FP8
from ..ir.weights import EXPONENT_DTYPES, ROW_GROUP, Weight
from ..kernels.launchers import Arguments, Launcher, strided
from ..kernels.product_specs import QuantiseRowsSpec
from ..kernels.specs import Schedule, WeightLayout
from ..kernels.targets import Target
from . import operands
from .packed_schedules import Tile
from .schedules import ceil_div

OpT = TypeVar("OpT", bound=Moe | Project)
# A block of this size spans any matrix.
_WHOLE = 1 << 30
# With fewer rows to a weight, reading the weights takes longer than the products even in 16 bits.
_ROWS_FOR_FP8 = 96
_QUANTISE = Schedule(rows=64, keys=ROW_GROUP, warps=8)


def packing_of(weight: Weight) -> WeightLayout:
    if weight.format is None:
        return WeightLayout()
    dtype = weight.scales[0].dtype
    scale = "e8m0" if dtype in EXPONENT_DTYPES else "e4m3" if dtype == FP8 else str(dtype).removeprefix("torch.")
    block = weight.format.block_rows or _WHOLE, weight.format.block_columns or _WHOLE
    return WeightLayout(weight.format.code, scale, *block)


def stored_tensors(weight: Weight) -> list[Tensor]:
    """The codes, the scales and the factor, with contiguous rows. Codes and 8-bit scales are bytes."""
    tensors = [
        t if t.stride(-1) == 1 else t.clone(memory_format=torch.contiguous_format)
        for t in (weight.codes, *weight.scales)
    ]
    is_coded = [weight.format is not None, *(scales.itemsize == 1 for scales in weight.scales)]
    return [tensor.view(torch.uint8) if coded else tensor for tensor, coded in zip(tensors, is_coded, strict=True)]


def weight_arguments(name: str, weight: Weight, axes: str) -> Arguments:
    """`axes` names all of the weight's axes but the last."""
    parts = zip((name, f"{name}_scales", f"{name}_factor"), stored_tensors(weight), strict=False)
    return {key: value for part, tensor in parts for key, value in strided(part, tensor, axes).items()}


def product_fields(tile: Tile, dtype: torch.dtype, target: Target) -> dict[str, Any]:
    """Those of a `ProductSpec`."""
    card = {"native_fp8": target.has_fp8, "assembles": target.assembles}
    return operands.precision(dtype) | card | {"depth": tile.depth, "parts": tile.parts}


def with_products_chosen(op: OpT, target: Target) -> OpT:
    if op.products != "auto":
        return op
    rows = op.rows if isinstance(op, Project) else op.hidden
    each = len(rows) if isinstance(op, Project) else op.expert_ids.numel() // len(op.gate_weight)
    possible = target.has_fp8 and rows.itemsize == 2 and all(weight.takes_fp8_products for weight in op.matrices)
    pays = each >= _ROWS_FOR_FP8 and not op.batch_invariant
    return dataclasses.replace(op, products="fp8" if possible and pays else "wide")


def quantise_rows(launcher: Launcher, rows: Tensor, by_group: bool = False) -> tuple[Tensor, Tensor]:
    """The e4m3 bytes of contiguous `rows`, and their scales. With `by_group`, a group's scales lie side by side."""
    count, width = rows.shape
    groups = ceil_div(width, ROW_GROUP)
    codes, scales = torch.empty_like(rows, dtype=torch.uint8), rows.new_empty((count, groups), dtype=torch.float32)
    scales = scales.view(groups, count).T if by_group else scales
    spec = QuantiseRowsSpec(schedule=_QUANTISE, width=width, native_fp8=launcher.target.has_fp8)
    arguments = {"rows": rows, "codes": codes, "count": count} | strided("scales", scales, "rc")
    launcher.launch(spec, (ceil_div(count * groups, _QUANTISE.rows),), arguments)
    return codes, scales


def row_arguments(launcher: Launcher, name: str, rows: Tensor, fp8: bool) -> Arguments:
    if not fp8:
        return {name: rows.contiguous()}
    return dict(zip((name, f"{name}_scales"), quantise_rows(launcher, rows.contiguous()), strict=True))
