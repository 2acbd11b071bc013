"""What surrounds the experts' products, whether or not their weights are packed: finding rows, and summing results."""

from typing import Any

import torch
from torch import Tensor

from ..ir.moe import Moe
from ..kernels.launchers import Arguments, Launcher, strided
from ..kernels.product_specs import ExpertKind, ExpertSpec, SortPairsSpec, SumExpertsSpec
from . import moe_schedules
from .schedules import ceil_div


def shared_width_of(op: Moe) -> int:
    return 0 if op.shared_gate_weight is None else op.shared_gate_weight.shape[0]


def route(op: Moe, scanned: int, launcher: Launcher) -> Arguments:
    """The arguments by which a kernel finds its expert's rows: the ids if it scans them, or else a sorted list."""
    ids, (tokens, top_k), experts = strided("ids", op.expert_ids, "rc"), op.expert_ids.shape, len(op.gate_weight)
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
    """Those of an `ExpertSpec` that do not depend on the tile or on the weights' format."""
    (experts, width, size), shared_width = op.routed[0].shape, shared_width_of(op)
    shared = None
    if shared_width:
        shared = (
            ExpertKind(shared_width, size) if gated else ExpertKind(size, shared_width // shared_parts, shared_parts)
        )
    return {
        "activation": op.activation if gated else None,
        "top_k": op.expert_ids.shape[1],
        "experts": experts,
        "routed": ExpertKind(width, size, limit=op.limit) if gated else ExpertKind(size, width),
        "shared": shared,
        "scanned": scanned,
    }


def programs_for(spec: ExpertSpec, tokens: int) -> int:
    pairs = tokens * spec.top_k
    # Each expert that gets any rows may leave one block of them partly empty.
    blocks = min(spec.experts, pairs) + (0 if spec.scanned else pairs // spec.rows)
    shared = spec.shared.parts * ceil_div(spec.shared.columns, spec.keys) if spec.shared else 0
    return blocks * ceil_div(spec.routed.columns, spec.keys) + ceil_div(tokens, spec.rows) * shared


def known_ahead(spec: ExpertSpec, arguments: Arguments) -> list[Tensor]:
    """The weights that a small batch reads first, whatever the router chooses."""
    return [arguments["shared_weight"], arguments["shared_up"]] if spec.scanned and "shared_up" in arguments else []


def sum_experts(op: Moe, terms: Arguments, shared_parts: int, out: Tensor, launcher: Launcher) -> None:
    (tokens, top_k), size = op.expert_ids.shape, out.shape[1]
    spec = SumExpertsSpec(
        schedule=moe_schedules.SUM, top_k=top_k, experts=len(op.gate_weight), size=size, shared_parts=shared_parts
    )
    arguments = terms | strided("ids", op.expert_ids, "rc") | strided("weights", op.expert_weights, "rc") | {"out": out}
    launcher.launch(spec, (tokens * ceil_div(size, spec.schedule.keys),), arguments)
