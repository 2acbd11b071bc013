"""Products of rows with several weights, or with one matrix for each head. `spec.keys` is a tile's columns."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..steps.arguments import Computed, Matrices, WeightPointers
from ..steps.codes import e4m3_as_bfloat16, e4m3_values, encode_e4m3, scale_values
from ..steps.products import add_product, fp8_product, load_runs, load_weights, offsets_in_step, packed_product
from ..steps.queries import QueryRows, live


class Output(NamedTuple):
    """A contiguous weight, and where its product goes."""

    base: tl.tensor
    scales: tl.tensor
    factor: tl.tensor
    out: tl.tensor
    columns: tl.tensor


@triton.jit
def choose_weight(spec: tl.constexpr, weights: tl.tuple, block: tl.tensor) -> tuple:
    """The weights' tiles are numbered end to end. Returns the place, the output and the columns of `block`'s."""
    codes, out, columns, own_block = weights[0].base, weights[0].out, weights[0].columns, block
    scales = 0 if weights[0].scales is None else weights[0].scales
    factor = 0 if weights[0].factor is None else weights[0].factor
    for n in tl.static_range(1, spec.weights):
        block -= tl.cdiv(weights[n - 1].columns, spec.keys)
        if block >= 0:
            codes, out, columns, own_block = weights[n].base, weights[n].out, weights[n].columns, block
            scales = 0 if weights[n].scales is None else weights[n].scales
            factor = 0 if weights[n].factor is None else weights[n].factor
    return Output(codes, scales, factor, out, columns), own_block.to(tl.int64) * spec.keys + tl.arange(0, spec.keys)


@triton.jit
def store_product(
    out: tl.tensor, acc: tl.tensor, token: tl.tensor, tokens: tl.tensor, column: tl.tensor, columns: tl.tensor
) -> None:
    stored = (column < columns)[:, None] & (token < tokens)[None, :]
    tl.store(out + token[None, :] * columns + column[:, None], acc.to(out.dtype.element_ty), mask=stored)


@triton.jit
def project(spec: tl.constexpr, rows: Computed, weight: Output, tokens: tl.tensor, width: tl.tensor) -> None:
    """A few rows by one tile of one of several weights. Reading the weights takes all of the time."""
    own, column = choose_weight(spec, weight, tl.program_id(0))
    token = tl.program_id(1).to(tl.int64) * spec.rows + tl.arange(0, spec.rows)
    along = offsets_in_step(spec.depth, spec.parts)
    # A column past the end repeats the last one, so that whole steps need no mask on the weights.
    channel, row, depth = (
        tl.minimum(column, own.columns - 1)[:, None],
        token[None, :],
        tl.arange(0, spec.depth)[:, None],
    )
    acc = tl.zeros([spec.keys, spec.rows] if spec.parts == 1 else [spec.parts, spec.keys, spec.rows], tl.float32)
    if spec.parts > 1:
        channel, row = channel[None, :, :], row[None, :, :]
        depth = tl.arange(0, spec.parts)[:, None, None] * spec.depth + depth[None, :, :]
    weight_tile, row_tile = own.base + channel * width + along, rows.base + row * width + depth
    for first in tl.range(0, width, spec.parts * spec.depth):
        weights = (
            tl.load(weight_tile + first)
            if spec.whole_steps
            else tl.load(weight_tile + first, along < width - first, 0.0)
        )
        is_value = row < tokens if spec.whole_steps else (row < tokens) & (depth < width - first)
        if rows.formula is None:
            values = tl.load(row_tile + first, mask=is_value, other=0.0)
        else:
            step = first + tl.arange(0, spec.parts * spec.depth)
            computed = tl.trans(rows.formula(rows, QueryRows(token, token < tokens, 0, token, 0), step))
            values = computed.reshape(row_tile.shape).to(weights.dtype)
        acc = tl.dot(weights, values, acc)
    store_product(own.out, acc if spec.parts == 1 else tl.sum(acc, 0), token, tokens, column, own.columns)


@triton.jit
def packed_project(
    spec: tl.constexpr, rows: tl.tensor, rows_scales: tl.tensor, weight: Output, tokens: tl.tensor, blocks: tl.tensor
) -> None:
    # Eight tiles of rows run side by side, and share each read of the weights.
    band = tl.program_id(0) // (8 * blocks)
    height = tl.minimum(tl.cdiv(tokens, spec.rows) - 8 * band, 8)
    within = tl.program_id(0) - band * 8 * blocks
    token = (8 * band + within % height).to(tl.int64) * spec.rows + tl.arange(0, spec.rows)
    own, column = choose_weight(spec, weight, within // height)
    columns = own.columns // 16 * 16 if spec.aligned else own.columns  # so that Triton can vectorise the store
    channel, row = tl.minimum(column, columns - 1), tl.minimum(token, tokens - 1)
    codes = own.base + channel * (spec.width // spec.packing.per_byte)
    scales = own.scales + channel // spec.packing.block_rows * (
        (spec.width + spec.packing.group - 1) // spec.packing.group
    )
    if rows_scales is None:
        acc = packed_product(spec, spec.packing, rows + row * spec.width, token < tokens, codes, scales, spec.width)
    else:
        row_scales, no_other = rows_scales + row * ((spec.width + 127) // 128), tl.zeros([spec.keys], tl.int1)
        acc = fp8_product(spec, spec.packing, rows + row * spec.width, row_scales, codes, scales, no_other, spec.width)
    if weight[0].factor is not None:
        acc *= tl.load(own.factor)
    store_product(own.out, acc, token, tokens, column, columns)


@triton.jit
def project_heads(spec: tl.constexpr, source: Matrices, weight: Matrices, out: Matrices, rows: tl.tensor) -> None:
    """Unlike a library's product, its tiles do not depend on the batch."""
    row = tl.program_id(0).to(spec.index_type) * spec.rows + tl.arange(0, spec.rows)
    head = tl.program_id(1).to(spec.index_type)
    column = tl.program_id(2).to(spec.index_type) * spec.keys + tl.arange(0, spec.keys)
    source_row = source.base + head * source.by_matrix + row * source.by_row
    weight_column = weight.base + head * weight.by_matrix + column * weight.by_column
    acc = tl.zeros([spec.rows, spec.keys], tl.float32)
    for first in tl.range(0, spec.inputs, spec.depth):
        depth = first + tl.arange(0, spec.depth).to(spec.index_type)
        stored = live(depth < spec.inputs, column, spec.outputs)
        weights = tl.load(weight_column[None, :] + depth[:, None] * weight.by_row, mask=stored, other=0.0)
        if spec.waits_itself and spec.overlaps_launch:
            tl.extra.cuda.gdc_wait()
            tl.extra.cuda.gdc_launch_dependents()
        values = tl.load(
            source_row[:, None] + depth[None, :] * source.by_column, live(row < rows, depth, spec.inputs), 0.0
        )
        acc = tl.dot(values, weights, acc, input_precision=spec.precision)
    out_row = out.base + head * out.by_matrix + row * out.by_row
    tl.store(out_row[:, None] + column[None, :], acc.to(spec.element), mask=live(row < rows, column, spec.outputs))


