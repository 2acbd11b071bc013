"""Projects the live latents to each head's keys and values, as `portable/expansion.py` does, in one launch.

A unit is one head's keys or values for a tile of 128 latents. The live units of a group of heads lie end to end, tile
after tile, and each program takes an equal stretch. Two warpgroups hold 64 latents each in registers, for as long as
the tile stays the same. One warp copies the latents, and then the weights, into one ring.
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

from ..steps.arguments import Cache, Matrices
from ..steps.paging import Places, locate, look_up, open_keys, row_addresses
from ..steps.queries import quotient
from ..triton_internals import gluon_part
from .common import (
    across,
    allocate_tiles,
    await_turn,
    copy_layout,
    copy_tile,
    down,
    first_row_of,
    make_barriers,
    product_layout,
    reinterpret,
    sync_warps,
)
from .handover import await_release, begin_turns, end_turns, give_turn, release_stage, wait_for_turn
from .pairs import join_pairs, open_pairs

await_stores = gluon_part("await_stores")
store_tile = gluon_part("store_tile")


class UpProjection(NamedTuple):
    """For the TMA unit, all heads' weights as one matrix, and all sequences' results as another."""

    base: gl.tensor
    head_rows: gl.tensor  # from one head to the next
    out: gl.tensor


class Expansion(NamedTuple):
    to_keys: UpProjection
    to_values: UpProjection
    rope_out: Matrices
    live_keys: gl.tensor
    sequences: gl.tensor
    heads: gl.tensor
    heads_abreast: gl.tensor
    out_rows: gl.tensor  # of one sequence


class ChunkRing(NamedTuple):
    """A chunk is 128 columns of 128 latents, or of a head's weights."""

    chunks: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor


class Run(NamedTuple):
    """The units [first, last) of one tile of a sequence whose keys [low, high) are live."""

    sequence: gl.tensor
    low: gl.tensor
    high: gl.tensor
    first_key: gl.tensor
    first: gl.tensor
    last: gl.tensor


class Walk(NamedTuple):
    """A program's place: `unit` units after the start of `sequence`, with so many `left` of its stretch."""

    first_head: gl.tensor
    heads: gl.tensor
    sequence: gl.tensor
    unit: gl.tensor
    left: gl.tensor


@gluon.jit
def expand_heads(spec: gl.constexpr, cache: Cache, given: Expansion) -> None:
    ring = ChunkRing(allocate_tiles(spec, [spec.stages, 128, 128]), make_barriers(spec.stages, 1))
    staging = allocate_tiles(spec, [64, 128]), allocate_tiles(spec, [64, 128])
    fence_async_shared()
    tiles = 0
    for sequence in range(given.sequences):
        tiles += live_tiles(given, sequence)[2]
    gl.warp_specialize(
        [
            (project_runs, (spec, cache, given, tiles, ring, staging[0], 0)),
            (project_runs, (spec, cache, given, tiles, ring, staging[1], 1)),
            (copy_runs, (spec, cache, given, tiles, ring)),
        ],
        spec.schedule.worker_warps,
        spec.schedule.worker_registers,
    )


@gluon.jit
def live_tiles(given: Expansion, sequence: gl.tensor) -> tuple:
    low, high = gl.load(given.live_keys + 2 * sequence), gl.load(given.live_keys + 2 * sequence + 1)
    return low, high, gl.maximum((high + 127 >> 7) - (low >> 7), 0)


@gluon.jit
def start_walk(given: Expansion, tiles: gl.tensor, first_head: gl.tensor) -> Walk:
    """The longer stretches go round, from one group of heads to the next."""
    heads, programs = gl.minimum(given.heads - first_head, given.heads_abreast), gl.num_programs(0)
    place = (gl.program_id(0) + 2 * tiles * first_head).to(gl.uint32) % programs.to(gl.uint32)
    place, share = place.to(gl.int32), quotient(2 * tiles * heads, programs)
    shorter = (share + 1) * programs - 2 * tiles * heads
    return Walk(
        first_head, heads, 0, place * share + gl.maximum(place - shorter, 0), share + (place >= shorter).to(gl.int32)
    )


