"""Attention of 64 rows over a shared latent. One warpgroup scores, and two accumulate half the latent each.

The scoring warpgroup keeps the queries in its registers, which leaves shared memory room for three tiles of 64 keys:
one is being copied, one scored and one accumulated. An accumulating warpgroup refills its own half of a tile as soon
as it is done with it: by one bulk copy, row by row, or from 8-bit rows. A tile's probabilities take the place of its
rope part, which the values do not need.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from ..steps.arguments import Bounds, Cache, Results, Scoring, Teams
from ..steps.codes import decode_e4m3
from ..steps.paging import Keys, look_up, open_keys, row_addresses
from ..steps.plan import Member, Tiles, join_team
from ..steps.queries import Block, find_rows, load_visible
from ..steps.softmax import advance_softmax, find_interior, finish_softmax, hide_keys, store_peaks
from .common import (
    LINES,
    ROWS_IN_EVERY_WARP,
    UNSWIZZLED,
    across,
    allocate_tiles,
    arrive_together,
    await_queries,
    clear_unused_rows,
    copy_layout,
    copy_queries,
    copy_rows,
    copy_tile,
    down,
    first_row_of,
    locate_rows,
    make_barriers,
    product_layout,
    reinterpret,
    stage_result,
    store_staged,
    sync_warps,
    take_work,
)

SCORES = gl.constexpr(product_layout(64))
VALUES = gl.constexpr(copy_layout(64))
CODES = gl.constexpr(copy_layout(128, 16))
# Every warp holds all 64 values, so the warps agree on a reduction without a barrier.
IN_EVERY_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))
# A thread widens 16 codes. Neighbours take different rows, which the swizzle puts into different banks.
WIDENING = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [2, 2], [0, 1]))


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
    member = join_team(spec, plan, results, not spec.balances)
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
    block, tiles, position, more = take_work(spec, plan, bounds, results, member, position, ROWS_IN_EVERY_WARP)
    rings = allocate_tiles(spec, [spec.stages, 64, spec.half]), allocate_tiles(spec, [spec.stages, 64, spec.half])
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
    gl.warp_specialize(
        [
            (score_tiles, (spec, scoring, bounds, results, block, tiles, shared)),
            (accumulate_half, (spec, cache, results, block, tiles, shared, 0)),
            (accumulate_half, (spec, cache, results, block, tiles, shared, 1)),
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
    shared: LatentBuffers,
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
    first_interior, interior_count = find_interior(spec, bounds, rows, visible, tiles)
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
        rescale = gl.convert_layout(rescale, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)
        sums = sums * rescale[:, None] + own_sums(probabilities)
    hand_over(spec, shared, steps)

    row_sum = gl.convert_layout(gl.sum(sums, 1), row_max.type.layout)
    factor = finish_softmax(spec, results, rows, tiles, row_max, row_sum)
    await_rescales(spec, shared, steps)
    shared.rescales.index(steps & 1).store(factor)
    arrive_together(shared.finished)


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
    SIDE: gl.constexpr,
) -> None:  # fmt: skip
    """The second and third warpgroups."""
    WIDENS: gl.constexpr = spec.content.groups > 0
    ring, steps = shared.rings[SIDE], gl.maximum(tiles.last - tiles.first, 0)
    # Made once here rather than for each tile, it spares the loop two spills.
    column = across(spec.half, CODES if WIDENS else VALUES)
    keys = open_keys(cache, block.sequence, tiles.low, tiles.high, down(64, CODES if WIDENS else VALUES))
    next_entry = look_up(spec, cache, keys, tiles.first * 64, steps > 0)
    if spec.gathers and SIDE == 0:
        # A list of slots is long, so its later lines are sent for now.
        listed = tiles.first * 64 + 32 * gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        lines = (keys.table_row + gl.minimum(listed, gl.maximum(tiles.last * 64 - 64, 0))).to(gl.int64)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], gl.int32, False, 1)
    for ahead in range(spec.stages):
        if ahead < steps:
            mbarrier.wait(shared.queries_read, 0, pred=ahead == spec.stages - 1)
            first_key = (tiles.first + ahead).to(spec.index_type) * 64
            entry, next_entry = next_entry, look_up(spec, cache, keys, first_key + 64, ahead + 1 < steps)
            start_half(spec, cache, shared, keys, column, entry, first_key, ahead % spec.stages, None, SIDE)
        if WIDENS:
            async_copy.commit_group()

    acc = gl.zeros([64, spec.half], gl.float32, product_layout(spec.half))
    # The steps before 0 only widen.
    for step in range(1 - spec.stages if WIDENS else 0, steps):
        stage, later = (step + spec.stages) % spec.stages, step + spec.stages
        if WIDENS:
            # Widening leaves no register for an entry that was looked up a tile ahead.
            entry = look_up(spec, cache, keys, (tiles.first + later) * 64, later < steps)
        mbarrier.wait(shared.scored.index(stage), step // spec.stages & 1, pred=step >= 0)
        if spec.bulk_copies:
            clear_unused_rows(ring, stage, tiles, tiles.first + step)
        if step > 0:  # noqa: SIM102 (`and` would load in any case)
            if gl.max((shared.rescales.index(step & 1).load(IN_EVERY_WARP) != 1).to(gl.int32), 0) != 0:
                acc *= shared.rescales.index(step & 1).load(gl.SliceLayout(1, acc.type.layout))[:, None]
        if WIDENS:
            pending = warpgroup_mma_init(acc)
            if step >= 0:
                pending = warpgroup_mma(shared.slabs.index(stage), ring.index(stage), acc, is_async=True)
            # Half of the widening runs under this product, and the other half under the next tile's copies.
            if later - 1 < steps:
                await_codes(step, spec.stages - 1)
                sync_warps()
                widen_rows(spec, ring, (later - 1) % spec.stages, 48, SIDE)
                widen_rows(spec, ring, (later - 1) % spec.stages, 32, SIDE)
        else:
            pending = warpgroup_mma(shared.slabs.index(stage), ring.index(stage), acc, is_async=True)
        acc = warpgroup_mma_wait(0, deps=[pending])
        arrive_together(shared.spent.index(stage), step >= 0)
        if (step >= 0) & (later < steps):
            first_key = (tiles.first + later).to(spec.index_type) * 64
            if not WIDENS:
                entry, next_entry = next_entry, look_up(spec, cache, keys, first_key + 64, later + 1 < steps)
            start_half(spec, cache, shared, keys, column, entry, first_key, stage, step // spec.stages & 1, SIDE)
            if WIDENS:
                async_copy.commit_group()
        if WIDENS and later - 1 < steps:
            # The rows from 0 hold the scales, so they go last.
            widen_rows(spec, ring, (later - 1) % spec.stages, 16, SIDE)
            widen_rows(spec, ring, (later - 1) % spec.stages, 0, SIDE)
            arrive_together(shared.full[SIDE].index((later - 1) % spec.stages))

    mbarrier.wait(shared.finished, 0)
    rows, factors = find_rows(spec, block, down(64, product_layout(spec.half))), shared.rescales.index(steps & 1)
    factor = factors.load(rows.number.type.layout)
    if not tiles.whole:
        factor = store_peaks(spec, results, rows, tiles, gl.max(gl.abs(acc), 1), factor, SIDE, SIDE)
    result, rows = acc * factor[:, None], find_rows(spec, block, down(64, LINES))
    targets = stage_result(spec, results, rows, tiles, result, ring.index(0))
    store_staged(ring.index(0), rows, targets, factors.load(rows.number.type.layout) == 0, SIDE * spec.half)


@gluon.jit
def start_half(
    spec: gl.constexpr, cache: Cache, shared: LatentBuffers, keys: Keys, column: gl.tensor, entry: gl.tensor,
    first_key: gl.tensor, stage: gl.tensor, phase: gl.tensor, SIDE: gl.constexpr,
) -> None:  # fmt: skip
    """Starts a tile's copies. Side 0 also flags the valid keys, and side 1 copies the rope part.

    In a stage that is used again, that must wait for the `phase` in which both sides are done with the probabilities.
    """
    ROPE: gl.constexpr = spec.rope is not None and SIDE == 1
    ring, full = shared.rings[SIDE], shared.full[SIDE].index(stage)
    if spec.bulk_copies:
        mbarrier.expect(full, 2 * 64 * (spec.half + (spec.rope.width if ROPE else 0)))
        first_row = first_row_of(spec, cache, cache.content, entry, first_key)
        copy_tile(cache.content.tiles, [first_row, SIDE * spec.half], full, ring.index(stage))
    else:
        places = locate_rows(spec, cache, keys, entry, first_key)
        row, stored = row_addresses(spec.content, cache.content, places)[:, None], places.stored[:, None]
        column = SIDE * spec.half + column
        if spec.content.groups:
            copy_rows(codes_in(ring, stage), row + column[None, :], mask=stored)
            column = spec.content.width + across(16, CODES)
            copy_rows(scales_in(ring, stage, gl.uint8, 16), row + column[None, :], mask=stored)
        else:
            copy_rows(ring.index(stage), row + column[None, :], mask=stored)
    if ROPE:
        if phase is not None:
            mbarrier.wait(shared.spent.index(stage), phase)
        if spec.bulk_copies:
            first_row = first_row_of(spec, cache, cache.rope, entry, first_key)
            copy_tile(cache.rope.tiles, [first_row, 0], full, shared.slabs.index(stage))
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


@gluon.jit
def codes_in(ring: gl.shared_memory_descriptor, stage: gl.tensor) -> gl.shared_memory_descriptor:
    """A half is four blocks of 64 columns. Its 8-bit codes land in the last two."""
    halves = reinterpret(ring, gl.uint8, [2 * ring.shape[0], 64, 256], gl.NVMMASharedLayout(128, 8, rank=2))
    return halves.index(2 * stage + 1)


@gluon.jit
def scales_in(
    ring: gl.shared_memory_descriptor, stage: gl.tensor, TYPE: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The scales land in the first rows of the first block."""
    rows = reinterpret(ring, TYPE, [32 * ring.shape[0], 64, WIDTH], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    return rows.index(32 * stage)


@gluon.jit
def await_codes(step: gl.tensor, LATER: gl.constexpr) -> None:
    """Before step 0, the copies of later tiles are under way too, and need not land."""
    if LATER == 0:
        async_copy.wait_group(0)
    elif step == -LATER:
        async_copy.wait_group(LATER)
    else:
        await_codes(step, LATER - 1)


@gluon.jit
def widen_rows(
    spec: gl.constexpr, ring: gl.shared_memory_descriptor, stage: gl.tensor, FIRST: gl.constexpr, SIDE: gl.constexpr
) -> None:
    """Sixteen of them, in place."""
    codes = codes_in(ring, stage).slice(FIRST, 16).load(WIDENING)
    scales = scales_in(ring, stage, gl.float32, 4).slice(FIRST, 16)
    left, right = scales.slice(2 * SIDE, 1, 1).load(WIDENING), scales.slice(2 * SIDE + 1, 1, 1).load(WIDENING)
    scale = gl.where(across(spec.half, WIDENING)[None, :] < 128, left, right)
    sync_warps()
    if spec.element == gl.bfloat16:
        values = gl.inline_asm_elementwise(WIDEN, WIDEN_OPERANDS, [codes, scale], gl.bfloat16, False, 16)
    else:
        values = (decode_e4m3(codes, True) * scale).to(spec.element)
    ring.index(stage).slice(FIRST, 16).store(values)


# Conversions run at a fraction of the rate of other instructions, so bf16 is reached with bit operations. Moved into a
# bf16's low exponent bits, a code is its value over 2^120. That power is folded into the scale unless it would
# overflow, and the scale is applied as the sum of two bf16 values. Adding 1 flips the sign of a NaN code alone. It
# turns the thread's 16 values into NaN, which is all one to the row's score.
WIDEN_OPERANDS = gl.constexpr(",".join(["=&r"] * 8 + ["r"] * 20))
WIDEN = gl.constexpr("\n".join([
    "{ .reg .b32 any, next, high, low; .reg .f32 scale, rounded; .reg .pred bad, large; mov.b32 any, 0;",
    *(f"add.u32 next, ${n}, 0x01010101; xor.b32 next, next, ${n}; or.b32 any, any, next;" for n in range(8, 12)),
    "and.b32 any, any, 0x80808080; setp.ne.u32 bad, any, 0; selp.b32 scale, 0x7FFFFFFF, $12, bad;",
    *(
        f"prmt.b32 next, ${8 + n // 2}, 0, {('0x9180', '0xB3A2')[n % 2]}; shl.b32 next, next, 4;"
        f" and.b32 ${n}, next, 0x87F087F0;"
        for n in range(8)
    ),
    "abs.f32 rounded, scale; setp.ge.f32 large, rounded, 128.0; vote.sync.any.pred large, large, -1;",
    "mul.f32 rounded, scale, 0f7B800000; selp.f32 scale, scale, rounded, large;",
    "@!large bra.uni FOLDED; mov.b32 next, 0x7B807B80;",
    *(f"mul.rn.bf16x2 ${n}, ${n}, next;" for n in range(8)),
    "FOLDED: cvt.rn.bf16x2.f32 high, scale, scale; and.b32 rounded, high, 0xFFFF0000; sub.f32 scale, scale, rounded;",
    "cvt.rn.bf16x2.f32 low, scale, scale;",
    *(f"mul.rn.bf16x2 next, ${n}, low; fma.rn.bf16x2 ${n}, ${n}, high, next;" for n in range(8)),
    "}",
]))  # fmt: skip
