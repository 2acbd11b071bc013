"""Lowers one piece of a `moe` whose routed or shared experts are packed."""

import dataclasses
import math
from typing import NamedTuple

from torch import Tensor

from ..ir.moe import Moe
from ..ir.weights import Weight
from ..kernels.launchers import Arguments, Launcher
from ..kernels.product_specs import ExpertSpec
from . import moe_schedules, packed, packed_schedules
from .moe_routing import expert_fields, known_ahead, programs_for, route, shared_width_of, sum_experts
from .packed_schedules import Tile
from .schedules import first_that_fits


class PackedPlan(NamedTuple):
    scanned: int
    up: Tile
    down: Tile


def plan_for(op: Moe) -> PackedPlan:
    pairs, experts = op.expert_ids.numel(), len(op.gate_weight)
    # Routing is uneven, so a tile has room for twice the mean.
    rows = packed_schedules.INVARIANT_ROWS if op.batch_invariant else min(len(op.hidden), 2 * pairs // experts)
    code = packed.packing_of(op.routed[0]).code
    tile = packed_schedules.tile_for(rows, code, op.hidden.itemsize, op.products == "fp8")
    alone = len(op.hidden) == 1 and tile == packed_schedules.FOUR_BIT[8]
    tiles = packed_schedules.FOUR_BIT_ONE_TOKEN if alone else (tile, tile)
    return PackedPlan(0 if op.batch_invariant else moe_schedules.plan_for(pairs, experts).scanned, *tiles)


def run_plan(op: Moe, plan: PackedPlan, out: Tensor, launcher: Launcher) -> None:
    (tokens, top_k), size = op.expert_ids.shape, out.shape[1]
    routing = route(op, plan.scanned, launcher)
    kinds = [("routed", op.routed, tokens * top_k, "mr")]
    kinds += [("shared", op.shared, tokens, "r")] if op.shared and shared_width_of(op) else []

    def rows_as(name: str, rows: Tensor) -> Arguments:
        return packed.row_arguments(launcher, name, rows, op.products == "fp8")

    hidden, up, down = rows_as("", op.hidden), dict(routing), dict(routing)
    for kind, (gate_weight, up_weight, _), count, axes in kinds:
        up |= {kind + name: tensor for name, tensor in hidden.items()}
        up |= packed.weight_arguments(f"{kind}_weight", gate_weight, axes)
        up |= packed.weight_arguments(f"{kind}_up", up_weight, axes)
        up[f"{kind}_out"] = out.new_empty(count, gate_weight.shape[-2])
    _project(op, plan, up, launcher)
    for kind, (_, _, down_weight), count, axes in kinds:
        down |= rows_as(kind, up[f"{kind}_out"])
        down |= packed.weight_arguments(f"{kind}_weight", down_weight, axes)
        down[f"{kind}_out"] = out.new_empty(count, size)
    _project(op, plan, down, launcher)
    sum_experts(op, {kind: down[f"{kind}_out"] for kind, *_ in kinds}, len(kinds) - 1, out, launcher)


def _alignments(gate: Weight, up: Weight) -> tuple[int, ...]:
    def of(tensor: Tensor) -> int:
        steps = (
            step * tensor.itemsize for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1
        )
        return math.gcd(16, tensor.data_ptr(), *steps)

    return tuple(map(min, map(of, packed.stored_tensors(gate)), map(of, packed.stored_tensors(up))))


def _project(op: Moe, plan: PackedPlan, arguments: Arguments, launcher: Launcher) -> None:
    gated = "routed_up" in arguments
    which, fields = 0 if gated else 2, expert_fields(op, gated, plan.scanned, 1)
    for kind, weights in {"routed": op.routed, "shared": op.shared}.items():
        if weights and fields[kind]:
            packing, alignments = packed.packing_of(weights[which]), _alignments(*weights[:2]) if gated else ()
            fields[kind] = dataclasses.replace(fields[kind], packing=packing, alignments=alignments)

    def launch(tile: Tile) -> None:
        product = packed.product_fields(tile, op.hidden.dtype, launcher.target)
        spec = ExpertSpec(schedule=tile.schedule(1 + gated), **fields, **product)
        launcher.launch(spec, (programs_for(spec, len(op.hidden)),), arguments, known_ahead(spec, arguments))

    first_that_fits(packed_schedules.shrinking(plan.up if gated else plan.down, op.routed[which].shape[-1]), launch)
