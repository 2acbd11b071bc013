"""Attention of 128 queries of one head over expanded keys and values, block after block.

Two warpgroups take 64 queries each. One starts the next tile's scores and this tile's values together, and its softmax
runs under the other's products. A third claims blocks, the longest first, and copies their queries and tiles. It runs
ahead into the next block while this one's result is stored.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..steps.arguments import Bounds, Cache, Pages, Results, Scoring, Teams
from ..steps.plan import Member, Tiles
from ..steps.queries import Block, QueryRows, Visible, find_rows, load_visible, quotient
from ..steps.softmax import (
    advance_softmax,
    find_interior,
    finish_softmax,
    hide_keys,
    hide_unselected,
    load_selection,
    store_peaks,
)
from .common import (
    LINES,
    ROWS_IN_EVERY_WARP,
    UNSWIZZLED,
    across,
    allocate_tiles,
    arrive_together,
    await_turn,
    copy_queries,
    copy_tile,
    down,
    make_barriers,
    product_layout,
    stage_result,
    store_staged,
    sync_warps,
    take_work,
)
from .tickets import TICKET, read_ticket, write_ticket


class Ring(NamedTuple):
    """Each has an entry for each stage."""

    tiles: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class Desk(NamedTuple):
    """The block in hand. The first three have an entry for each side."""

    q: gl.shared_memory_descriptor
    q_rope: gl.shared_memory_descriptor
    staging: gl.shared_memory_descriptor
    ticket: gl.shared_memory_descriptor
    # Barriers.
    seated: gl.shared_memory_descriptor  # the ticket and the queries have landed
    vacated: gl.shared_memory_descriptor  # both sides are done with them
    turns: gl.shared_memory_descriptor  # a side may start its products


class Side(NamedTuple):
    """One warpgroup's queries. A step counts the tiles of all blocks so far."""

    q: gl.shared_memory_descriptor
    q_rope: gl.shared_memory_descriptor
    rows: QueryRows
    visible: Visible
    first_step: gl.tensor
    tiles: Tiles
    interior: tuple


@gluon.jit
def prefill_attention(
    spec: gl.constexpr, scoring: Scoring, cache: Cache, bounds: Bounds, plan: Teams, results: Results,
    claims: gl.tensor,
) -> None:  # fmt: skip
    q, staging = allocate_tiles(spec, [2, 64, spec.content.width]), allocate_tiles(spec, [2, 64, 64])
    key_tiles = allocate_tiles(spec, [spec.stages, spec.keys, spec.content.width])
    value_tiles = allocate_tiles(spec, [spec.stages, spec.keys, spec.value.width])
    q_rope = None if spec.rope is None else allocate_tiles(spec, [2, 64, spec.rope.width])
    rope_tiles = None if spec.rope is None else allocate_tiles(spec, [spec.stages, spec.keys, spec.rope.width])
    keys = Ring(key_tiles, rope_tiles, make_barriers(spec.stages, 1), make_barriers(spec.stages, 2))
    values = Ring(value_tiles, None, make_barriers(spec.stages, 1), make_barriers(spec.stages, 2))
    ticket = gl.allocate_shared_memory(gl.int32, [8], UNSWIZZLED)
    # Each thread arrives once its own copies of queries have landed, and one of them again after the ticket.
    desk = Desk(q, q_rope, staging, ticket, make_barriers(1, 129), make_barriers(1, 2), make_barriers(2, 1))
    fence_async_shared()
    gl.warp_specialize(
        [
            (attend_blocks, (spec, scoring, bounds, results, keys, values, desk, 0)),
            (attend_blocks, (spec, scoring, bounds, results, keys, values, desk, 1)),
            (claim_and_copy, (spec, scoring, cache, bounds, plan, results, claims, keys, values, desk)),
        ],
        spec.schedule.worker_warps,
        spec.schedule.worker_registers,
    )


