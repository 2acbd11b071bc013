"""Two warps run ahead of a prefill's products. One claims blocks and copies their queries, and one copies tiles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..steps.arguments import Bounds, Cache, Computed, Results, Scoring, Teams
from ..steps.plan import Member, Tiles, take_block, take_tiles
from ..steps.queries import Block, address_of, find_rows, load_visible, quotient
from ..steps.softmax import find_interior
from .common import across, arrive_together, await_turn, copy_rows, copy_tile, down, reinterpret
from .handover import await_release, await_seat

# A job is posted while the queries of the one before still wait, and the result of the third before is not yet stored.
POSTED_JOBS = gl.constexpr(4)
JOB_FIELDS = gl.constexpr(16)
ROWS_IN_ONE_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
LINES_IN_ONE_WARP = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0]))


class Ring(NamedTuple):
    """Two stages of each. Those of the keys are released as 0 and 1, and those of the values as 2 and 3."""

    key_tiles: gl.shared_memory_descriptor
    rope_tiles: gl.shared_memory_descriptor
    value_tiles: gl.shared_memory_descriptor
    keys_full: gl.shared_memory_descriptor
    values_full: gl.shared_memory_descriptor


class Desk(NamedTuple):
    jobs: gl.shared_memory_descriptor
    # Each side's seat. Its queries wait here, and then the result of the job before leaves from here.
    q: gl.shared_memory_descriptor
    q_rope: gl.shared_memory_descriptor
    # Barriers.
    seated: gl.shared_memory_descriptor  # a side's queries have landed
    posted: gl.shared_memory_descriptor  # one for each of the `jobs`
    wanted: gl.shared_memory_descriptor  # the job in hand nears its end


class Job(NamedTuple):
    """One split of one block. That which ends the work has no tiles, and any other has at least one."""

    block: Block
    tiles: Tiles
    first_interior: gl.tensor
    interior_count: gl.tensor


@gluon.jit
def post_job(desk: Desk, number: gl.tensor, fields: gl.tuple) -> None:
    place = gl.arange(0, JOB_FIELDS, ROWS_IN_ONE_WARP)
    words = gl.zeros_like(place)
    for field in gl.static_range(len(fields)):
        words = gl.where(place == field, gl.to_tensor(fields[field]).to(gl.int32), words)
    desk.jobs.index(number % POSTED_JOBS).store(words)
    arrive_together(desk.posted.index(number % POSTED_JOBS))


@gluon.jit
def read_job(spec: gl.constexpr, bounds: Bounds, desk: Desk, number: gl.tensor) -> Job:
    EVERY_THREAD: gl.constexpr = gl.BlockedLayout([JOB_FIELDS], [32], [gl.num_warps()], [0])
    words, fields = desk.jobs.index(number % POSTED_JOBS).load(EVERY_THREAD), ()
    for field in gl.static_range(12):
        fields += (gl.sum(gl.where(gl.arange(0, JOB_FIELDS, EVERY_THREAD) == field, words, 0), 0),)
    first, last, first_interior, interior_count, sequence, block, head, high, first_token, count, whole, part = fields
    sequence, block, head = sequence.to(spec.index_type), block.to(spec.index_type), head.to(spec.index_type)
    if bounds.starts.base is None:
        found = Block(sequence, block, sequence, 0, count, head)
    else:
        found = Block(sequence, block, 0, first_token.to(spec.index_type), count, head)
    tiles = Tiles(0, high, same_in_warp(first), same_in_warp(last), whole != 0, part.to(spec.index_type))
    return Job(found, tiles, first_interior, interior_count)


@gluon.jit
def same_in_warp(scalar: gl.tensor) -> gl.tensor:
    """Only a shuffle proves that to ptxas, which may then count steps and address tiles in its uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [scalar], gl.int32, True, 1)


@gluon.jit
def await_job(spec: gl.constexpr, bounds: Bounds, desk: Desk, number: gl.tensor) -> Job:
    await_turn(desk.posted, number)
    return read_job(spec, bounds, desk, number)


