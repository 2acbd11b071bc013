"""Routed experts, whose weights are read in place. A pair is one token together with one of its `top_k` experts."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..steps.arguments import Matrices, WeightPointers
from ..steps.experts import (
    gate_and_up_channels,
    gated,
    load_ids,
    nth_pairs,
    scan_pairs,
    sorted_block,
    split_gate_and_up,
)
from ..steps.products import fp8_product, packed_product
from ..steps.queries import live


class ExpertOperands(NamedTuple):
    """Rows and their scales, the gate's or the down projection's `weight`, and the results."""

    base: tl.tensor
    by_row: tl.tensor
    by_column: tl.tensor
    scales: tl.tensor
    weight: WeightPointers
    up: WeightPointers
    out: tl.tensor


class ExpertTile(NamedTuple):
    expert: tl.tensor
    source_row: tl.tensor
    out_row: tl.tensor
    is_row: tl.tensor
    column_block: tl.tensor
    skipped: tl.tensor  # inputs, where the shared experts' down projection is cut into parts


@triton.jit
def sort_pairs(spec: tl.constexpr, ids: Matrices, order: tl.tensor, starts: tl.tensor, pairs: tl.tensor) -> None:
    """A counting sort without atomics: each program lists the pairs of one expert, after those of all lower ones."""
    expert, lower = tl.program_id(0), tl.zeros([spec.keys], tl.int32)
    for first in tl.range(0, pairs, spec.keys):
        chosen = load_ids(spec, ids, first + tl.arange(0, spec.keys), pairs)
        lower += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    place = tl.sum(lower)
    tl.store(starts + expert, place)
    for first in tl.range(0, pairs, spec.keys):
        pair = first + tl.arange(0, spec.keys)
        mine = (load_ids(spec, ids, pair, pairs) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(mine, 0) - 1, pair, mask=mine != 0)
        place += tl.sum(mine)
    tl.store(starts + spec.experts, place, mask=expert == spec.experts - 1)


@triton.jit
def project_experts(
    spec: tl.constexpr, routed: ExpertOperands, shared: ExpertOperands, ids: Matrices, order: tl.tensor,
    starts: tl.tensor, tokens: tl.tensor,
) -> None:  # fmt: skip
    """Gate and up with the activation, or down. The shared experts' tiles come first in the same launch."""
    program, lane = tl.program_id(0), tl.arange(0, spec.rows)
    if shared.base is not None:
        BLOCKS: tl.constexpr = (spec.shared.columns + spec.keys - 1) // spec.keys
        shared_programs = tl.cdiv(tokens, spec.rows) * (spec.shared.parts * BLOCKS)
        if program < shared_programs:
            token = (program // (spec.shared.parts * BLOCKS) * spec.rows + lane).to(tl.int64)
            part = (program // BLOCKS % spec.shared.parts).to(tl.int64)
            out_row, skipped = token * spec.shared.parts + part, part * spec.shared.inputs
            project_tile(
                spec, spec.shared, shared, ExpertTile(0, token, out_row, token < tokens, program % BLOCKS, skipped)
            )
            return
        program -= shared_programs
    COLUMN_BLOCKS: tl.constexpr = (spec.routed.columns + spec.keys - 1) // spec.keys
    block, column_block = program // COLUMN_BLOCKS, program % COLUMN_BLOCKS
    if spec.scanned:
        expert, count, seen = scan_pairs(spec, ids, tokens * spec.top_k, block)
        first = 0
        while first < count:
            project_pairs(spec, routed, expert, nth_pairs(seen, first + lane), first + lane < count, column_block)
            first += spec.rows
    else:
        expert, first, end = sorted_block(spec, starts, block, tl.arange(0, spec.padded_experts))
        if expert < spec.experts:
            pair = tl.load(order + first + lane, mask=first + lane < end, other=0)
            project_pairs(spec, routed, expert, pair, first + lane < end, column_block)


@triton.jit
def project_pairs(
    spec: tl.constexpr, routed: ExpertOperands, expert: tl.tensor, pair: tl.tensor, is_row: tl.tensor, block: tl.tensor
) -> None:
    row = (pair if routed.up.base is None else pair // spec.top_k).to(tl.int64)
    project_tile(spec, spec.routed, routed, ExpertTile(expert.to(tl.int64), row, pair.to(tl.int64), is_row, block, 0))


@triton.jit
def project_tile(spec: tl.constexpr, kind: tl.constexpr, given: ExpertOperands, tile: ExpertTile) -> None:
    column = tile.column_block * spec.keys + tl.arange(0, spec.keys)
    out_row = given.out + tile.out_row * kind.columns
    if not kind.is_packed:
        acc = plain_tile(spec, kind, given, tile, column).to(spec.element)
        tl.store(out_row[:, None] + column[None, :], acc, mask=live(tile.is_row, column, kind.columns))
    else:
        acc = packed_tile(spec, kind, given, tile).to(spec.element)
        tl.store(out_row[None, :] + column[:, None], acc, (column < kind.columns)[:, None] & tile.is_row[None, :])


@triton.jit
def weight_row(weight: Matrices, expert: tl.tensor, row: tl.tensor) -> tl.tensor:
    return (weight.base if weight.by_matrix is None else weight.base + expert * weight.by_matrix) + row * weight.by_row


@triton.jit
def plain_tile(
    spec: tl.constexpr, kind: tl.constexpr, given: ExpertOperands, tile: ExpertTile, column: tl.tensor
) -> tl.tensor:
    """`[rows, columns]`"""
    depth, channel = tl.arange(0, spec.depth).to(spec.index_type), column.to(tl.int64)[None, :]
    source_row = given.base + tile.source_row * given.by_row + tile.skipped * given.by_column
    source = source_row[:, None] + depth[None, :] * given.by_column
    weight = weight_row(given.weight, tile.expert, channel) + (tile.skipped + depth[:, None]) * given.weight.by_column
    acc = tl.zeros([spec.rows, spec.keys], tl.float32)
    if given.up.base is not None:
        up, up_acc = weight_row(given.up, tile.expert, channel) + depth[:, None] * given.up.by_column, acc
    WHOLE: tl.constexpr = kind.columns % spec.keys == 0 and kind.inputs % spec.depth == 0
    for first in tl.range(0, kind.inputs, spec.depth):
        rows = tl.load(source, mask=live(tile.is_row, first + depth, kind.inputs), other=0.0)
        stored = (column < kind.columns)[None, :] & (depth < kind.inputs - first)[:, None]
        weights = tl.load(weight) if WHOLE else tl.load(weight, mask=stored, other=0.0)
        if given.up.base is not None:
            up_weights = tl.load(up) if WHOLE else tl.load(up, mask=stored, other=0.0)
        acc = tl.dot(rows, weights, acc, input_precision=spec.precision)
        if given.up.base is not None:
            up_acc = tl.dot(rows, up_weights, up_acc, input_precision=spec.precision)
            up += spec.depth * given.up.by_column
        source += spec.depth * given.by_column
        weight += spec.depth * given.weight.by_column
    return acc if given.up.base is None else gated(acc, up_acc, spec.activation, kind.limit)


@triton.jit
def packed_tile(spec: tl.constexpr, kind: tl.constexpr, given: ExpertOperands, tile: ExpertTile) -> tl.tensor:
    """`[columns, rows]`. One product takes both the gate's channels and the up projection's."""
    if given.up.base is None:
        lane, is_up = tl.arange(0, spec.keys), tl.zeros([spec.keys], tl.int1)
    else:
        lane, is_up = gate_and_up_channels(spec.keys)
    # A column past the end repeats the last one, so that whole steps need no mask on the weights.
    channel = tl.minimum(tile.column_block * spec.keys + lane, kind.columns - 1).to(tl.int64)
    codes = gate_or_up(given, tile.expert, channel, is_up, kind.alignments, 0)
    scales = None
    if given.weight.scales.base is not None:
        scales = gate_or_up(given, tile.expert, channel // kind.packing.block_rows, is_up, kind.alignments, 1)
    row = tl.where(tile.is_row, tile.source_row, 0)
    rows = given.base + row * kind.inputs
    if given.scales is None:
        acc = packed_product(spec, kind.packing, rows, tile.is_row, codes, scales, kind.inputs)
    else:
        row_scales = given.scales + row * ((kind.inputs + 127) // 128)
        acc = fp8_product(spec, kind.packing, rows, row_scales, codes, scales, is_up, kind.inputs)
    if given.weight.factor.base is not None:
        acc *= tl.load(gate_or_up(given, tile.expert, channel, is_up, kind.alignments, 2)[:, None])
    if given.up.base is not None:
        gate, up = split_gate_and_up(acc)
        acc = gated(gate, up, spec.activation, kind.limit)
    return acc


@triton.jit
def gate_or_up(
    given: ExpertOperands, expert: tl.tensor, row: tl.tensor, is_up: tl.tensor, ALIGNMENTS: tl.constexpr,
    LEVEL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where each channel's codes, scales or factor start, by `LEVEL`."""
    starts = weight_row((given.weight, given.weight.scales, given.weight.factor)[LEVEL], expert, row)
    if given.up.base is not None:
        up = weight_row((given.up, given.up.scales, given.up.factor)[LEVEL], expert, row)
        starts = tl.multiple_of(tl.where(is_up, up, starts), ALIGNMENTS[LEVEL])
    return starts


@triton.jit
def sum_experts(
    spec: tl.constexpr, routed: tl.tensor, shared: tl.tensor, ids: Matrices, weights: Matrices, out: tl.tensor
) -> None:
    """Adds a token's weighted expert outputs in the order of its ids, and then the shared experts'."""
    BLOCKS: tl.constexpr = (spec.size + spec.keys - 1) // spec.keys
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * spec.keys + tl.arange(0, spec.keys)
    is_column, total = column < spec.size, tl.zeros([spec.keys], tl.float32)
    for slot in tl.static_range(spec.top_k):
        expert = tl.load(ids.base + token * ids.by_row + slot * ids.by_column)
        weight = tl.load(weights.base + token * weights.by_row + slot * weights.by_column).to(tl.float32)
        row = tl.load(routed + (token * spec.top_k + slot) * spec.size + column, mask=is_column, other=0.0)
        # A pair without an expert stored nothing. What is read in its place is dropped, not weighted.
        total += tl.where((expert >= 0) & (expert < spec.experts), weight * row.to(tl.float32), 0.0)
    for part in tl.static_range(spec.shared_parts):
        total += tl.load(shared + (token * spec.shared_parts + part) * spec.size + column, is_column, 0.0).to(
            tl.float32
        )
    tl.store(out + token * spec.size + column, total.to(out.dtype.element_ty), mask=is_column)
