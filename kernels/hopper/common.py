"""What the warp-specialised kernels share. In Gluon every tensor names its layout."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ..steps.arguments import Bounds, Cache, Computed, Pages, Results, Teams
from ..steps.paging import Keys, Places, locate
from ..steps.plan import MOST_BALANCED, Member, Tiles, take_block, take_tiles
from ..steps.queries import Block, QueryRows, address_of, find_rows, load_visible
from ..steps.softmax import parts_of
from ..triton_internals import gluon_part

copy_rows = gluon_part("copy_rows")
copy_tile = gluon_part("copy_tile")
reinterpret = gluon_part("reinterpret")
sync_warps = gluon_part("sync_warps")

# Every warp holds all rows, so a reduction over them needs no barrier.
ROWS_IN_EVERY_WARP = gl.constexpr(gl.BlockedLayout([1, 1], [32, 1], [1, 4], [0, 1]))
# Of up to 128, every warp holds all.
SEQUENCES = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
# Eight threads take 16 bytes each from a row of 16-bit values, as 32-bit words, which Triton would otherwise unpack.
LINES = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def copy_layout(width: int, per_thread: int = 8) -> gl.BlockedLayout:
    """Up to eight threads take 16 bytes each from a row."""
    across = min(8, width // per_thread)
    return gl.BlockedLayout([1, per_thread], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def down(COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Numbers the rows of a tile."""
    return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def across(COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Numbers the columns of a tile."""
    return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def allocate_tiles(spec: gl.constexpr, SHAPE: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(spec.element, SHAPE, gl.NVMMASharedLayout(min(128, 2 * SHAPE[-1]), 16, rank=2))


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for number in gl.static_range(COUNT):
        mbarrier.init(made.index(number), count=ARRIVALS)
    return made


@gluon.jit
def await_turn(barriers: gl.shared_memory_descriptor, step: gl.tensor, FLIP: gl.constexpr = 0) -> None:
    """The barriers take the steps in turn. With `FLIP`, each one's first passes at once."""
    mbarrier.wait(barriers.index(step % barriers.shape[0]), (step // barriers.shape[0] & 1) ^ FLIP)


@gluon.jit
def arrive_together(barrier: gl.shared_memory_descriptor, wanted: gl.tensor = True) -> None:
    """One thread arrives, once all of its warpgroup have come this far."""
    sync_warps()
    mbarrier.arrive(barrier, pred=wanted)


@gluon.jit
def release_merge() -> None:
    """Once the program has left its last share. The merge reads those while it waits for the results."""
    gl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], gl.int32, False, 1)
    sync_warps()
    tl.extra.cuda.gdc_launch_dependents()


@gluon.jit
def take_work(
    spec: gl.constexpr, plan: Teams, bounds: Bounds, results: Results, member: Member, position: gl.tensor
) -> tuple:
    """A decode's next block and its tiles, the next position, and whether there is more.

    Last comes the tile at which the program would stop if all its work were in this block.
    """
    # A ragged batch's padding is one more sequence.
    if spec.balances and bounds.sequences + (bounds.starts.base is not None) <= 128:
        block, split, position, more = take_block(spec, plan, bounds, member, position, gl.arange(0, 128, SEQUENCES))
    else:
        every = gl.arange(0, MOST_BALANCED, SEQUENCES)
        block, split, position, more = take_block(spec, plan, bounds, member, position, every)
    visible = load_visible(bounds, block, find_rows(spec, block, down(spec.rows, ROWS_IN_EVERY_WARP)))
    tiles = take_tiles(spec, plan, bounds, results, member, block, split, visible)
    if not spec.invariant:
        # The merge will not read a split that lies beyond the live keys, so that one takes no queries.
        idle = (plan.teams == 0) & (split.number > 0) & (tiles.first >= tiles.last)
        count = gl.where(idle, 0, block.query_count)
        block = Block(block.sequence, block.number, block.batch, block.first_token, count, block.head)
    return block, tiles, position, more, gl.maximum(tiles.first + split.taken, tiles.last)


@gluon.jit
def copy_queries(
    spec: gl.constexpr, block: Block, source: Computed, target: gl.shared_memory_descriptor,
    first_row: gl.tensor = 0, FIRST_COLUMN: gl.constexpr = 0,
) -> None:  # fmt: skip
    LAYOUT: gl.constexpr = copy_layout(target.shape[1])
    rows = find_rows(spec, block, first_row + down(target.shape[0], LAYOUT))
    column = FIRST_COLUMN + across(target.shape[1], LAYOUT)
    if source.formula is None:
        copy_rows(target, address_of(source, rows)[:, None] + column[None, :], mask=rows.is_query[:, None])
    else:
        target.store(source.formula(source, rows, column).to(spec.element))
        fence_async_shared()


@gluon.jit
def await_queries() -> None:
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()


@gluon.jit
def first_row_of(spec: gl.constexpr, cache: Cache, pages: Pages, entry: gl.tensor, first_key: gl.tensor) -> gl.tensor:
    """Where a tile starts, for a bulk copy. That fills a tile with zeros if its page does not exist."""
    if cache.table.base is not None:
        entry, first_key = tl.minimum(tl.maximum(entry, -1), cache.pages), first_key % spec.paging.page_size
    return (entry * pages.page_rows + first_key).to(gl.int32)


@gluon.jit
def locate_rows(spec: gl.constexpr, cache: Cache, keys: Keys, entry: gl.tensor, first_key: gl.tensor) -> Places:
    key = first_key + keys.lane
    stored = keys.lane >= 0 if spec.paging.addressing == "slots" else (key >= keys.low) & (key < keys.high)
    return locate(spec, cache, entry, first_key, keys.lane, stored)


@gluon.jit
def stage_result(
    spec: gl.constexpr, results: Results, rows: QueryRows, tiles: Tiles, result: gl.tensor,
    staging: gl.shared_memory_descriptor,
) -> gl.tensor:  # fmt: skip
    """A result leaves by way of shared memory, in whole lines. Returns its rows' addresses, as output or as a part."""
    if tiles.whole:
        staging.store(result.to(spec.element))
        targets = address_of(results.out, rows).to(gl.pointer_type(gl.int32))
    else:
        reinterpret(staging, gl.float16, staging.shape, staging.layout).store(result.to(gl.float16))
        parts = parts_of(spec, results, rows, tiles)
        targets = (results.partial + parts * spec.output.width).to(gl.pointer_type(gl.int32))
    sync_warps()
    return targets


@gluon.jit
def store_staged(
    staging: gl.shared_memory_descriptor, rows: QueryRows, targets: gl.tensor, unseen: gl.tensor,
    FIRST_COLUMN: gl.constexpr = 0,
) -> None:  # fmt: skip
    """An `unseen` row saw no key, but may have gathered NaN."""
    WIDTH: gl.constexpr = staging.shape[1] // 2
    STEP: gl.constexpr = min(WIDTH, 64)
    words = reinterpret(staging, gl.int32, [staging.shape[0], WIDTH], gl.NVMMASharedLayout(128, 32, rank=2))
    for first in gl.static_range(0, WIDTH, 64):
        line = targets[:, None] + (FIRST_COLUMN // 2 + first + across(STEP, LINES))[None, :]
        stored = words.slice(first, STEP, 1).load(LINES)
        gl.store(line, stored if unseen is None else gl.where(unseen[:, None], 0, stored), rows.is_query[:, None])


@gluon.jit
def store_unrounded(
    spec: gl.constexpr, results: Results, block: Block, result: gl.tensor, factor: gl.tensor,
    FIRST_COLUMN: gl.constexpr = 0,
) -> None:  # fmt: skip
    """An output in fp32 would not fit the staging buffer, and fills whole sectors as it is."""
    LAYOUT: gl.constexpr = result.type.layout
    rows, column = find_rows(spec, block, down(spec.rows, LAYOUT)), FIRST_COLUMN + across(result.shape[1], LAYOUT)
    unseen = gl.convert_layout(factor, gl.SliceLayout(1, LAYOUT))[:, None] == 0
    addresses = address_of(results.out, rows)[:, None] + column[None, :]
    gl.store(addresses, gl.where(unseen, 0.0, result), rows.is_query[:, None])