@triton.jit
def packed_heads(spec: tl.constexpr, source: Matrices, weight: WeightPointers, out: Matrices, rows: tl.tensor) -> None:
    """Each head's rows by its own packed matrix, or by that matrix's transpose."""
    # The tiles of one row's outputs run side by side, and share its reads.
    TILES: tl.constexpr = (spec.outputs + spec.keys - 1) // spec.keys
    program, head = tl.program_id(0).to(spec.index_type), tl.program_id(1).to(spec.index_type)
    first_column, row = program % TILES * spec.keys, program // TILES * spec.rows + tl.arange(0, spec.rows)
    column, is_row = first_column + tl.arange(0, spec.keys), row < rows
    source_row = source.base + head * source.by_matrix + row * source.by_row
    codes, scales = weight.base + head * weight.by_matrix, weight.scales.base + head * weight.scales.by_matrix
    BLOCK_ROWS: tl.constexpr = spec.packing.block_rows
    if spec.transposed:
        acc = tl.zeros([spec.keys, spec.rows], tl.float32)
        for first in tl.range(0, spec.inputs, spec.depth):
            depth = first + tl.arange(0, spec.depth).to(spec.index_type)
            values = tl.trans(tl.load(source_row[:, None] + depth[None, :], live(is_row, depth, spec.inputs), 0.0))
            channel = tl.minimum(depth, spec.inputs - 1)
            starts = codes + channel * weight.by_row
            if spec.scales_by_step:
                offsets = offsets_in_step(spec.keys, 1)
                stored = load_runs(starts, first_column, offsets, spec.outputs, spec.outputs % spec.keys == 0)
                scale = tl.load(
                    scales + first // BLOCK_ROWS * weight.scales.by_row + first_column // spec.packing.group
                )
                weights = e4m3_as_bfloat16(stored) if spec.in_pairs else e4m3_values(stored, spec.native_fp8)
                product = tl.dot(tl.trans(weights.to(spec.element)), values, input_precision=spec.precision)
                acc += product * scale_values(scale, spec.packing.scale, spec.native_fp8)
            else:
                own_scales = scales + channel // BLOCK_ROWS * weight.scales.by_row
                weights = load_weights(spec, starts, own_scales, first_column, spec.outputs, spec.keys)
                acc = add_product(spec, acc, tl.trans(weights.to(spec.element)), values)
    else:
        channel = tl.minimum(column, spec.outputs - 1)
        codes, scales = codes + channel * weight.by_row, scales + channel // BLOCK_ROWS * weight.scales.by_row
        acc = packed_product(spec, spec.packing, source_row, is_row, codes, scales, spec.inputs)
    if weight.factor.base is not None:
        acc *= tl.load(weight.factor.base + head * weight.factor.by_matrix)
    out_row, stored_out = (
        out.base + head * out.by_matrix + row * out.by_row,
        (column < spec.outputs)[:, None] & is_row[None, :],
    )
    tl.store(out_row[None, :] + column[:, None], acc.to(spec.element), mask=stored_out)


@triton.jit
def quantise_rows(spec: tl.constexpr, rows: tl.tensor, codes: tl.tensor, scales: Matrices, count: tl.tensor) -> None:
    """To e4m3, with a scale for each 128 values that takes their largest to 448."""
    GROUPS: tl.constexpr = (spec.width + 127) // 128
    unit = tl.program_id(0).to(tl.int64) * spec.rows + tl.arange(0, spec.rows)
    row, group = unit // GROUPS, unit % GROUPS
    column = group[:, None] * 128 + tl.arange(0, 128)[None, :]
    stored = (row < count)[:, None] & (column < spec.width) if spec.width % 128 else (row < count)[:, None]
    values = tl.load(rows + row[:, None] * spec.width + column, mask=stored, other=0.0).to(tl.float32)
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values), 1), 1e-30), 448.0)
    values = tl.div_rn(values, scale[:, None])
    rounded = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True) if spec.native_fp8 else encode_e4m3(values)
    tl.store(codes + row[:, None] * spec.width + column, rounded, mask=stored)
    # The products do not keep a NaN code, so the scale carries it.
    scale += tl.sum(values * 0.0, 1)
    tl.store(scales.base + row * scales.by_row + group * scales.by_column, scale, mask=row < count)