@gluon.jit
def claim_jobs(
    spec: gl.constexpr, scoring: Scoring, bounds: Bounds, plan: Teams, results: Results, claims: gl.tensor, desk: Desk
) -> None:
    """`claims` counts the jobs that have been started, and is 0 before and after."""
    job, jobs, taken = gl.program_id(0), plan.team_size * plan.grid_splits, 0
    while job < jobs:
        team = quotient(job, plan.team_size)
        member = Member(job.to(spec.index_type), team, (job - team * plan.team_size).to(spec.index_type))
        block, split, _, _ = take_block(spec, plan, bounds, member, 0, None)
        rows = find_rows(spec, block, gl.arange(0, spec.rows, ROWS_IN_ONE_WARP))
        visible = load_visible(bounds, block, rows)
        tiles = take_tiles(spec, plan, bounds, results, member, block, split, visible)
        if block.number * spec.rows < block.query_count:
            interior = find_interior(spec, bounds, rows, visible, tiles)
            # A job without keys takes a tile all the same, and sees nothing of it.
            sees = tiles.first < tiles.last
            fields = gl.where(sees, tiles.first, 0), gl.where(sees, tiles.last, 1), interior[0], interior[1]
            fields += block.sequence, block.number, block.head, gl.where(sees, tiles.high, 0)
            fields += block.first_token, block.query_count, tiles.whole, tiles.first_part
            post_job(desk, taken, fields)
            for side in range(2):
                if taken > 0:
                    await_seat(side)
                seat_queries(spec, block, scoring.q, desk.q, side)
                if spec.rope is not None:
                    seat_queries(spec, block, scoring.q_rope, desk.q_rope, side)
                async_copy.mbarrier_arrive(desk.seated.index(side), increment_count=False)
            # A claim made any sooner would ignore which program is the first to be free.
            await_turn(desk.wanted, taken)
            taken += 1
        claim = gl.atomic_add(claims, 1, sem="relaxed")
        gl.store(claims, 0, mask=claim == jobs - 1)
        job = gl.num_programs(0) + claim
    post_job(desk, taken, ())
    if taken > 0:
        await_seat(0)
        await_seat(1)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def seat_queries(
    spec: gl.constexpr, block: Block, source: Computed, seats: gl.shared_memory_descriptor, side: gl.tensor
) -> None:
    """Eight rows at a time, which takes few registers. A seat is laid out in pieces of 64 columns."""
    PIECES: gl.constexpr = seats.shape[2] // 64
    strips = reinterpret(seats, spec.element, [16 * PIECES, 8, 64], seats.layout)
    rows = find_rows(spec, block, 64 * side + down(8, LINES_IN_ONE_WARP))
    lines = address_of(source, rows)[:, None] + across(64, LINES_IN_ONE_WARP)[None, :]
    for strip in range(8):
        is_query = (rows.number < block.query_count - 8 * strip)[:, None]
        for piece in gl.static_range(PIECES):
            copy_rows(strips.index(8 * (side * PIECES + piece) + strip), lines + 64 * piece, mask=is_query)
        lines += 8 * source.by_token.to(spec.index_type)


@gluon.jit
def copy_head_tiles(spec: gl.constexpr, cache: Cache, bounds: Bounds, ring: Ring, desk: Desk) -> None:
    """A step has the keys of one tile and the values of the tile before, which may belong to the job before."""
    taken, step, earlier_row, head_rows = 0, 0, 0, (cache.content.by_head // spec.content.width).to(gl.int32)
    job = await_job(spec, bounds, desk, taken)
    while job.tiles.last > 0:
        for tile in range(job.tiles.first, job.tiles.last):
            rope_row = (job.block.sequence * cache.content.page_rows + tile * spec.keys).to(gl.int32)
            row, stage = rope_row + job.block.head.to(gl.int32) * head_rows, step & 1
            if step >= 2:
                await_release(stage)
            full = ring.keys_full.index(stage)
            mbarrier.expect(full, 2 * spec.keys * spec.key_width)
            copy_tile(cache.content.tiles, [row, 0], full, ring.key_tiles.index(stage))
            if spec.rope is not None:
                copy_tile(cache.rope.tiles, [rope_row, 0], full, ring.rope_tiles.index(stage))
            mbarrier.arrive(desk.wanted.index(0), pred=tile == gl.maximum(job.tiles.first, job.tiles.last - 2))
            if step == 0:
                mbarrier.arrive(ring.values_full.index(0))
            else:
                copy_values(spec, cache, ring, earlier_row, step)
            step, earlier_row = step + 1, row
        taken += 1
        job = await_job(spec, bounds, desk, taken)
    if step > 0:
        copy_values(spec, cache, ring, earlier_row, step)
        # The last step waits for the keys of one more, and no barrier may be left half way.
        mbarrier.arrive(ring.keys_full.index(step & 1))
        for last in range(gl.maximum(step - 2, 0), step):
            await_release(last & 1)
        await_release(2 + (step - 1 & 1))


@gluon.jit
def copy_values(spec: gl.constexpr, cache: Cache, ring: Ring, row: gl.tensor, step: gl.tensor) -> None:
    stage = step & 1
    if step >= 2:
        await_release(2 + stage)
    mbarrier.expect(ring.values_full.index(stage), 2 * spec.keys * spec.value.width)
    copy_tile(cache.value.tiles, [row, 0], ring.values_full.index(stage), ring.value_tiles.index(stage))
