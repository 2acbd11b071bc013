"""Launches the attention kernel and, if the keys were split, the merge."""

import contextlib
import dataclasses
import math

import torch
from torch import Tensor

from ..ir import formats
from ..ir.attention import Attention
from ..kernels.launchers import Arguments, BuildFailure, Launcher, TooLarge, needs_wide_offsets, strided
from ..kernels.specs import (
    AttentionSpec,
    HopperFewRowsSpec,
    HopperLatentSpec,
    HopperMergeSpec,
    MergeSpec,
    Paging,
    Schedule,
    padded,
)
from ..kernels.steps.plan import SHARE_FIELDS
from . import hopper, operands, plans, prefill_schedules, schedules
from .score_changes import score_change

_MERGING_PROGRAMS_PER_MULTIPROCESSOR = 4


def launch_attention(
    launcher: Launcher,
    op: Attention,
    out: Tensor,
    lse: Tensor,
    *,
    value: Tensor | None = None,
    slots: bool = False,
    bits: Tensor | None = None,
    claims: Tensor | None = None,
    follows_projection: bool = False,
) -> None:
    """`op.q` meets the cache's rows as they are; any projection is the caller's.

    With `value`, keys and values are per head. With `slots`, the block table lists one slot a key.
    With `bits`, only keys whose bit is set are visible. `claims`, a counter at 0, says that an expansion wrote
    the cache. An `lse` with a fourth axis also takes the largest score. `follows_projection` says that the launch
    before this one is ours, and writes only the queries.
    """
    lse, maximum = (lse, None) if lse.ndim == 3 else lse.unbind(3)
    _, tokens, heads, width = op.q.shape
    rope = operands.typed_rope(op.rope_cache, op.cache_format)
    rows_per_query = heads if value is None else 1
    key_limit = op.block_table.shape[1] if slots and op.block_table is not None else op.key_limit
    cap, visibility = op.cap, operands.visibility_of(op)
    scale = op.scale * (1.0 if visibility.mask == "additive" else math.log2(math.e))
    late_scale = scale >= torch.finfo(torch.float32).tiny and cap is None and visibility.mask != "additive"
    change = score_change(cap, late_scale, visibility.mask == "additive", op.q.itemsize)
    arguments = {
        **strided("q", op.q, "bthc"),
        **strided("q_rope", None if rope is None else op.q_rope, "bthc"),
        **operands.cache_arguments("content", op.cache),
        **operands.cache_arguments("rope", rope),
        **operands.cache_arguments("value", value),
        **operands.paging_arguments(op),
        **operands.visibility_arguments(op, key_limit),
        **strided("bits", bits, "bt"),
        **({} if cap is None else {"softcap": cap}),
        **strided("maximum", maximum, "bth"),
        "scale": scale,
        "is_early": int(follows_projection),
    }
    results = {**strided("out", out, "bth"), **strided("lse", lse, "bth"), **strided("sinks", op.sinks, "h")}

    def launch(schedule: Schedule, variant: schedules.Variant = schedules.PORTABLE) -> None:
        spec = variant.spec(
            schedule=schedule if maximum is None else dataclasses.replace(schedule, slack=0),
            **operands.precision(op.q.dtype),
            native_fp8=launcher.target.has_fp8,
            heads=rows_per_query,
            content=operands.field_of(op.cache, width, op.cache_format),
            rope=None if rope is None else operands.field_of(rope, rope.shape[-1]),
            value=None if value is None else operands.field_of(value, value.shape[-1]),
            paging=_slot_paging(op, rope, value) if slots else operands.paging_of(op, schedule.keys),
            visibility=visibility,
            late_scale=late_scale,
            hooks=(change,),
            invariant=op.batch_invariant and claims is None,
            warpgroups=launcher.target.arch == 90 and schedule.rows >= 64 and op.q.itemsize == 2,
        )
        plan = plans.plan_for(op, spec, key_limit, launcher.target)
        partials = _partials(spec, plan, out)
        everything = arguments | results | plan._asdict() | partials | variant.arguments
        spec = dataclasses.replace(spec, wide=needs_wide_offsets(everything))
        resident = launcher.target.multiprocessors if "claims" in everything else plan.programs
        launcher.launch(spec, (min(plan.programs, resident),), everything)
        _merge(launcher, spec, plan, results | partials | {"tokens": tokens})

    # The Hopper prefill passes its output through a buffer of the queries' type.
    suits = out.dtype == op.q.dtype or (value is None and out.dtype == torch.float32)
    for special in hopper.choices(launcher.target, op, rope, value, slots, claims) if suits else ():
        with contextlib.suppress(TooLarge, BuildFailure):
            return launch(*special)
    if value is None:
        best = schedules.decode_for(heads if op.batch_invariant else tokens * heads)
        # Any slot of a selection may be padding.
        best = dataclasses.replace(best, interior_loop=False) if slots else best
    else:
        best = schedules.GATHER_PER_HEAD if slots else schedules.PREFILL
        best = prefill_schedules.in_order(best) if op.batch_invariant else best
    key_width = padded(width) + (0 if rope is None else padded(rope.shape[-1]))
    row_width = key_width + (0 if value is None else padded(value.shape[-1]))
    candidates = schedules.for_attention(best, launcher.target, key_width, row_width, out.shape[-1], op.q.itemsize)
    schedules.first_that_fits(candidates, launch)


