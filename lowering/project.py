"""Lowers `project`."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ir.project import FEW_ROWS, Project
from ..kernels.launchers import Launcher
from ..kernels.product_specs import ProjectSpec
from ..kernels.specs import Schedule
from . import one_row
from .dispatch import lowers
from .packed_project import lower_packed_project
from .projection_arguments import projection_arguments
from .schedules import ceil_div, first_that_fits


class ProjectTile(NamedTuple):
    columns: int
    parts: int
    depth: int
    warps: int
    stages: int


# For Hopper. `benchmarks/projections.py` times the alternatives.
NARROW = ProjectTile(16, 4, 64, 4, 6)
WIDE = ProjectTile(64, 1, 128, 4, 5)
DEEP = ProjectTile(64, 1, 256, 4, 4)
SMALLEST = ProjectTile(32, 1, 64, 2, 3)


@lowers(Project)
def lower_project(op: Project, launcher: Launcher) -> list[Tensor]:
    if op.weight_format:
        return lower_packed_project(op, launcher)
    outs = op.empty_outputs()
    if len(op.rows) > FEW_ROWS and not (op.batch_invariant or op.rows_formula):
        return [torch.mm(op.rows, weight.T, out=out) for weight, out in zip(op.weights, outs, strict=True)]
    if one_row.suits_projection(op):
        one_row.project_row(op, outs, launcher)
        return outs
    # A card reads at its full rate once about 6 in 10 multiprocessors have a tile. Narrow tiles reread the rows.
    wide_tiles = sum(len(weight) for weight in op.weights) / WIDE.columns
    few = wide_tiles < 0.6 * launcher.target.multiprocessors and len(op.rows) <= 16 and not op.batch_invariant
    # Longer runs of a row read a little faster, once there are too many tiles for the last wave to matter.
    many = wide_tiles > 8 * launcher.target.multiprocessors and op.rows.shape[1] >= 4096
    tiles = [NARROW] if few else [DEEP, WIDE] if many else [WIDE]
    first_that_fits([*tiles, SMALLEST], lambda tile: run_tiles(op, tile, outs, launcher))
    return outs


def run_tiles(op: Project, tile: ProjectTile, outs: list[Tensor], launcher: Launcher) -> None:
    tokens, width = op.rows.shape
    weights, hooks, arguments = projection_arguments(op, outs)
    arguments |= {"tokens": tokens, "width": width}
    spec = ProjectSpec(
        schedule=Schedule(
            rows=16 if tokens <= 16 and not op.batch_invariant else 32,
            keys=tile.columns,
            warps=tile.warps,
            stages=tile.stages,
        ),
        hooks=hooks,
        weights=len(weights),
        parts=tile.parts,
        depth=tile.depth,
        whole_steps=width % (tile.parts * tile.depth) == 0,
    )
    blocks = sum(ceil_div(len(weight), tile.columns) for weight in weights)
    launcher.launch(spec, (blocks, ceil_div(tokens, spec.schedule.rows)), arguments, weights)