@gluon.jit
def next_run(given: Expansion, walk: Walk) -> tuple:
    first_head, heads, sequence, unit, left = walk
    low, high, tiles = live_tiles(given, sequence)
    while unit >= 2 * heads * tiles:
        sequence, unit = sequence + 1, unit - 2 * heads * tiles
        low, high, tiles = live_tiles(given, sequence)
    tile = quotient(unit, 2 * heads)
    first = unit - 2 * heads * tile
    count, first = gl.minimum(left, 2 * heads - first), first + 2 * first_head
    run = Run(sequence, low, high, ((low >> 7) + tile) * 128, first, first + count)
    return run, Walk(first_head, heads, sequence, unit + count, left - count)


@gluon.jit
def locate_side(spec: gl.constexpr, cache: Cache, run: Run, SIDE: gl.constexpr) -> Places:
    lane, first_key = down(64, copy_layout(64)), run.first_key.to(spec.index_type) + 64 * SIDE
    keys = open_keys(cache, run.sequence.to(spec.index_type), run.low, run.high, lane)
    entry, key = look_up(spec, cache, keys, first_key, first_key < run.high), first_key + lane
    return locate(spec, cache, entry, first_key, lane, (key >= run.low) & (key < run.high))


@gluon.jit
def copy_runs(spec: gl.constexpr, cache: Cache, given: Expansion, tiles: gl.tensor, ring: ChunkRing) -> None:
    step = 0
    for first_head in range(0, given.heads, given.heads_abreast):
        walk = start_walk(given, tiles, first_head)
        while walk.left > 0:
            run, walk = next_run(given, walk)
            for column in range(0, spec.content.width, 128):
                copy_latents(spec, cache, run, column, ring, open_stage(spec, ring, step))
                step += 1
            for number in range(run.first, run.last):
                for column in range(0, spec.content.width, 128):
                    stage = open_stage(spec, ring, step)
                    if number & 1 == 0:
                        copy_weights(given.to_keys, number >> 1, column, ring, stage)
                    else:
                        copy_weights(given.to_values, number >> 1, column, ring, stage)
                    step += 1
    # No barrier may be left half way.
    for stage in range(gl.minimum(step, spec.stages)):
        await_release(stage)


@gluon.jit
def open_stage(spec: gl.constexpr, ring: ChunkRing, step: gl.tensor) -> gl.tensor:
    stage = step % spec.stages
    if step >= spec.stages:
        await_release(stage)
    mbarrier.expect(ring.full.index(stage), 2 * 128 * 128)
    return stage


@gluon.jit
def copy_latents(
    spec: gl.constexpr, cache: Cache, run: Run, column: gl.tensor, ring: ChunkRing, stage: gl.tensor
) -> None:
    """The chunk is laid out as two halves of 64 columns."""
    STRIPS: gl.constexpr = 128 // spec.strip
    strips = reinterpret(ring.chunks, spec.element, [2 * STRIPS * spec.stages, spec.strip, 64], ring.chunks.layout)
    for strip in range(STRIPS):
        key, entry = run.first_key + strip * spec.strip, run.sequence
        if cache.table.base is not None:
            page = key // spec.paging.page_size * cache.table.by_column
            entry = gl.load(
                cache.table.base + run.sequence.to(spec.index_type) * cache.table.by_row + page, key < run.high, -1
            )
        row = first_row_of(spec, cache, cache.content, entry, key)
        for half in gl.static_range(2):
            target = strips.index((2 * stage + half) * STRIPS + strip)
            copy_tile(cache.content.tiles, [row, column + 64 * half], ring.full.index(stage), target)


@gluon.jit
def copy_weights(weight: UpProjection, head: gl.tensor, column: gl.tensor, ring: ChunkRing, stage: gl.tensor) -> None:
    copy_tile(weight.base, [head * weight.head_rows, column], ring.full.index(stage), ring.chunks.index(stage))


