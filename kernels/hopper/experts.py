"""The experts' products in a prefill, on tiles of 128 rows by 256 channels: gate and up side by side, or down.

A program stays for many tiles. Two warpgroups multiply 64 rows each, and a third claims tiles, gathers rows and copies
weights. It runs ahead into the next tile while this one's result is stored. To that warpgroup, two e4m3 codes are one
16-bit value.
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

from ..steps.arguments import Matrices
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
    make_barriers,
    product_layout,
    reinterpret,
    store_staged,
    sync_warps,
)

# Every warp holds all experts, so a search among them needs no barrier.
EXPERTS_IN_EVERY_WARP = gl.constexpr(gl.BlockedLayout([8], [32], [4], [0]))
ONE_A_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
CODE_TILES = gl.constexpr(gl.NVMMASharedLayout(128, 8, rank=2))
CODE_PRODUCTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))


class StackedWeights(NamedTuple):
    """For the TMA unit, all experts' weights as one matrix. Codes have an fp32 scale for each 128 x 128."""

    base: gl.tensor
    expert_rows: gl.tensor  # from one expert to the next
    scales: Matrices


class Activations(NamedTuple):
    """Contiguous rows. Codes have an fp32 scale for each 128."""

    base: gl.tensor
    scales: gl.tensor


class TiledOperands(NamedTuple):
    base: gl.tensor
    by_row: gl.tensor
    scales: gl.tensor
    weight: StackedWeights
    up: StackedWeights
    out: Activations


class ProductRing(NamedTuple):
    """For each stage, two halves of the rows, of the weights and of the scales of each, and the barriers once."""

    rows: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    row_scales: gl.shared_memory_descriptor
    weight_scales: gl.shared_memory_descriptor
    out_rows: gl.shared_memory_descriptor  # for as many tiles as stages, where each row's result goes, or -1
    tiles: gl.shared_memory_descriptor  # for as many, the tile's number
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def prefill_experts(
    spec: gl.constexpr, routed: TiledOperands, shared: TiledOperands, order: gl.tensor, starts: gl.tensor,
    tokens: gl.tensor, claims: gl.tensor,
) -> None:  # fmt: skip
    """The shared experts' tiles come first, and `ends` counts up to the last of each kind. `claims` starts at 0."""
    shared_tiles = 0 if shared.base is None else gl.cdiv(tokens, 128) * gl.cdiv(spec.shared.columns, spec.keys)
    blocks = gl.sum(count_blocks(spec, starts, gl.arange(0, spec.padded_experts, EXPERTS_IN_EVERY_WARP))[2], 0)
    ends = shared_tiles, shared_tiles + blocks * gl.cdiv(spec.routed.columns, spec.keys)
    HALVES: gl.constexpr = 2 * spec.stages
    ring = ProductRing(
        allocate_tiles(spec, [HALVES, 64, 64]),
        allocate_tiles(spec, [HALVES, 128, 64]),
        gl.allocate_shared_memory(gl.float32, [spec.stages, 128], UNSWIZZLED) if spec.routed.is_packed else None,
        gl.allocate_shared_memory(gl.float32, [HALVES, 1], UNSWIZZLED) if spec.routed.is_packed else None,
        gl.allocate_shared_memory(gl.int32, [spec.stages, 128], UNSWIZZLED),
        gl.allocate_shared_memory(gl.int32, [spec.stages, 1], UNSWIZZLED),
        # Each thread arrives once its own rows have landed, and one of them again for the weights.
        make_barriers(spec.stages, 129),
        make_barriers(spec.stages, 2),
    )
    STAGED: gl.constexpr = 64 if spec.routed.is_packed else 128
    staging = allocate_tiles(spec, [64, STAGED]), allocate_tiles(spec, [64, STAGED])
    fence_async_shared()
    gl.warp_specialize(
        [
            (multiply_tiles, (spec, routed.out, shared.out, ends, ring, staging[0], 0)),
            (multiply_tiles, (spec, routed.out, shared.out, ends, ring, staging[1], 1)),
            (gather_tiles, (spec, routed, shared, order, starts, tokens, claims, ends, ring)),
        ],
        spec.schedule.worker_warps,
        spec.schedule.worker_registers,
    )


