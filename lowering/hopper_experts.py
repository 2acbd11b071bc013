"""Launches the experts' products on sm_90's own schedule, where a batch is large and its tensors allow that."""

from typing import Any

from torch import Tensor

from ..kernels.launchers import Arguments, BuildFailure, Launcher, TooLarge
from ..kernels.product_specs import HopperExpertSpec
from ..kernels.specs import Schedule
from ..kernels.triton_internals import tile_descriptor
from . import hopper

# By whether the weights are codes, a step's inputs and the workers' registers. A multiplying warpgroup has 128 sums a
# thread. With codes it also holds a product of 64, and its rows in 16.
_VARIANTS = {False: (64, (208, 88)), True: (128, (232, 40))}
_WEIGHT_TILE = 128, 64


def launch_experts(launcher: Launcher, fields: dict[str, Any], arguments: Arguments) -> bool:
    """Whether it did. `fields` and `arguments` are those of the portable kernel, but two codes pass for one value."""
    kinds = [kind for kind in ("routed", "shared") if fields[kind]]
    depth, registers = _VARIANTS[fields["routed"].is_packed]
    tensors: dict[str, Any] = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
    weights = {name: each for name, each in tensors.items() if name.endswith(("_weight", "_up"))}
    weights = {name: each if each.ndim == 3 else each[None] for name, each in weights.items()}
    if (
        hopper.obstacle(launcher.target)
        or any(tensors[kind].itemsize != 2 or not hopper.is_aligned(tensors[kind]) for kind in kinds)
        or any(fields[kind].columns % 128 or fields[kind].inputs % depth for kind in kinds)
        or not all(hopper.is_aligned(each) and hopper.is_one_matrix(each) for each in weights.values())
    ):
        return False
    own = {name: each for name, each in arguments.items() if name in ("order", "starts", "tokens") or "_scales" in name}
    for kind in kinds:
        own |= {name: arguments[name] for name in (kind, f"{kind}_stride_r", f"{kind}_out")}
    for name, weight in weights.items():
        (experts, channels, inputs), rows = weight.shape, weight.stride(0) // weight.stride(1)
        shape = (experts - 1) * rows + channels, inputs
        own |= {name: tile_descriptor(weight, shape, weight.stride(1), _WEIGHT_TILE), f"{name}_expert_rows": rows}
    own["claims"] = tensors["starts"].new_zeros(1)
    # Four stages and the results on their way out fill shared memory.
    keys = 128 if fields["activation"] else 256
    schedule = Schedule(rows=128, keys=keys, stages=4, worker_warps=(4, 4), worker_registers=registers)
    spec = HopperExpertSpec(schedule=schedule, depth=depth, **fields)
    try:
        launcher.launch(spec, (launcher.target.multiprocessors,), own)
    except (TooLarge, BuildFailure):
        return False
    return True
