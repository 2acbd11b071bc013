"""Cache layouts. A cache is `[pages, page size, width]`, with any strides; slot = page * page size + offset.

The reference, the checks and the kernels all follow from a format's description.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from . import e2m1
from .checks import FLOATS, differs, expect, expect_one_of

PLAIN, FP8_ROW, FP8_PAGE = "plain", "fp8_row", "fp8_page"
FP8_ROW_UE8M0, FP8_PAGE_UE8M0, FP8_PAGE_V4 = "fp8_row_ue8m0", "fp8_page_ue8m0", "fp8_page_v4"
FP4_ROW = "fp4_row"
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SCALE_GROUP = 128
SCALE_FLOOR = 1e-4


@dataclass(frozen=True)
class CacheFormat:
    """An 8-bit format is uint8: e4m3 or e2m1 values with their scales, and any rope part in bf16."""

    is_8_bit: bool = True
    group: int = 0  # the values that share a scale, a power of two from 16; with 0, a whole row
    scales_after_page: bool = False  # rather than after each row. Such a page is contiguous, and has no rope_cache
    floors_scale: bool = False  # whether SCALE_FLOOR bounds the scale, rather than the largest value
    # A scale is one byte, and is 2^(byte - 127), rather than an fp32. A row's last is repeated up to a multiple of 4.
    exponents: bool = False
    tail: int = 0  # a row's last values, which are stored in bf16
    lookalike: str = ""  # the format that is as long, but has the other type of scales
    four_bit: bool = False  # the values are e2m1, two a byte, and the scales e4m3

    def group_of(self, width: int) -> int:
        return self.group or width

    def value_bytes(self, width: int) -> int:
        return width // 2 if self.four_bit else width + self.tail

    def scale_count(self, width: int) -> int:
        return -(-(width - self.tail) // self.group) if self.group else 1

    def scale_bytes(self, width: int) -> int:
        if self.four_bit:
            return self.scale_count(width)
        return 4 * (-(-self.scale_count(width) // 4) if self.exponents else self.scale_count(width))


FORMATS = {
    # Floats, or e4m3 without scales. Keys or values stored per head are `[pages, page size, heads, width]`.
    PLAIN: CacheFormat(is_8_bit=False),
    # FlashMLA's row. With widths 512 and 64 that is 528 + 128 = 656 bytes.
    FP8_ROW: CacheFormat(group=SCALE_GROUP, floors_scale=True, lookalike=FP8_ROW_UE8M0),
    # vLLM's indexer page.
    FP8_PAGE: CacheFormat(scales_after_page=True, lookalike=FP8_PAGE_UE8M0),
    # DeepSeek-V4.1's row: 528 bytes at width 512.
    FP8_ROW_UE8M0: CacheFormat(group=32, floors_scale=True, exponents=True, lookalike=FP8_ROW),
    # vLLM's indexer page on sm_100.
    FP8_PAGE_UE8M0: CacheFormat(scales_after_page=True, exponents=True, lookalike=FP8_PAGE),
    # DeepSeek-V4's page: 584 bytes a token at width 512.
    FP8_PAGE_V4: CacheFormat(group=64, scales_after_page=True, floors_scale=True, exponents=True, tail=64),
    # DeepSeek-V4.1's 4-bit row: 288 bytes at width 512.
    FP4_ROW: CacheFormat(group=16, four_bit=True),
}


def expect_format(cache_format: str, valid: Collection[str] = FORMATS) -> None:
    expect_one_of("cache_format", cache_format, valid)


def eight_bit_formats() -> list[str]:
    return [name for name, each in FORMATS.items() if each.is_8_bit]


def attention_formats() -> list[str]:
    return [name for name, each in FORMATS.items() if each.group or not each.scales_after_page]


def indexer_formats() -> list[str]:
    """A key's scale is applied to its score, so it has only one."""
    return [name for name, each in FORMATS.items() if not each.group]


def is_impossible_scale(scales: Tensor) -> Tensor:
    """Which fp32 scales no quantiser writes. Four exponent bytes from 2^-32 up read as such a scale."""
    # The write gives huge or infinite values a power of two.
    has_fraction = scales.view(torch.int32) & 0x7FFFFF != 0
    return ~(scales >= 0) | (scales > 2.0**63) & has_fraction


