"""Drops one query's hidden and repeated indices, and turns the rest into slots or into bits."""

import triton
import triton.language as tl

from ..steps.arguments import Bounds, Cache, Matrices, PerQuery
from ..steps.queries import address_of, apply_mask, find_queries, load_visible


@triton.jit
def resolve_selection(
    spec: tl.constexpr, indices: PerQuery, cache: Cache, bounds: Bounds, words: Matrices, slots: tl.tensor,
    biases: tl.tensor, reaches: tl.tensor, k: tl.tensor,
) -> None:  # fmt: skip
    block, query = find_queries(bounds, tl.program_id(0).to(spec.index_type), 0, 1)
    visible, row = load_visible(bounds, block, query), query.batch * bounds.tokens + query.token
    listing, lane = address_of(indices, query), tl.arange(0, spec.keys)
    FINDS_REPEATS: tl.constexpr = not spec.distinct and words.base is None
    if FINDS_REPEATS:
        # Indices that rise from each to the next, as the indexer's do, need no search for repeats.
        disorder = tl.zeros([spec.keys], tl.int32)
        for first in tl.range(1, k, spec.keys):
            compared = query.is_query & (first + lane < k)
            this = tl.load(listing + (first + lane) * indices.by_column, mask=compared, other=-1)
            before = tl.load(listing + (first + lane - 1) * indices.by_column, mask=compared, other=-1)
            disorder |= ((this >= 0) & (this < bounds.key_limit) & ((before < 0) | (before >= this))).to(tl.int32)
        unordered = tl.max(disorder) != 0

    reach = tl.zeros([spec.keys], tl.int32)
    for first in tl.range(0, k, spec.keys):
        place = first + lane
        listed = query.is_query & (place < k)
        key = tl.load(listing + place * indices.by_column, mask=listed, other=-1)
        seen = (key >= visible.start) & (key < visible.end)
        if words.base is not None:
            tl.atomic_or(words.base + row * words.by_row + key // 32, 1 << (key % 32).to(tl.int32), seen, "relaxed")
            reach = tl.maximum(reach, tl.where(seen, key + 1, 0).to(tl.int32))
        else:
            if bounds.mask.base is not None:
                address = address_of(bounds.mask, query) + key.to(tl.int64) * bounds.mask.by_column
                seen, bias = apply_mask(spec, address, visible.has_holes, seen, -0.0)
            if biases is not None:
                tl.store(biases + row * k + place, bias, mask=listed)
            if FINDS_REPEATS and unordered:
                for earlier in tl.range(0, tl.minimum(first + spec.keys, k)):
                    seen &= (key != tl.load(listing + earlier * indices.by_column)) | (place <= earlier)
            if cache.table.base is None:
                slot = block.sequence * cache.page_size + key
            else:
                table_row = cache.table.base + block.sequence * cache.table.by_row
                page = tl.load(table_row + key // spec.paging.page_size * cache.table.by_column, mask=seen, other=-1)
                seen &= (page >= 0) & (page < cache.pages)
                slot = page * spec.paging.page_size + key % spec.paging.page_size
            tl.store(slots + row * k + place, tl.where(seen, slot, -1), mask=listed)
            reach = tl.maximum(reach, tl.where(seen, place + 1, 0))
    tl.store(reaches + row, tl.max(reach), mask=query.is_query)
