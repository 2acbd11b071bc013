"""Combines the splits of each block by their log-sum-exp.

Every split left a share that describes its block, and the programs of a block's shares divide its rows among them.
One kernel holds every tile shape, so that a change of batch size compiles nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..steps.arguments import Results
from ..steps.plan import MOST_SPLITS, SHARE_FIELDS
from ..steps.queries import QueryRows, address_of, quotient
from ..steps.softmax import LN2, exp_of, log_sum_exp, sink_odds


class Share(NamedTuple):
    row_count: tl.tensor
    first_row: tl.tensor
    first_item: tl.tensor  # an item is some rows by a chunk of columns
    splits: tl.tensor
    sharers: tl.tensor  # the splits, and those that had no keys left to take
    first_part: tl.tensor
    first_split_offset: tl.tensor  # the partial results of split 0 lie apart
    tokens: tl.tensor


@triton.jit
def merge_splits(spec: tl.constexpr, results: Results, tokens: tl.tensor, first_split_offset: tl.tensor) -> None:
    share = share_of(spec, load_fields(spec, results, tl.program_id(0)), tokens, first_split_offset)
    if share.row_count > 0:
        if spec.invariant:
            merge_in_groups(spec, results, share, 8)
        elif (share.splits > 8) & (share.splits <= 48):
            merge_in_groups(spec, results, share, 16)
        elif share.splits <= 8:
            merge_in_groups(spec, results, share, 4)
        else:
            merge_at_once(spec, results, share)


@triton.jit
def load_fields(spec: tl.constexpr, results: Results, share: tl.tensor) -> tuple:
    fields = ()
    for number in tl.static_range(6):
        fields += (tl.load(results.shares + share.to(spec.index_type) * SHARE_FIELDS + number, cache_modifier=".cg"),)
    return fields


@triton.jit
def share_of(spec: tl.constexpr, fields: tl.tuple, tokens: tl.tensor, first_split_offset: tl.tensor) -> Share:
    row_count, first_row, own_split, splits, first_part, sharers = fields
    first_row, first_part = first_row.to(spec.index_type), first_part.to(spec.index_type)
    # Neighbouring programs run on different multiprocessors, so they take neighbouring items.
    first_item = tl.program_id(1) * sharers + own_split
    return Share(row_count, first_row, first_item, splits, sharers, first_part, first_split_offset, tokens)


@triton.jit
def merge_in_groups(spec: tl.constexpr, results: Results, share: Share, GROUP: tl.constexpr) -> None:
    """Each thread sums its own values over a `GROUP` of splits at a time, since sums across warps are slow."""
    COLUMNS: tl.constexpr = min(spec.half, 256)
    ROWS: tl.constexpr = min(8192 // GROUP // COLUMNS, 16)
    CHUNKS: tl.constexpr = (spec.width + COLUMNS - 1) // COLUMNS
    items = tl.maximum(tl.cdiv(share.row_count, ROWS), 1) * CHUNKS
    for item in tl.range(share.first_item, items, share.sharers * tl.num_programs(1)):
        row, first_column = item // CHUNKS * ROWS + tl.arange(0, ROWS), item % CHUNKS * COLUMNS
        is_row, column = row < share.row_count, first_column + tl.arange(0, COLUMNS)
        row_max, row_sum = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        merged = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in tl.range(0, share.splits, GROUP):
            new_max, loaded = row_max, ()
            for ahead in tl.static_range(GROUP):
                split = tl.where(first == 0, share.first_split_offset, first) if ahead == 0 else first
                part = share.first_part + row * results.part_stride + split
                is_part = is_row & (first + ahead < share.splits)
                loaded += (load_split(spec, results, part, is_part, first_column, column[None, :], ahead),)
            for ahead in tl.static_range(GROUP):
                new_max = tl.maximum(new_max, loaded[ahead][0])
            pivot = tl.where(new_max == -float("inf"), 0.0, new_max)
            rescale = exp_of(spec, row_max - pivot)
            row_sum, merged, row_max = row_sum * rescale, merged * rescale[:, None], new_max
            for ahead in tl.static_range(GROUP):
                lse, own_sum, peak, values = loaded[ahead]
                weight = exp_of(spec, lse - pivot) * own_sum
                row_sum += weight
                merged += values.to(tl.float32) * (weight * peak)[:, None]
        rows = find_merged_rows(spec, results, share, row, row < share.row_count)
        store_merged(spec, results, rows, first_column, column, merged, row_max, row_sum)


@triton.jit
def merge_at_once(spec: tl.constexpr, results: Results, share: Share) -> None:
    """For many splits: one row's at a time."""
    COLUMNS: tl.constexpr = min(spec.half, 32)
    CHUNKS: tl.constexpr = (spec.width + COLUMNS - 1) // COLUMNS
    for item in tl.range(share.first_item, tl.maximum(share.row_count, 1) * CHUNKS, share.sharers * tl.num_programs(1)):
        row, first_column = item // CHUNKS, item % CHUNKS * COLUMNS
        column, split = first_column + tl.arange(0, COLUMNS), tl.arange(0, MOST_SPLITS)
        part = share.first_part + row * results.part_stride + tl.where(split == 0, share.first_split_offset, split)
        is_part = (row < share.row_count) & (split < share.splits)
        lse, own_sum, peak, values = load_split(spec, results, part, is_part, first_column, column[None, :], 0)
        row_max = tl.max(lse)
        weight = exp_of(spec, lse - tl.where(row_max == -float("inf"), 0.0, row_max)) * own_sum
        row_sum = tl.sum(weight)
        merged = tl.sum(values.to(tl.float32) * (weight * peak)[:, None], 0)
        rows = find_merged_rows(spec, results, share, row, row < share.row_count)
        store_merged(spec, results, rows, first_column, column, merged, row_max, row_sum)


