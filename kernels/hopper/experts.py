"""The experts' products in a prefill, on tiles of 128 rows by 256 channels: gate and up side by side, or down.

A program stays for many tiles. Two warpgroups multiply 64 rows each, and a third gathers rows and copies weights. It
runs ahead into the next tile while this one's result is stored.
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

from ..steps.experts import count_blocks, gated, sorted_block
from ..steps.queries import QueryRows
from .common import (
    LINES,
    UNSWIZZLED,
    across,
    allocate_tiles,
    arrive_together,
    await_turn,
    copy_layout,
    copy_rows,
    copy_tile,
    down,
    make_barriers,
    product_layout,
    reinterpret,
    store_staged,
    sync_warps,
)

# Every warp holds all experts, so a search among them needs no barrier.
EXPERTS_IN_EVERY_WARP = gl.constexpr(gl.BlockedLayout([8], [32], [4], [0]))


class StackedWeights(NamedTuple):
    """For the TMA unit, all experts' weights as one matrix."""

    base: gl.tensor
    expert_rows: gl.tensor  # from one expert to the next


class TiledOperands(NamedTuple):
    base: gl.tensor
    by_row: gl.tensor
    weight: StackedWeights
    up: StackedWeights
    out: gl.tensor


class ProductRing(NamedTuple):
    """For each stage, two halves of the rows and of the weights, and the rest once."""

    rows: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    out_rows: gl.shared_memory_descriptor  # with a tile's last step, where each row's result goes, or -1
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def prefill_experts(
    spec: gl.constexpr, routed: TiledOperands, shared: TiledOperands, order: gl.tensor, starts: gl.tensor,
    tokens: gl.tensor,
) -> None:  # fmt: skip
    """The shared experts' tiles come first, and the programs take all tiles in turn."""
    shared_tiles = 0 if shared.base is None else gl.cdiv(tokens, 128) * gl.cdiv(spec.shared.columns, spec.keys)
    blocks = gl.sum(count_blocks(spec, starts, gl.arange(0, spec.padded_experts, EXPERTS_IN_EVERY_WARP))[2], 0)
    counts = shared_tiles, blocks * gl.cdiv(spec.routed.columns, spec.keys)
    rows, weights = allocate_tiles(spec, [2 * spec.stages, 64, 64]), allocate_tiles(spec, [2 * spec.stages, 128, 64])
    out_rows = gl.allocate_shared_memory(gl.int32, [2 * spec.stages, 64], UNSWIZZLED)
    # Each thread arrives once its own rows have landed, and one of them again for the weights.
    ring = ProductRing(rows, weights, out_rows, make_barriers(spec.stages, 129), make_barriers(spec.stages, 2))
    staging = allocate_tiles(spec, [64, 128]), allocate_tiles(spec, [64, 128])
    fence_async_shared()
    gl.warp_specialize(
        [
            (multiply_tiles, (spec, routed.out, shared.out, counts, ring, staging[0], 0)),
            (multiply_tiles, (spec, routed.out, shared.out, counts, ring, staging[1], 1)),
            (gather_tiles, (spec, routed, shared, order, starts, tokens, counts, ring)),
        ],
        spec.schedule.worker_warps,
        spec.schedule.worker_registers,
    )