@gluon.jit
def claim_and_copy(
    spec: gl.constexpr, scoring: Scoring, cache: Cache, bounds: Bounds, plan: Teams, results: Results,
    claims: gl.tensor, keys: Ring, values: Ring, desk: Desk,
) -> None:  # fmt: skip
    """A job is one split of one block. `claims` counts those that have been started, and is 0 before and after."""
    job, jobs, taken, step = gl.program_id(0), plan.team_size * plan.grid_splits, 0, 0
    while job < jobs:
        team = quotient(job, plan.team_size)
        member = Member(job.to(spec.index_type), team, (job - team * plan.team_size).to(spec.index_type))
        block, tiles, _, _ = take_work(spec, plan, bounds, results, member, 0, ROWS_IN_EVERY_WARP)
        await_turn(desk.vacated, taken, 1)
        for side in range(2):
            copy_queries(spec, block, scoring.q, desk.q.index(side), 64 * side)
            if spec.rope is not None:
                copy_queries(spec, block, scoring.q_rope, desk.q_rope.index(side), 64 * side)
        seat_block(desk, write_ticket(spec, block, tiles, job < jobs))
        # Keys are used, and their room is free, a step before values.
        for tile in range(tiles.first, tiles.last + 1):
            is_key = tile < tiles.last
            if is_key:
                start_head_tile(spec, cache, cache.content, block, keys, tile, step)
                step += 1
            if tile > tiles.first:
                start_head_tile(spec, cache, cache.value, block, values, tile - 1, step - 1 - is_key.to(gl.int32))
        claim = gl.atomic_add(claims, 1, sem="relaxed")
        gl.store(claims, 0, mask=claim == jobs - 1)
        job, taken = gl.num_programs(0) + claim, taken + 1
    await_turn(desk.vacated, taken, 1)
    seat_block(desk, gl.zeros([8], gl.int32, TICKET))


@gluon.jit
def seat_block(desk: Desk, ticket: gl.tensor) -> None:
    async_copy.mbarrier_arrive(desk.seated.index(0), increment_count=False)
    desk.ticket.store(ticket)
    arrive_together(desk.seated.index(0))


@gluon.jit
def start_head_tile(
    spec: gl.constexpr, cache: Cache, pages: Pages, block: Block, ring: Ring, tile: gl.tensor, step: gl.tensor
) -> None:
    WIDTH: gl.constexpr = ring.tiles.shape[2]
    stage, row = step % spec.stages, (block.sequence * cache.content.page_rows + tile * spec.keys).to(gl.int32)
    await_turn(ring.free, step, 1)
    sync_warps()  # or a warp could fall a whole phase behind the one that copies
    full = ring.full.index(stage)
    mbarrier.expect(full, 2 * spec.keys * (WIDTH if ring.rope is None else spec.key_width))
    copy_tile(pages.tiles, [row, block.head.to(gl.int32) * WIDTH], full, ring.tiles.index(stage))
    if ring.rope is not None:
        copy_tile(cache.rope.tiles, [row, 0], full, ring.rope.index(stage))


@gluon.jit
def attend_blocks(
    spec: gl.constexpr, scoring: Scoring, bounds: Bounds, results: Results, keys: Ring, values: Ring, desk: Desk,
    SIDE: gl.constexpr,
) -> None:  # fmt: skip
    taken, step, turn = 0, 0, 0
    await_turn(desk.seated, taken)
    block, tiles, is_job = read_ticket(spec, bounds, desk.ticket.load(TICKET))
    while is_job:
        fence_async_shared()
        rows = find_rows(spec, block, 64 * SIDE + down(64, product_layout(spec.keys)))
        visible, q_rope = load_visible(bounds, block, rows), None if spec.rope is None else desk.q_rope.index(SIDE)
        interior = find_interior(spec, bounds, rows, visible, tiles)
        side = Side(desk.q.index(SIDE), q_rope, rows, visible, step, tiles, interior)
        acc, row_max, row_sum, turn = attend_side(spec, scoring, bounds, keys, values, desk, side, turn, SIDE)
        store_side(spec, results, block, tiles, acc, row_max, row_sum, desk.staging.index(SIDE), 64 * SIDE)
        taken, step = taken + 1, step + gl.maximum(tiles.last - tiles.first, 0)
        await_turn(desk.seated, taken)
        block, tiles, is_job = read_ticket(spec, bounds, desk.ticket.load(TICKET))


