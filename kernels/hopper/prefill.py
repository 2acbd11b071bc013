"""Attention of 128 queries of one head over expanded keys and values.

Two warpgroups take 64 queries each, and a warp copies tiles into a ring. A warpgroup starts the next tile's scores and
this tile's values together, and one's softmax runs under the other's products.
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
from ..steps.plan import Tiles, join_team
from ..steps.queries import Block, QueryRows, Visible, find_rows, load_visible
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
    across,
    allocate_tiles,
    arrive_together,
    await_queries,
    copy_queries,
    copy_tile,
    down,
    make_barriers,
    product_layout,
    release_merge,
    stage_result,
    store_staged,
    sync_warps,
    take_work,
)


class Ring(NamedTuple):
    """Each has an entry for each stage."""

    tiles: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class Side(NamedTuple):
    """One warpgroup's queries."""

    q: gl.shared_memory_descriptor
    q_rope: gl.shared_memory_descriptor
    rows: QueryRows
    visible: Visible
    first_tile: gl.tensor
    interior: tuple


@gluon.jit
def prefill_attention(
    spec: gl.constexpr, scoring: Scoring, cache: Cache, bounds: Bounds, plan: Teams, results: Results
) -> None:
    release_merge()
    member = join_team(spec, plan, results)
    block, tiles, _, _ = take_work(spec, plan, bounds, results, member, 0, product_layout(spec.keys))
    q = allocate_tiles(spec, [64, spec.content.width]), allocate_tiles(spec, [64, spec.content.width])
    key_tiles = allocate_tiles(spec, [spec.stages, spec.keys, spec.content.width])
    value_tiles = allocate_tiles(spec, [spec.stages, spec.keys, spec.value.width])
    q_rope, rope_tiles = (None, None), None
    if spec.rope is not None:
        q_rope = allocate_tiles(spec, [64, spec.rope.width]), allocate_tiles(spec, [64, spec.rope.width])
        rope_tiles = allocate_tiles(spec, [spec.stages, spec.keys, spec.rope.width])
    full = make_barriers(spec.stages, 1), make_barriers(spec.stages, 1)
    keys = Ring(key_tiles, rope_tiles, full[0], make_barriers(spec.stages, 2))
    values = Ring(value_tiles, None, full[1], make_barriers(spec.stages, 2))
    fence_async_shared()
    gl.warp_specialize(
        [
            (attend_side, (spec, scoring, bounds, results, block, tiles, keys, values, q[0], q_rope[0], 0)),
            (attend_side, (spec, scoring, bounds, results, block, tiles, keys, values, q[1], q_rope[1], 64)),
            (copy_tiles, (spec, cache, block, tiles, keys, values)),
        ],
        spec.schedule.worker_warps,
        spec.schedule.worker_registers,
    )