@gluon.jit
def gather_tiles(
    spec: gl.constexpr, routed: TiledOperands, shared: TiledOperands, order: gl.tensor, starts: gl.tensor,
    tokens: gl.tensor, claims: gl.tensor, ends: gl.tuple, ring: ProductRing,
) -> None:  # fmt: skip
    tile, lane = gl.program_id(0), gl.arange(0, 128, ONE_A_THREAD)
    taken, step = 0, 0
    if shared.base is not None:
        BLOCKS: gl.constexpr = (spec.shared.columns + spec.keys - 1) // spec.keys
        while tile < ends[0]:
            token = tile // BLOCKS * 128 + lane
            token = gl.where(token < tokens, token, -1)
            announce_tile(spec, ring, tile, token, taken, step)
            step = gather_tile(spec, spec.shared, shared, ring, token, 1, 0, tile % BLOCKS, taken, step)
            tile, taken = claim_tile(claims), taken + 1
    COLUMN_BLOCKS: gl.constexpr = (spec.routed.columns + spec.keys - 1) // spec.keys
    PAIRS_OF_ROW: gl.constexpr = 1 if spec.activation is None else spec.top_k
    every = gl.arange(0, spec.padded_experts, EXPERTS_IN_EVERY_WARP)
    while tile < ends[1]:
        own = tile - ends[0]
        expert, first, end = sorted_block(spec, starts, own // COLUMN_BLOCKS, every)
        pair = gl.load(order + first + lane, first + lane < end, -1)
        announce_tile(spec, ring, tile, pair, taken, step)
        step = gather_tile(
            spec, spec.routed, routed, ring, pair, PAIRS_OF_ROW, expert, own % COLUMN_BLOCKS, taken, step
        )
        tile, taken = claim_tile(claims), taken + 1
    # A tile past the last, and a step without copies, dismiss the others.
    announce_tile(spec, ring, tile, lane, taken, step)
    async_copy.mbarrier_arrive(ring.full.index(stage_of(spec, step)), increment_count=False)
    mbarrier.arrive(ring.full.index(stage_of(spec, step)))
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def claim_tile(claims: gl.tensor) -> gl.tensor:
    """Tiles take unequal times. Claimed in order, those that share weights or rows still run together."""
    return gl.num_programs(0) + gl.atomic_add(claims, 1, sem="relaxed")


@gluon.jit
def stage_of(spec: gl.constexpr, step: gl.tensor) -> gl.tensor:
    """The stages are a power of two."""
    return step & (spec.stages - 1)


@gluon.jit
def announce_tile(
    spec: gl.constexpr, ring: ProductRing, tile: gl.tensor, out_row: gl.tensor, taken: gl.tensor, step: gl.tensor
) -> None:
    await_turn(ring.free, step, 1)
    ring.out_rows.index(stage_of(spec, taken)).store(out_row)
    ring.tiles.index(stage_of(spec, taken)).store(gl.full([1], tile, gl.int32, ONE_A_THREAD))
    sync_warps()


@gluon.jit
def gather_tile(
    spec: gl.constexpr, kind: gl.constexpr, given: TiledOperands, ring: ProductRing, out_row: gl.tensor,
    RESULTS_OF_ROW: gl.constexpr, expert: gl.tensor, column_block: gl.tensor, taken: gl.tensor, step: gl.tensor,
) -> gl.tensor:  # fmt: skip
    """Channels past an expert's last come from its neighbour or as zeros, and are not stored."""
    STEPS: gl.constexpr = kind.inputs // spec.depth
    rows = ring.out_rows.index(stage_of(spec, taken)).load(gl.SliceLayout(1, copy_layout(64)))
    source = given.base + (rows // RESULTS_OF_ROW).to(spec.index_type) * given.by_row
    source = source[:, None] + across(64, copy_layout(64))[None, :]
    targets = reinterpret(ring.rows, spec.element, [spec.stages, 128, 64], ring.rows.layout)
    halves = given.weight, given.weight if spec.activation is None else given.up
    channels = column_block * spec.keys, column_block * spec.keys + (128 if spec.activation is None else 0)
    if kind.is_packed:
        row_scales, weight_scales = given.scales + (out_row // RESULTS_OF_ROW).to(spec.index_type) * STEPS, ()
        for half in gl.static_range(2):
            scales, block = halves[half].scales, gl.minimum(channels[half], kind.columns - 1) // 128
            start = scales.base + expert * scales.by_matrix + block * scales.by_row
            weight_scales += (start + gl.arange(0, 1, ONE_A_THREAD),)
    for number in range(STEPS):
        stage = step % spec.stages
        await_turn(ring.free, step, 1)
        full = ring.full.index(stage)
        mbarrier.expect(full, 2 * 256 * 64)
        for half in gl.static_range(2):
            corner = [expert * halves[half].expert_rows + channels[half], 64 * number]
            copy_tile(halves[half].base, corner, full, ring.weights.index(2 * stage + half))
        copy_rows(targets.index(stage), source + 64 * number, mask=(rows >= 0)[:, None])
        if kind.is_packed:
            copy_rows(ring.row_scales.index(stage), row_scales + number, mask=out_row >= 0)
            for half in gl.static_range(2):
                copy_rows(ring.weight_scales.index(2 * stage + half), weight_scales[half] + number)
        async_copy.mbarrier_arrive(full, increment_count=False)
        step += 1
    return step


@gluon.jit
def multiply_tiles(
    spec: gl.constexpr, routed: Activations, shared: Activations, ends: gl.tuple, ring: ProductRing,
    staging: gl.shared_memory_descriptor, SIDE: gl.constexpr,
) -> None:  # fmt: skip
    taken, step = 0, 0
    if SIDE and spec.routed.is_packed:
        pass_turn(SIDE)
    tile = await_tile(spec, ring, taken, step)
    if shared.base is not None:
        while tile < ends[0]:
            multiply_tile(spec, spec.shared, shared, ring, staging, tile, taken, step, SIDE)
            taken, step = taken + 1, step + spec.shared.inputs // spec.depth
            tile = await_tile(spec, ring, taken, step)
    while tile < ends[1]:
        multiply_tile(spec, spec.routed, routed, ring, staging, tile - ends[0], taken, step, SIDE)
        taken, step = taken + 1, step + spec.routed.inputs // spec.depth
        tile = await_tile(spec, ring, taken, step)
    if not SIDE and spec.routed.is_packed:
        take_turn(SIDE)


@gluon.jit
def take_turn(SIDE: gl.constexpr) -> None:
    """On hardware barriers, whose numbers lie above those that Triton gives the warpgroups."""
    gl.inline_asm_elementwise("bar.sync 9, 256;" if SIDE else "bar.sync 8, 256;", "=r", [], gl.int32, False, 1)


@gluon.jit
def pass_turn(SIDE: gl.constexpr) -> None:
    gl.inline_asm_elementwise("bar.arrive 8, 256;" if SIDE else "bar.arrive 9, 256;", "=r", [], gl.int32, False, 1)


@gluon.jit
def await_tile(spec: gl.constexpr, ring: ProductRing, taken: gl.tensor, step: gl.tensor) -> gl.tensor:
    await_turn(ring.full, step)
    return gl.sum(ring.tiles.index(stage_of(spec, taken)).load(ONE_A_THREAD), 0)


@gluon.jit
def multiply_tile(
    spec: gl.constexpr, kind: gl.constexpr, out: Activations, ring: ProductRing, staging: gl.shared_memory_descriptor,
    own: gl.tensor, taken: gl.tensor, step: gl.tensor, SIDE: gl.constexpr,
) -> None:  # fmt: skip
    """`own` counts from the first tile of its kind. A side without rows only keeps step with the other."""
    STEPS: gl.constexpr = kind.inputs // spec.depth
    out_rows, is_idle = ring.out_rows.index(stage_of(spec, taken)).slice(64 * SIDE, 64), False
    if SIDE:
        is_idle = gl.max(out_rows.load(gl.BlockedLayout([2], [32], [4], [0])), 0) < 0
    if is_idle:
        for passed in range(step, step + STEPS):
            await_turn(ring.full, passed)
            for _ in gl.static_range(2 * kind.is_packed):
                take_turn(SIDE)
                pass_turn(SIDE)
            arrive_together(ring.free.index(passed % spec.stages))
    else:
        if kind.is_packed:
            halves = multiply_codes(spec, ring, step, STEPS, SIDE)
        else:
            halves = multiply_values(spec, ring, step, STEPS, SIDE)
        out_row = out_rows.load(gl.SliceLayout(1, LINES)).to(gl.int64)
        arrive_together(ring.free.index((step + STEPS - 1) % spec.stages))
        column = own % ((kind.columns + spec.keys - 1) // spec.keys) * spec.keys
        if spec.activation is not None:
            halves = (gated(halves[0], halves[1], spec.activation, kind.limit),)
        if out.scales is not None:
            store_codes(halves[0], out, staging, out_row, out_row * kind.columns + column)
        else:
            for half in gl.static_range(len(halves)):
                first = column + 128 * half
                targets = (out.base + out_row * kind.columns + first).to(gl.pointer_type(gl.int32))
                store_values(halves[half], staging, targets, (out_row >= 0) & (first < kind.columns))


@gluon.jit
def multiply_values(
    spec: gl.constexpr, ring: ProductRing, first: gl.tensor, STEPS: gl.constexpr, SIDE: gl.constexpr
) -> tuple:
    """The sums for each half of the channels. The last stage is left for the caller to free."""
    weights = reinterpret(ring.weights, spec.element, [spec.stages, 256, 64], ring.weights.layout)
    acc = gl.zeros([64, 256], gl.float32, product_layout(256))
    for step in range(first, first + STEPS):
        stage = step % spec.stages
        await_turn(ring.full, step)
        fence_async_shared()
        rows, channels = ring.rows.index(2 * stage + SIDE), weights.index(stage).permute((1, 0))
        # This waits for the step before, and leaves its own product running.
        acc = warpgroup_mma_wait(1, deps=[warpgroup_mma(rows, channels, acc, use_acc=step > first, is_async=True)])
        arrive_together(ring.free.index((step + spec.stages - 1) % spec.stages), step > first)
    return halves_of(warpgroup_mma_wait(0, deps=[acc]))


@gluon.jit
def multiply_codes(
    spec: gl.constexpr, ring: ProductRing, first: gl.tensor, STEPS: gl.constexpr, SIDE: gl.constexpr
) -> tuple:
    """As `multiply_values`. The sides take turns, so that one scales and adds up its product under the other's."""
    rows = reinterpret(ring.rows, gl.float8e4nv, [2 * spec.stages, 64, 128], CODE_TILES)
    weights = reinterpret(ring.weights, gl.float8e4nv, [2 * spec.stages, 128, 128], CODE_TILES)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, CODE_PRODUCTS)
    nothing = gl.zeros([64, 128], gl.float32, CODE_PRODUCTS)
    sums = nothing, nothing
    for number in range(STEPS):
        step = first + number
        stage = stage_of(spec, step)
        mbarrier.wait(ring.full.index(stage), (step & spec.stages != 0).to(gl.int32))
        codes = rows.index(2 * stage + SIDE).load(gl.DotOperandLayout(0, CODE_PRODUCTS, 4))
        added = ()
        for half in gl.static_range(2):
            channels = weights.index(2 * stage + half).permute((1, 0))
            take_turn(SIDE)
            pending = warpgroup_mma(codes, channels, nothing, use_acc=False, is_async=True)
            pass_turn(SIDE)
            scale = ring.row_scales.index(stage).slice(64 * SIDE, 64).load(BY_ROW)
            scale *= ring.weight_scales.index(2 * stage + half).load(BY_ROW)
            product = warpgroup_mma_wait(0, deps=[pending])
            if half:
                arrive_together(ring.free.index(stage), number < STEPS - 1)
            added += (sums[half] + product * scale[:, None],)
        sums = added
    return sums


@gluon.jit
def halves_of(tile: gl.tensor) -> tuple:
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@gluon.jit
def store_values(
    values: gl.tensor, staging: gl.shared_memory_descriptor, targets: gl.tensor, is_stored: gl.tensor
) -> None:
    pieces = (values,) if staging.shape[1] == values.shape[1] else halves_of(values)
    for number in gl.static_range(len(pieces)):
        sync_warps()
        staging.store(pieces[number].to(staging.dtype))
        sync_warps()
        store_staged(staging, QueryRows(0, is_stored, 0, 0, 0), targets, None, staging.shape[1] * number)


@gluon.jit
def store_codes(
    values: gl.tensor, out: Activations, staging: gl.shared_memory_descriptor, out_row: gl.tensor, start: gl.tensor
) -> None:
    """Rounds a group of each row for the next product, as `quantise_rows` would."""
    scale = gl.maximum(gl.max(gl.abs(values), 1), 1e-30) / 448.0
    values *= (1 / scale)[:, None]
    # The products do not keep a NaN code, so the scale carries it.
    scale += gl.sum(values * 0.0, 1)
    sync_warps()
    reinterpret(staging, gl.float8e4nv, [64, 128], CODE_TILES).store(values.to(gl.float8e4nv))
    sync_warps()
    targets = (out.base + start).to(gl.pointer_type(gl.int32))
    store_staged(staging, QueryRows(0, out_row >= 0, 0, 0, 0), targets, None)
    gl.store(out.scales + start // 128, gl.convert_layout(scale, start.type.layout), out_row >= 0)