@triton.jit
def load_split(
    spec: tl.constexpr, results: Results, part: tl.tensor, is_part: tl.tensor, first_column: tl.tensor,
    column: tl.tensor, AHEAD: tl.constexpr,
) -> tuple:  # fmt: skip
    """The log-sum-exp, sum, peak and values that lie `AHEAD` of `part`. A biased split left its maximum and its sum."""
    STEP: tl.constexpr = 2 if spec.biased else 1
    lse = tl.load(results.partial_lse + STEP * part + STEP * AHEAD, mask=is_part, other=-float("inf"))
    own_sum = tl.load(results.partial_lse + 2 * part + (2 * AHEAD + 1), is_part, 0.0) if spec.biased else 1.0
    # A chunk of columns lies in one half of a row, which has one peak.
    half = (first_column >= spec.width // 2).to(tl.int32)
    peak = tl.load(results.partial_peaks + 2 * part + half + 2 * AHEAD, is_part, 0.0) if spec.narrow else 1.0
    addresses = results.partial + part[:, None] * spec.width + column + AHEAD * spec.width
    return lse, own_sum, peak, tl.load(addresses, mask=within_row(spec, is_part[:, None], column), other=0.0)


@triton.jit
def within_row(spec: tl.constexpr, wanted: tl.tensor, column: tl.tensor) -> tl.tensor:
    return wanted if spec.width == 2 * spec.half else wanted & (column < spec.width)


@triton.jit
def find_merged_rows(
    spec: tl.constexpr, results: Results, share: Share, row: tl.tensor, wanted: tl.tensor
) -> QueryRows:
    number = share.first_row + (row * results.heads if spec.per_head else row)
    query = number // results.heads if spec.wide else quotient(number, results.heads)
    batch = query // share.tokens if spec.wide else quotient(query, share.tokens)
    return QueryRows(row, wanted, batch, query - batch * share.tokens, number - query * results.heads)


@triton.jit
def store_merged(
    spec: tl.constexpr, results: Results, rows: QueryRows, first_column: tl.tensor, column: tl.tensor,
    merged: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
) -> None:  # fmt: skip
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    lse, factor = log_sum_exp(spec, row_max, row_sum), 1 / row_sum
    if results.sinks.base is not None:
        factor *= tl.where(
            row_max == -float("inf"), 0.0, 1 / (1 + sink_odds(spec, results, rows, row_max, lse, factor))
        )
    out, is_row = address_of(results.out, rows), rows.is_query
    if len(is_row.shape) > 0:
        out, factor, is_row = out[:, None], factor[:, None], is_row[:, None]
    tl.store(out + column, (merged * factor).to(out.dtype.element_ty), mask=within_row(spec, is_row, column))
    tl.store(address_of(results.lse, rows), lse if spec.biased else lse * LN2, mask=rows.is_query & (first_column == 0))
