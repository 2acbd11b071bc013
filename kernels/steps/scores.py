"""What the kernels of an indexer's scores share."""

import triton
import triton.language as tl


@triton.jit
def share_of_tiles(spec: tl.constexpr, low: tl.tensor, high: tl.tensor, splits: tl.tensor) -> tuple:
    """This program's tiles [first, last) of the keys [low, high)."""
    each = tl.cdiv(tl.maximum(tl.cdiv(high, spec.keys) - low // spec.keys, 0), splits)
    first = low // spec.keys + tl.program_id(1) * each
    return first, tl.minimum(first + each, tl.cdiv(high, spec.keys))


@triton.jit
def sum_heads(spec: tl.constexpr, product: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """From `[keys, queries * heads]` to `[keys, queries]`."""
    weighted = tl.maximum(product, 0.0, propagate_nan=tl.PropagateNan.ALL) * weight[None, :]
    return tl.sum(weighted.reshape(spec.keys, weight.shape[0] // spec.padded_heads, spec.padded_heads), 2)
