"""An indexer's scores in a prefill. Two warpgroups hold a few queries each, and share the tiles that one warp copies.

A sum over heads takes over half as long as its product, so it runs under the other warpgroup's product.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ..steps.arguments import Bounds, Cache, Matrices, PerQuery
from ..steps.paging import Places, scale_addresses
from .common import (
    UNSWIZZLED,
    arrive_together,
    await_queries,
    await_turn,
    copy_rows,
    copy_tile,
    down,
    make_barriers,
    reinterpret,
    sync_warps,
)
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
from .threads import thread_number


class KeyRing(NamedTuple):
    """A stage holds `spec.keys` keys, in tiles of 64."""

    tiles: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def prefill_scores(
    spec: gl.constexpr, q: PerQuery, weights: PerQuery, cache: Cache, bounds: Bounds, scores: Matrices,
    blocks: gl.tensor, splits: gl.tensor,
) -> None:  # fmt: skip
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, spec.element.primitive_bitwidth, rank=2)
    TILES: gl.constexpr = spec.stages * spec.keys // 64
    queries = gl.allocate_shared_memory(spec.element, [2, spec.pairs, spec.content.width], LAYOUT)
    tiles = gl.allocate_shared_memory(spec.element, [TILES, 64, spec.content.width], LAYOUT)
    scales = gl.allocate_shared_memory(gl.float32, [TILES, 64], UNSWIZZLED) if spec.content.groups else None
    # Each copying thread arrives once its own scales have landed.
    full = make_barriers(spec.stages, 33 if spec.content.groups else 1)
    ring = KeyRing(tiles, scales, full, make_barriers(spec.stages, 2))
    gl.warp_specialize(
        [
            (score_queries, (spec, q, weights, bounds, scores, blocks, splits, ring, queries, 0)),
            (score_queries, (spec, q, weights, bounds, scores, blocks, splits, ring, queries, 1)),
            (copy_keys, (spec, cache, bounds, blocks, splits, ring)),
        ],
        spec.schedule.worker_warps,
        spec.schedule.worker_registers,
    )


@gluon.jit
def copy_keys(
    spec: gl.constexpr, cache: Cache, bounds: Bounds, blocks: gl.tensor, splits: gl.tensor, ring: KeyRing
) -> None:
    """A piece is as much of a tile as lies in one page. That of a page which does not exist is filled with zeros."""
    PIECES: gl.constexpr = spec.keys // spec.piece
    IN_TILE: gl.constexpr = 64 // spec.piece
    # A tile of 16-bit keys lies in shared memory as two halves, each 128 bytes wide.
    HALVES: gl.constexpr = spec.element.primitive_bitwidth // 8
    BOXES: gl.constexpr = [spec.stages * PIECES * HALVES, 1, spec.piece, 128 // HALVES]
    boxes = reinterpret(ring.tiles, spec.element, BOXES, cache.content.tiles.layout)
    block, rows = own_queries(spec, bounds, blocks, splits)
    first_key, steps = own_stages(spec, bounds, block, rows, splits)
    # Each lane looks up one of the next 32 pieces.
    lane, stride = thread_number() % 32, splits.to(gl.int64) * spec.keys
    lane_key = first_key + lane // PIECES * stride + lane % PIECES * spec.piece
    next_pages = look_up_page(spec, cache, bounds, block, lane_key)
    # Triton would not carry it around the loop if it started as the value that it is given there.
    pages = next_pages * 0
    for step in range(steps):
        if step % (32 // PIECES) == 0:
            pages = next_pages
            next_pages = look_up_page(spec, cache, bounds, block, lane_key + (step + 32 // PIECES) * stride)
        stage = step % spec.stages
        await_turn(ring.free, step, 1)
        mbarrier.expect(ring.full.index(stage), spec.keys * 128 * HALVES)
        for number in gl.static_range(PIECES):
            page = page_in_lane(cache, pages, (step * PIECES + number) % 32)
            offset = first_key + step * splits * spec.keys + number * spec.piece
            if cache.table.base is not None:
                offset %= spec.paging.page_size
            for half in gl.static_range(HALVES):
                box = stage * PIECES * HALVES + (number // IN_TILE * HALVES + half) * IN_TILE + number % IN_TILE
                corner = [page, offset.to(gl.int32), 64 * half]
                copy_tile(cache.content.tiles, corner, ring.full.index(stage), boxes.index(box))
            if spec.content.groups:
                row = offset + gl.arange(0, spec.piece, gl.BlockedLayout([1], [32], [1], [0]))
                own = Places(page.to(spec.index_type), row, 0, (page >= 0) & (row < cache.page_size))
                scales = reinterpret(ring.scales, gl.float32, [spec.stages * PIECES, spec.piece], UNSWIZZLED)
                copy_rows(scales.index(stage * PIECES + number), scale_addresses(spec.content, cache, own), own.stored)
        if spec.content.groups:
            async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def score_queries(
    spec: gl.constexpr, q: PerQuery, weights: PerQuery, bounds: Bounds, scores: Matrices, blocks: gl.tensor,
    splits: gl.tensor, ring: KeyRing, queries: gl.shared_memory_descriptor, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    TILES: gl.constexpr = spec.keys // 64
    block, rows = own_queries(spec, bounds, blocks, splits)
    fetch_queries(spec, q, block, queries.index(GROUP), GROUP)
    weight, nothing = load_head_weights(spec, weights, block, GROUP)
    first_key, steps = own_stages(spec, bounds, block, rows, splits)
    total = weigh_heads(nothing, weight)
    SCORES: gl.constexpr = sum_runs(spec, total).type.layout
    key = first_key + down(64, SCORES)
    targets, is_query = score_addresses(spec, scores, bounds, block, key, GROUP)
    operand = queries.index(GROUP).permute((1, 0))
    await_queries()
    scale, place = gl.full([64], 1.0, gl.float32, key.type.layout), 0
    for step in range(steps):
        await_turn(ring.full, step)
        # Triton would otherwise put this barrier in the inner loop.
        sync_warps()
        # A bound that is not a constant keeps the loop rolled. Unrolled, products pile up and spill.
        for number in range(gl.minimum(splits * TILES, TILES)):
            tile = step % spec.stages * TILES + number
            pending = warpgroup_mma(ring.tiles.index(tile), operand, nothing, use_acc=False, is_async=True)
            # The last tile's scores leave under this one's product.
            gl.store(targets + place, sum_runs(spec, total) * scale[:, None], is_query & (step + number > 0))
            place = step * splits * spec.keys + number * 64
            if spec.content.groups:
                scale = ring.scales.index(tile).load(key.type.layout)
            total = weigh_heads(warpgroup_mma_wait(0, deps=[pending]), weight)
        arrive_together(ring.free.index(step % spec.stages))
    gl.store(targets + place, sum_runs(spec, total) * scale[:, None], is_query & (steps > 0))
