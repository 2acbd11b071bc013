"""Lowers `moe`: gate and up, down, and the weighted sum. Only a large batch is sorted by expert first."""

import dataclasses

from torch import Tensor

from ..ir.moe import Moe
from ..kernels.launchers import Arguments, Launcher, RecordingLauncher, needs_wide_offsets, strided
from ..kernels.product_specs import ExpertSpec
from . import hopper_experts, moe_schedules, one_row, operands, packed, packed_moe
from .dispatch import lowers
from .distributed.experts import on_one_rank, run_across_ranks
from .moe_routing import expert_fields, known_ahead, programs_for, route, shared_width_of, sum_experts
from .moe_schedules import Plan, Tiling
from .schedules import ceil_div, first_that_fits

_GATE_BYTES_PER_SCRATCH_BYTE = 2


@lowers(Moe)
def lower_moe(op: Moe, launcher: Launcher) -> Tensor:
    if op.group:
        if isinstance(launcher, RecordingLauncher):
            return lower_moe(on_one_rank(op), launcher)
        return run_across_ranks(op, lambda local: lower_moe(local, launcher))
    op = packed.with_products_chosen(op, launcher.target)
    out, (tokens, top_k) = op.empty_outputs(), op.expert_ids.shape
    _, width, size = op.routed[0].shape
    bytes_per_token = (top_k * (width + size) + shared_width_of(op) + size) * out.element_size()
    # Each piece reads all the experts again, so large ones are worth more scratch.
    # Products in e4m3 take twice the rows to hide that.
    gate_bytes = op.routed[0].codes.nbytes * (2 if op.products == "fp8" else 1)
    budget = max(operands.SCRATCH_BYTES, gate_bytes // _GATE_BYTES_PER_SCRATCH_BYTE)
    pieces = ceil_div(tokens, max(1, budget // bytes_per_token))
    if pieces == 1:
        _run(op, out, launcher)
        return out
    for piece in range(pieces):
        rows = slice(piece * tokens // pieces, (piece + 1) * tokens // pieces)
        part = dataclasses.replace(
            op, hidden=op.hidden[rows], expert_ids=op.expert_ids[rows], expert_weights=op.expert_weights[rows]
        )
        _run(part, out[rows], launcher)
    return out


def _run(op: Moe, out: Tensor, launcher: Launcher) -> None:
    if op.weight_format or (op.shared_format and op.shared):
        packed_moe.run_plan(op, packed_moe.plan_for(op), out, launcher)
    elif one_row.suits_experts(op):
        one_row.run_experts(op, out, launcher)
    else:
        run_plan(op, _plan(op), out, launcher)


def _plan(op: Moe) -> Plan:
    if op.batch_invariant:
        return moe_schedules.SHORT_RUNS
    return moe_schedules.plan_for(op.expert_ids.numel(), op.gate_weight.shape[0])


def run_plan(op: Moe, plan: Plan, out: Tensor, launcher: Launcher) -> None:
    (tokens, top_k), (_, width, size) = op.expert_ids.shape, op.gate_weight.shape
    routing, shared_width = route(op, plan.scanned, launcher), shared_width_of(op)
    # In a small batch every program is running at once, so none should take longer than a routed expert's.
    parts = shared_width // width if plan.scanned and shared_width % width == 0 else min(shared_width, 1)

    activations, results = out.new_empty(tokens * top_k, width), out.new_empty(tokens * top_k, size)
    up = _operands("routed", op.hidden, op.gate_weight, op.up_weight, activations)
    down = _operands("routed", activations, op.down_weight, None, results)
    terms = {"routed": results}
    if op.shared_weights is not None and shared_width:
        gate_weight, up_weight, down_weight = op.shared_weights
        activations, terms["shared"] = out.new_empty(tokens, shared_width), out.new_empty(tokens * parts, size)
        up |= _operands("shared", op.hidden, gate_weight, up_weight, activations)
        down |= _operands("shared", activations, down_weight, None, terms["shared"])
    _project(op, plan, parts, up | routing, launcher)
    _project(op, plan, parts, down | routing, launcher)
    sum_experts(op, terms, parts, out, launcher)


def _operands(kind: str, source: Tensor, weight: Tensor, up: Tensor | None, out: Tensor) -> Arguments:
    axes = "mrc"[-weight.ndim :]
    matrices = strided(f"{kind}_weight", weight, axes) | strided(f"{kind}_up", up, axes)
    return strided(kind, source, "rc") | matrices | {f"{kind}_out": out}


def _project(op: Moe, plan: Plan, parts: int, arguments: Arguments, launcher: Launcher) -> None:
    _, width, size = op.gate_weight.shape
    gated = "routed_up" in arguments
    best, columns, inputs = (plan.up, width, size) if gated else (plan.down, size, width)

    fields = expert_fields(op, gated, plan.scanned, parts) | operands.precision(op.hidden.dtype)
    fields["wide"] = needs_wide_offsets(arguments)
    if plan is moe_schedules.LONG_RUNS and hopper_experts.launch_experts(launcher, fields, arguments):
        return

    def launch(tiling: Tiling) -> None:
        spec = ExpertSpec(schedule=tiling.schedule, depth=tiling.depth, **fields)
        launcher.launch(spec, (programs_for(spec, len(op.hidden)),), arguments, known_ahead(spec, arguments))

    first_that_fits(
        moe_schedules.fitting(best, launcher.target, columns, inputs, 1 + gated, op.hidden.itemsize), launch
    )