def has_impossible_scales(scales: Tensor, cache_format: str) -> Tensor:
    """For each row of scale bytes, whether it cannot be of this format."""
    stored = FORMATS[cache_format]
    if stored.four_bit:
        return (scales.view(torch.int8) < 0).any(-1)
    if not stored.exponents:
        return is_impossible_scale(scales.contiguous().view(torch.float32)).any(-1)
    if not stored.group:
        return (scales != scales[..., :1]).any(-1)
    # An fp32 power of two starts with two bytes of 0. Its third and fourth would be exponents far apart.
    words = scales.contiguous().view(torch.int32)
    return ((words & 0x807FFFFF == 0) & (words != 0)).all(-1)


def blame_scales(scales: Tensor, cache_format: str) -> str:
    other = FORMATS[cache_format].lookalike
    hint = other and f". If they are {'exponents' if FORMATS[other].exponents else 'fp32'}, the format is {other!r}"
    return f"the cache holds the scale bytes {scales.tolist()}, which are impossible in {cache_format}{hint}"


def latent_bytes(cache_format: str, width: int) -> int:
    """Bytes that an 8-bit format spends on one latent or key, scales included."""
    return FORMATS[cache_format].value_bytes(width) + FORMATS[cache_format].scale_bytes(width)


def split_fp8_rows(cache: Tensor, latent_width: int) -> tuple[Tensor, Tensor]:
    """The latent and rope views of a single buffer of `fp8_row` rows."""
    boundary = latent_bytes(FP8_ROW, latent_width)
    return cache[..., :boundary], cache[..., boundary:]


def check_cache(name: str, cache: Tensor, cache_format: str, row: tuple[Any, ...]) -> None:
    """Check a cache of latents or keys whose rows have shape `row`."""
    expect_format(cache_format)
    if not FORMATS[cache_format].is_8_bit:
        expect(name, cache, ("pages", "page size", *row), (*FLOATS, FP8))
        return
    if len(row) != 1 or differs(row[0] % 4, 0):
        raise ValueError(f"{cache_format} stores rows shared by all heads, whose width is a multiple of 4")
    if FORMATS[cache_format].four_bit and differs(row[0] % (multiple := 4 * FORMATS[cache_format].group), 0):
        raise ValueError(f"{cache_format} stores rows whose width is a multiple of {multiple}")
    if statically_known_true(row[0] <= FORMATS[cache_format].tail) and FORMATS[cache_format].tail:
        raise ValueError(f"{cache_format} stores rows of more than {FORMATS[cache_format].tail} values")
    expect(name, cache, ("pages", "page size", latent_bytes(cache_format, row[0])), [torch.uint8])
    _check_byte_strides(name, cache, 4)
    if (
        FORMATS[cache_format].scales_after_page
        and differs(cache.shape[1], 1)
        and differs(cache.stride(1), cache.shape[2])
    ):
        raise ValueError(f"each page of {name} must be contiguous in the {cache_format} format")


def check_rope_cache(rope_cache: Tensor, cache: Tensor, cache_format: str, row: tuple[Any, ...]) -> None:
    if FORMATS[cache_format].scales_after_page:
        raise ValueError(f"the {cache_format} format has no rope_cache")
    if not FORMATS[cache_format].is_8_bit:
        expect("rope_cache", rope_cache, (*cache.shape[:2], *row), (*FLOATS, FP8))
    else:
        expect("rope_cache", rope_cache, (*cache.shape[:2], 2 * row[-1]), [torch.uint8])
        _check_byte_strides("rope_cache", rope_cache, 2)


def _check_byte_strides(name: str, cache: Tensor, alignment: int) -> None:
    steps = (cache.storage_offset(), *cache.stride()[:2])
    if cache.shape[2] and (differs(cache.stride(2), 1) or any(differs(step % alignment, 0) for step in steps)):
        raise ValueError(f"rows of {name} must be contiguous and start at multiples of {alignment} bytes")


