"""Expands keys and values on sm_90's own schedule, where the cache and the weights allow that."""

import math

from torch import Tensor

from ..ir import formats
from ..ir.attention import Attention
from ..kernels.launchers import BuildFailure, Launcher, TooLarge, needs_wide_offsets, strided
from ..kernels.prefill_specs import HopperExpandSpec
from ..kernels.specs import Schedule
from ..kernels.targets import Target
from ..kernels.triton_internals import tile_descriptor
from . import hopper, operands
from .schedules import ceil_div

# Six chunks and the results on their way out fill shared memory. 64 latents of 512 take 128 registers a thread.
_SCHEDULE = Schedule(rows=128, keys=64, stages=6, worker_warps=(4, 1), worker_registers=(232, 40))
_WIDTH = 128
# The weights of so many heads stay in the L2 cache while the results pass through it.
_CACHED_HEADS = 32
# In units. Each stretch starts with latents, which take as long to copy as one unit's weights.
_SHORTEST_STRETCH = 14


def _strip(op: Attention) -> int:
    return 128 if op.block_table is None else math.gcd(128, op.cache.shape[1])


def suits(target: Target, op: Attention) -> bool:
    weights = [weight for weight in (op.key_weight, op.value_weight) if weight is not None]
    rope = operands.typed_rope(op.rope_cache, op.cache_format)
    caches = [op.cache] if rope is None else [op.cache, rope]
    return (
        not hopper.obstacle(target)
        and (op.cache_format, op.weight_format, op.q.itemsize) == (formats.PLAIN, "", 2)
        and all(tensor.dtype == op.q.dtype for tensor in (*weights, *caches))
        and op.latent_width in (256, 512)
        and op.rope_width in (0, 64)
        and all(each.shape[1] == _WIDTH and hopper.is_aligned(each) and hopper.is_one_matrix(each) for each in weights)
        and all(hopper.is_aligned(cache, known_dim=1) for cache in caches)
        and hopper.is_one_matrix(op.cache)
        and _strip(op) >= 8
    )


def launch_expansion(
    launcher: Launcher,
    op: Attention,
    group: slice,
    live: Tensor,
    keys: Tensor,
    values: Tensor,
    rope_copy: Tensor | None,
) -> bool:
    """Whether it did."""
    if not suits(launcher.target, op):
        return False
    rope = operands.typed_rope(op.rope_cache, op.cache_format)
    heads, sequences, out_rows, _ = keys.shape
    (pages, page_size, latent), row_stride = op.cache.shape, op.cache.stride(1)
    page_rows, strip = op.cache.stride(0) // row_stride, _strip(op)
    units = sequences * out_rows // _SCHEDULE.rows * 2 * heads
    groups = max(1, min(units // (_SHORTEST_STRETCH * launcher.target.multiprocessors), heads // _CACHED_HEADS))
    arguments = {
        **operands.cache_arguments("content", op.cache),
        **operands.cache_arguments("rope", rope),
        **operands.paging_arguments(op),
        **strided("rope_out", rope_copy, "m"),
        "live_keys": live,
        "sequences": sequences,
        "heads": heads,
        "heads_abreast": ceil_div(heads, groups),
        "out_rows": out_rows,
        "content_tiles": tile_descriptor(
            op.cache, ((pages - 1) * page_rows + page_size, latent), row_stride, (strip, 64)
        ),
        "content_page_rows": page_rows,
    }
    for name, weights, out in (("to_keys", op.key_weight, keys), ("to_values", op.value_weight, values)):
        assert weights is not None
        head_rows = weights.stride(0) // weights.stride(1)
        shape = (heads - 1) * head_rows + _WIDTH, op.latent_width
        arguments |= {
            name: tile_descriptor(weights[group], shape, weights.stride(1), (_WIDTH, 128)),
            f"{name}_head_rows": head_rows,
            f"{name}_out": tile_descriptor(out, (heads * sequences * out_rows, _WIDTH), _WIDTH, (64, _WIDTH)),
        }
    spec = HopperExpandSpec(
        schedule=_SCHEDULE,
        wide=needs_wide_offsets(arguments),
        **operands.precision(op.q.dtype),
        content=operands.field_of(op.cache, op.latent_width),
        rope=None if rope is None else operands.field_of(rope, rope.shape[-1]),
        strip=strip,
        paging=operands.paging_of(op, _SCHEDULE.keys),
    )
    try:
        launcher.launch(spec, (min(units, launcher.target.multiprocessors),), arguments)
    except (TooLarge, BuildFailure):
        return False
    return True
