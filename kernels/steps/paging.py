"""Finds and reads a tile of keys in a cache. `specs.Addressing` lists the ways, and `specs.Field` the formats."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Cache, Pages
from .codes import code_values, decode_e4m3, encode_e4m3, scale_values
from .queries import live


class Keys(NamedTuple):
    """The keys [low, high) of one sequence."""

    sequence: tl.tensor
    low: tl.tensor
    high: tl.tensor
    table_row: tl.tensor
    lane: tl.tensor  # each key's place in a tile


class Places(NamedTuple):
    page: tl.tensor
    offset: tl.tensor
    head: tl.tensor
    stored: tl.tensor  # which of them are real rows


@triton.jit
def columns_of(spec: tl.constexpr, field: tl.constexpr) -> tl.tensor:
    return tl.arange(0, field.padded_width).to(spec.index_type)


@triton.jit
def open_keys(cache: Cache, sequence: tl.tensor, low: tl.tensor, high: tl.tensor, lane: tl.tensor) -> Keys:
    table_row = sequence if cache.table.base is None else cache.table.base + sequence * cache.table.by_row
    return Keys(sequence, low, high, table_row, lane)


@triton.jit
def look_up(spec: tl.constexpr, cache: Cache, keys: Keys, first_key: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The block table's entry, or entries, for the tile that starts at `first_key`."""
    if spec.paging.addressing == "sequence":
        entry = keys.sequence
    elif spec.paging.addressing == "slots":
        listed = keys.lane < tl.where(wanted, keys.high - first_key, 0)
        entry = tl.load(keys.table_row + first_key + keys.lane, mask=listed, other=-1)
    else:
        key = first_key
        if spec.paging.addressing == "keys":
            key += keys.lane
            wanted &= key < keys.high
        entry = tl.load(keys.table_row + key // spec.paging.page_size * cache.table.by_column, mask=wanted, other=-1)
    return entry


@triton.jit
def locate(
    spec: tl.constexpr, cache: Cache, entry: tl.tensor, first_key: tl.tensor, lane: tl.tensor, stored: tl.tensor,
    head: tl.tensor = 0, CHECKED: tl.constexpr = True,
) -> Places:  # fmt: skip
    """Where the tile of `entry` lies. Unless `CHECKED`, the caller has made sure that its pages exist."""
    page = entry.to(spec.index_type)
    if spec.paging.addressing == "sequence":
        offset = first_key + lane
    elif spec.paging.addressing == "slots":
        stored &= (entry >= 0) & (entry < cache.pages * cache.page_size)
        page, offset = (0, page) if spec.paging.flat else (page // cache.page_size, page % cache.page_size)
    else:
        if CHECKED:
            stored &= (entry >= 0) & (entry < cache.pages)
        SIZE: tl.constexpr = spec.paging.page_size
        offset = first_key % SIZE + lane if spec.paging.addressing == "tiles" else (first_key + lane) % SIZE
    return Places(page, offset, head, stored)


@triton.jit
def row_addresses(field: tl.constexpr, pages: Pages, places: Places) -> tl.tensor:
    page = pages.base + places.page * pages.by_page
    return (page if pages.by_head is None else page + places.head * pages.by_head) + places.offset * field.row_stride


@triton.jit
def scale_addresses(field: tl.constexpr, cache: Cache, places: Places) -> tl.tensor:
    """Of each row's first scale, in an 8-bit cache."""
    if field.scales_after_page:
        page = cache.content.base + places.page * cache.content.by_page
        addresses = page + cache.page_size * field.row_stride + places.offset * field.scale_bytes
    else:
        addresses = row_addresses(field, cache.content, places) + (field.width + field.tail)
    return addresses if field.exponents else addresses.to(tl.pointer_type(tl.float32))


@triton.jit
def load_cache_scales(field: tl.constexpr, addresses: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return scale_values(tl.load(addresses, mask=wanted, other=0), "e8m0" if field.exponents else "float32", False)


@triton.jit
def tail_of(field: tl.constexpr, pages: Pages, places: Places, column: tl.tensor) -> tuple:
    """The addresses of a tile's values, right for those in bf16 that end an 8-bit row, and a mask of these."""
    first = (row_addresses(field, pages, places) + field.coded).to(tl.pointer_type(tl.bfloat16))
    is_tail = live(places.stored, column, field.width) & (column >= field.coded)[None, :]
    return first[:, None] + (column - field.coded)[None, :], is_tail


@triton.jit
def load_field(field: tl.constexpr, pages: Pages, places: Places, column: tl.tensor) -> tl.tensor:
    """As they are stored."""
    addresses = row_addresses(field, pages, places)[:, None] + column[None, :] * pages.by_column
    return tl.load(addresses, mask=live(places.stored, column, field.coded), other=0)


@triton.jit
def as_operand(spec: tl.constexpr, tile: tl.tensor) -> tl.tensor:
    """In the products' type. 8-bit floats arrive as bytes."""
    if spec.element == tl.float8e4nv:
        tile = tile.to(tl.float8e4nv, bitcast=True)
    elif tile.dtype == tl.uint8:
        tile = decode_e4m3(tile, spec.native_fp8)
    return tile.to(spec.element)


@triton.jit
def store_field(field: tl.constexpr, pages: Pages, places: Places, column: tl.tensor, tile: tl.tensor) -> None:
    if pages.base.dtype.element_ty == tl.uint8 and tile.dtype != tl.uint8:
        wide = tile.to(tl.float32)
        tile = encode_e4m3(tl.where(wide > 448.0, 448.0, tl.where(wide < -448.0, -448.0, wide)))
    addresses = row_addresses(field, pages, places)[:, None] + column[None, :] * pages.by_column
    tl.store(addresses, tile.to(pages.base.dtype.element_ty), mask=live(places.stored, column, field.coded))


@triton.jit
def four_bit_fields(field: tl.constexpr, pages: Pages, places: Places) -> tuple:
    """The addresses and the mask of a tile's pairs of codes, and those of its scales."""
    rows = row_addresses(field, pages, places)[:, None]
    pair, group = tl.arange(0, field.padded_width // 2), tl.arange(0, field.padded_groups)
    is_pair, is_group = live(places.stored, pair, field.width // 2), live(places.stored, group, field.groups)
    return rows + pair[None, :], is_pair, rows + field.width // 2 + group[None, :], is_group


@triton.jit
def load_four_bit(spec: tl.constexpr, cache: Cache, places: Places) -> tl.tensor:
    """Whole latents, in the products' type."""
    pairs, is_pair, scales, is_group = four_bit_fields(spec.content, cache.content, places)
    values = code_values(tl.load(pairs, mask=is_pair, other=0), "e2m1", spec.native_fp8)
    factors = decode_e4m3(tl.load(scales, mask=is_group, other=0), spec.native_fp8)
    grouped = values.reshape(spec.keys, spec.content.padded_groups, spec.content.padded_group)
    return (grouped * factors[:, :, None]).to(spec.element).reshape(values.shape)


@triton.jit
def load_content(spec: tl.constexpr, cache: Cache, places: Places, column: tl.tensor) -> tl.tensor:
    """Whole latents or keys, in the products' type."""
    tile = load_field(spec.content, cache.content, places, column)
    if spec.content.groups:
        group = tl.arange(0, spec.content.padded_groups)
        addresses = scale_addresses(spec.content, cache, places)[:, None] + group[None, :]
        scales = load_cache_scales(spec.content, addresses, live(places.stored, group, spec.content.groups))
        grouped = decode_e4m3(tile, spec.native_fp8).reshape(spec.keys, group.shape[0], spec.content.padded_group)
        tile = (grouped * scales[:, :, None]).to(spec.element).reshape(tile.shape)
    if spec.content.tail:
        tail, is_tail = tail_of(spec.content, cache.content, places, column)
        tile = tl.where(is_tail, tl.load(tail, mask=is_tail).to(spec.element), tile)
    return as_operand(spec, tile)
