"""Lowers `project_heads`, which is also how an attention applies its up-projections in the absorbed form."""

import torch
from torch import Tensor

from ..ir.project import FEW_ROWS, ProjectHeads
from ..ir.weights import Weight
from ..kernels.launchers import Launcher, needs_wide_offsets, strided
from ..kernels.product_specs import PackedHeadsSpec, ProjectHeadsSpec, ValueHeadsSpec
from ..kernels.specs import padded
from . import hopper_heads, operands, packed, packed_schedules, schedules
from .dispatch import lowers
from .packed_schedules import Tile
from .schedules import ceil_div


@lowers(ProjectHeads)
def lower_project_heads(op: ProjectHeads, launcher: Launcher) -> Tensor:
    out = op.empty_outputs()
    project_heads(launcher, op.rows, op.matrices, out, op.transposed, op.batch_invariant)
    return out


def is_few(rows: int, itemsize: int) -> bool:
    """Such rows always take a kernel of ours. Others may take a library's, which need not wait as ours do."""
    return rows <= FEW_ROWS and itemsize == 2


def project_heads(
    launcher: Launcher, source: Tensor, weight: Weight, out: Tensor, transposed: bool, invariant: bool,
    follows_attention: bool = False,
) -> None:  # fmt: skip
    """`out` is whole sequences or part of one, so that its rows can be viewed as one run."""
    source, out = (rows.flatten(0, 1).transpose(0, 1) for rows in (source, out))
    (heads, rows, inputs), outputs = source.shape, out.shape[2]
    arguments = strided("out", out, "mr") | {"rows": rows}
    if weight.format is None:
        matrices = weight.codes if transposed else weight.codes.mT
        if not invariant and not is_few(rows, source.itemsize):
            torch.bmm(source, matrices, out=out)
            return
        arguments |= strided("source", source, "mrc") | strided("weight", matrices, "mrc")
        schedule, depth = schedules.PROJECT_HEADS, min(256 // source.itemsize**2, padded(inputs))
        if not invariant:
            schedule, depth = schedules.for_few_head_rows(rows, inputs)
        # A pipelined loop could load the rows ahead of the wait too.
        kind = ValueHeadsSpec if follows_attention and schedule.stages == 1 else ProjectHeadsSpec
        spec = kind(
            schedule=schedule,
            wide=needs_wide_offsets(arguments),
            **operands.precision(source.dtype),
            inputs=inputs,
            outputs=outputs,
            depth=depth,
        )
        grid = ceil_div(rows, schedule.rows), heads, ceil_div(outputs, schedule.keys)
        launcher.launch(spec, grid, arguments, [] if spec.waits_itself else [weight.codes])
        return

    arguments |= strided("source", source if source.stride(2) == 1 else source.contiguous(), "mr")
    arguments |= packed.weight_arguments("weight", weight, "mr")
    if not invariant and hopper_heads.launch_heads(launcher, source, weight, out, transposed, arguments):
        return

    packing = packed.packing_of(weight)

    def launch(tile: Tile) -> None:
        spec = PackedHeadsSpec(
            schedule=tile.schedule(),
            wide=needs_wide_offsets(arguments),
            **packed.product_fields(tile, source.dtype, launcher.target),
            packing=packing,
            inputs=inputs,
            outputs=outputs,
            transposed=transposed,
        )
        grid = ceil_div(rows, tile.rows) * ceil_div(outputs, tile.channels), heads
        launcher.launch(spec, grid, arguments, packed.stored_tensors(weight)[:1] if tile.rows <= FEW_ROWS else [])

    planned = packed_schedules.INVARIANT_ROWS if invariant else rows
    best = packed_schedules.heads_tile_for(planned, packing.code, source.itemsize, transposed)
    schedules.first_that_fits(packed_schedules.shrinking(best, inputs), launch)