def quantise(rows: Tensor, cache_format: str) -> tuple[Tensor, Tensor]:
    """The bytes of `rows`' values and the bytes of their scales, which for e4m3 values are powers of two."""
    stored = FORMATS[cache_format]
    if stored.four_bit:
        return e2m1.encode(rows, stored.group)
    padding = stored.scale_bytes(rows.shape[-1]) - stored.scale_count(rows.shape[-1])
    rows, tail = rows.split([rows.shape[-1] - stored.tail, stored.tail], -1)
    width = rows.shape[-1]
    group = stored.group_of(width)
    groups = torch.nn.functional.pad(rows.float(), (0, -width % group)).unflatten(-1, (-1, group))
    largest = groups.abs().amax(-1)
    # A tensor divisor: CUDA divides by a number through its reciprocal, which can round differently.
    limit = largest.new_full((), FP8_MAX)
    floored = largest if stored.floors_scale else largest.clamp_min(SCALE_FLOOR)
    needed = (floored / limit).clamp_min(SCALE_FLOOR if stored.floors_scale else 0)
    # Rounding up in the bit pattern is exact; ceil(log2(x)) is not, just above a power of two.
    bits = needed.nan_to_num(nan=torch.inf, posinf=torch.inf).view(torch.int32)
    scales = ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    values = (groups / scales[..., None]).flatten(-2)[..., :width].to(FP8).view(torch.uint8)
    if stored.tail:
        values = torch.cat([values, tail.bfloat16().contiguous().view(torch.uint8)], -1)
    if not stored.exponents:
        return values, scales.contiguous().view(torch.uint8)
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
    return values, torch.cat([exponents, *[exponents[..., -1:]] * padding], -1)


def dequantise(values: Tensor, scales: Tensor, cache_format: str) -> Tensor:
    """The inverse of `quantise`, in fp32. Scales that are stored as fp32 may be any such values."""
    stored = FORMATS[cache_format]
    if stored.four_bit:
        return e2m1.decode(values, scales, stored.group)
    width = values.shape[-1] - 2 * stored.tail
    factors = (scales.int() << 23 if stored.exponents else scales.contiguous()).view(torch.float32)
    rows = values[..., :width].view(FP8).float() * factors.repeat_interleave(stored.group_of(width), -1)[..., :width]
    return torch.cat([rows, values[..., width:].contiguous().view(torch.bfloat16)], -1) if stored.tail else rows


def values_and_scales(cache: Tensor, cache_format: str, width: int) -> tuple[Tensor, Tensor]:
    """Byte views `[pages, page size, ...]` of an 8-bit cache's two fields."""
    stored = FORMATS[cache_format]
    sizes = stored.value_bytes(width), stored.scale_bytes(width)
    if not stored.scales_after_page:
        return cache[..., : sizes[0]], cache[..., sizes[0] :]
    pages, page_size, _ = cache.shape
    fields = cache.view(pages, page_size * sum(sizes)).split([page_size * size for size in sizes], 1)
    return fields[0].view(pages, page_size, sizes[0]), fields[1].view(pages, page_size, sizes[1])


def read_rows(cache: Tensor, cache_format: str, width: int, where: tuple[Tensor, Tensor]) -> Tensor:
    """The latents or keys at `where`, a pair of page numbers and offsets."""
    if not FORMATS[cache_format].is_8_bit:
        return cache[where]
    values, scales = values_and_scales(cache, cache_format, width)
    return dequantise(values[where], scales[where], cache_format)


def write_rows(cache: Tensor, cache_format: str, where: tuple[Tensor, Tensor], rows: Tensor) -> None:
    if not FORMATS[cache_format].is_8_bit:
        # Not every release of torch saturates in this cast.
        cache[where] = (rows.clamp(-FP8_MAX, FP8_MAX) if cache.dtype == FP8 else rows).to(cache.dtype)
        return
    values, scales = values_and_scales(cache, cache_format, rows.shape[-1])
    values[where], scales[where] = quantise(rows, cache_format)


def typed_rope(rope_cache: Tensor, cache_format: str) -> Tensor:
    """The rope cache as floats."""
    return rope_cache.view(torch.bfloat16) if FORMATS[cache_format].is_8_bit else rope_cache
