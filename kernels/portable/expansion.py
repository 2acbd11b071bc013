"""Projects the live latents of each sequence to keys or values per head, and copies their rope parts along.

It writes whole tiles, with zeros beside the live keys, so that a reader may load whole tiles too.
"""

import triton
import triton.language as tl

from ..steps.arguments import Bounds, Cache, Matrices, WeightPointers
from ..steps.codes import decode_e4m3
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
from ..steps.products import add_product, load_weights
from ..steps.queries import QueryRows, describe_block, find_span, live, load_visible

EXPANDED_TILE = tl.constexpr(128)


@triton.jit
def find_live_keys(spec: tl.constexpr, bounds: Bounds, live_keys: tl.tensor, claims: tl.tensor) -> None:
    sequence = tl.program_id(0).to(spec.index_type)
    block = describe_block(bounds, sequence, sequence * 0, 0, True)
    low, high = bounds.key_limit.to(tl.int32), 0
    for first in tl.range(0, block.query_count, spec.rows):
        row = first + tl.arange(0, spec.rows)
        rows = QueryRows(row, row < block.query_count, block.batch, block.first_token + row, 0)
        span = find_span(bounds, load_visible(bounds, block, rows))
        low, high = tl.minimum(low, span[0]).to(tl.int32), tl.maximum(high, span[1])
    tl.store(live_keys + 2 * sequence, low)
    tl.store(live_keys + 2 * sequence + 1, high)
    tl.store(claims, 0, mask=sequence == 0)


@triton.jit
def expand_latent(
    spec: tl.constexpr, cache: Cache, weight: WeightPointers, out: Matrices, rope_out: Matrices, live_keys: tl.tensor,
    heads: tl.tensor, key_limit: tl.tensor,
) -> None:  # fmt: skip
    # As a product, Triton knows what divides it, and can vectorise the stores that it bounds.
    columns = heads * spec.width
    column_blocks = tl.cdiv(columns, spec.rows)
    key_blocks = tl.cdiv(key_limit, EXPANDED_TILE) * (EXPANDED_TILE // spec.keys)
    program = tl.program_id(0).to(spec.index_type)
    column_block, first_key = program % column_blocks, program // column_blocks % key_blocks * spec.keys
    sequence = program // column_blocks // key_blocks
    low, high = tl.load(live_keys + 2 * sequence), tl.load(live_keys + 2 * sequence + 1)
    tile_start = first_key // EXPANDED_TILE * EXPANDED_TILE
    if (tile_start < high) & (tile_start + EXPANDED_TILE > low):
        lane = tl.arange(0, spec.keys)
        key = first_key + lane
        entry = look_up(spec, cache, open_keys(cache, sequence, low, high, lane), first_key, first_key < high)
        places = locate(spec, cache, entry, first_key, lane, (key >= low) & (key < high))
        column = column_block * spec.rows + tl.arange(0, spec.rows)
        head, channel = column // spec.width, column % spec.width
        if weight.scales.base is not None:
            head = tl.minimum(head, heads - 1)
            block_row = channel // spec.packing.block_rows
            scales = weight.scales.base + head * weight.scales.by_matrix + block_row * weight.scales.by_row
        codes = weight.base + head * weight.by_matrix + channel * weight.by_row
        acc = tl.zeros([spec.keys, spec.rows], tl.float32)
        for first in tl.range(0, spec.content.width, spec.depth):
            depth = first + tl.arange(0, spec.depth).to(spec.index_type)
            latent = load_field(spec.content, cache.content, places, depth)
            if latent.dtype == tl.uint8:
                latent = decode_e4m3(latent, spec.native_fp8)
            if spec.content.groups:
                scale = scale_addresses(spec.content, cache, places) + first // spec.content.padded_group
                latent *= load_cache_scales(spec.content, scale, places.stored)[:, None]
            if weight.scales.base is None:
                stored = live(column < columns, depth, spec.content.width)
                matrix = tl.load(codes[:, None] + depth[None, :] * weight.by_column, mask=stored, other=0.0)
            else:
                matrix = load_weights(spec, codes, scales, first, spec.content.width, spec.depth).to(spec.element)
            if cache.content.base.dtype.element_ty != spec.element:
                acc = add_product(spec, acc, latent, tl.trans(matrix))
            else:
                acc = tl.dot(latent, tl.trans(matrix), acc, input_precision=spec.precision)
        if weight.factor.base is not None:
            acc *= tl.load(weight.factor.base + head * weight.factor.by_matrix)[None, :]
        out_row = out.base + (sequence * key_blocks * spec.keys + key) * spec.width
        out_column = column // spec.width * out.by_matrix + channel
        tl.store(out_row[:, None] + out_column[None, :], acc.to(spec.element), mask=(column < columns)[None, :])
        if spec.rope is not None and column_block == 0:
            place = columns_of(spec, spec.rope)
            rope = as_operand(spec, load_field(spec.rope, cache.rope, places, place))
            rope_row = rope_out.base + sequence * rope_out.by_matrix + key * spec.rope.width
            tl.store(rope_row[:, None] + place[None, :], rope, mask=live(lane >= 0, place, spec.rope.width))
