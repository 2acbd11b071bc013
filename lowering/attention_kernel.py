"""Launches the attention skeleton and, if the keys were split, the merge."""

import contextlib
import dataclasses
import math

import torch
from torch import Tensor

from ..ir.attention import Attention
from ..kernels.launchers import Launcher, TooLarge, needs_wide_offsets, strided
from ..kernels.source import SPLIT_TILES, padded
from ..kernels.specs import MergeSpec, Paging, Schedule
from . import hopper, operands, schedules
from .schedules import ceil_div


def launch_attention(
    launcher: Launcher,
    op: Attention,
    out: Tensor,
    lse: Tensor,
    *,
    value: Tensor | None = None,
    slots: bool = False,
    bits: Tensor | None = None,
    whole_tiles: bool = False,
) -> None:
    """`op.q` meets the cache's rows as they are; any projection is the caller's.

    With `value`, keys and values are per head. With `slots`, the block table lists one slot a key.
    With `bits`, only keys whose bit is set are visible. `whole_tiles` says that `expand_latent` wrote the cache.
    """
    batch, tokens, heads, width = op.q.shape
    rope = operands.typed_rope(op.rope_cache, op.cache_format)
    rows_per_query = heads if value is None else 1
    key_limit = op.block_table.shape[1] if slots and op.block_table is not None else op.key_limit
    arguments = {
        **strided("q", op.q, "bthc"),
        **strided("q_rope", None if rope is None else op.q_rope, "bthc"),
        **operands.cache_arguments("content", op.cache),
        **operands.cache_arguments("rope", rope),
        **operands.cache_arguments("value", value),
        **operands.paging_arguments(op),
        **operands.visibility_arguments(op, key_limit),
        **strided("bits", bits, "bt"),
        **({} if op.softcap is None else {"softcap": op.softcap}),
        "scale": op.scale * math.log2(math.e),
    }
    results = {**strided("out", out, "bth"), **strided("lse", lse, "bth"), **strided("sinks", op.sinks, "h")}

    def launch(schedule: Schedule, variant: hopper.Variant = hopper.PORTABLE) -> None:
        blocks = operands.block_count(op, rows_per_query, schedule.rows)
        programs = blocks * heads // rows_per_query
        splits = schedules.split_count(programs, ceil_div(key_limit, schedule.keys), launcher.target.multiprocessors)
        parts = batch * tokens * heads * splits if splits > 1 else 0
        partials = {
            "partial": out.new_empty((parts, out.shape[-1]), dtype=torch.float32),
            "partial_lse": out.new_empty(parts, dtype=torch.float32),
            "heads": heads,
            "splits": splits,
        }
        everything = arguments | results | partials | {"blocks": blocks} | variant.arguments
        wide = needs_wide_offsets(everything)
        spec = variant.spec(
            schedule=schedule,
            wide=wide,
            **operands.precision(op.q.dtype),
            native_fp8=launcher.target.has_fp8,
            heads=rows_per_query,
            content=operands.field_of(op.cache, width, op.cache_format),
            rope=None if rope is None else operands.field_of(rope, rope.shape[-1]),
            value=None if value is None else operands.field_of(value, value.shape[-1]),
            paging=_slot_paging(op.cache, rope, value) if slots else operands.paging_of(op, schedule.keys),
            visibility=operands.visibility_of(op),
            selection_bits=bits is not None,
            positive_scale=op.scale > 0,
            softcap=op.softcap is not None,
            sinks=op.sinks is not None,
        )
        launcher.launch(spec, (programs, splits), everything)
        if splits > 1:
            merge = MergeSpec(schedule=schedules.MERGE, wide=wide, width=out.shape[-1], sinks=op.sinks is not None)
            columns = merge.schedule.keys // next(tile for tile in SPLIT_TILES if splits <= tile)
            grid = batch * tokens * heads, ceil_div(out.shape[-1], columns)
            launcher.launch(merge, grid, results | partials | {"tokens": tokens})

    if (special := hopper.choose(launcher.target, op, rope, value, slots, whole_tiles)) is not None:
        with contextlib.suppress(TooLarge):
            return launch(*special)
    if value is None:
        best = schedules.decode_for(tokens * heads)
        # Any slot of a selection may be padding.
        best = dataclasses.replace(best, interior_loop=False) if slots else best
    else:
        best = schedules.GATHER_PER_HEAD if slots else schedules.PREFILL
    key_width = padded(width) + (0 if rope is None else padded(rope.shape[-1]))
    row_width = key_width + (0 if value is None else padded(value.shape[-1]))
    candidates = schedules.for_attention(best, launcher.target, key_width, row_width, out.shape[-1], op.q.itemsize)
    schedules.first_that_fits(candidates, launch)


def _slot_paging(*caches: Tensor | None) -> Paging:
    flat = all(c is None or c.shape[0] == 1 or c.stride(0) == c.shape[1] * c.stride(1) for c in caches)
    return Paging("slots", 1, flat)
