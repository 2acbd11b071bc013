"""Online softmax over tiles of keys. A program takes a block of rows and a split of the keys that they see."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..steps.arguments import Bounds, Cache, Pages, Results, Scoring, Teams
from ..steps.paging import (
    Keys,
    as_operand,
    columns_of,
    load_content,
    load_field,
    load_four_bit,
    locate,
    look_up,
    open_keys,
)
from ..steps.plan import MOST_BALANCED, Member, Tiles, join_team, take_block, take_tiles
from ..steps.queries import Block, QueryRows, Visible, address_of, find_rows, live, load_rows, load_visible
from ..steps.softmax import (
    advance_softmax,
    find_interior,
    finish_softmax,
    hide_keys,
    hide_unselected,
    load_selection,
    parts_of,
    store_peaks,
)


class Held(NamedTuple):
    """What stays the same from tile to tile."""

    block: Block
    rows: QueryRows
    visible: Visible
    keys: Keys
    last_tile: tl.tensor
    q: tl.tensor
    q_rope: tl.tensor


class Running(NamedTuple):
    row_max: tl.tensor
    row_sum: tl.tensor
    acc: tl.tensor
    next_entry: tl.tensor  # looking up one tile ahead lets the pipeline start each tile's copy early
    # With bulk copies, a tile's values are multiplied during the next tile's softmax.
    probabilities: tl.tensor
    rescale: tl.tensor
    first_key: tl.tensor


@triton.jit
def attention(
    spec: tl.constexpr, scoring: Scoring, cache: Cache, bounds: Bounds, plan: Teams, results: Results
) -> None:
    member = join_team(spec, plan, results)
    position = member.team * 0
    if spec.balances:
        more = position == 0
        while more:
            position, more = attend_block(spec, scoring, cache, bounds, plan, results, member, position)
    else:
        attend_block(spec, scoring, cache, bounds, plan, results, member, position)


@triton.jit
def attend_block(
    spec: tl.constexpr, scoring: Scoring, cache: Cache, bounds: Bounds, plan: Teams, results: Results, member: Member,
    position: tl.tensor,
) -> tuple:  # fmt: skip
    block, split, position, more = take_block(spec, plan, bounds, member, position, tl.arange(0, MOST_BALANCED))
    rows = find_rows(spec, block, tl.arange(0, spec.rows))
    q = load_rows(scoring.q, rows, columns_of(spec, spec.content), spec.content.width).to(spec.element)
    q_rope = 0
    if spec.rope is not None:
        q_rope = load_rows(scoring.q_rope, rows, columns_of(spec, spec.rope), spec.rope.width).to(spec.element)
    visible = load_visible(bounds, block, rows)
    tiles = take_tiles(spec, plan, bounds, results, member, block, split, visible)
    if spec.warpgroups:
        tiles = Tiles(tiles.low, tiles.high, uniform(tiles.first), uniform(tiles.last), tiles.whole, tiles.first_part)
        more = uniform(more) != 0
    keys = open_keys(cache, block.sequence, tiles.low, tiles.high, tl.arange(0, spec.keys))
    held = Held(block, rows, visible, keys, tiles.last, q, q_rope)

    first, interior_count = (
        find_interior(spec, bounds, rows, visible, tiles) if spec.schedule.interior_loop else (tiles.first, 0)
    )
    state = Running(
        tl.full([spec.rows], -float("inf"), tl.float32),
        tl.zeros([spec.rows], tl.float32),
        tl.zeros([spec.rows, spec.output.padded_width], tl.float32),
        look_up(spec, cache, keys, first * spec.keys, first < tiles.last),
        tl.zeros([spec.rows, spec.keys], tl.float32) if spec.bulk_copies else 0,
        tl.zeros([spec.rows], tl.float32) if spec.bulk_copies else 0,
        (tiles.first * spec.keys).to(tl.int32),
    )
    if spec.schedule.interior_loop:
        for tile in tl.range(first, first + interior_count):
            state = attend_tile(spec, scoring, cache, bounds, held, state, tile, False)
        for edge in tl.range(tiles.first, tiles.last - interior_count):
            tile = tl.where(edge < first, edge, edge + interior_count)
            state = attend_tile(spec, scoring, cache, bounds, held, state, tile, True)
    else:
        # Hoisted, the addresses of the queries' 36 slices would take the registers that the accumulator needs.
        for tile in tl.range(tiles.first, tiles.last, disable_licm=spec.warpgroups):
            state = attend_tile(spec, scoring, cache, bounds, held, state, tile, True)
    acc = state.acc
    if spec.bulk_copies and tiles.first < tiles.last:
        values = copy_expanded(cache, cache.value, block, state.first_key, spec.value.width)
        acc = add_values(spec, acc, state.rescale, state.probabilities, values)
    factor = finish_softmax(spec, results, rows, tiles, state.row_max, state.row_sum)
    store_accumulator(spec, results, rows, tiles, acc, factor)
    return position, more


@triton.jit
def attend_tile(
    spec: tl.constexpr, scoring: Scoring, cache: Cache, bounds: Bounds, held: Held, state: Running, tile: tl.tensor,
    EDGE: tl.constexpr,
) -> Running:  # fmt: skip
    """Only at an `EDGE` may a key be hidden, or its page be missing."""
    row_max, row_sum, acc, next_entry, probabilities, rescale, earlier_key = state
    first_key, lane = tile.to(spec.index_type) * spec.keys, held.keys.lane
    key = first_key + lane
    stored = (key >= held.keys.low) & (key < held.keys.high) if EDGE else lane >= 0
    if cache.table.base is None or (EDGE and spec.schedule.interior_loop):
        entry = look_up(spec, cache, held.keys, first_key, tile < held.last_tile)
    else:
        entry = next_entry if EDGE else tl.minimum(tl.maximum(next_entry, 0), cache.pages - 1)
        next_entry = look_up(spec, cache, held.keys, first_key + spec.keys, tile + 1 < held.last_tile)
    places = locate(spec, cache, entry, first_key, lane, stored, held.block.head, EDGE)

    if spec.bulk_copies:
        content = copy_expanded(cache, cache.content, held.block, first_key, spec.content.width)
        rope = 0 if spec.rope is None else copy_expanded(cache, cache.rope, held.block, first_key, 0)
        values = copy_expanded(cache, cache.value, held.block, earlier_key, spec.value.width)
        earlier_key = first_key.to(tl.int32)
    else:
        if spec.content.four_bit:
            content = load_four_bit(spec, cache, places)
        else:
            content = load_content(spec, cache, places, columns_of(spec, spec.content))
    score = tl.dot(held.q, tl.trans(content), input_precision=spec.precision)
    if spec.rope is not None:
        if not spec.bulk_copies:
            rope = as_operand(spec, load_field(spec.rope, cache.rope, places, columns_of(spec, spec.rope)))
        score = add_rope_scores(spec, score, held.q_rope, rope, bounds.key_limit)
    if spec.bulk_copies:
        acc = add_values(spec, acc, rescale, probabilities, values)

    score = scoring.change_scores(score, scoring.scale, scoring.softcap)
    if EDGE:
        score = hide_keys(
            spec, bounds, held.rows, held.visible, score, key, None if cache.table.base is None else places.stored
        )
    if bounds.bits.base is not None:
        score = hide_unselected(score, load_selection(spec, bounds, held.rows, first_key), first_key, lane)
    new_probabilities, new_rescale, row_max = advance_softmax(spec, score, scoring.scale, row_max)
    row_sum = row_sum * new_rescale + tl.sum(new_probabilities, 1)
    if spec.bulk_copies:
        probabilities, rescale = new_probabilities, new_rescale
    else:
        if spec.value is not None:
            content = load_field(spec.value, cache.value, places, columns_of(spec, spec.value)).to(spec.element)
        acc = add_values(spec, acc, new_rescale, new_probabilities, content)
    return Running(row_max, row_sum, acc, next_entry, probabilities, rescale, earlier_key)


@triton.jit
def add_rope_scores(spec: tl.constexpr, score: tl.tensor, q: tl.tensor, rope: tl.tensor, keys: tl.tensor) -> tl.tensor:
    if spec.warpgroups and spec.rows == 64 and spec.schedule.warps == 8:
        # Triton has every warpgroup compute all of a product that feeds another. It cannot see through sum and branch.
        terms = [score, tl.dot(q, tl.trans(rope))]
        score = tl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=r,r,r", terms, tl.float32, True, 1)
        if keys > 0:
            score = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [score], tl.float32, True, 1)
    else:
        score = tl.dot(q, tl.trans(rope), score, input_precision=spec.precision)
    return score


@triton.jit
def add_values(
    spec: tl.constexpr, acc: tl.tensor, rescale: tl.tensor, probabilities: tl.tensor, values: tl.tensor
) -> tl.tensor:
    return tl.dot(probabilities.to(spec.element), values, acc * rescale[:, None], input_precision=spec.precision)


@triton.jit
def store_accumulator(
    spec: tl.constexpr, results: Results, rows: QueryRows, tiles: Tiles, acc: tl.tensor, factor: tl.tensor
) -> None:
    # A row that saw nothing may have gathered NaN, so it is set to 0 rather than multiplied by it.
    column, unseen = columns_of(spec, spec.output), (factor == 0)[:, None]
    stored = live(rows.is_query, column, spec.output.width)
    if tiles.whole:
        out = address_of(results.out, rows)[:, None] + column[None, :]
        tl.store(out, tl.where(unseen, 0.0, acc * factor[:, None]).to(out.dtype.element_ty), mask=stored)
    else:
        if spec.element != tl.float32:
            factor = store_peaks(spec, results, rows, tiles, tl.max(tl.abs(acc), 1), factor)
        part = results.partial + parts_of(spec, results, rows, tiles)[:, None] * spec.output.width + column[None, :]
        tl.store(part, tl.where(unseen, 0.0, acc * factor[:, None]).to(part.dtype.element_ty), mask=stored)


@triton.jit
def copy_expanded(cache: Cache, pages: Pages, block: Block, key: tl.tensor, BY_HEAD: tl.constexpr) -> tl.tensor:
    row = block.sequence * cache.content.page_rows + key + (block.head * (pages.by_head // BY_HEAD) if BY_HEAD else 0)
    return pages.tiles.load([row.to(tl.int32), 0])


@triton.jit
def uniform(scalar: tl.tensor) -> tl.tensor:
    """All threads hold it, but only a shuffle proves that to ptxas, which may then use its uniform registers."""
    shuffle: tl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return tl.inline_asm_elementwise(shuffle, "=r,r", [scalar.to(tl.int32)], tl.int32, True, 1)
