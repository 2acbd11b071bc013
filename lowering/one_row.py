"""Launches the projections and the experts of a single token, whose 16-bit weights have aligned rows."""

from torch import Tensor

from ..ir.moe import Moe
from ..ir.project import Project
from ..kernels.launchers import PREFETCHED_BYTES, Launcher, strided
from ..kernels.row_specs import ProjectRowSpec, RowDownSpec, RowUpSpec
from ..kernels.specs import Schedule, padded
from . import operands
from .hopper import is_aligned
from .moe_routing import expert_fields, shared_width_of
from .projection_arguments import projection_arguments
from .schedules import ceil_div

# A thread takes 16 bytes of each of eight channels at a time. With fewer or more channels, a step is slower.
_CHANNELS, _THREAD_VALUES, _MOST_DEPTH = 8, 8, 2048
# A program of the down projection holds one channel of all its experts in registers.
_DOWN_WARPS, _MOST_DOWN_VALUES = 4, 24576


def _tiling(width: int, columns: int) -> tuple[Schedule, int]:
    depth = min(_MOST_DEPTH, padded(width))
    return Schedule(rows=1, keys=columns, warps=max(1, depth // (32 * _THREAD_VALUES))), depth


def suits_projection(op: Project) -> bool:
    return len(op.rows) == 1 and op.rows.shape[1] > 0 and not (op.batch_invariant or op.weight_format)


def project_row(op: Project, outs: list[Tensor], launcher: Launcher) -> None:
    weights, hooks, arguments = projection_arguments(op, outs)
    schedule, depth = _tiling(op.rows.shape[1], _CHANNELS)
    spec = ProjectRowSpec(schedule=schedule, hooks=hooks, weights=len(weights), width=op.rows.shape[1], depth=depth)
    launcher.launch(spec, (sum(ceil_div(len(weight), _CHANNELS) for weight in weights),), arguments, weights)


def suits_experts(op: Moe) -> bool:
    (tokens, top_k), width = op.expert_ids.shape, op.gate_weight.shape[1]
    return (
        tokens == 1
        and op.hidden.itemsize == 2
        and not (op.batch_invariant or op.weight_format or op.shared_format)
        and all(map(is_aligned, (op.hidden, *(weight.codes for weight in op.matrices))))
        and _slots(top_k) * width + shared_width_of(op) <= _MOST_DOWN_VALUES
    )


def _slots(top_k: int) -> int:
    return 1 << (top_k - 1).bit_length()


def run_experts(op: Moe, out: Tensor, launcher: Launcher) -> None:
    top_k, (_, width, size) = op.expert_ids.shape[1], op.gate_weight.shape
    kinds = [("routed", top_k, (op.gate_weight, op.up_weight, op.down_weight))]
    kinds += [("shared", 1, op.shared_weights)] if op.shared_weights and shared_width_of(op) else []
    up = strided("ids", op.expert_ids, "rc")
    down = up | strided("weights", op.expert_weights, "rc") | {"routed_out": out}
    for kind, count, (gate_weight, up_weight, down_weight) in kinds:
        activations, axes = out.new_empty(count, gate_weight.shape[-2]), "mr"[3 - gate_weight.ndim :]
        up |= {kind: op.hidden, f"{kind}_out": activations}
        up |= strided(f"{kind}_weight", gate_weight, axes) | strided(f"{kind}_up", up_weight, axes)
        down |= {kind: activations} | strided(f"{kind}_weight", down_weight, axes)

    dtype, (schedule, depth) = operands.precision(out.dtype), _tiling(size, _CHANNELS // 2)
    shared_programs = ceil_div(shared_width_of(op), schedule.keys)
    programs = top_k * ceil_div(width, schedule.keys) + shared_programs
    spread = programs // shared_programs if shared_programs else 1
    spec = RowUpSpec(schedule=schedule, depth=depth, spread=spread, **expert_fields(op, True, 0, 1), **dtype)
    # The first of the shared experts' channels can be on their way while the router runs.
    channels = PREFETCHED_BYTES // (2 * size * out.itemsize)
    launcher.launch(
        spec, (programs,), up, [up[name][:channels] for name in ("shared_weight", "shared_up") if name in up]
    )

    schedule = Schedule(rows=_slots(top_k), keys=1, warps=_DOWN_WARPS)
    depth = max(_THREAD_VALUES, 32 * _DOWN_WARPS * _THREAD_VALUES // schedule.rows)
    launcher.launch(
        RowDownSpec(schedule=schedule, depth=depth, **expert_fields(op, False, 0, 1), **dtype), (size,), down
    )
