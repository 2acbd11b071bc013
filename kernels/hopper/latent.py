"""Attention of 64 rows over a shared latent. One warpgroup scores, and two accumulate half the latent each.

The scoring warpgroup keeps the queries in its registers, which leaves shared memory room for three tiles of 64 keys:
one is being copied, one scored and one accumulated. An accumulating warpgroup refills its own half of a tile as soon
as it is done with it: by one bulk copy, row by row, or from 8-bit rows. A tile's probabilities take the place of its
rope part, which the values do not need.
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
from ..steps.plan import Member, Tiles, clear_shares, join_team
from ..steps.queries import Block, find_rows, load_visible
from ..steps.softmax import advance_softmax, find_interior, finish_softmax, hide_keys, store_peaks
from .addresses import clear_unused_rows, find_rings, has_unused_rows
from .common import (
    BY_THREAD,
    LINES,
    ROWS_IN_EVERY_WARP,
    UNSWIZZLED,
    across,
    allocate_tiles,
    arrive_together,
    await_queries,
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
from .handover import offer_rescales, take_rescales
from .hints import (
    copy_tile_hinted,
    first_passing_tile,
    prefetch_first_tile,
    prefetch_lines,
    prefetch_tables,
)
from .widening import CODES, copy_codes, widen_in_place

SCORES = gl.constexpr(product_layout(64))
VALUES = gl.constexpr(copy_layout(64))
# Every warp holds all 64 values, so the warps agree on a reduction without a barrier.
IN_EVERY_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))


class LatentBuffers(NamedTuple):
    """Shared memory. All but `rescales` and the last two have an entry for each stage."""

    rings: tuple  # each side's half of the latents
    slabs: gl.shared_memory_descriptor  # rope keys, then probabilities
    rescales: gl.shared_memory_descriptor  # by the step's parity; at the end, the factors that normalise
    valid: gl.shared_memory_descriptor  # gathered keys may be invalid one by one
    # Barriers.
    full: tuple  # a side's half has landed
    scored: gl.shared_memory_descriptor  # the probabilities are ready
    spent: gl.shared_memory_descriptor  # both sides have accumulated the tile
    queries_read: gl.shared_memory_descriptor  # the queries have left the last stage, where they landed
    finished: gl.shared_memory_descriptor


@gluon.jit
def latent_attention(
    spec: gl.constexpr, scoring: Scoring, cache: Cache, bounds: Bounds, plan: Teams, results: Results
) -> None:
    prefetch_tables(spec, cache, bounds)
    prefetch_first_tile(spec, cache, bounds, plan)
    member = join_team(spec, plan, results, not spec.balances, CLEARS=False)
    position = member.team * 0
    # Out of a loop, even of one turn, the compiler hoists addresses to before the other warpgroups start.
    if spec.balances:
        more = position == 0
        while more:
            position, more = attend_latent_block(spec, scoring, cache, bounds, plan, results, member, position)
    else:
        attend_latent_block(spec, scoring, cache, bounds, plan, results, member, position)


@gluon.jit
def attend_latent_block(
    spec: gl.constexpr, scoring: Scoring, cache: Cache, bounds: Bounds, plan: Teams, results: Results, member: Member,
    position: gl.tensor,
) -> tuple:  # fmt: skip
    rings = allocate_tiles(spec, [spec.stages, 64, spec.half]), allocate_tiles(spec, [spec.stages, 64, spec.half])
    addresses = find_rings(rings) if spec.bulk_copies or spec.content.groups else (position, position)
    slabs = allocate_tiles(spec, [spec.stages, 64, 64])
    rescales = gl.allocate_shared_memory(gl.float32, [2, 64], UNSWIZZLED)
    valid = gl.allocate_shared_memory(gl.int8, [spec.stages, 64], UNSWIZZLED) if spec.gathers else None
    # Each thread arrives once its own row copies have landed, and one of side 0 again after it has stored `valid`.
    BY_ROW: gl.constexpr = not spec.bulk_copies and not spec.content.groups
    full = (
        make_barriers(spec.stages, 128 + spec.gathers if BY_ROW else 1),
        make_barriers(spec.stages, 128 if BY_ROW else 1),
    )
    scored, spent, once = make_barriers(spec.stages, 1), make_barriers(spec.stages, 2), make_barriers(2, 1)
    shared = LatentBuffers(rings, slabs, rescales, valid, full, scored, spent, once.index(0), once.index(1))
    fence_async_shared()
    if position == 0:
        tl.extra.cuda.gdc_wait()
        clear_shares(spec, plan, results)
    # The fence would wait for the plan's stores, so it comes first.
    block, tiles, position, more, end = take_work(spec, plan, bounds, results, member, position)
    first_passing = first_passing_tile(plan, end)
    gl.warp_specialize(
        [
            (score_tiles, (spec, scoring, bounds, results, block, tiles, more, shared)),
            (accumulate_half, (spec, cache, results, block, tiles, shared, first_passing, addresses[0], 0)),
            (accumulate_half, (spec, cache, results, block, tiles, shared, first_passing, addresses[1], 1)),
        ],
        spec.schedule.worker_warps,
        spec.schedule.worker_registers,
    )
    if more:
        for stage in gl.static_range(spec.stages):
            for kind in gl.static_range(4):
                mbarrier.invalidate((full[0], full[1], scored, spent)[kind].index(stage))
        mbarrier.invalidate(shared.queries_read)
        mbarrier.invalidate(shared.finished)
        sync_warps()
    return position, more


@gluon.jit
def score_tiles(
    spec: gl.constexpr, scoring: Scoring, bounds: Bounds, results: Results, block: Block, tiles: Tiles,
    more: gl.tensor, shared: LatentBuffers,
) -> None:  # fmt: skip
    """The first warpgroup."""
    for side in gl.static_range(2):
        copy_queries(spec, block, scoring.q, shared.rings[side].index(spec.stages - 1), 0, side * spec.half)
    if spec.query_tail:
        q_tail = allocate_tiles(spec, [64, spec.query_tail])
        copy_queries(spec, block, scoring.q, q_tail, 0, 2 * spec.half - spec.query_tail)
    if spec.rope is not None:
        q_rope = allocate_tiles(spec, [64, spec.rope.width])
        copy_queries(spec, block, scoring.q_rope, q_rope)
    rows = find_rows(spec, block, down(64, SCORES))
    visible = load_visible(bounds, block, rows)
    # A reduction across warps would cost barriers, and spills.
    all_rows = find_rows(spec, block, down(64, ROWS_IN_EVERY_WARP))
    first_interior, interior_count = find_interior(spec, bounds, all_rows, load_visible(bounds, block, all_rows), tiles)
    await_queries()
    q = ()
    for number in gl.static_range(len(spec.query_pieces)):
        piece = piece_of(shared, spec.stages - 1, spec.query_pieces[number])
        q += (piece.load(gl.DotOperandLayout(0, SCORES, 2)),)
    fence_async_shared()
    arrive_together(shared.queries_read)

    row_max = gl.full([64], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
    sums = own_sums(gl.zeros([64, 64], gl.float32, SCORES))
    steps = gl.maximum(tiles.last - tiles.first, 0)
    for step in range(steps):
        stage, tile = step % spec.stages, tiles.first + step
        score = gl.zeros([64, 64], gl.float32, SCORES)
        # The probabilities of the step before are passed on once this step's scores are under way, so that the values'
        # product runs during the softmax and not against them. With 8-bit rows the other warpgroups are the slower
        # party, and get them at once.
        if spec.content.groups:
            hand_over(spec, shared, step)
        await_half(spec, shared.full[0], step)
        score = warpgroup_mma(q[0], shared.rings[0].index(stage).permute((1, 0)), score, use_acc=False, is_async=True)
        await_half(spec, shared.full[1], step)
        if spec.query_tail:
            keys = shared.rings[1].index(stage).slice(spec.half - spec.query_tail, spec.query_tail, 1)
            score = warpgroup_mma(q_tail, keys.permute((1, 0)), score, is_async=True)
        if spec.rope is not None:
            score = warpgroup_mma(q_rope, shared.slabs.index(stage).permute((1, 0)), score, is_async=True)
        for number in gl.static_range(1, len(q)):
            keys = piece_of(shared, stage, spec.query_pieces[number])
            score = warpgroup_mma(q[number], keys.permute((1, 0)), score, is_async=True)
        if not spec.content.groups:
            hand_over(spec, shared, step)
        await_rescales(spec, shared, step)
        is_edge = (tile < first_interior) | (tile >= first_interior + interior_count)
        if spec.gathers:
            is_edge |= gl.min(shared.valid.index(stage).load(IN_EVERY_WARP).to(gl.int32), 0) == 0
        score = scoring.change_scores(warpgroup_mma_wait(0, deps=[score]), scoring.scale, scoring.softcap)
        if is_edge:
            key = tile.to(spec.index_type) * 64 + across(64, SCORES)
            stored = shared.valid.index(stage).load(gl.SliceLayout(0, SCORES)) != 0 if spec.gathers else None
            score = hide_keys(spec, bounds, rows, visible, score, key, stored)
        probabilities, rescale, row_max = advance_softmax(spec, score, scoring.scale, row_max, spec.schedule.slack)
        sync_warps()
        shared.slabs.index(stage).store(probabilities.to(spec.element))
        shared.rescales.index(step & 1).store(rescale)
        if spec.rescales_early:
            offer_rescales(step)
        rescale = gl.convert_layout(rescale, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)
        sums = sums * rescale[:, None] + own_sums(probabilities)
    hand_over(spec, shared, steps)

    row_sum = gl.convert_layout(gl.sum(sums, 1), row_max.type.layout)
    factor = finish_softmax(spec, results, rows, tiles, row_max, row_sum)
    await_rescales(spec, shared, steps)
    shared.rescales.index(steps & 1).store(factor)
    arrive_together(shared.finished)
    if not more:
        release_merge()


@gluon.jit
def piece_of(shared: LatentBuffers, stage: gl.tensor, piece: gl.constexpr) -> gl.shared_memory_descriptor:
    return shared.rings[piece.side].index(stage).slice(piece.first, piece.width, 1)


@gluon.jit
def await_half(spec: gl.constexpr, full: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    mbarrier.wait(full.index(step % spec.stages), step // spec.stages & 1)
    if not spec.bulk_copies:
        fence_async_shared()


@gluon.jit
def hand_over(spec: gl.constexpr, shared: LatentBuffers, step: gl.tensor) -> None:
    """Passes on the probabilities of the step before."""
    fence_async_shared()
    arrive_together(shared.scored.index((step + (spec.stages - 1)) % spec.stages), step > 0)


@gluon.jit
def await_rescales(spec: gl.constexpr, shared: LatentBuffers, step: gl.tensor) -> None:
    """Until both sides have accumulated the tile of two steps ago, whose factors `step` overwrites."""
    turn = step + (spec.stages - 2)
    mbarrier.wait(shared.spent.index(turn % spec.stages), (turn // spec.stages & 1) ^ 1)


@gluon.jit
def own_sums(probabilities: gl.tensor) -> gl.tensor:
    """Four threads share a row. Each sums its own columns, and they meet only at the end."""
    LANES: gl.constexpr = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    LAYOUT: gl.constexpr = gl.DistributedLinearLayout([[8, 0]], LANES, [[16, 0], [32, 0]], [], [64, 4])
    return gl.convert_layout(gl.sum(gl.sum(probabilities.reshape(64, 8, 4, 2), 3), 1), LAYOUT, assert_trivial=True)


@gluon.jit
def accumulate_half(
    spec: gl.constexpr, cache: Cache, results: Results, block: Block, tiles: Tiles, shared: LatentBuffers,
    first_passing: gl.tensor, address: gl.tensor, SIDE: gl.constexpr,
) -> None:  # fmt: skip
    """The second and third warpgroups."""
    WIDENS: gl.constexpr = spec.content.groups > 0
    ring, steps = shared.rings[SIDE], gl.maximum(tiles.last - tiles.first, 0)
    keys = open_keys(cache, block.sequence, tiles.low, tiles.high, down(64, CODES if WIDENS else VALUES))
    if spec.gathers and SIDE == 0:
        # A list of slots is long, so its later lines are sent for now.
        listed = tiles.first * 64 + 32 * gl.arange(0, 128, BY_THREAD)
        prefetch_lines(keys.table_row + gl.minimum(listed, gl.maximum(tiles.last * 64 - 64, 0)))
    if WIDENS:
        acc = accumulate_codes(spec, cache, tiles, shared, keys, address, SIDE)
    else:
        acc = accumulate_values(spec, cache, tiles, shared, keys, first_passing, address, SIDE)

    mbarrier.wait(shared.finished, 0)
    rows, factors = find_rows(spec, block, down(64, product_layout(spec.half))), shared.rescales.index(steps & 1)
    factor = factors.load(rows.number.type.layout)
    if not tiles.whole:
        factor = store_peaks(spec, results, rows, tiles, gl.max(gl.abs(acc), 1), factor, SIDE, SIDE)
    if results.out.base.dtype.element_ty != spec.element and tiles.whole:
        store_unrounded(spec, results, block, acc * factor[:, None], factor, SIDE * spec.half)
    else:
        lines = find_rows(spec, block, down(64, LINES))
        targets = stage_result(spec, results, lines, tiles, acc * factor[:, None], ring.index(0))
        store_staged(ring.index(0), lines, targets, factors.load(lines.number.type.layout) == 0, SIDE * spec.half)


@gluon.jit
def accumulate_values(
    spec: gl.constexpr, cache: Cache, tiles: Tiles, shared: LatentBuffers, keys: Keys, first_passing: gl.tensor,
    address: gl.tensor, SIDE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    steps = gl.maximum(tiles.last - tiles.first, 0)
    # Made once here rather than for each tile, it spares the loop two spills.
    column = across(spec.half, VALUES)
    next_entry = look_up(spec, cache, keys, tiles.first * 64, steps > 0)
    for ahead in range(gl.minimum(spec.stages, steps)):
        mbarrier.wait(shared.queries_read, 0, pred=ahead == spec.stages - 1)
        first_key = (tiles.first + ahead).to(spec.index_type) * 64
        entry, next_entry = next_entry, look_up(spec, cache, keys, first_key + 64, ahead + 1 < steps)
        start_half(spec, cache, shared, keys, column, entry, first_key, ahead, None, first_passing, SIDE)

    acc = gl.zeros([64, spec.half], gl.float32, product_layout(spec.half))
    for step in range(steps):
        stage, phase, later = step % spec.stages, step // spec.stages & 1, step + spec.stages
        if spec.rescales_early:
            take_rescales(step, SIDE)
            acc = rescaled(shared, acc, step)
        mbarrier.wait(shared.scored.index(stage), phase)
        if not spec.rescales_early:
            acc = rescaled(shared, acc, step)
        if spec.bulk_copies and has_unused_rows(tiles, tiles.first + step):
            clear_unused_rows(address, stage, tiles, tiles.first + step, spec.half)
            fence_async_shared()
            sync_warps()
        acc = add_values_of(shared, acc, stage, SIDE)
        if later < steps:
            first_key = (tiles.first + later).to(spec.index_type) * 64
            entry, next_entry = next_entry, look_up(spec, cache, keys, first_key + 64, later + 1 < steps)
            start_half(spec, cache, shared, keys, column, entry, first_key, stage, phase, first_passing, SIDE)
    return acc


@gluon.jit
def accumulate_codes(
    spec: gl.constexpr, cache: Cache, tiles: Tiles, shared: LatentBuffers, keys: Keys, address: gl.tensor,
    SIDE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """A turn multiplies one tile, starts to copy another into its place, and widens the last turn's copy."""
    steps = gl.maximum(tiles.last - tiles.first, 0)
    acc = gl.zeros([64, spec.half], gl.float32, product_layout(spec.half))
    for turn in range(steps + spec.stages):
        step, stage, first_key = turn - spec.stages, turn % spec.stages, (tiles.first + turn).to(spec.index_type) * 64
        entry, phase = look_up(spec, cache, keys, first_key, turn < steps), (turn // spec.stages & 1) ^ 1
        if step >= 0:
            mbarrier.wait(shared.scored.index(stage), phase)
            acc = add_values_of(shared, rescaled(shared, acc, step), stage, SIDE)
        if turn < steps:
            mbarrier.wait(shared.queries_read, 0, pred=turn == spec.stages - 1)
            start_half(spec, cache, shared, keys, None, entry, first_key, stage, phase, None, SIDE)
        async_copy.commit_group()
        if (turn > 0) & (turn <= steps):
            async_copy.wait_group(1)
            widen_in_place(spec, shared.rings[SIDE], address, (turn - 1) % spec.stages, SIDE)
            arrive_together(shared.full[SIDE].index((turn - 1) % spec.stages))
    return acc


@gluon.jit
def rescaled(shared: LatentBuffers, acc: gl.tensor, step: gl.tensor) -> gl.tensor:
    if step > 0:  # noqa: SIM102 (`and` would load in any case)
        if gl.max((shared.rescales.index(step & 1).load(IN_EVERY_WARP) != 1).to(gl.int32), 0) != 0:
            acc *= shared.rescales.index(step & 1).load(gl.SliceLayout(1, acc.type.layout))[:, None]
    return acc


@gluon.jit
def add_values_of(shared: LatentBuffers, acc: gl.tensor, stage: gl.tensor, SIDE: gl.constexpr) -> gl.tensor:
    pending = warpgroup_mma(shared.slabs.index(stage), shared.rings[SIDE].index(stage), acc, is_async=True)
    acc = warpgroup_mma_wait(0, deps=[pending])
    arrive_together(shared.spent.index(stage))
    return acc


@gluon.jit
def start_half(
    spec: gl.constexpr, cache: Cache, shared: LatentBuffers, keys: Keys, column: gl.tensor, entry: gl.tensor,
    first_key: gl.tensor, stage: gl.tensor, phase: gl.tensor, first_passing: gl.tensor, SIDE: gl.constexpr,
) -> None:  # fmt: skip
    """Starts a tile's copies. Side 0 also flags the valid keys, and side 1 copies the rope part.

    In a stage that is used again, that must wait for the `phase` in which both sides are done with the probabilities.
    """
    ROPE: gl.constexpr = spec.rope is not None and SIDE == 1
    ring, full = shared.rings[SIDE], shared.full[SIDE].index(stage)
    if spec.bulk_copies:
        passing = first_key // 64 >= first_passing
        mbarrier.expect(full, 2 * 64 * (spec.half + (spec.rope.width if ROPE else 0)))
        first_row = first_row_of(spec, cache, cache.content, entry, first_key)
        copy_tile_hinted(cache.content.tiles, first_row, SIDE * spec.half, full, ring.index(stage), passing)
    else:
        places = locate_rows(spec, cache, keys, entry, first_key)
        row, stored = row_addresses(spec.content, cache.content, places)[:, None], places.stored[:, None]
        if spec.content.groups:
            copy_codes(spec, ring, stage, row, stored, SIDE)
        else:
            copy_rows(ring.index(stage), row + (SIDE * spec.half + column)[None, :], mask=stored)
    if ROPE:
        if phase is not None:
            mbarrier.wait(shared.spent.index(stage), phase)
        if spec.bulk_copies:
            first_row = first_row_of(spec, cache, cache.rope, entry, first_key)
            copy_tile_hinted(cache.rope.tiles, first_row, 0, full, shared.slabs.index(stage), passing)
        else:
            ROWS: gl.constexpr = gl.SliceLayout(1, VALUES)
            row = gl.convert_layout(row_addresses(spec.rope, cache.rope, places), ROWS, assert_trivial=True)[:, None]
            stored = gl.convert_layout(places.stored, ROWS, assert_trivial=True)[:, None]
            copy_rows(shared.slabs.index(stage), row + across(64, VALUES)[None, :], mask=stored)
    if not spec.bulk_copies and not spec.content.groups:
        async_copy.mbarrier_arrive(full, increment_count=False)
    if spec.gathers and SIDE == 0:
        shared.valid.index(stage).store(places.stored.to(gl.int8))
        if not spec.content.groups:
            arrive_together(full)
