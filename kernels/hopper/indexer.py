"""An indexer's scores in a prefill. Three warpgroups hold a few queries each, and share the tiles that a fourth copies.

A sum over heads takes nearly as long as its product, so it runs under the other two warpgroups' products.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ..steps.arguments import Bounds, Cache, Matrices, PerQuery
from ..steps.paging import locate, look_up, open_keys, row_addresses, scale_addresses
from ..steps.queries import Block, QueryRows, address_of, find_queries, find_span, load_visible
from ..steps.scores import share_of_tiles, sum_heads
from .common import (
    ROWS_IN_EVERY_WARP,
    UNSWIZZLED,
    across,
    arrive_together,
    await_queries,
    await_turn,
    copy_layout,
    copy_rows,
    down,
    make_barriers,
)

# The columns of one warpgroup's product. Each is one head of one query.
PAIRS = gl.constexpr(128)


class KeyRing(NamedTuple):
    """Each has an entry for each stage."""

    tiles: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def prefill_scores(
    spec: gl.constexpr, q: PerQuery, weights: PerQuery, cache: Cache, bounds: Bounds, scores: Matrices,
    blocks: gl.tensor, splits: gl.tensor,
) -> None:  # fmt: skip
    own_block = blocks - 1 - gl.program_id(0).to(spec.index_type)
    block, rows = find_queries(bounds, own_block, gl.minimum(down(32, ROWS_IN_EVERY_WARP), spec.rows - 1), spec.rows)
    low, high = find_span(bounds, load_visible(bounds, block, rows))
    span = share_of_tiles(spec, low, high, splits)
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, spec.element.primitive_bitwidth, rank=2)
    queries = gl.allocate_shared_memory(spec.element, [3, PAIRS, spec.content.width], LAYOUT)
    tiles = gl.allocate_shared_memory(spec.element, [spec.stages, 64, spec.content.width], LAYOUT)
    scales = gl.allocate_shared_memory(gl.float32, [spec.stages, 64], UNSWIZZLED) if spec.content.groups else None
    # Each copying thread arrives once its own rows have landed.
    ring = KeyRing(tiles, scales, make_barriers(spec.stages, 128), make_barriers(spec.stages, 3))
    gl.warp_specialize(
        [
            (score_queries, (spec, q, weights, bounds, scores, block, span, ring, queries, 0)),
            (score_queries, (spec, q, weights, bounds, scores, block, span, ring, queries, 1)),
            (score_queries, (spec, q, weights, bounds, scores, block, span, ring, queries, 2)),
            (copy_keys, (spec, cache, block, high, span, ring)),
        ],
        spec.schedule.worker_warps,
        spec.schedule.worker_registers,
    )


@gluon.jit
def copy_keys(spec: gl.constexpr, cache: Cache, block: Block, high: gl.tensor, span: gl.tuple, ring: KeyRing) -> None:
    LAYOUT: gl.constexpr = copy_layout(spec.content.width, 128 // spec.element.primitive_bitwidth)
    first_tile, last_tile = span
    keys = open_keys(cache, block.sequence, 0, high, down(64, LAYOUT))
    scaled = open_keys(cache, block.sequence, 0, high, gl.arange(0, 64, gl.BlockedLayout([1], [32], [4], [0])))
    next_entry = look_up(spec, cache, keys, first_tile * 64, first_tile < last_tile)
    for step in range(last_tile - first_tile):
        first_key, stage = (first_tile + step).to(spec.index_type) * 64, step % spec.stages
        entry, next_entry = next_entry, look_up(spec, cache, keys, first_key + 64, first_tile + step + 1 < last_tile)
        places = locate(spec, cache, entry, first_key, keys.lane, first_key + keys.lane < high)
        row = row_addresses(spec.content, cache.content, places).to(gl.pointer_type(spec.element))
        await_turn(ring.free, step, 1)
        addresses = row[:, None] + across(spec.content.width, LAYOUT)[None, :]
        copy_rows(ring.tiles.index(stage), addresses, mask=places.stored[:, None])
        if spec.content.groups:
            if spec.paging.addressing == "keys":
                own_entry = look_up(spec, cache, scaled, first_key, first_key < high)
            else:
                own_entry = entry
            own = locate(spec, cache, own_entry, first_key, scaled.lane, first_key + scaled.lane < high)
            copy_rows(ring.scales.index(stage), scale_addresses(spec.content, cache, own), mask=own.stored)
        async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def find_pairs(spec: gl.constexpr, block: Block, pair: gl.tensor, GROUP: gl.constexpr) -> QueryRows:
    query = block.number * spec.rows + (GROUP * PAIRS + pair) // spec.padded_heads
    head = (pair % spec.padded_heads).to(spec.index_type)
    is_pair = (query < block.query_count) & (head < spec.heads)
    return QueryRows(query, is_pair, block.batch, block.first_token + query, head)


@gluon.jit
def score_queries(
    spec: gl.constexpr, q: PerQuery, weights: PerQuery, bounds: Bounds, scores: Matrices, block: Block, span: gl.tuple,
    ring: KeyRing, queries: gl.shared_memory_descriptor, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    PER_THREAD: gl.constexpr = 128 // spec.element.primitive_bitwidth
    COPIES: gl.constexpr = copy_layout(spec.content.width, PER_THREAD)
    PRODUCTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAIRS, 2 * PER_THREAD])
    pairs = find_pairs(spec, block, down(PAIRS, COPIES), GROUP)
    row, column = address_of(q, pairs).to(gl.pointer_type(spec.element)), across(spec.content.width, COPIES)
    copy_rows(queries.index(GROUP), row[:, None] + column[None, :], mask=pairs.is_query[:, None])
    columns = find_pairs(spec, block, across(PAIRS, PRODUCTS), GROUP)
    weight = gl.load(address_of(weights, columns), mask=columns.is_query, other=0.0).to(gl.float32)
    nothing = gl.zeros([64, PAIRS], gl.float32, PRODUCTS)
    SCORES: gl.constexpr = sum_heads(spec, nothing, weight).type.layout
    own = find_pairs(spec, block, across(PAIRS // spec.padded_heads, SCORES) * spec.padded_heads, GROUP)
    first_tile, last_tile = span
    key = first_tile.to(spec.index_type) * 64 + down(64, SCORES)
    targets = (scores.base + (own.batch * bounds.tokens + own.token) * scores.by_row)[None, :] + key[:, None]
    await_queries()
    score = gl.zeros(targets.shape, gl.float32, SCORES)
    for step in range(last_tile - first_tile):
        stage = step % spec.stages
        await_turn(ring.full, step)
        fence_async_shared()
        operand = queries.index(GROUP).permute((1, 0))
        pending = warpgroup_mma(ring.tiles.index(stage), operand, nothing, use_acc=False, is_async=True)
        # The fence waits for stores, so a tile's follow the next one's fence.
        gl.store(targets + 64 * (step - 1), score, mask=own.is_query[None, :] & (step > 0))
        scale = ring.scales.index(stage).load(key.type.layout)[:, None] if spec.content.groups else 1.0
        product = warpgroup_mma_wait(0, deps=[pending])
        arrive_together(ring.free.index(stage))
        score = sum_heads(spec, product, weight) * scale
    gl.store(targets + 64 * (last_tile - first_tile - 1), score, mask=own.is_query[None, :] & (last_tile > first_tile))
