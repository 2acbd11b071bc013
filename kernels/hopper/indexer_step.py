"""An indexer's scores in a decode step, where reading the keys is all that takes time.

Keys are read once, so they are marked as the first to leave the L2 cache, which then keeps the scores and what it held.
Gluon's copies cannot say that, so each warp copies its own 16 keys of a tile by hand, and waits for no other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..steps.arguments import Bounds, Cache, Matrices, PerQuery
from ..steps.paging import Places, row_addresses, scale_addresses
from .common import await_queries, down, reinterpret
from .indexer_common import (
    fetch_queries,
    load_head_weights,
    look_up_page,
    own_queries,
    own_stages,
    page_in_lane,
    score_addresses,
    sum_runs,
    weigh_heads,
)
from .threads import await_fetches_but, close_fetches, fetch_once, read_shared, shared_start, sync_lanes, thread_number


@gluon.jit
def fetch_keys(
    spec: gl.constexpr, cache: Cache, pages: gl.tensor, first_key: gl.tensor, step: gl.tensor, steps: gl.tensor,
    stage: gl.tensor,
) -> None:  # fmt: skip
    """This warp's part of a tile, as a product's operand is swizzled, and its scales. A missing page gives zeros."""
    BYTES: gl.constexpr = spec.element.primitive_bitwidth // 8
    page = page_in_lane(cache, pages, step & 31).to(spec.index_type)
    lane, first_row = thread_number() & 31, (thread_number() >> 5) * 16
    first = first_key + first_row
    if cache.table.base is not None:
        first = (first.to(gl.uint32) % spec.paging.page_size).to(spec.index_type)
    stored = gl.where((page >= 0) & (step < steps), cache.page_size - first, 0)
    tile = shared_start() + (spec.query_tiles + stage) * (8192 * BYTES) + first_row * 128
    start = row_addresses(spec.content, cache.content, Places(page, first + (lane >> 3), 0, True))
    start += (lane & 7) * (16 // BYTES)
    for turn in gl.static_range(0, 16, 4):
        row = turn + (lane >> 3)
        for half in gl.static_range(BYTES):
            target = tile + 8192 * half + row * 128 + ((lane ^ row) & 7) * 16
            fetch_once(target, start + (turn * spec.content.row_stride + 64 * half), row < stored, 16)
    if spec.content.groups and lane < 16:
        source = scale_addresses(spec.content, cache, Places(page, first + lane, 0, True))
        fetch_once(scale_address(spec, stage, first_row + lane), source, lane < stored, 4)
    close_fetches()


@gluon.jit
def scale_address(spec: gl.constexpr, stage: gl.tensor, row: gl.tensor) -> gl.tensor:
    return shared_start() + (spec.query_tiles + spec.stages) * 8192 + stage * 256 + row * 4


@gluon.jit
def step_scores(
    spec: gl.constexpr, q: PerQuery, weights: PerQuery, cache: Cache, bounds: Bounds, scores: Matrices,
    blocks: gl.tensor, splits: gl.tensor,
) -> None:  # fmt: skip
    BITS: gl.constexpr = spec.element.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, BITS, rank=2)
    # One allocation holds the queries, the stages' keys, and their scales.
    tiles = gl.allocate_shared_memory(spec.element, [spec.tiles, 64, spec.content.width], LAYOUT)
    AS_QUERIES: gl.constexpr = [spec.tiles * 64 // spec.pairs, spec.pairs, spec.content.width]
    queries = reinterpret(tiles, spec.element, AS_QUERIES, LAYOUT).index(0)
    block, rows = own_queries(spec, bounds, blocks, splits)
    fetch_queries(spec, q, block, queries, 0)
    first_key, steps = own_stages(spec, bounds, block, rows, splits)
    # Each lane looks up its warp's keys in one of the next 32 tiles.
    stride = splits.to(gl.int64) * 64
    lane_key = first_key + (thread_number() & 31) * stride + (thread_number() >> 5) * 16
    pages = look_up_page(spec, cache, bounds, block, lane_key)
    weight, nothing = load_head_weights(spec, weights, block, 0)
    # The fence would wait for the keys too, so it comes first.
    await_queries()
    for step in gl.static_range(spec.stages):
        fetch_keys(spec, cache, pages, first_key + step * splits * 64, step, steps, step)
    SCORES: gl.constexpr = sum_runs(spec, weigh_heads(nothing, weight)).type.layout
    row = down(64, SCORES)
    targets, is_query = score_addresses(spec, scores, bounds, block, first_key + row, 0)
    for step in range(steps):
        stage, ahead = step % spec.stages, step + spec.stages
        if ahead & 31 == 0:
            pages = look_up_page(spec, cache, bounds, block, lane_key + ahead * stride)
        await_fetches_but(spec.stages - 1)
        sync_lanes()
        keys = tiles.index(spec.query_tiles + stage).load(gl.DotOperandLayout(0, nothing.type.layout, 32 // BITS))
        scale = 1.0
        if spec.content.groups:
            scale = read_shared(scale_address(spec, stage, row)).to(gl.float32, bitcast=True)[:, None]
        pending = warpgroup_mma(keys, queries.permute((1, 0)), nothing, use_acc=False, is_async=True)
        sync_lanes()
        fetch_keys(spec, cache, pages, first_key + ahead * splits * 64, ahead, steps, stage)
        score = sum_runs(spec, weigh_heads(warpgroup_mma_wait(0, deps=[pending]), weight)) * scale
        gl.store(targets + step * splits * 64, score, is_query)
    await_fetches_but(0)
