"""What surrounds the experts' products, whether or not their weights are packed: finding rows, and summing results."""

from typing import Any

import torch
from torch import Tensor

from ..ir.moe import Moe
from ..kernels.launchers import Arguments, Launcher, strided
from ..kernels.moe_specs import ExpertSpec, SortPairsSpec, SumExpertsSpec
from . import moe_schedules
from .schedules import ceil_div


def shared_width_of(op: Moe) -> int:
    return 0 if op.shared_gate_weight is None else op.shared_gate_weight.shape[0]


def route(op: Moe, scanned: int, launcher: Launcher) -> Arguments:
    """The arguments by which a kernel finds its expert's rows: the ids if it scans them, or else a sorted list."""
    ids, (tokens, top_k), experts = strided("ids", op.expert_ids, "tk"), op.expert_ids.shape, len(op.gate_weight)
    if scanned:
        return ids | {"tokens": tokens}
    listing = {
        "order": op.expert_ids.new_empty(tokens * top_k, dtype=torch.int32),
        "starts": op.expert_ids.new_empty(experts + 1, dtype=torch.int32),
    }
    spec = SortPairsSpec(schedule=moe_schedules.SORT, top_k=top_k, experts=experts)
    launcher.launch(spec, (experts,), ids | listing | {"pairs": tokens * top_k})
    return listing | {"tokens": tokens}


def expert_fields(op: Moe, gated: bool, scanned: int, shared_parts: int) -> dict[str, Any]:
    """Those of an `ExpertSpec` that do not depend on the tile."""
    experts, width, size = op.routed[0].shape
    return {
        "activation": op.activation if gated else None,
        "limit": op.limit if gated else None,
        "top_k": op.expert_ids.shape[1],
        "experts": experts,
        "size": size,
        "width": width,
        "shared_width": shared_width_of(op),
        "shared_parts": shared_parts,
        "scanned": scanned,
    }


def programs_for(spec: ExpertSpec, tokens: int) -> int:
    rows, tile, pairs = spec.schedule.rows, spec.schedule.keys, tokens * spec.top_k
    # Each expert that gets any rows may leave one block of them partly empty.
    blocks = min(spec.experts, pairs) + (0 if spec.scanned else pairs // rows)
    if spec.activation:
        routed, shared = ceil_div(spec.width, tile), ceil_div(spec.shared_width, tile)
    else:
        routed, shared = ceil_div(spec.size, tile), spec.shared_parts * ceil_div(spec.size, tile)
    return blocks * routed + ceil_div(tokens, rows) * shared


def sum_experts(op: Moe, terms: Arguments, shared_parts: int, out: Tensor, launcher: Launcher) -> None:
    (tokens, top_k), size = op.expert_ids.shape, out.shape[1]
    spec = SumExpertsSpec(
        schedule=moe_schedules.SUM, top_k=top_k, experts=len(op.gate_weight), size=size, shared_parts=shared_parts
    )
    arguments = terms | strided("ids", op.expert_ids, "tk") | strided("weights", op.expert_weights, "tk") | {"out": out}
    launcher.launch(spec, (tokens * ceil_div(size, spec.schedule.keys),), arguments)