@gluon.jit
def project_runs(
    spec: gl.constexpr, cache: Cache, given: Expansion, tiles: gl.tensor, ring: ChunkRing,
    staging: gl.shared_memory_descriptor, SIDE: gl.constexpr,
) -> None:  # fmt: skip
    step = 0
    begin_turns(SIDE)
    for first_head in range(0, given.heads, given.heads_abreast):
        walk = start_walk(given, tiles, first_head)
        while walk.left > 0:
            run, walk = next_run(given, walk)
            if spec.rope is not None and run.first == 0:
                copy_rope(spec, cache, given.rope_out, run, SIDE)
            latents = take_latents(spec, run, ring, step, SIDE)
            step += len(latents)
            for number in range(run.first, run.last):
                result = project_unit(spec, latents, ring, step, SIDE)
                row = ((number >> 1) * given.sequences + run.sequence) * given.out_rows + run.first_key + 64 * SIDE
                await_stores(0)
                sync_warps()
                staging.store(result.to(spec.element))
                fence_async_shared()
                sync_warps()
                if number & 1 == 0:
                    store_tile(given.to_keys.out, [row, 0], staging)
                else:
                    store_tile(given.to_values.out, [row, 0], staging)
                step += len(latents)
    end_turns(SIDE)
    await_stores(0)


@gluon.jit
def take_latents(spec: gl.constexpr, run: Run, ring: ChunkRing, step: gl.tensor, SIDE: gl.constexpr) -> tuple:
    """A bulk copy brings rows that are not live too, and they may hold NaN."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, product_layout(128), 2)
    key, latents = run.first_key + 64 * SIDE + down(64, OPERAND), ()
    for chunk in gl.static_range(spec.content.width // 128):
        stage = (step + chunk) % spec.stages
        await_turn(ring.full, step + chunk)
        rows = ring.chunks.index(stage).slice(64 * SIDE, 64, 0).load(OPERAND)
        kept = gl.where(((key >= run.low) & (key < run.high))[:, None], join_pairs(rows), 0)
        latents += (open_pairs(kept, spec.element),)
        # The TMA unit is the next to write here.
        fence_async_shared()
        release_stage(stage)
    return latents


@gluon.jit
def project_unit(
    spec: gl.constexpr, latents: gl.tuple, ring: ChunkRing, step: gl.tensor, SIDE: gl.constexpr
) -> gl.tensor:
    acc = gl.zeros([64, 128], gl.float32, product_layout(128))
    for chunk in gl.static_range(len(latents)):
        await_turn(ring.full, step + chunk)
        weights = ring.chunks.index((step + chunk) % spec.stages).permute((1, 0))
        if chunk % 2 == 0:
            wait_for_turn(SIDE)
        acc = warpgroup_mma(latents[chunk], weights, acc, use_acc=chunk > 0, is_async=True)
        if chunk % 2 == 1:
            give_turn(SIDE)
        if chunk > 0:
            acc = warpgroup_mma_wait(1, deps=[acc])
            release_stage((step + chunk - 1) % spec.stages)
    acc = warpgroup_mma_wait(0, deps=[acc])
    release_stage((step + len(latents) - 1) % spec.stages)
    return acc


@gluon.jit
def copy_rope(spec: gl.constexpr, cache: Cache, out: Matrices, run: Run, SIDE: gl.constexpr) -> None:
    places, column = locate_side(spec, cache, run, SIDE), across(64, copy_layout(64))
    key = run.first_key.to(spec.index_type) + 64 * SIDE + down(64, copy_layout(64))
    rows = out.base + run.sequence.to(spec.index_type) * out.by_matrix + key * 64
    sources = row_addresses(spec.rope, cache.rope, places)[:, None] + column[None, :]
    gl.store(rows[:, None] + column[None, :], gl.load(sources, places.stored[:, None], 0.0))
