"""Attention of 128 queries of one head over expanded keys and values, block after block.

Two warpgroups hold 64 queries each, in registers. In a step, one starts a tile's scores together with the values of the
tile before, and its softmax runs under the other's products. The steps run on from one block into the next, so a
block's result is stored in the first step of the next.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..steps.arguments import Bounds, Cache, Results, Scoring, Teams
from ..steps.queries import Visible, address_of, find_rows, load_visible
from ..steps.softmax import finish_softmax, load_selection, parts_of, store_peaks
from .common import (
    LINES,
    UNSWIZZLED,
    allocate_tiles,
    await_turn,
    down,
    make_barriers,
    product_layout,
    store_staged,
    sync_warps,
)
from .handover import begin_turns, end_turns, give_turn, release_seat, release_stage, wait_for_turn
from .pairs import join_pairs, open_pairs, round_to_pairs
from .prefill_softmax import Sums, hide_scores, no_sums, raise_maximum, rescale_moved_rows, weigh_scores
from .prefill_supply import JOB_FIELDS, POSTED_JOBS, Desk, Job, Ring, await_job, claim_jobs, copy_head_tiles, read_job


class Seated(NamedTuple):
    """What a warpgroup holds of a job."""

    queries: tuple  # as pairs
    visible: Visible


@gluon.jit
def prefill_attention(
    spec: gl.constexpr, scoring: Scoring, cache: Cache, bounds: Bounds, plan: Teams, results: Results,
    claims: gl.tensor,
) -> None:  # fmt: skip
    q = allocate_tiles(spec, [2, 64, spec.content.width])
    q_rope = None if spec.rope is None else allocate_tiles(spec, [2, 64, spec.rope.width])
    key_tiles = allocate_tiles(spec, [2, spec.keys, spec.content.width])
    value_tiles = allocate_tiles(spec, [2, spec.keys, spec.value.width])
    rope_tiles = None if spec.rope is None else allocate_tiles(spec, [2, spec.keys, spec.rope.width])
    ring = Ring(key_tiles, rope_tiles, value_tiles, make_barriers(2, 1), make_barriers(2, 1))
    jobs = gl.allocate_shared_memory(gl.int32, [POSTED_JOBS, JOB_FIELDS], UNSWIZZLED)
    desk = Desk(jobs, q, q_rope, make_barriers(2, 32), make_barriers(POSTED_JOBS, 1), make_barriers(1, 1))
    fence_async_shared()
    gl.warp_specialize(
        [
            (attend_jobs, (spec, scoring, bounds, results, ring, desk, 0)),
            (attend_jobs, (spec, scoring, bounds, results, ring, desk, 1)),
            (claim_jobs, (spec, scoring, bounds, plan, results, claims, desk)),
            (copy_head_tiles, (spec, cache, bounds, ring, desk)),
        ],
        spec.schedule.worker_warps,
        spec.schedule.worker_registers,
    )


@gluon.jit
def attend_jobs(
    spec: gl.constexpr, scoring: Scoring, bounds: Bounds, results: Results, ring: Ring, desk: Desk, SIDE: gl.constexpr
) -> None:
    """The very first step multiplies values that nothing has copied, and its result is dropped."""
    taken, step = 0, 0
    job = await_job(spec, bounds, desk, taken)
    if job.tiles.last > 0:
        acc = gl.zeros([64, spec.value.width], gl.float32, product_layout(spec.value.width))
        # Unless it has seen a wait, ptxas adds one wherever `acc` is rescaled under a running product.
        acc = warpgroup_mma_wait(0, deps=[acc])
        weights, sums, adds = gl.zeros([64, spec.keys], gl.int32, product_layout(spec.keys)), no_sums(spec), False
        seated, tile, is_first = take_seat(spec, bounds, desk, job, taken, SIDE), job.tiles.first, True
        await_turn(ring.keys_full, step)
        begin_turns(SIDE)
        while job.tiles.last > 0:
            rows = find_rows(spec, job.block, 64 * SIDE + down(64, product_layout(spec.keys)))
            words = load_selection(spec, bounds, rows, tile.to(spec.index_type) * spec.keys)
            wait_for_turn(SIDE)
            pending = start_scores(spec, seated, ring, step & 1)
            mixed, operand = start_values(spec, ring, step, weights, acc, sums, adds)
            give_turn(SIDE)
            score = warpgroup_mma_wait(1, deps=[pending])
            release_stage(step & 1)

            score = scoring.change_scores(score, scoring.scale, scoring.softcap)
            is_edge = (tile - job.first_interior).to(gl.uint32) >= job.interior_count.to(gl.uint32)
            score = hide_scores(spec, bounds, rows, seated.visible, score, tile, is_edge, words)
            new_sums = raise_maximum(spec, score, scoring.scale, sums, is_first)
            # Without this wait's branch here, ptxas would move the wait for the product above the maximum.
            mbarrier.wait(ring.keys_full.index(step + 1 & 1), step + 1 >> 1 & 1)
            acc, _ = warpgroup_mma_wait(0, deps=[mixed, operand])
            release_stage(2 + (step & 1))
            weights, new_sums = weigh_scores(spec, score, scoring.scale, new_sums)

            if is_first:
                if taken > 0:
                    store_side(spec, bounds, results, desk, taken - 1, acc, sums, SIDE)
                release_seat(SIDE)
            sums, adds, step, tile = new_sums, not is_first, step + 1, tile + 1
            is_first = tile == job.tiles.last
            if is_first:
                taken += 1
                job = await_job(spec, bounds, desk, taken)
                seated, tile = take_seat(spec, bounds, desk, job, taken, SIDE), job.tiles.first
        end_turns(SIDE)
        acc, _ = warpgroup_mma_wait(0, deps=start_values(spec, ring, step, weights, acc, sums, adds))
        store_side(spec, bounds, results, desk, taken - 1, acc, sums, SIDE)


@gluon.jit
def take_seat(spec: gl.constexpr, bounds: Bounds, desk: Desk, job: Job, taken: gl.tensor, SIDE: gl.constexpr) -> Seated:
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, product_layout(spec.keys), 2)
    rows = find_rows(spec, job.block, 64 * SIDE + down(64, product_layout(spec.keys)))
    start, end, has_holes, any_holes = load_visible(bounds, job.block, rows)
    mbarrier.wait(desk.seated.index(SIDE), taken & 1, pred=job.tiles.last > 0)
    queries = (join_pairs(desk.q.index(SIDE).load(OPERAND)),)
    if spec.rope is not None:
        queries += (join_pairs(desk.q_rope.index(SIDE).load(OPERAND)),)
    return Seated(queries, Visible(start, gl.minimum(end, job.tiles.high), has_holes, any_holes))


@gluon.jit
def start_scores(spec: gl.constexpr, seated: Seated, ring: Ring, stage: gl.tensor) -> gl.tensor:
    score, tiles = gl.zeros([64, spec.keys], gl.float32, product_layout(spec.keys)), (ring.key_tiles, ring.rope_tiles)
    for part in gl.static_range(len(seated.queries)):
        queries, keys = open_pairs(seated.queries[part], spec.element), tiles[part].index(stage).permute((1, 0))
        score = warpgroup_mma(queries, keys, score, use_acc=part > 0, is_async=True)
    return score


@gluon.jit
def start_values(
    spec: gl.constexpr, ring: Ring, step: gl.tensor, weights: gl.tensor, acc: gl.tensor, sums: Sums, adds: gl.tensor
) -> tuple:
    """The pending product, and the operand that it goes on reading."""
    # Here it takes no time, since a warp would only wait for room in the queue of products.
    acc = rescale_moved_rows(acc, sums.rescale)
    mbarrier.wait(ring.values_full.index(step & 1), step >> 1 & 1)
    operand = gl.convert_layout(open_pairs(weights, spec.element), gl.DotOperandLayout(0, acc.type.layout, 2))
    return warpgroup_mma(operand, ring.value_tiles.index(step & 1), acc, use_acc=adds, is_async=True), operand


@gluon.jit
def store_side(
    spec: gl.constexpr, bounds: Bounds, results: Results, desk: Desk, number: gl.tensor, acc: gl.tensor, sums: Sums,
    SIDE: gl.constexpr,
) -> None:  # fmt: skip
    BY_ROW: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    sync_warps()  # all have taken their queries, whose room the result takes
    block, tiles, _, _ = read_job(spec, bounds, desk, number)
    rows = find_rows(spec, block, 64 * SIDE + gl.arange(0, 64, BY_ROW))
    row_max, row_sum = gl.convert_layout(sums.row_max, BY_ROW), gl.convert_layout(gl.sum(sums.row_sums, 1), BY_ROW)
    factor = finish_softmax(spec, results, rows, tiles, row_max, row_sum)
    if tiles.whole:
        pairs = round_to_pairs(acc * factor[:, None], spec.element)
        first_line = address_of(results.out, find_rows(spec, block, 64 * SIDE)).to(gl.pointer_type(gl.int32))
        by_line = (results.out.by_token // 2).to(spec.index_type)
    else:
        factor = store_peaks(spec, results, rows, tiles, gl.max(gl.abs(acc), 1), factor)
        pairs = round_to_pairs(acc * factor[:, None], gl.float16)
        part = parts_of(spec, results, find_rows(spec, block, 64 * SIDE), tiles)
        first_line = (results.partial + part * spec.value.width).to(gl.pointer_type(gl.int32))
        by_line = (results.part_stride * (spec.value.width // 2)).to(spec.index_type)
    # A row that saw no key may have gathered NaN.
    result = open_pairs(gl.where((row_sum == 0)[:, None], 0, pairs), spec.element)
    desk.q.index(SIDE).store(result)
    sync_warps()
    lines, targets = find_rows(spec, block, 64 * SIDE + down(64, LINES)), first_line + down(64, LINES) * by_line
    store_staged(desk.q.index(SIDE), lines, gl.multiple_of(targets, 16), None)
