"""Lowers `moe`: gate and up, down, and the weighted sum. Only a large batch is sorted by expert first."""

import dataclasses

import torch
from torch import Tensor

from ..ir.moe import Moe
from ..ir.moe_exchange import on_one_rank, run_across_ranks
from ..kernels.launchers import Arguments, Launcher, RecordingLauncher, TooLarge, needs_wide_offsets, strided
from ..kernels.moe_specs import ExpertSpec, SortPairsSpec, SumExpertsSpec
from . import moe_schedules, operands
from .moe_schedules import Plan
from .schedules import ceil_div


def lower_moe(op: Moe, launcher: Launcher) -> Tensor:
    if op.group:
        if isinstance(launcher, RecordingLauncher):
            return lower_moe(on_one_rank(op), launcher)
        return run_across_ranks(op, lambda local: lower_moe(local, launcher))
    out, (tokens, top_k) = op.empty_outputs(), op.expert_ids.shape
    _, width, size = op.gate_weight.shape
    bytes_per_token = (top_k * (width + size) + _shared_width(op) + size) * out.element_size()
    pieces = ceil_div(tokens, max(1, operands.SCRATCH_BYTES // bytes_per_token))
    if pieces == 1:
        run_plan(op, _plan(op), out, launcher)
        return out
    for piece in range(pieces):
        rows = slice(piece * tokens // pieces, (piece + 1) * tokens // pieces)
        part = dataclasses.replace(
            op, hidden=op.hidden[rows], expert_ids=op.expert_ids[rows], expert_weights=op.expert_weights[rows]
        )
        run_plan(part, _plan(part), out[rows], launcher)
    return out


def _plan(op: Moe) -> Plan:
    if op.batch_invariant:
        return moe_schedules.SHORT_RUNS
    return moe_schedules.plan_for(op.expert_ids.numel(), op.gate_weight.shape[0])


def run_plan(op: Moe, plan: Plan, out: Tensor, launcher: Launcher) -> None:
    (tokens, top_k), (experts, width, size) = op.expert_ids.shape, op.gate_weight.shape
    ids, shared_width = strided("ids", op.expert_ids, "tk"), _shared_width(op)
    routing = (ids if plan.scanned else _sort(op, ids, launcher)) | {"tokens": tokens}
    # In a small batch every program is running at once, so none should take longer than a routed expert's.
    parts = shared_width // width if plan.scanned and shared_width % width == 0 else min(shared_width, 1)

    activations, results = out.new_empty(tokens * top_k, width), out.new_empty(tokens * top_k, size)
    up = _operands("", op.hidden, op.gate_weight, op.up_weight, activations)
    down = _operands("", activations, op.down_weight, None, results)
    terms = {"routed": results}
    if op.shared_weights is not None and shared_width:
        gate_weight, up_weight, down_weight = op.shared_weights
        activations, terms["shared"] = out.new_empty(tokens, shared_width), out.new_empty(tokens * parts, size)
        up |= _operands("shared_", op.hidden, gate_weight, up_weight, activations)
        down |= _operands("shared_", activations, down_weight, None, terms["shared"])
    _project(op, plan, parts, up | routing, launcher)
    _project(op, plan, parts, down | routing, launcher)

    spec = SumExpertsSpec(schedule=moe_schedules.SUM, top_k=top_k, experts=experts, size=size, shared_parts=parts)
    arguments = terms | ids | strided("weights", op.expert_weights, "tk") | {"out": out}
    launcher.launch(spec, (tokens * ceil_div(size, spec.schedule.keys),), arguments)


def _shared_width(op: Moe) -> int:
    return 0 if op.shared_gate_weight is None else op.shared_gate_weight.shape[0]


def _operands(prefix: str, source: Tensor, weight: Tensor, up: Tensor | None, out: Tensor) -> Arguments:
    axes = "enc"[-weight.ndim :]
    matrices = strided(f"{prefix}weight", weight, axes) | strided(f"{prefix}up", up, axes)
    return strided(f"{prefix}source", source, "tc") | matrices | {f"{prefix}out": out}


def _sort(op: Moe, ids: Arguments, launcher: Launcher) -> Arguments:
    pairs, experts = op.expert_ids.numel(), op.gate_weight.shape[0]
    listing = {
        "order": op.expert_ids.new_empty(pairs, dtype=torch.int32),
        "starts": op.expert_ids.new_empty(experts + 1, dtype=torch.int32),
    }
    spec = SortPairsSpec(schedule=moe_schedules.SORT, top_k=op.expert_ids.shape[1], experts=experts)
    launcher.launch(spec, (experts,), ids | listing | {"pairs": pairs})
    return listing


def _project(op: Moe, plan: Plan, parts: int, arguments: Arguments, launcher: Launcher) -> None:
    (tokens, top_k), (experts, width, size) = op.expert_ids.shape, op.gate_weight.shape
    gated = "up" in arguments
    best, columns, inputs = (plan.up, width, size) if gated else (plan.down, size, width)
    itemsize = op.hidden.element_size()
    for schedule, depth in moe_schedules.fitting(best, launcher.target, columns, inputs, 1 + gated, itemsize):
        spec = ExpertSpec(
            schedule=schedule,
            wide=needs_wide_offsets(arguments),
            activation=op.activation if gated else None,
            limit=op.limit if gated else None,
            top_k=top_k,
            experts=experts,
            size=size,
            width=width,
            shared_width=_shared_width(op),
            shared_parts=parts,
            depth=depth,
            scanned=plan.scanned,
            **operands.precision(op.hidden.dtype),
        )
        # Each expert that gets any rows may leave one block of them partly empty.
        blocks = min(experts, tokens * top_k) + (0 if plan.scanned else tokens * top_k // schedule.rows)
        shared = ceil_div(spec.shared_width, schedule.keys) if gated else parts * ceil_div(size, schedule.keys)
        programs = blocks * ceil_div(columns, schedule.keys) + ceil_div(tokens, schedule.rows) * shared
        try:
            return launcher.launch(spec, (programs,), arguments)
        except TooLarge:
            continue
    raise TooLarge('even the smallest expert tiles exceed this card\'s shared memory; use kernels="reference"')
