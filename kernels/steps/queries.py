"""Finds a program's queries, and the keys that they see. A row is one head of one query, and a block a tile of rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Bounds, Computed, PerQuery


class Block(NamedTuple):
    sequence: tl.tensor
    number: tl.tensor  # within its sequence
    batch: tl.tensor
    first_token: tl.tensor
    query_count: tl.tensor  # of the whole sequence
    head: tl.tensor  # where keys are per head


class QueryRows(NamedTuple):
    number: tl.tensor  # within their sequence
    is_query: tl.tensor
    batch: tl.tensor
    token: tl.tensor
    head: tl.tensor


class Visible(NamedTuple):
    """Each row sees the keys [start, end), less those that the mask hides if the row has holes."""

    start: tl.tensor
    end: tl.tensor
    has_holes: tl.tensor
    any_holes: tl.tensor


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Neither is negative, and without a sign a division takes half the code."""
    return (a.to(tl.uint32) // b.to(tl.uint32)).to(tl.int32)


@triton.jit
def live(is_row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The mask of a tile whose columns may run past `WIDTH`."""
    WHOLE: tl.constexpr = WIDTH // column.shape[0] * column.shape[0] == WIDTH
    return is_row[:, None] if WHOLE else is_row[:, None] & (column < WIDTH)[None, :]


@triton.jit
def start_of(bounds: Bounds, sequence: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(bounds.starts.base + sequence * bounds.starts.by_row), 0), bounds.tokens)


@triton.jit
def search_sequence(bounds: Bounds, block: tl.tensor, HEADS: tl.constexpr, TILE: tl.constexpr) -> tuple:
    """The sequence of `block`, and the block's number within it."""
    if bounds.starts.base is None:
        blocks_per_sequence = tl.cdiv(bounds.tokens * HEADS, TILE)
        sequence, number = block // blocks_per_sequence, block % blocks_per_sequence
    else:
        # Sequence i starts at block start(i) * HEADS // TILE + i. The padding is one more sequence.
        sequence = block * 0
        last = sequence + bounds.sequences
        while sequence < last:
            middle = (sequence + last + 1) // 2
            reached = start_of(bounds, middle) * HEADS // TILE + middle <= block
            sequence, last = tl.where(reached, middle, sequence), tl.where(reached, last, middle - 1)
        number = block - start_of(bounds, sequence).to(block.dtype) * HEADS // TILE - sequence
    return sequence, number


@triton.jit
def describe_block(bounds: Bounds, sequence: tl.tensor, number: tl.tensor, head: tl.tensor, taken: tl.tensor) -> Block:
    """A block that is not `taken` has no queries."""
    if bounds.starts.base is None:
        batch, first_token, count = sequence, 0, bounds.tokens
    else:
        batch, first_token = 0, start_of(bounds, sequence).to(sequence.dtype)
        following = bounds.starts.base + (sequence + 1) * bounds.starts.by_row
        stop = tl.load(following, mask=sequence < bounds.sequences, other=bounds.tokens)
        count = tl.where((number < 0) | (stop < 0), 0, tl.minimum(stop, bounds.tokens) - first_token).to(sequence.dtype)
    return Block(sequence, number, batch, first_token, tl.where(taken, count, 0), head)


@triton.jit
def find_queries(bounds: Bounds, block: tl.tensor, offsets: tl.tensor, TILE: tl.constexpr) -> tuple:
    """For a kernel whose blocks are `TILE` whole queries: the block, and its rows at these `offsets`."""
    sequence, number = search_sequence(bounds, block, 1, TILE)
    found = describe_block(bounds, sequence, number, 0, True)
    row = number * TILE + offsets
    return found, QueryRows(row, row < found.query_count, found.batch, found.first_token + row, 0)


@triton.jit
def find_rows(spec: tl.constexpr, block: Block, offsets: tl.tensor) -> QueryRows:
    row = block.number * spec.rows + offsets
    head = row % spec.heads if spec.value is None else block.head
    return QueryRows(
        row, row // spec.heads < block.query_count, block.batch, block.first_token + row // spec.heads, head
    )


@triton.jit
def address_of(tensor: PerQuery, rows: QueryRows) -> tl.tensor:
    address = tensor.base + rows.batch * tensor.by_batch + rows.token * tensor.by_token
    return address if tensor.by_head is None else address + rows.head * tensor.by_head


@triton.jit
def load_rows(tensor: Computed, rows: QueryRows, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """0 beyond the queries and beyond `WIDTH`. A formula's result is in fp32."""
    if tensor.formula is None:
        addresses = address_of(tensor, rows)[:, None] + column[None, :] * tensor.by_column
        tile = tl.load(addresses, mask=live(rows.is_query, column, WIDTH), other=0)
    else:
        tile = tensor.formula(tensor, rows, column)
    return tile


@triton.jit
def load_bound(bound: PerQuery, rows: QueryRows, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(address_of(bound, rows), mask=rows.is_query, other=0), 0), limit).to(tl.int32)


@triton.jit
def load_visible(bounds: Bounds, block: Block, rows: QueryRows) -> Visible:
    if bounds.key_end.base is None:
        end = tl.where(rows.is_query, bounds.key_limit, 0).to(tl.int32)
    else:
        end = load_bound(bounds.key_end, rows, bounds.key_limit)
    if bounds.starts.base is not None:
        end = tl.where(block.sequence < bounds.sequences, end, 0)
    start = end * 0 if bounds.key_start.base is None else load_bound(bounds.key_start, rows, end)
    has_holes = rows.is_query
    if bounds.holes.base is not None:
        has_holes = tl.load(address_of(bounds.holes, rows), mask=rows.is_query, other=0) != 0
    any_holes = has_holes if len(end.shape) == 0 else tl.max(has_holes.to(tl.int32), 0) != 0
    return Visible(start, end, has_holes, any_holes)


@triton.jit
def find_span(bounds: Bounds, visible: Visible) -> tuple:
    """The keys [low, high) that any row sees."""
    sees, low = visible.start < visible.end, 0
    if bounds.key_start.base is not None:
        low = tl.min(tl.where(sees, visible.start, bounds.key_limit), 0)
    return low, tl.max(tl.where(sees, visible.end, 0), 0)


@triton.jit
def apply_mask(
    spec: tl.constexpr, address: tl.tensor, has_holes: tl.tensor, seen: tl.tensor, score: tl.tensor
) -> tuple:
    """`seen` less the keys that the mask hides, and `score` plus its bias."""
    if spec.visibility.mask == "bool":
        seen &= tl.load(address, mask=seen & has_holes, other=1) != 0
    else:
        bias = tl.load(address, mask=seen & has_holes, other=0.0).to(tl.float32)
        seen &= ~(bias <= spec.visibility.hiding_threshold)
        score += bias
    return seen, score
