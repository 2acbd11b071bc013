"""Lowers `project` with packed weights."""

import functools

import torch
from torch import Tensor

from ..ir.formats import FP8
from ..ir.project import FEW_ROWS, Project
from ..ir.torch_internals import scaled_product
from ..ir.weights import ROW_GROUP, Weight, WeightFormat, scale_values
from ..kernels.launchers import Launcher
from ..kernels.product_specs import PackedProjectSpec
from . import packed, packed_schedules
from .packed_schedules import Tile
from .schedules import ceil_div, first_that_fits


def lower_packed_project(op: Project, launcher: Launcher) -> list[Tensor]:
    op, outs = packed.with_products_chosen(op, launcher.target), op.empty_outputs()
    if op.products == "fp8" and all(_suits_cublas(weight, op.rows, launcher) for weight in op.matrices):
        _run_cublas(op, outs, launcher)
        return outs
    rows = packed_schedules.INVARIANT_ROWS if op.batch_invariant else len(op.rows)
    code = packed.packing_of(op.matrices[0]).code
    tile = packed_schedules.tile_for(rows, code, op.rows.itemsize, op.products == "fp8")
    programs = sum(ceil_div(out.shape[1], tile.channels) for out in outs) * ceil_div(len(op.rows), tile.rows)
    if tile == packed_schedules.EIGHT_BIT[8] and programs <= 2 * launcher.target.multiprocessors:
        tile = packed_schedules.TWO_AT_A_TIME
    run_tiles(op, tile, outs, launcher)
    return outs


def run_tiles(op: Project, best: Tile, outs: list[Tensor], launcher: Launcher) -> None:
    (tokens, width), fp8 = op.rows.shape, op.products == "fp8"
    arguments = packed.row_arguments(launcher, "rows", op.rows, fp8) | {"tokens": tokens}
    for number, (weight, out) in enumerate(zip(op.matrices, outs, strict=True)):
        stored = zip(("", "_scales", "_factor"), packed.stored_tensors(weight), strict=False)
        arguments |= {f"weight{number}{part}": tensor.contiguous() for part, tensor in stored}
        arguments |= {f"weight{number}_out": out, f"weight{number}_columns": out.shape[1]}

    def launch(tile: Tile) -> None:
        spec = PackedProjectSpec(
            schedule=tile.schedule(),
            **packed.product_fields(tile, op.rows.dtype, launcher.target),
            packing=packed.packing_of(op.matrices[0]),
            weights=len(outs),
            width=width,
            aligned=all(out.shape[1] % 16 == 0 for out in outs),
        )
        blocks = sum(ceil_div(out.shape[1], tile.channels) for out in outs)
        ahead = [packed.stored_tensors(weight)[0] for weight in op.matrices if tile.rows <= FEW_ROWS]
        launcher.launch(spec, (blocks * ceil_div(tokens, tile.rows),), arguments | {"blocks": blocks}, ahead)

    first_that_fits(packed_schedules.shrinking(best, width), launch)


@functools.cache
def _cublas_scales_blocks() -> bool:
    return tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)


def _suits_cublas(weight: Weight, rows: Tensor, launcher: Launcher) -> bool:
    """cuBLAS takes 128 x 128 blocks on sm_90 alone, and reads their scales four at a time."""
    outputs, width = weight.shape
    return (
        launcher.target.arch == 90
        and _cublas_scales_blocks()
        and weight.format == WeightFormat.parse("fp8_block")
        and len(weight.scales) == 1
        and weight.codes.is_contiguous()
        and weight.codes.data_ptr() % 16 == 0
        and outputs % 16 == width % (4 * ROW_GROUP) == len(rows) % 4 == 0
        and rows.dtype == torch.bfloat16
    )


def _run_cublas(op: Project, outs: list[Tensor], launcher: Launcher) -> None:
    codes, row_scales = packed.quantise_rows(launcher, op.rows.contiguous(), by_group=True)
    for weight, out in zip(op.matrices, outs, strict=True):
        scales = scale_values(weight.scales[0]).contiguous()
        operands = codes.view(FP8), weight.codes.view(FP8).T, row_scales, scales.T
        if out.is_cuda:
            scaled_product(*operands, out_dtype=out.dtype, out=out)
