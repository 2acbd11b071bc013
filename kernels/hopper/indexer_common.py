"""What the two kernels of an indexer's scores share. A product is 64 keys by the heads of a warpgroup's queries."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..steps.arguments import Bounds, Cache, Matrices, PerQuery
from ..steps.queries import Block, QueryRows, address_of, find_queries, find_span, load_visible
from .common import across, copy_layout, copy_rows, down
from .threads import from_lane


@gluon.jit
def own_queries(spec: gl.constexpr, bounds: Bounds, blocks: gl.tensor, splits: gl.tensor) -> tuple:
    """Later blocks see more keys, so they start first. Every warp holds all rows, to reduce them with no barrier."""
    EVERY_WARP: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, gl.num_warps()], [0, 1])
    number = blocks - 1 - (gl.program_id(0) // splits).to(spec.index_type)
    return find_queries(bounds, number, gl.minimum(down(32, EVERY_WARP), spec.rows - 1), spec.rows)


@gluon.jit
def own_stages(spec: gl.constexpr, bounds: Bounds, block: Block, rows: QueryRows, splits: gl.tensor) -> tuple:
    """The first key and the count of this program's stages. Splits take turns, so the first needs no row's end."""
    low, high = find_span(bounds, load_visible(bounds, block, rows))
    first = low // spec.keys + gl.program_id(0) % splits
    return first.to(spec.index_type) * spec.keys, gl.cdiv(gl.maximum(gl.cdiv(high, spec.keys) - first, 0), splits)


@gluon.jit
def look_up_page(spec: gl.constexpr, cache: Cache, bounds: Bounds, block: Block, key: gl.tensor) -> gl.tensor:
    """Each thread may ask for another key, so one load serves many tiles."""
    if cache.table.base is None:
        page = block.sequence
    else:
        table_row = cache.table.base + block.sequence * cache.table.by_row
        is_listed = (key < bounds.key_limit) & (block.sequence < bounds.sequences)
        page = gl.load(table_row + key // spec.paging.page_size * cache.table.by_column, is_listed, -1)
    return page


@gluon.jit
def page_in_lane(cache: Cache, pages: gl.tensor, lane: gl.tensor) -> gl.tensor:
    """-1 if it does not exist."""
    return from_lane(gl.where((pages >= 0) & (pages < cache.pages), pages, -1).to(gl.int32), lane)


@gluon.jit
def find_pairs(spec: gl.constexpr, block: Block, column: gl.tensor, GROUP: gl.constexpr) -> QueryRows:
    """A product's columns are heads of queries. A thread holds two of every eight, and these are of one query."""
    RUN: gl.constexpr = 8 // spec.queries
    query = block.number * spec.rows + GROUP * spec.queries + column % 8 // RUN
    head = (column // 8 * RUN + column % RUN).to(spec.index_type)
    is_pair = (query < block.query_count) & (head < spec.heads)
    return QueryRows(query, is_pair, block.batch, block.first_token + query, head)


@gluon.jit
def eighths_of(tile: gl.tensor) -> gl.tuple:
    """Every eight columns, as they lie in the registers."""
    if tile.shape[1] == 8:
        parts = (tile,)
    else:
        left, right = tile.reshape(64, 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        parts = eighths_of(left) + eighths_of(right)
    return parts


@gluon.jit
def weigh_heads(product: gl.tensor, weight: gl.tensor) -> gl.tensor:
    """Up to eight columns, which are still to be summed by `sum_runs`."""
    product = gl.maximum(product, 0.0, propagate_nan=tl.PropagateNan.ALL)
    parts, factors = eighths_of(product), eighths_of(gl.broadcast(weight[None, :], product)[0])
    total = parts[0] * factors[0]
    for number in gl.static_range(1, len(parts)):
        total = gl.fma(parts[number], factors[number], total)
    return total


@gluon.jit
def sum_runs(spec: gl.constexpr, total: gl.tensor) -> gl.tensor:
    """`[keys, queries]`."""
    return gl.sum(total.reshape(64, spec.queries, 8 // spec.queries), 2)


@gluon.jit
def fetch_queries(
    spec: gl.constexpr, q: PerQuery, block: Block, target: gl.shared_memory_descriptor, GROUP: gl.constexpr
) -> None:
    COPIES: gl.constexpr = copy_layout(spec.content.width, 128 // spec.element.primitive_bitwidth)
    pairs = find_pairs(spec, block, down(spec.pairs, COPIES), GROUP)
    row, column = address_of(q, pairs).to(gl.pointer_type(spec.element)), across(spec.content.width, COPIES)
    copy_rows(target, row[:, None] + column[None, :], mask=pairs.is_query[:, None])


@gluon.jit
def load_head_weights(spec: gl.constexpr, weights: PerQuery, block: Block, GROUP: gl.constexpr) -> tuple:
    """Each column's weight, and a product of zeros."""
    DEPTH: gl.constexpr = 256 // spec.element.primitive_bitwidth
    PRODUCTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, spec.pairs, DEPTH])
    columns = find_pairs(spec, block, across(spec.pairs, PRODUCTS), GROUP)
    weight = gl.load(address_of(weights, columns), mask=columns.is_query, other=0.0).to(gl.float32)
    return weight, gl.zeros([64, spec.pairs], gl.float32, PRODUCTS)


@gluon.jit
def score_addresses(
    spec: gl.constexpr, scores: Matrices, bounds: Bounds, block: Block, key: gl.tensor, GROUP: gl.constexpr
) -> tuple:
    """Of a tile of keys, and their mask. Rows are padded to whole stages, and the selection applies the bounds."""
    SCORES: gl.constexpr = key.type.layout.parent
    own = find_pairs(spec, block, across(spec.queries, SCORES) * (8 // spec.queries), GROUP)
    row = scores.base + (own.batch * bounds.tokens + own.token) * scores.by_row
    return row[None, :] + key[:, None], own.is_query[None, :]
