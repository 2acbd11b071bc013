"""The merge after a decode on sm_90. Its time is latency, so a thread has all its loads under way at once.

A thread takes up to eight splits of a few columns of one row. Beyond eight, several lanes of a warp share the columns.
The attention releases this kernel only once it has left its shares, so these are read before the wait.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..portable.merge import Share, find_merged_rows, load_fields, load_split, share_of, store_merged
from ..steps.arguments import Results
from ..steps.plan import MOST_SPLITS
from ..steps.softmax import exp_of
from .common import across, down


@gluon.jit
def merge_in_lanes(spec: gl.constexpr, results: Results, tokens: gl.tensor, first_split_offset: gl.tensor) -> None:
    """A program follows one of the attention's, which left two shares if it balanced."""
    count = 1 + (first_split_offset > 0).to(gl.int32)
    first = load_fields(spec, results, count * gl.program_id(0))
    last = load_fields(spec, results, count * gl.program_id(0) + count - 1)
    for number in range((first[0] <= 0).to(gl.int32), count - (last[0] <= 0).to(gl.int32)):
        fields = ()
        for place in gl.static_range(len(first)):
            fields += (gl.where(number == 0, first[place], last[place]),)
        merge_up_to(spec, results, share_of(spec, fields, tokens, first_split_offset), 2)
    await_partials()


@gluon.jit
def await_partials() -> None:
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()


@gluon.jit
def merge_up_to(spec: gl.constexpr, results: Results, share: Share, MOST: gl.constexpr) -> None:
    if MOST == MOST_SPLITS:
        merge_columns(spec, results, share, 8, MOST // 8)
    elif share.splits <= MOST:
        merge_columns(spec, results, share, min(MOST, 8), max(MOST // 8, 1))
    else:
        merge_up_to(spec, results, share, 2 * MOST)


@gluon.jit
def merge_columns(spec: gl.constexpr, results: Results, share: Share, EACH: gl.constexpr, LANES: gl.constexpr) -> None:
    """`LANES` threads take `EACH` splits of the same columns. Every warp works alone, on items of its own."""
    COLUMNS: gl.constexpr = 64 // EACH
    APART: gl.constexpr = 32 // LANES
    # A thread's columns lie in one half of the row, which has one peak. Each eight lie beside its neighbour's.
    ABREAST: gl.constexpr = spec.half // COLUMNS
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [spec.schedule.warps, 1], [1, 0])
    lane, own = down(spec.threads, LAYOUT) % 32, across(COLUMNS, LAYOUT)
    warp = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, True, 1) >> 5
    first_split, items = lane // APART, gl.cdiv(share.row_count * 2 * ABREAST, APART)
    for item in range(share.first_item + warp * share.sharers, items, spec.schedule.warps * share.sharers):
        place = item * APART + lane % APART
        row, first_column = place // (2 * ABREAST), place // ABREAST % 2 * spec.half + place % ABREAST * 8
        column = first_column[:, None] + (own // 8 * (8 * ABREAST) + own % 8)[None, :]
        column = gl.max_contiguous(gl.multiple_of(column, [1, 8]), [1, 8])
        part, loaded = share.first_part + row * results.part_stride + first_split, ()
        await_partials()
        for ahead in gl.static_range(0, EACH * LANES, LANES):
            is_part = (row < share.row_count) & (first_split + ahead < share.splits)
            own_part = part + gl.where(first_split == 0, share.first_split_offset, 0) if ahead == 0 else part
            loaded += (load_split(spec, results, own_part, is_part, first_column, column, ahead),)
        rows = find_merged_rows(spec, results, share, row, (row < share.row_count) & (first_split == 0))

        row_max = loaded[0][0]
        for ahead in gl.static_range(1, EACH):
            row_max = gl.maximum(row_max, loaded[ahead][0])
        row_max = across_lanes(row_max, APART, "max")
        pivot = gl.where(row_max == -float("inf"), 0.0, row_max)
        row_sum, merged = gl.zeros_like(row_max), gl.zeros([spec.threads, COLUMNS], gl.float32, LAYOUT)
        for ahead in gl.static_range(EACH):
            lse, own_sum, peak, values = loaded[ahead]
            weight = exp_of(spec, lse - pivot) * own_sum
            row_sum += weight
            merged += values.to(gl.float32) * (weight * peak)[:, None]
        merged, row_sum = across_lanes(merged, APART, "add"), across_lanes(row_sum, APART, "add")
        store_merged(spec, results, rows, first_column, column, merged, row_max, row_sum)


@gluon.jit
def across_lanes(value: gl.tensor, APART: gl.constexpr, HOW: gl.constexpr) -> gl.tensor:
    """Combines the values of the lanes that are a multiple of `APART` apart."""
    if APART < 32:
        SHUFFLE: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
        other = gl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [value, APART], gl.float32, False, 1)
        value = across_lanes(gl.maximum(value, other) if HOW == "max" else value + other, 2 * APART, HOW)
    return value
