"""An indexer's scores, and their top-k."""

import triton
import triton.language as tl

from ..steps.arguments import Bounds, Cache, Computed, Matrices, PerQuery
from ..steps.paging import (
    as_operand,
    columns_of,
    load_cache_scales,
    load_field,
    locate,
    look_up,
    open_keys,
    scale_addresses,
)
from ..steps.queries import QueryRows, Visible, address_of, find_queries, find_span, load_rows, load_visible
from ..steps.selection import apply_bounds, break_ties, find_threshold, load_padded, nth_set_bit, with_flags


@triton.jit
def share_of_tiles(spec: tl.constexpr, low: tl.tensor, high: tl.tensor, splits: tl.tensor) -> tuple:
    """This program's tiles [first, last) of the keys [low, high)."""
    each = tl.cdiv(tl.maximum(tl.cdiv(high, spec.keys) - low // spec.keys, 0), splits)
    first = low // spec.keys + tl.program_id(1) * each
    return first, tl.minimum(first + each, tl.cdiv(high, spec.keys))


@triton.jit
def sum_heads(spec: tl.constexpr, product: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """From `[keys, queries * heads]` to `[keys, queries]`."""
    weighted = tl.maximum(product, 0.0, propagate_nan=tl.PropagateNan.ALL) * weight[None, :]
    return tl.sum(weighted.reshape(spec.keys, weight.shape[0] // spec.padded_heads, spec.padded_heads), 2)


@triton.jit
def indexer_scores(
    spec: tl.constexpr, q: Computed, weights: PerQuery, cache: Cache, key_scales: Matrices, bounds: Bounds,
    scores: Matrices, blocks: tl.tensor, splits: tl.tensor,
) -> None:  # fmt: skip
    """Of a few queries against a split of their keys. Keys are the left operand, so a sum of heads stays in a warp."""
    own_block = blocks - 1 - tl.program_id(0).to(spec.index_type)
    block, rows = find_queries(bounds, own_block, tl.arange(0, spec.rows), spec.rows)
    pair, column = tl.arange(0, spec.rows * spec.padded_heads).to(spec.index_type), columns_of(spec, spec.content)
    query, head = block.number * spec.rows + pair // spec.padded_heads, pair % spec.padded_heads
    pairs = QueryRows(
        query, (query < block.query_count) & (head < spec.heads), block.batch, block.first_token + query, head
    )
    q_operand = tl.trans(as_operand(spec, load_rows(q, pairs, column, spec.content.width)))
    weight = tl.load(address_of(weights, pairs), mask=pairs.is_query, other=0.0).to(tl.float32)

    low, high = find_span(bounds, load_visible(bounds, block, rows))
    first_tile, last_tile = share_of_tiles(spec, low, high, splits)
    score_row = scores.base + (rows.batch * bounds.tokens + rows.token) * scores.by_row
    keys = open_keys(cache, block.sequence, low, high, tl.arange(0, spec.keys))
    next_entry = look_up(spec, cache, keys, first_tile * spec.keys, first_tile < last_tile)
    # Naming the stages pipelines the scales' loads too, and not only those that feed the product.
    for tile in tl.range(first_tile, last_tile, num_stages=spec.stages):
        first_key = tile.to(spec.index_type) * spec.keys
        key = first_key + keys.lane
        entry, next_entry = next_entry, look_up(spec, cache, keys, first_key + spec.keys, tile + 1 < last_tile)
        places = locate(spec, cache, entry, first_key, keys.lane, key < high)
        key_operand = as_operand(spec, load_field(spec.content, cache.content, places, column))
        score = sum_heads(spec, tl.dot(key_operand, q_operand, input_precision=spec.precision), weight)
        if spec.content.groups:
            score *= load_cache_scales(spec.content, scale_addresses(spec.content, cache, places), places.stored)[
                :, None
            ]
        if key_scales.base is not None:
            scale = key_scales.base + places.page * key_scales.by_row + places.offset * key_scales.by_column
            score *= tl.load(scale, mask=places.stored, other=0.0).to(tl.float32)[:, None]
        # Rows of `scores` are padded to whole tiles, and the selection applies the bounds.
        tl.store(score_row[None, :] + key[:, None], score, mask=rows.is_query[None, :])


@triton.jit
def select_topk(
    spec: tl.constexpr, scores: Matrices, sources: tl.tensor, bounds: Bounds, best_scores: Matrices,
    best_keys: tl.tensor, k: tl.tensor,
) -> None:  # fmt: skip
    """Exact top-k of one chunk of one row. After the first round, `sources` has the key of each score.

    The chunk stays in registers while counting finds the k-th value, and the winners become one bit a key. Each place
    in the result then looks up its own bit, so the result is in order of position, ties go to the lowest, and nothing
    varies from run to run.
    """
    TILE: tl.constexpr = max(spec.keys // 8, 64)
    block, query = find_queries(bounds, tl.program_id(0).to(spec.index_type), 0, 1)
    row, first = query.batch * bounds.tokens + query.token, tl.program_id(1) * spec.keys
    start, end, has_holes, _ = load_visible(bounds, block, query)
    end = tl.minimum(end, first + spec.keys)
    visible, score_row = Visible(start, end, has_holes, has_holes), scores.base + row * scores.by_row
    source_row = None if sources is None else sources + row * scores.by_row
    lane = 32 * tl.arange(0, TILE // 32)[:, None] + tl.arange(0, 32)[None, :]

    # All loads start before any is waited for. Tiles past the end are then skipped.
    stored, tiles = (), ()
    for number in tl.static_range(spec.keys // TILE):
        stored += (load_padded(score_row, first + number * TILE + lane, end),)
    least, most = tl.full(lane.shape, float("inf"), tl.float32), tl.full(lane.shape, -float("inf"), tl.float32)
    seen = tl.zeros_like(lane)
    for number in tl.static_range(spec.keys // TILE):
        tile = stored[number]
        if first + number * TILE < end:
            shown, biased = apply_bounds(spec, bounds, query, visible, source_row, tile, first + number * TILE + lane)
            tile = tl.where(shown, biased, -float("inf"))
            least, most = tl.where(shown & (tile < least), tile, least), tl.where(tile > most, tile, most)
            seen += shown.to(tl.int32)
        tiles += (tile,)
    candidates = (
        tl.maximum(end - tl.maximum(start, first), 0) if bounds.mask.base is None and sources is None else tl.sum(seen)
    )
    threshold, reached = find_threshold(tiles, end - first, tl.min(least), tl.max(most), candidates, k)

    winners = tl.zeros([spec.keys // 32], tl.uint32)
    if (reached == k) & (candidates > k):
        for number in tl.static_range(spec.keys // TILE):
            if first + number * TILE < end:
                winners = with_flags(winners, ~(tiles[number] < threshold), number)
    else:
        better = winners
        for again in tl.range(0, tl.cdiv(end - first, TILE)):
            column = first + again * TILE + lane
            score = load_padded(score_row, column, end)
            is_seen, score = apply_bounds(spec, bounds, query, visible, source_row, score, column)
            winners = with_flags(winners, is_seen & ~(score < threshold), again)
            better = with_flags(better, is_seen & ~(score <= threshold), again)
        winners = break_ties(winners, better, k, spec.levels)

    out, found = row * best_scores.by_row + tl.program_id(1) * k, tl.minimum(candidates, k)
    for first_place in tl.range(0, k, spec.rows):
        place = first_place + tl.arange(0, spec.rows)
        key = first + nth_set_bit(winners, place, spec.levels)
        best = apply_bounds(spec, bounds, query, visible, source_row, load_padded(score_row, key, end), key)[1]
        if sources is not None:
            key = tl.load(source_row + key, mask=place < found)
        wanted = query.is_query & (place < k)
        tl.store(best_scores.base + out + place, tl.where(place < found, best, -float("inf")), mask=wanted)
        tl.store(best_keys + out + place, tl.where(place < found, key, -1), mask=wanted)
