"""Lowers `project_heads`, which is also how an attention applies its up-projections in the absorbed form."""

from typing import Any

import torch
from torch import Tensor

from ..ir.project import ProjectHeads
from ..ir.weights import Weight
from ..kernels.launchers import Launcher, needs_wide_offsets, strided
from ..kernels.packed_specs import PackedHeadsSpec
from ..kernels.source import padded
from ..kernels.specs import ProjectHeadsSpec, Schedule
from . import operands, packed, schedules
from .schedules import ceil_div


def lower_project_heads(op: ProjectHeads, launcher: Launcher) -> Tensor:
    out = op.empty_outputs()
    project_heads(launcher, op.rows, op.matrices, out, op.transposed, op.batch_invariant)
    return out


def project_heads(
    launcher: Launcher, source: Tensor, weight: Weight, out: Tensor, transposed: bool, invariant: bool
) -> None:
    """`out` is whole sequences or part of one, so that its rows can be viewed as one run."""
    source, out = (rows.flatten(0, 1).transpose(0, 1) for rows in (source, out))
    (heads, rows, inputs), outputs = source.shape, out.shape[2]
    fields: dict[str, Any] = operands.precision(source.dtype) | {"inputs": inputs, "outputs": outputs}
    arguments = strided("out", out, "ht") | {"rows": rows}
    if weight.format is None:
        matrices = weight.codes if transposed else weight.codes.mT
        if not invariant:
            torch.bmm(source, matrices, out=out)
            return
        arguments |= strided("source", source, "htc") | strided("weight", matrices, "hcn")
        depth = min(256 // source.itemsize**2, padded(inputs))
        spec = ProjectHeadsSpec(
            schedule=schedules.PROJECT_HEADS, wide=needs_wide_offsets(arguments), depth=depth, **fields
        )
        launcher.launch(
            spec, (ceil_div(rows, spec.schedule.rows), heads, ceil_div(outputs, spec.schedule.keys)), arguments
        )
        return

    arguments |= strided("source", source if source.stride(2) == 1 else source.contiguous(), "ht")
    arguments |= packed.weight_arguments("weight", weight, "hn")

    def launch(schedule: Schedule) -> None:
        spec = PackedHeadsSpec(
            schedule=schedule,
            wide=needs_wide_offsets(arguments),
            native_fp8=launcher.target.has_fp8,
            depth=min(512 // source.itemsize**2, max(32, padded(inputs))),
            packing=packed.packing_of(weight),
            transposed=transposed,
            **fields,
        )
        launcher.launch(spec, (ceil_div(rows, schedule.rows) * ceil_div(outputs, schedule.keys), heads), arguments)

    schedules.first_that_fits(schedules.for_packed_heads(invariant or rows <= 32, source.itemsize), launch)
