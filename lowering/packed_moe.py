"""Lowers one piece of a `moe` whose routed or shared experts are packed."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..ir.moe import Matrices, Moe
from ..ir.weights import ROW_GROUP, Weight, WeightFormat, scale_values
from ..kernels.launchers import Arguments, Launcher, needs_wide_offsets, strided
from ..kernels.product_specs import ExpertSpec
from ..kernels.specs import WeightLayout
from . import hopper, hopper_experts, moe_schedules, operands, packed, packed_schedules
from .moe_routing import expert_fields, known_ahead, programs_for, route, shared_width_of, sum_experts
from .packed_schedules import Tile
from .schedules import first_that_fits

_FP8_BLOCK = WeightLayout("e4m3", "float32", ROW_GROUP, ROW_GROUP)


class PackedPlan(NamedTuple):
    scanned: int
    up: Tile
    down: Tile


def plan_for(op: Moe) -> PackedPlan:
    pairs, experts = op.expert_ids.numel(), len(op.gate_weight)
    # Routing is uneven, so a tile has room for twice the mean.
    rows = packed_schedules.INVARIANT_ROWS if op.batch_invariant else min(len(op.hidden), 2 * pairs // experts)
    packing = packed.packing_of(op.routed[0])
    tile = packed_schedules.experts_tile_for(rows, packing, op.hidden.itemsize, op.products == "fp8")
    alone = len(op.hidden) == 1 and tile == packed_schedules.FOUR_BIT[8]
    tiles = packed_schedules.FOUR_BIT_ONE_TOKEN if alone else (tile, tile)
    return PackedPlan(0 if op.batch_invariant else moe_schedules.plan_for(pairs, experts).scanned, *tiles)


def run_plan(op: Moe, plan: PackedPlan, out: Tensor, launcher: Launcher) -> None:
    routing = route(op, plan.scanned, launcher)
    hidden = packed.row_arguments(launcher, "", op.hidden, op.products == "fp8")
    results = None if plan.scanned else _run_on_hopper(op, hidden, routing, launcher)
    results = results or _run_portably(op, plan, hidden, routing, launcher)
    sum_experts(op, results, len(results) - 1, out, launcher)


def _kinds_of(op: Moe) -> dict[str, tuple[Matrices, int]]:
    """The routed and any shared experts' weights, and how many rows they take."""
    shared = {"shared": (op.shared, len(op.hidden))} if op.shared and shared_width_of(op) else {}
    return {"routed": (op.routed, op.expert_ids.numel())} | shared


def _run_portably(op: Moe, plan: PackedPlan, hidden: Arguments, routing: Arguments, launcher: Launcher) -> Arguments:
    kinds, up, down, axes = _kinds_of(op), dict(routing), dict(routing), {"routed": "mr", "shared": "r"}
    for kind, ((gate_weight, up_weight, _), count) in kinds.items():
        up |= {kind + name: tensor for name, tensor in hidden.items()}
        up |= packed.weight_arguments(f"{kind}_weight", gate_weight, axes[kind])
        up |= packed.weight_arguments(f"{kind}_up", up_weight, axes[kind])
        up[f"{kind}_out"] = op.hidden.new_empty(count, gate_weight.shape[-2])
    _project(op, plan, up, launcher)
    for kind, ((_, _, down_weight), count) in kinds.items():
        down |= packed.row_arguments(launcher, kind, up[f"{kind}_out"], op.products == "fp8")
        down |= packed.weight_arguments(f"{kind}_weight", down_weight, axes[kind])
        down[f"{kind}_out"] = op.hidden.new_empty(count, op.hidden.shape[1])
    _project(op, plan, down, launcher)
    return {kind: down[f"{kind}_out"] for kind in kinds}


def _run_on_hopper(op: Moe, hidden: Arguments, routing: Arguments, launcher: Launcher) -> Arguments | None:
    """For e4m3 products in whole blocks. The activations pass from one launch to the next as codes."""
    kinds, up, down, dtype = _kinds_of(op), dict(routing), dict(routing), op.hidden.dtype
    if op.products != "fp8" or hopper.obstacle(launcher.target) or not all(map(_is_whole_blocks, op.matrices)):
        return None

    def matrix(name: str, weight: Weight) -> Arguments:
        scales = scale_values(weight.scales[0]).contiguous()
        scales = scales.view(-1, *scales.shape[-2:])
        return {name: weight.codes.view(dtype)} | strided(f"{name}_scales", scales, "mr")

    for kind, ((gate_weight, up_weight, down_weight), count) in kinds.items():
        width = gate_weight.shape[-2]
        codes = op.hidden.new_empty((count, width), dtype=torch.uint8)
        scales = op.hidden.new_empty((count, width // ROW_GROUP), dtype=torch.float32)
        up |= strided(kind, hidden[""].view(dtype), "r") | {f"{kind}_scales": hidden["_scales"]}
        up |= matrix(f"{kind}_weight", gate_weight) | matrix(f"{kind}_up", up_weight)
        up |= {f"{kind}_out": codes, f"{kind}_out_scales": scales}
        down |= strided(kind, codes.view(dtype), "r") | {f"{kind}_scales": scales}
        down |= matrix(f"{kind}_weight", down_weight) | {f"{kind}_out": op.hidden.new_empty(count, op.hidden.shape[1])}
    for arguments in (up, down):
        fields = expert_fields(op, arguments is up, 0, 1) | operands.precision(dtype)
        fields |= {kind: dataclasses.replace(fields[kind], packing=_FP8_BLOCK) for kind in kinds}
        fields["wide"] = needs_wide_offsets({kind: arguments[kind] for kind in kinds})
        if not hopper_experts.launch_experts(launcher, fields, arguments):
            return None
    return {kind: down[f"{kind}_out"] for kind in kinds}


def _is_whole_blocks(weight: Weight) -> bool:
    return (
        weight.format == WeightFormat.parse("fp8_block")
        and len(weight.scales) == 1
        and not any(size % ROW_GROUP for size in weight.shape[-2:])
        and weight.codes.stride(-1) == 1
        and hopper.is_aligned(weight.codes.view(torch.uint8))
    )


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
