"""Finds the slots of new rows, and stores the rows there."""

import triton
import triton.language as tl

from ..steps.arguments import Cache, Computed, Matrices, PerQuery
from ..steps.codes import decode_e4m3, encode_e2m1, encode_e4m3
from ..steps.paging import Places, columns_of, four_bit_fields, scale_addresses, store_field, tail_of
from ..steps.queries import QueryRows, address_of, live, load_rows


@triton.jit
def cache_slots(
    spec: tl.constexpr, positions: Matrices, offsets: tl.tensor, slots: tl.tensor, rows: tl.tensor,
    sequences: tl.tensor, tokens: tl.tensor, capacity: tl.tensor,
) -> None:  # fmt: skip
    """Of every layer's write to a contiguous cache."""
    row = tl.program_id(0).to(tl.int64) * spec.rows + tl.arange(0, spec.rows)
    is_row, batch = row < rows, row // tokens % sequences
    address = positions.base + batch * positions.by_row + row % tokens * positions.by_column
    position = tl.load(address, mask=is_row, other=0).to(tl.int64)
    if offsets is not None:
        position += tl.load(offsets + row // tokens // sequences, mask=is_row, other=0)
    if spec.wrap:
        position = tl.where(position < 0, position + capacity, position)
    inside = (position >= 0) & (position < capacity)
    tl.device_assert(inside | ~is_row, "latentc: a position is out of bounds for the cache, which may be full")
    tl.store(slots + row, tl.where(inside, batch * capacity + position, -1), mask=is_row)


@triton.jit
def write_cache(
    spec: tl.constexpr, cache: Cache, new_content: Computed, new_rope: Computed, slots: PerQuery, count: tl.tensor,
    tokens: tl.tensor,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(spec.index_type) * spec.rows + tl.arange(0, spec.rows)
    head, batch, token = tl.program_id(1).to(spec.index_type), row // tokens, row % tokens
    # A skipped row is loaded too, so that no load waits for the slot.
    rows = QueryRows(row, row < count, batch, token, head)
    slot = tl.load(address_of(slots, rows), mask=rows.is_query, other=-1)
    stored = (slot >= 0) & (slot < cache.pages * cache.page_size)
    slot = slot.to(spec.index_type)
    places = Places(slot // cache.page_size, slot % cache.page_size, head, stored)
    content = load_rows(new_content, rows, columns_of(spec, spec.content), spec.content.width)
    if spec.rope is not None:
        rope = load_rows(new_rope, rows, columns_of(spec, spec.rope), spec.rope.width)
        store_field(spec.rope, cache.rope, places, columns_of(spec, spec.rope), rope)
    if spec.content.tail:
        tail, is_tail = tail_of(spec.content, cache.content, places, columns_of(spec, spec.content))
        tl.store(tail, content.to(tl.bfloat16), mask=is_tail)
        content = tl.where(is_tail, 0.0, content.to(tl.float32))
    if spec.content.four_bit:
        store_four_bit(spec.content, cache, places, content)
    else:
        if spec.content.groups:
            content = quantise_content(spec.content, cache, places, content)
        store_field(spec.content, cache.content, places, columns_of(spec, spec.content), content)


@triton.jit
def store_four_bit(field: tl.constexpr, cache: Cache, places: Places, tile: tl.tensor) -> None:
    """Bit for bit as `ir.e2m1.encode` gives them."""
    grouped = tile.to(tl.float32).reshape(tile.shape[0], field.padded_groups, field.padded_group)
    largest = tl.max(tl.where(grouped != grouped, float("inf"), tl.abs(grouped)), 2)
    needed = tl.minimum(tl.maximum(tl.div_rn(largest, tl.full(largest.shape, 6.0, tl.float32)), 1 / 512), 448.0)
    scale_bytes = tl.where(largest == float("inf"), 0x7F, encode_e4m3(needed)).to(tl.uint8)
    codes = encode_e2m1(grouped, decode_e4m3(scale_bytes, False)[:, :, None])
    low, high = tl.split(codes.reshape(tile.shape[0], field.padded_width // 2, 2))
    pairs, is_pair, scales, is_group = four_bit_fields(field, cache.content, places)
    tl.store(pairs, low | (high << 4), mask=is_pair)
    tl.store(scales, scale_bytes, mask=is_group)


@triton.jit
def quantise_content(field: tl.constexpr, cache: Cache, places: Places, tile: tl.tensor) -> tl.tensor:
    """Stores the scales and returns the codes, bit for bit as `ir.formats.quantise` gives them."""
    grouped = tile.to(tl.float32).reshape(tile.shape[0], field.padded_groups, field.padded_group)
    largest = tl.max(tl.where(grouped != grouped, float("inf"), tl.abs(grouped)), 2)
    limit = tl.full(largest.shape, 448.0, tl.float32)
    if field.floors_scale:
        needed = tl.maximum(tl.div_rn(largest, limit), 1e-4)
    else:
        needed = tl.div_rn(tl.maximum(largest, 1e-4), limit)
    scales = ((needed.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    inverse = tl.div_rn(tl.full(largest.shape, 1.0, tl.float32), scales)
    codes, group = encode_e4m3(grouped * inverse[:, :, None]).reshape(tile.shape), tl.arange(0, field.padded_groups)
    addresses = scale_addresses(field, cache, places)
    if field.exponents:
        scales = (scales.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
        last = tl.max(tl.where(group[None, :] == field.groups - 1, scales, 0), 1).to(tl.uint8)
        for spare in tl.static_range(field.groups, field.scale_bytes):
            tl.store(addresses + spare, last, mask=places.stored)
    tl.store(addresses[:, None] + group[None, :], scales, mask=live(places.stored, group, field.groups))
    return codes
