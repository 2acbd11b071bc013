"""Attention of 16 or 32 rows over a shared latent. The products are transposed, so that the keys fill their long side.

One warpgroup computes. Another plans and copies: it describes each block on a ticket, and goes on to the next block's
queries and tiles while this one's are still in use.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..steps.arguments import Bounds, Cache, Results, Scoring, Teams
from ..steps.paging import Keys, look_up, open_keys, row_addresses
from ..steps.plan import clear_shares, join_team
from ..steps.queries import find_rows, load_visible
from ..steps.softmax import advance_softmax, finish_softmax, hide_keys, store_peaks
from .addresses import clear_unused_rows, find_rings, has_unused_rows
from .common import (
    LINES,
    ROWS_IN_EVERY_WARP,
    UNSWIZZLED,
    across,
    allocate_tiles,
    arrive_together,
    copy_layout,
    copy_queries,
    copy_rows,
    down,
    first_row_of,
    locate_rows,
    make_barriers,
    product_layout,
    release_merge,
    stage_result,
    store_staged,
    store_unrounded,
    sync_warps,
    take_work,
)
from .hints import copy_tile_hinted, first_passing_tile, prefetch_first_tile, prefetch_tables
from .tickets import TICKET, read_ticket, write_ticket


class FewRowsBuffers(NamedTuple):
    """Shared memory. Tiles have an entry for each stage, and blocks one for each of two seats."""

    ring: gl.shared_memory_descriptor
    rope_ring: gl.shared_memory_descriptor
    valid: gl.shared_memory_descriptor  # which keys of a tile that was copied row by row are real
    queries: gl.shared_memory_descriptor
    rope_queries: gl.shared_memory_descriptor
    tickets: gl.shared_memory_descriptor
    # Barriers: a tile has landed, or is done with; and the same of a block.
    full: gl.shared_memory_descriptor
    spent: gl.shared_memory_descriptor
    seated: gl.shared_memory_descriptor
    vacated: gl.shared_memory_descriptor


@gluon.jit
def few_rows_attention(
    spec: gl.constexpr, scoring: Scoring, cache: Cache, bounds: Bounds, plan: Teams, results: Results
) -> None:
    prefetch_tables(spec, cache, bounds)
    ring = allocate_tiles(spec, [spec.stages, 64, spec.content.width])
    ring_address = find_rings((ring,))[0] if spec.bulk_copies else 0
    queries = allocate_tiles(spec, [2, spec.rows, spec.content.width])
    rope_ring = None if spec.rope is None else allocate_tiles(spec, [spec.stages, 64, spec.rope.width])
    rope_queries = None if spec.rope is None else allocate_tiles(spec, [2, spec.rows, spec.rope.width])
    valid = None if spec.bulk_copies else gl.allocate_shared_memory(gl.int8, [spec.stages, 64], UNSWIZZLED)
    tickets = gl.allocate_shared_memory(gl.int32, [2, 8], UNSWIZZLED)
    # Each thread arrives once its own row copies have landed, and one of them again after the plain stores.
    full, seated = make_barriers(spec.stages, 1 if spec.bulk_copies else 129), make_barriers(2, 129)
    spent, vacated = make_barriers(spec.stages, 1), make_barriers(2, 1)
    shared = FewRowsBuffers(ring, rope_ring, valid, queries, rope_queries, tickets, full, spent, seated, vacated)
    fence_async_shared()
    gl.warp_specialize(
        [
            (attend_tickets, (spec, scoring, cache, bounds, plan, results, shared, ring_address)),
            (plan_and_copy, (spec, scoring, cache, bounds, plan, results, shared)),
        ],
        spec.schedule.worker_warps,
        spec.schedule.worker_registers,
    )


@gluon.jit
def plan_and_copy(
    spec: gl.constexpr, scoring: Scoring, cache: Cache, bounds: Bounds, plan: Teams, results: Results,
    shared: FewRowsBuffers,
) -> None:  # fmt: skip
    member = join_team(spec, plan, results, CLEARS=False)
    position, turn, step, more = 0, 0, 0, True
    while more:
        # Inside the loop, the wait comes after all that the compiler hoists. The other warpgroup waits for a ticket.
        if turn == 0:
            if plan.is_early == 0:
                tl.extra.cuda.gdc_wait()
            clear_shares(spec, plan, results)
        block, tiles, position, more, end = take_work(spec, plan, bounds, results, member, position)
        keys = open_keys(cache, block.sequence, tiles.low, tiles.high, down(64, copy_layout(64)))
        next_entry = look_up(spec, cache, keys, tiles.first * 64, tiles.first < tiles.last)

        if turn == 0:
            tl.extra.cuda.gdc_wait()
        seat = turn & 1
        mbarrier.wait(shared.vacated.index(seat), (turn >> 1 & 1) ^ 1)
        copy_queries(spec, block, scoring.q, shared.queries.index(seat))
        if spec.rope is not None:
            copy_queries(spec, block, scoring.q_rope, shared.rope_queries.index(seat))
        async_copy.mbarrier_arrive(shared.seated.index(seat), increment_count=False)
        shared.tickets.index(seat).store(write_ticket(block, tiles, more))
        arrive_together(shared.seated.index(seat))
        turn += 1

        for tile in range(tiles.first, tiles.last):
            first_key = tile.to(spec.index_type) * 64
            entry, next_entry = next_entry, look_up(spec, cache, keys, first_key + 64, tile + 1 < tiles.last)
            mbarrier.wait(shared.spent.index(step % spec.stages), (step // spec.stages & 1) ^ 1)
            passing = tile >= first_passing_tile(plan, end)
            start_tile(spec, cache, shared, keys, entry, first_key, step % spec.stages, passing)
            step += 1
    release_merge()


@gluon.jit
def start_tile(
    spec: gl.constexpr, cache: Cache, shared: FewRowsBuffers, keys: Keys, entry: gl.tensor, first_key: gl.tensor,
    stage: gl.tensor, passing: gl.tensor,
) -> None:  # fmt: skip
    full = shared.full.index(stage)
    if spec.bulk_copies:
        mbarrier.expect(full, 2 * 64 * spec.key_width)
        first_row = first_row_of(spec, cache, cache.content, entry, first_key)
        copy_tile_hinted(cache.content.tiles, first_row, 0, full, shared.ring.index(stage), passing)
        if spec.rope is not None:
            first_row = first_row_of(spec, cache, cache.rope, entry, first_key)
            copy_tile_hinted(cache.rope.tiles, first_row, 0, full, shared.rope_ring.index(stage), passing)
    else:
        places = locate_rows(spec, cache, keys, entry, first_key)
        row, column = row_addresses(spec.content, cache.content, places), across(spec.content.width, copy_layout(64))
        copy_rows(shared.ring.index(stage), row[:, None] + column[None, :], mask=places.stored[:, None])
        if spec.rope is not None:
            row, column = row_addresses(spec.rope, cache.rope, places), across(spec.rope.width, copy_layout(64))
            copy_rows(shared.rope_ring.index(stage), row[:, None] + column[None, :], mask=places.stored[:, None])
        async_copy.mbarrier_arrive(full, increment_count=False)
        shared.valid.index(stage).store(places.stored.to(gl.int8))
        arrive_together(full)


@gluon.jit
def attend_tickets(
    spec: gl.constexpr, scoring: Scoring, cache: Cache, bounds: Bounds, plan: Teams, results: Results,
    shared: FewRowsBuffers, ring_address: gl.tensor,
) -> None:  # fmt: skip
    prefetch_first_tile(spec, cache, bounds, plan)
    PRODUCTS: gl.constexpr = product_layout(spec.rows)
    SCORES: gl.constexpr = gl.zeros([64, spec.rows], gl.float32, PRODUCTS).permute(1, 0).type.layout
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, PRODUCTS)
    operand, lane = allocate_tiles(spec, [spec.rows, 64]), across(64, SCORES)
    turn, step, more = 0, 0, True
    while more:
        seat = turn & 1
        mbarrier.wait(shared.seated.index(seat), turn >> 1 & 1)
        fence_async_shared()
        block, tiles, more = read_ticket(spec, bounds, shared.tickets.index(seat).load(TICKET))
        rows = find_rows(spec, block, down(spec.rows, SCORES))
        visible = load_visible(bounds, block, rows)

        row_max = gl.full([spec.rows], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
        sums = gl.zeros([spec.rows, 64], gl.float32, SCORES)
        acc = gl.zeros([spec.content.width, spec.rows], gl.float32, PRODUCTS)
        for tile in range(tiles.first, tiles.last):
            stage = step % spec.stages
            mbarrier.wait(shared.full.index(stage), step // spec.stages & 1)
            if not spec.bulk_copies:
                fence_async_shared()
            # This equals `seat`. If the compiler could tell, it would keep every address of the queries in a register.
            own = seat + (tile >> 31)
            q, product = shared.queries.index(own).permute((1, 0)), gl.zeros([64, spec.rows], gl.float32, PRODUCTS)
            product = warpgroup_mma(shared.ring.index(stage), q, product, use_acc=False, is_async=True)
            if spec.rope is not None:
                q_rope = shared.rope_queries.index(own).permute((1, 0))
                product = warpgroup_mma(shared.rope_ring.index(stage), q_rope, product, is_async=True)
            if spec.bulk_copies and has_unused_rows(tiles, tile):
                # Their scores, which are under way, will be hidden.
                clear_unused_rows(ring_address, stage, tiles, tile, spec.content.width)
            score = warpgroup_mma_wait(0, deps=[product]).permute(1, 0)
            score = scoring.change_scores(score, scoring.scale, scoring.softcap)
            stored = None if spec.bulk_copies else shared.valid.index(stage).load(lane.type.layout) != 0
            score = hide_keys(spec, bounds, rows, visible, score, tile.to(spec.index_type) * 64 + lane, stored)
            probabilities, rescale, row_max = advance_softmax(spec, score, scoring.scale, row_max)
            operand.store(probabilities.to(spec.element))
            fence_async_shared()
            sync_warps()
            acc *= gl.convert_layout(rescale, BY_COLUMN, assert_trivial=True)[None, :]
            acc = warpgroup_mma(shared.ring.index(stage).permute((1, 0)), operand.permute((1, 0)), acc, is_async=True)
            sums = sums * rescale[:, None] + probabilities
            acc = warpgroup_mma_wait(0, deps=[acc])
            arrive_together(shared.spent.index(stage))
            step += 1

        rows = find_rows(spec, block, down(spec.rows, ROWS_IN_EVERY_WARP))
        row_max = gl.convert_layout(row_max, rows.number.type.layout)
        largest = gl.max(gl.abs(acc).reshape(spec.content.width // 64, 64, spec.rows), 0).permute(1, 0)
        row_sum, largest = gl.reduce((sums, gl.convert_layout(largest, SCORES, assert_trivial=True)), 1, sum_and_max)
        row_sum = gl.convert_layout(row_sum, rows.number.type.layout)
        factor = finish_softmax(spec, results, rows, tiles, row_max, row_sum)
        if not tiles.whole:
            largest_of_rows = gl.convert_layout(largest, rows.number.type.layout)
            factor = store_peaks(spec, results, rows, tiles, largest_of_rows, factor)
        result = (acc * gl.convert_layout(factor, BY_COLUMN)[None, :]).permute(1, 0)
        if results.out.base.dtype.element_ty != spec.element and tiles.whole:
            store_unrounded(spec, results, block, result, factor)
        else:
            lines, staging = find_rows(spec, block, down(spec.rows, LINES)), shared.queries.index(seat)
            targets = stage_result(spec, results, lines, tiles, result, staging)
            store_staged(staging, lines, targets, gl.convert_layout(row_sum, lines.number.type.layout) == 0)
        arrive_together(shared.vacated.index(seat))
        turn += 1


@gluon.jit
def sum_and_max(sum_a: gl.tensor, max_a: gl.tensor, sum_b: gl.tensor, max_b: gl.tensor) -> tuple:
    return sum_a + sum_b, gl.maximum(max_a, max_b)