@gluon.jit
def attend_side(
    spec: gl.constexpr, scoring: Scoring, bounds: Bounds, keys: Ring, values: Ring, desk: Desk, side: Side,
    turn: gl.tensor, SIDE: gl.constexpr,
) -> tuple:  # fmt: skip
    OUTPUTS: gl.constexpr = product_layout(spec.value.width)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, OUTPUTS, 2)
    row_max = gl.full([64], -float("inf"), gl.float32, side.rows.number.type.layout)
    row_sum, acc = gl.zeros_like(row_max), gl.zeros([64, spec.value.width], gl.float32, OUTPUTS)
    end = side.first_step + side.tiles.last - side.tiles.first
    if end > side.first_step:
        pending, words = start_scores(spec, bounds, side, keys, side.first_step)
        score = finish_scores(spec, scoring, bounds, side, keys, desk, side.first_step, pending, words, 0)
        probabilities, rescale, row_max = advance_softmax(spec, score, scoring.scale, row_max)
        row_sum = row_sum * rescale + gl.sum(probabilities, 1)
        operand = gl.convert_layout(probabilities.to(spec.element), OPERAND)
        for step in range(side.first_step + 1, end):
            mbarrier.wait(desk.turns.index(SIDE), (turn & 1) ^ (1 - SIDE))
            pending, words = start_scores(spec, bounds, side, keys, step)
            await_turn(values.full, step - 1)
            mixed = warpgroup_mma(operand, values.tiles.index((step - 1) % spec.stages), acc, is_async=True)
            arrive_together(desk.turns.index(1 - SIDE))
            turn += 1
            score = finish_scores(spec, scoring, bounds, side, keys, desk, step, pending, words, 1)
            probabilities, rescale, row_max = advance_softmax(spec, score, scoring.scale, row_max)
            row_sum = row_sum * rescale + gl.sum(probabilities, 1)
            # This passes at once. Without its branch, ptxas would move the wait for the product above the softmax.
            await_turn(values.full, step - 1)
            acc, operand = warpgroup_mma_wait(0, deps=[mixed, operand])
            arrive_together(values.free.index((step - 1) % spec.stages))
            acc *= gl.convert_layout(rescale, gl.SliceLayout(1, OUTPUTS))[:, None]
            operand = gl.convert_layout(probabilities.to(spec.element), OPERAND)
        await_turn(values.full, end - 1)
        acc = warpgroup_mma(operand, values.tiles.index((end - 1) % spec.stages), acc)
        arrive_together(values.free.index((end - 1) % spec.stages))
    else:
        arrive_together(desk.vacated.index(0))
    return acc, row_max, row_sum, turn


@gluon.jit
def start_scores(spec: gl.constexpr, bounds: Bounds, side: Side, keys: Ring, step: gl.tensor) -> tuple:
    """The pending product, and the tile's selection."""
    tile = side.tiles.first + step - side.first_step
    words = load_selection(spec, bounds, side.rows, tile.to(spec.index_type) * spec.keys)
    await_turn(keys.full, step)
    stage, score = step % spec.stages, gl.zeros([64, spec.keys], gl.float32, product_layout(spec.keys))
    score = warpgroup_mma(side.q, keys.tiles.index(stage).permute((1, 0)), score, use_acc=False, is_async=True)
    if spec.rope is not None:
        score = warpgroup_mma(side.q_rope, keys.rope.index(stage).permute((1, 0)), score, is_async=True)
    return score, words


@gluon.jit
def finish_scores(
    spec: gl.constexpr, scoring: Scoring, bounds: Bounds, side: Side, keys: Ring, desk: Desk, step: gl.tensor,
    pending: gl.tensor, words: gl.tuple, LATER_PRODUCTS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    tile = side.tiles.first + step - side.first_step
    score = warpgroup_mma_wait(LATER_PRODUCTS, deps=[pending])
    arrive_together(keys.free.index(step % spec.stages))
    mbarrier.arrive(desk.vacated.index(0), pred=tile == side.tiles.last - 1)
    score = scoring.change_scores(score, scoring.scale, scoring.softcap)
    first_interior, interior_count = side.interior
    first_key, lane = tile.to(spec.index_type) * spec.keys, across(spec.keys, product_layout(spec.keys))
    if (tile < first_interior) | (tile >= first_interior + interior_count):
        score = hide_keys(spec, bounds, side.rows, side.visible, score, first_key + lane)
    return score if bounds.bits.base is None else hide_unselected(score, words, first_key, lane)


@gluon.jit
def store_side(
    spec: gl.constexpr, results: Results, block: Block, tiles: Tiles, acc: gl.tensor, row_max: gl.tensor,
    row_sum: gl.tensor, staging: gl.shared_memory_descriptor, FIRST_ROW: gl.constexpr,
) -> None:  # fmt: skip
    """Shared memory has room for 64 columns at a time."""
    OUTPUTS: gl.constexpr = acc.type.layout
    rows = find_rows(spec, block, FIRST_ROW + down(64, product_layout(spec.keys)))
    factor = gl.convert_layout(finish_softmax(spec, results, rows, tiles, row_max, row_sum), gl.SliceLayout(1, OUTPUTS))
    if not tiles.whole:
        rows_of_acc = find_rows(spec, block, FIRST_ROW + down(64, OUTPUTS))
        factor = store_peaks(spec, results, rows_of_acc, tiles, gl.max(gl.abs(acc), 1), factor)
    result, lines = acc * factor[:, None], find_rows(spec, block, FIRST_ROW + down(64, LINES))
    pieces = (result,) if spec.value.width == 64 else result.reshape(64, 2, 64).permute(0, 2, 1).split()
    unseen = gl.convert_layout(row_sum, lines.number.type.layout) == 0
    for number in gl.static_range(len(pieces)):
        sync_warps()
        targets = stage_result(spec, results, lines, tiles, pieces[number], staging)
        store_staged(staging, lines, targets, unseen, 64 * number)