@gluon.jit
def await_turn(barriers: gl.shared_memory_descriptor, step: gl.tensor, FLIP: gl.constexpr = 0) -> None:
    """With `FLIP`, the first turn of each stage passes at once."""
    mbarrier.wait(barriers.index(step % barriers.shape[0]), (step // barriers.shape[0] & 1) ^ FLIP)


@gluon.jit
def copy_tiles(spec: gl.constexpr, cache: Cache, block: Block, tiles: Tiles, keys: Ring, values: Ring) -> None:
    for step in range(tiles.last - tiles.first):
        stage, head = step % spec.stages, block.head.to(gl.int32)
        row = (block.sequence * cache.content.page_rows + (tiles.first + step) * spec.keys).to(gl.int32)
        await_turn(keys.free, step, 1)
        mbarrier.expect(keys.full.index(stage), 2 * spec.keys * spec.key_width)
        copy_tile(
            cache.content.tiles, [row, head * spec.content.width], keys.full.index(stage), keys.tiles.index(stage)
        )
        if spec.rope is not None:
            copy_tile(cache.rope.tiles, [row, 0], keys.full.index(stage), keys.rope.index(stage))
        await_turn(values.free, step, 1)
        full = values.full.index(stage)
        mbarrier.expect(full, 2 * spec.keys * spec.value.width)
        copy_tile(cache.value.tiles, [row, head * spec.value.width], full, values.tiles.index(stage))


@gluon.jit
def attend_side(
    spec: gl.constexpr, scoring: Scoring, bounds: Bounds, results: Results, block: Block, tiles: Tiles, keys: Ring,
    values: Ring, q: gl.shared_memory_descriptor, q_rope: gl.shared_memory_descriptor, FIRST_ROW: gl.constexpr,
) -> None:  # fmt: skip
    OUTPUTS: gl.constexpr = product_layout(spec.value.width)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, OUTPUTS, 2)
    copy_queries(spec, block, scoring.q, q, FIRST_ROW)
    if spec.rope is not None:
        copy_queries(spec, block, scoring.q_rope, q_rope, FIRST_ROW)
    rows = find_rows(spec, block, FIRST_ROW + down(64, product_layout(spec.keys)))
    visible = load_visible(bounds, block, rows)
    side = Side(q, q_rope, rows, visible, tiles.first, find_interior(spec, bounds, rows, visible, tiles))
    await_queries()

    row_max = gl.full([64], -float("inf"), gl.float32, rows.number.type.layout)
    row_sum, acc = gl.zeros_like(row_max), gl.zeros([64, spec.value.width], gl.float32, OUTPUTS)
    steps = tiles.last - tiles.first
    if steps > 0:
        pending, words = start_scores(spec, bounds, side, keys, steps * 0)
        score = finish_scores(spec, scoring, bounds, side, keys, steps * 0, pending, words, 0)
        probabilities, rescale, row_max = advance_softmax(spec, score, scoring.scale, row_max)
        row_sum = row_sum * rescale + gl.sum(probabilities, 1)
        operand = gl.convert_layout(probabilities.to(spec.element), OPERAND)
        for step in range(1, steps):
            pending, words = start_scores(spec, bounds, side, keys, step)
            await_turn(values.full, step - 1)
            mixed = warpgroup_mma(operand, values.tiles.index((step - 1) % spec.stages), acc, is_async=True)
            score = finish_scores(spec, scoring, bounds, side, keys, step, pending, words, 1)
            probabilities, rescale, row_max = advance_softmax(spec, score, scoring.scale, row_max)
            row_sum = row_sum * rescale + gl.sum(probabilities, 1)
            acc, operand = warpgroup_mma_wait(0, deps=[mixed, operand])
            arrive_together(values.free.index((step - 1) % spec.stages))
            acc *= gl.convert_layout(rescale, gl.SliceLayout(1, OUTPUTS))[:, None]
            operand = gl.convert_layout(probabilities.to(spec.element), OPERAND)
        await_turn(values.full, steps - 1)
        acc = warpgroup_mma(operand, values.tiles.index((steps - 1) % spec.stages), acc)

    factor = gl.convert_layout(finish_softmax(spec, results, rows, tiles, row_max, row_sum), gl.SliceLayout(1, OUTPUTS))
    rows = find_rows(spec, block, FIRST_ROW + down(64, OUTPUTS))
    if not tiles.whole:
        factor = store_peaks(spec, results, rows, tiles, gl.max(gl.abs(acc), 1), factor)
    sync_warps()
    result, rows = acc * factor[:, None], find_rows(spec, block, FIRST_ROW + down(64, LINES))
    targets = stage_result(spec, results, rows, tiles, result, q)
    store_staged(q, rows, targets, gl.convert_layout(row_sum, rows.number.type.layout) == 0)


@gluon.jit
def start_scores(spec: gl.constexpr, bounds: Bounds, side: Side, keys: Ring, step: gl.tensor) -> tuple:
    """The pending product, and the tile's selection."""
    words = load_selection(spec, bounds, side.rows, (side.first_tile + step).to(spec.index_type) * spec.keys)
    await_turn(keys.full, step)
    stage, score = step % spec.stages, gl.zeros([64, spec.keys], gl.float32, product_layout(spec.keys))
    score = warpgroup_mma(side.q, keys.tiles.index(stage).permute((1, 0)), score, use_acc=False, is_async=True)
    if spec.rope is not None:
        score = warpgroup_mma(side.q_rope, keys.rope.index(stage).permute((1, 0)), score, is_async=True)
    return score, words


@gluon.jit
def finish_scores(
    spec: gl.constexpr, scoring: Scoring, bounds: Bounds, side: Side, keys: Ring, step: gl.tensor, pending: gl.tensor,
    words: gl.tuple, LATER_PRODUCTS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    score = warpgroup_mma_wait(LATER_PRODUCTS, deps=[pending])
    arrive_together(keys.free.index(step % spec.stages))
    score = scoring.change_scores(score, scoring.scale, scoring.softcap)
    first_interior, interior_count = side.interior
    tile = side.first_tile + step
    first_key, lane = tile.to(spec.index_type) * spec.keys, across(spec.keys, product_layout(spec.keys))
    if (tile < first_interior) | (tile >= first_interior + interior_count):
        score = hide_keys(spec, bounds, side.rows, side.visible, score, first_key + lane)
    return score if bounds.bits.base is None else hide_unselected(score, words, first_key, lane)