def _partials(spec: AttentionSpec, plan: plans.SplitPlan, out: Tensor) -> Arguments:
    """Room for the results of split blocks. A balancing program may leave two."""
    _, tokens, heads, width = out.shape
    shares = plan.programs * (2 if plan.teams else plan.grid_splits > 1 or spec.invariant)
    rows = min(spec.schedule.rows, tokens * spec.heads)
    dtype = torch.float32 if spec.dtype == "float32" else torch.float16
    return {
        "partial": out.new_empty((shares * rows, width), dtype=dtype),
        "partial_peaks": out.new_empty((shares * rows, 2), dtype=torch.float32),
        "partial_lse": out.new_empty(shares * rows * (2 if spec.biased else 1), dtype=torch.float32),
        "shares": out.new_empty((shares, SHARE_FIELDS.value), dtype=torch.int32),
        "part_rows": rows,
        "part_stride": plan.teams or plan.grid_splits,
        "heads": heads,
    }


def _merge(launcher: Launcher, attention: AttentionSpec, plan: plans.SplitPlan, arguments: Arguments) -> None:
    if not (shares := len(arguments["shares"])):
        return
    kind: type[MergeSpec]
    grid: tuple[int, ...]
    if isinstance(attention, (HopperLatentSpec, HopperFewRowsSpec)) and not attention.invariant:
        kind, schedule, grid = HopperMergeSpec, hopper.merge_for(attention.rows), (plan.programs,)
    else:
        room = _MERGING_PROGRAMS_PER_MULTIPROCESSOR * launcher.target.multiprocessors // plan.programs
        # A program that finds nothing to do still takes time, so a block of few rows gets few.
        kind, schedule, grid = MergeSpec, schedules.MERGE, (shares, max(1, min(room, attention.schedule.rows // 8)))
    spec = kind(
        schedule=schedule,
        wide=attention.wide,
        width=arguments["out"].shape[-1],
        narrow=attention.dtype != "float32",
        per_head=attention.value is not None,
        invariant=attention.invariant,
        biased=attention.biased,
    )
    offset = plan.programs * arguments["part_rows"] if plan.teams else 0
    launcher.launch(spec, grid, arguments | {"first_split_offset": offset})


def _slot_paging(op: Attention, *others: Tensor | None) -> Paging:
    flat = all(c is None or c.shape[0] == 1 or c.stride(0) == c.shape[1] * c.stride(1) for c in (op.cache, *others))
    return Paging("slots", 1, flat and not formats.FORMATS[op.cache_format].scales_after_page)