@gluon.jit
def gather_tiles(
    spec: gl.constexpr, routed: TiledOperands, shared: TiledOperands, order: gl.tensor, starts: gl.tensor,
    tokens: gl.tensor, counts: gl.tuple, ring: ProductRing,
) -> None:  # fmt: skip
    tile, step, lane = gl.program_id(0), 0, down(64, copy_layout(64))
    if shared.base is not None:
        BLOCKS: gl.constexpr = (spec.shared.columns + spec.keys - 1) // spec.keys
        while tile < counts[0]:
            token = tile // BLOCKS * 128 + lane
            sides = gl.where(token < tokens, token, -1), gl.where(token + 64 < tokens, token + 64, -1)
            step = gather_tile(spec, spec.shared, shared, ring, sides, 1, 0, tile % BLOCKS, step)
            tile += gl.num_programs(0)
    COLUMN_BLOCKS: gl.constexpr = (spec.routed.columns + spec.keys - 1) // spec.keys
    every = gl.arange(0, spec.padded_experts, EXPERTS_IN_EVERY_WARP)
    for own in range(tile - counts[0], counts[1], gl.num_programs(0)):
        expert, first, end = sorted_block(spec, starts, own // COLUMN_BLOCKS, every)
        place = first + lane
        pairs = gl.load(order + place, place < end, -1), gl.load(order + place + 64, place + 64 < end, -1)
        PAIRS_OF_ROW: gl.constexpr = 1 if spec.activation is None else spec.top_k
        step = gather_tile(spec, spec.routed, routed, ring, pairs, PAIRS_OF_ROW, expert, own % COLUMN_BLOCKS, step)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def gather_tile(
    spec: gl.constexpr, kind: gl.constexpr, given: TiledOperands, ring: ProductRing, out_rows: gl.tuple,
    RESULTS_OF_ROW: gl.constexpr, expert: gl.tensor, column_block: gl.tensor, step: gl.tensor,
) -> gl.tensor:  # fmt: skip
    """Channels past an expert's last come from its neighbour or as zeros, and are not stored."""
    channel, column = expert * given.weight.expert_rows + column_block * spec.keys, across(64, copy_layout(64))
    sources = ()
    for side in gl.static_range(2):
        row = (out_rows[side] // RESULTS_OF_ROW).to(spec.index_type)
        sources += ((given.base + row * given.by_row)[:, None] + column[None, :],)
    for first in range(0, kind.inputs, 64):
        stage = step % spec.stages
        await_turn(ring.free, step, 1)
        full = ring.full.index(stage)
        for side in gl.static_range(2):
            copy_rows(ring.rows.index(2 * stage + side), sources[side] + first, mask=(out_rows[side] >= 0)[:, None])
            if first == kind.inputs - 64:
                ring.out_rows.index(2 * stage + side).store(out_rows[side])
        async_copy.mbarrier_arrive(full, increment_count=False)
        sync_warps()
        mbarrier.expect(full, 2 * 256 * 64)
        copy_tile(given.weight.base, [channel, first], full, ring.weights.index(2 * stage))
        if spec.activation is None:
            copy_tile(given.weight.base, [channel + 128, first], full, ring.weights.index(2 * stage + 1))
        else:
            up_channel = expert * given.up.expert_rows + column_block * spec.keys
            copy_tile(given.up.base, [up_channel, first], full, ring.weights.index(2 * stage + 1))
        step += 1
    return step


@gluon.jit
def multiply_tiles(
    spec: gl.constexpr, routed_out: gl.tensor, shared_out: gl.tensor, counts: gl.tuple, ring: ProductRing,
    staging: gl.shared_memory_descriptor, SIDE: gl.constexpr,
) -> None:  # fmt: skip
    tile, step = gl.program_id(0), 0
    if shared_out is not None:
        while tile < counts[0]:
            step = multiply_tile(spec, spec.shared, shared_out, ring, staging, tile, step, SIDE)
            tile += gl.num_programs(0)
    for own in range(tile - counts[0], counts[1], gl.num_programs(0)):
        step = multiply_tile(spec, spec.routed, routed_out, ring, staging, own, step, SIDE)


@gluon.jit
def multiply_tile(
    spec: gl.constexpr, kind: gl.constexpr, out: gl.tensor, ring: ProductRing, staging: gl.shared_memory_descriptor,
    tile: gl.tensor, step: gl.tensor, SIDE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    weights = reinterpret(ring.weights, spec.element, [spec.stages, 256, 64], ring.weights.layout)
    acc = gl.zeros([64, 256], gl.float32, product_layout(256))
    for first in range(0, kind.inputs, 64):
        stage = step % spec.stages
        await_turn(ring.full, step)
        fence_async_shared()
        rows, channels = ring.rows.index(2 * stage + SIDE), weights.index(stage).permute((1, 0))
        # This waits for the step before, and leaves its own product running.
        acc = warpgroup_mma_wait(1, deps=[warpgroup_mma(rows, channels, acc, use_acc=first > 0, is_async=True)])
        arrive_together(ring.free.index((step + spec.stages - 1) % spec.stages), first > 0)
        step += 1
    out_row = ring.out_rows.index(2 * ((step - 1) % spec.stages) + SIDE).load(gl.SliceLayout(1, LINES))
    acc = warpgroup_mma_wait(0, deps=[acc])
    arrive_together(ring.free.index((step - 1) % spec.stages))

    pieces = acc.reshape(64, 2, 128).permute(0, 2, 1).split()
    if spec.activation is not None:
        pieces = (gated(pieces[0], pieces[1], spec.activation, kind.limit),)
    column = tile % ((kind.columns + spec.keys - 1) // spec.keys) * spec.keys
    for number in gl.static_range(len(pieces)):
        sync_warps()
        staging.store(pieces[number].to(spec.element))
        sync_warps()
        targets = (out + out_row.to(gl.int64) * kind.columns + column).to(gl.pointer_type(gl.int32))
        is_stored = (out_row >= 0) & (column + 128 * number < kind.columns)
        store_staged(staging, QueryRows(out_row, is_stored, 0, 0, 0), targets, None, 128 * number)
    return step
