"""Launches the experts' products on sm_90's own schedule, where a batch is large and its tensors allow that."""

from typing import Any

from torch import Tensor

from ..kernels.launchers import Arguments, BuildFailure, Launcher, TooLarge
from ..kernels.product_specs import HopperExpertSpec
from ..kernels.specs import Schedule
from ..kernels.triton_internals import tile_descriptor
from . import hopper

# Four stages and the results on their way out fill shared memory. A multiplying warpgroup has 128 sums a thread.
_SCHEDULES = {
    keys: Schedule(rows=128, keys=keys, stages=4, worker_warps=(4, 4), worker_registers=(208, 88))
    for keys in (128, 256)
}
_WEIGHT_TILE = 128, 64


def launch_experts(launcher: Launcher, fields: dict[str, Any], arguments: Arguments) -> bool:
    """Whether it did. `fields` and `arguments` are those of the portable kernel."""
    kinds = [kind for kind in ("routed", "shared") if fields[kind]]
    tensors: dict[str, Any] = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
    weights = {name: each for name, each in tensors.items() if name.endswith(("_weight", "_up"))}
    weights = {name: each if each.ndim == 3 else each[None] for name, each in weights.items()}
    if (
        hopper.obstacle(launcher.target)
        or any(tensors[kind].itemsize != 2 or not hopper.is_aligned(tensors[kind]) for kind in kinds)
        or any(fields[kind].columns % 128 or fields[kind].inputs % 64 for kind in kinds)
        or not all(hopper.is_aligned(each) and hopper.is_one_matrix(each) for each in weights.values())
    ):
        return False
    own = {name: arguments[name] for name in ("order", "starts", "tokens")}
    for kind in kinds:
        own |= {name: arguments[name] for name in (kind, f"{kind}_stride_r", f"{kind}_out")}
    for name, weight in weights.items():
        (experts, channels, inputs), rows = weight.shape, weight.stride(0) // weight.stride(1)
        shape = (experts - 1) * rows + channels, inputs
        own |= {name: tile_descriptor(weight, shape, weight.stride(1), _WEIGHT_TILE), f"{name}_expert_rows": rows}
    spec = HopperExpertSpec(schedule=_SCHEDULES[128 if fields["activation"] else 256], depth=64, **fields)
    try:
        launcher.launch(spec, (launcher.target.multiprocessors,), own)
    except (TooLarge, BuildFailure):
        return False
    return True
