"""What the decode kernels tell the L2 cache. None of it changes a result, so it may rest on stale values."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..steps.arguments import Bounds, Cache, Teams
from ..steps.queries import quotient
from .common import BY_THREAD, copy_tile

# A program's last tiles are the first to leave the cache again, which keeps what other kernels want. In a longer stream
# that does not last, and lines that wait to be written back then leave more slowly than in their own order.
PASSING_TILES = tl.constexpr(48)
# The encodings of `evict_first` and of the default. An explicit `evict_normal` starves some multiprocessors.
PASSING_POLICY = tl.constexpr(0x12F0 << 48)
DEFAULT_POLICY = tl.constexpr(0x1000 << 48)
PREFETCH_BYTES = tl.constexpr("""{ .reg .pred wanted; setp.gt.s32 wanted, $2, 0;
    @wanted cp.async.bulk.prefetch.L2.global.L2::cache_hint [$1], $2, $3; mov.u32 $0, 0;
}""")


@gluon.jit
def first_passing_tile(plan: Teams, stretch_end: gl.tensor) -> gl.tensor:
    """None is, if so many programs read the same keys that some may come late."""
    return gl.where(plan.team_size <= 2, stretch_end - PASSING_TILES * plan.team_size, 1 << 30)


@gluon.jit
def copy_tile_hinted(
    tiles: gl.tensor, row: gl.tensor, COLUMN: gl.constexpr, full: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor, passing: gl.tensor,
) -> None:  # fmt: skip
    """Gluon's copies take no policy, so `triton_internals` adds it to their assembly."""
    policy = gl.where(passing, PASSING_POLICY, DEFAULT_POLICY)
    gl.inline_asm_elementwise("mov.u32 $0, 0; // policy of bulk copies: $1", "=r,l", [policy], gl.int32, False, 1)
    copy_tile(tiles, [row, COLUMN], full, target)


@gluon.jit
def prefetch_lines(addresses: gl.tensor) -> None:
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses.to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def prefetch_tables(spec: gl.constexpr, cache: Cache, bounds: Bounds) -> None:
    """The bounds, and then the block table, would each be a trip to memory. So every program sends for a few lines."""
    if bounds.key_end.base is not None:
        stride = bounds.key_end.by_batch if bounds.starts.base is None else bounds.key_end.by_token
        prefetch_lines(bounds.key_end.base + gl.minimum(gl.program_id(0), bounds.sequences - 1) * stride)
    if cache.table.base is not None:
        number = gl.program_id(0) + gl.num_programs(0) * gl.arange(0, 8, BY_THREAD)
        line = quotient(number, bounds.sequences)
        column = gl.minimum(32 * line, (bounds.key_limit - 1) // spec.paging.page_size)
        row = (number - line * bounds.sequences).to(spec.index_type)
        prefetch_lines(cache.table.base + row * cache.table.by_row + column * cache.table.by_column)


@gluon.jit
def prefetch_first_tile(spec: gl.constexpr, cache: Cache, bounds: Bounds, plan: Teams) -> None:
    """Keeps the memory busy during the plan, with the tile that the team would start at in an even batch."""
    # It is taken as one run of bytes, most of which must be its own.
    COMPACT: gl.constexpr = spec.bulk_copies and spec.content.row_stride < 2 * spec.content.width
    if COMPACT and spec.balances and bounds.starts.base is None:
        team = quotient(gl.program_id(0), plan.team_size)
        split = quotient(team, bounds.sequences)
        splits = quotient(gl.num_programs(0) - 1, plan.team_size * bounds.sequences) + 1
        sequence = (team - split * bounds.sequences).to(spec.index_type)
        high, first = peek(bounds.key_end.base + sequence * bounds.key_end.by_batch, bounds.key_limit), 0
        if bounds.key_start.base is not None:
            first = peek(bounds.key_start.base + sequence * bounds.key_start.by_batch, high) // 64
        first_key = 64 * (first + split * quotient(gl.cdiv(high, 64) - first + splits - 1, splits))
        if (gl.program_id(0) == team * plan.team_size) & (first_key < high):
            page, offset = sequence, first_key.to(spec.index_type)
            if cache.table.base is not None:
                column, offset = offset // spec.paging.page_size, offset % spec.paging.page_size
                entry = cache.table.base + sequence * cache.table.by_row + column * cache.table.by_column
                page = peek(entry, cache.pages - 1).to(spec.index_type)
            start = cache.content.base + page * cache.content.by_page + offset * spec.content.row_stride
            size = 2 * ((gl.minimum(high - first_key, 64) - 1) * spec.content.row_stride + spec.content.width)
            sizes = gl.where(gl.arange(0, 128, BY_THREAD) == 0, size, 0)
            gl.inline_asm_elementwise(
                PREFETCH_BYTES, "=r,l,r,l", [start.to(gl.int64), sizes, PASSING_POLICY], gl.int32, False, 1
            )


@gluon.jit
def peek(address: gl.tensor, most: gl.tensor) -> gl.tensor:
    """The kernel before may be about to write it, so it must not stay in the L1 cache."""
    return gl.minimum(gl.maximum(gl.load(address, cache_modifier=".cg"), 0), most).to(gl.int32)
