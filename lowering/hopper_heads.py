"""Launches the products of many rows with each head's packed matrix on sm_90's own schedule."""

from torch import Tensor

from ..ir.weights import Weight
from ..kernels.heads_specs import HopperHeadsSpec
from ..kernels.launchers import Arguments, BuildFailure, Launcher, TooLarge, needs_wide_offsets
from ..kernels.specs import Schedule
from . import hopper, operands, packed

# With fewer rows for a multiprocessor, keeping the weights does not repay widening them all before the first product.
_FEWEST_ROWS = 192
# A product is 128 inputs deep, and the weights of four take 128 registers. Eight warps then fill a multiprocessor.
_DEPTH, _KEPT_PRODUCTS, _WARPS_AT_ONCE = 128, 4, 8


def launch_heads(
    launcher: Launcher, source: Tensor, weight: Weight, out: Tensor, transposed: bool, arguments: Arguments
) -> bool:
    """Whether it did. `source` and `out` are `[heads, rows, width]`, and `arguments` those of the portable kernel."""
    (heads, rows, inputs), outputs, packing = source.shape, out.shape[2], packed.packing_of(weight)
    if (
        not out.numel()
        or hopper.obstacle(launcher.target)
        or rows < _FEWEST_ROWS * max(1, launcher.target.multiprocessors // heads)
        or (source.itemsize, packing.code, len(weight.scales)) != (2, "e4m3", 1)
        or any(size % _DEPTH for size in (inputs, outputs, packing.block_rows, packing.group))
        or inputs > _KEPT_PRODUCTS * _DEPTH
        or not all(hopper.is_aligned(arguments[name]) for name in ("source", "weight", "out"))
    ):
        return False
    # Wide rows come in short tiles, so that two programs fit.
    height, warps, stages = (64, 8, 4) if inputs == _DEPTH else (32, 4, 3)
    widths = (16 * warps * count for count in range(1, _KEPT_PRODUCTS * _DEPTH // inputs + 1))
    keys = max(width for width in widths if outputs % width == 0)
    spec = HopperHeadsSpec(
        schedule=Schedule(rows=height, keys=keys, warps=warps, stages=stages),
        wide=needs_wide_offsets(arguments),
        **operands.precision(source.dtype),
        depth=_DEPTH,
        packing=packing,
        inputs=inputs,
        outputs=outputs,
        transposed=transposed,
    )
    programs, room = heads * outputs // keys, launcher.target.multiprocessors * _WARPS_AT_ONCE // warps
    try:
        launcher.launch(spec, (programs, max(1, room // programs)), arguments)
    except (TooLarge, BuildFailure):
        return False
    return True
