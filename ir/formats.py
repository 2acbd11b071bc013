"""Cache layouts. A cache is `[pages, page size, width]`, with any strides; slot = page * page size + offset.

plain      Floats. Keys or values stored per head are `[pages, page size, heads, width]`.
fp8_row    FlashMLA's row, as two uint8 views: e4m3 latent values followed by one fp32 scale per 128 of them,
           and the rope part in bf16. With widths 512 and 64 that is 528 + 128 = 656 bytes.
fp8_page   vLLM's indexer page, uint8 `[pages, page size, width + 4]`: all of a page's e4m3 keys, then
           one fp32 scale per key.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .checks import FLOATS, differs, expect, expect_one_of

PLAIN, FP8_ROW, FP8_PAGE = "plain", "fp8_row", "fp8_page"
FORMATS = (PLAIN, FP8_ROW, FP8_PAGE)
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SCALE_GROUP = 128
SCALE_FLOOR = 1e-4
# Layouts that no op reads. Each is as long as one that they do read, but has exponent bytes in place of fp32 scales.
LOOKALIKES = {
    FP8_ROW: ("fp8_row_ue8m0", "DeepSeek-V4.1's row"),
    FP8_PAGE: ("fp8_page_ue8m0", "vLLM's indexer page on sm_100"),
}


def expect_format(cache_format: str, valid: Collection[str] = FORMATS) -> None:
    if layout := dict(LOOKALIKES.values()).get(cache_format):
        raise ValueError(f"cache_format {cache_format!r}, {layout}, is not supported; valid values: {', '.join(valid)}")
    expect_one_of("cache_format", cache_format, valid)


def is_impossible_scale(scales: Tensor) -> Tensor:
    """Which fp32 scales no quantiser writes. Four exponent bytes from 2^-32 up read as such a scale."""
    # The write gives huge or infinite values a power of two.
    has_fraction = scales.view(torch.int32) & 0x7FFFFF != 0
    return ~(scales >= 0) | (scales > 2.0**63) & has_fraction


def latent_bytes(cache_format: str, width: int) -> int:
    """Bytes that an 8-bit format spends on one latent or key, scales included."""
    return width + 4 * (-(-width // SCALE_GROUP) if cache_format == FP8_ROW else 1)


def split_fp8_rows(cache: Tensor, latent_width: int) -> tuple[Tensor, Tensor]:
    """The latent and rope views of a single buffer of `fp8_row` rows."""
    boundary = latent_bytes(FP8_ROW, latent_width)
    return cache[..., :boundary], cache[..., boundary:]


def check_cache(name: str, cache: Tensor, cache_format: str, row: tuple[Any, ...]) -> None:
    """Check a cache of latents or keys whose rows have shape `row`."""
    expect_format(cache_format)
    if cache_format == PLAIN:
        expect(name, cache, ("pages", "page size", *row), FLOATS)
        return
    if len(row) != 1 or differs(row[0] % 4, 0):
        raise ValueError(f"{cache_format} stores rows shared by all heads, whose width is a multiple of 4")
    expect(name, cache, ("pages", "page size", latent_bytes(cache_format, row[0])), [torch.uint8])
    _check_byte_strides(name, cache, 4)
    if cache_format == FP8_PAGE and differs(cache.shape[1], 1) and differs(cache.stride(1), cache.shape[2]):
        raise ValueError(f"each page of {name} must be contiguous in the fp8_page format")


def check_rope_cache(rope_cache: Tensor, cache: Tensor, cache_format: str, row: tuple[Any, ...]) -> None:
    if cache_format == FP8_PAGE:
        raise ValueError("the fp8_page format has no rope_cache")
    if cache_format == PLAIN:
        expect("rope_cache", rope_cache, (*cache.shape[:2], *row), FLOATS)
    else:
        expect("rope_cache", rope_cache, (*cache.shape[:2], 2 * row[-1]), [torch.uint8])
        _check_byte_strides("rope_cache", rope_cache, 2)


def _check_byte_strides(name: str, cache: Tensor, alignment: int) -> None:
    steps = (cache.storage_offset(), *cache.stride()[:2])
    if cache.shape[2] and (differs(cache.stride(2), 1) or any(differs(step % alignment, 0) for step in steps)):
        raise ValueError(f"rows of {name} must be contiguous and start at multiples of {alignment} bytes")


def quantise(rows: Tensor, cache_format: str) -> tuple[Tensor, Tensor]:
    """The e4m3 bytes of `rows` and the bytes of their scales, which are powers of two."""
    width = rows.shape[-1]
    group = SCALE_GROUP if cache_format == FP8_ROW else width
    groups = torch.nn.functional.pad(rows.float(), (0, -width % group)).unflatten(-1, (-1, group))
    largest = groups.abs().amax(-1)
    # A tensor divisor: CUDA divides by a number through its reciprocal, which can round differently.
    limit = largest.new_full((), FP8_MAX)
    if cache_format == FP8_ROW:
        needed = (largest / limit).clamp_min(SCALE_FLOOR)
    else:
        needed = largest.clamp_min(SCALE_FLOOR) / limit
    # Rounding up in the bit pattern is exact; ceil(log2(x)) is not, just above a power of two.
    bits = needed.nan_to_num(nan=torch.inf, posinf=torch.inf).view(torch.int32)
    scales = ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    values = (groups / scales[..., None]).flatten(-2)[..., :width]
    return values.to(FP8).view(torch.uint8), scales.contiguous().view(torch.uint8)


def dequantise(values: Tensor, scales: Tensor, cache_format: str) -> Tensor:
    """The inverse of `quantise`, in fp32. The scales may be any fp32 values."""
    width = values.shape[-1]
    group = SCALE_GROUP if cache_format == FP8_ROW else width
    factors = scales.contiguous().view(torch.float32).repeat_interleave(group, -1)[..., :width]
    return values.view(FP8).float() * factors


def values_and_scales(cache: Tensor, cache_format: str, width: int) -> tuple[Tensor, Tensor]:
    """Byte views `[pages, page size, ...]` of an 8-bit cache's two fields."""
    if cache_format == FP8_ROW:
        return cache[..., :width], cache[..., width:]
    pages, page_size, _ = cache.shape
    values, scales = cache.view(pages, page_size * (width + 4)).split([page_size * width, page_size * 4], 1)
    return values.view(pages, page_size, width), scales.view(pages, page_size, 4)


def read_rows(cache: Tensor, cache_format: str, width: int, where: tuple[Tensor, Tensor]) -> Tensor:
    """The latents or keys at `where`, a pair of page numbers and offsets."""
    if cache_format == PLAIN:
        return cache[where]
    values, scales = values_and_scales(cache, cache_format, width)
    return dequantise(values[where], scales[where], cache_format)


def write_rows(cache: Tensor, cache_format: str, where: tuple[Tensor, Tensor], rows: Tensor) -> None:
    if cache_format == PLAIN:
        cache[where] = rows.to(cache.dtype)
        return
    values, scales = values_and_scales(cache, cache_format, rows.shape[-1])
    values[where], scales[where] = quantise(rows, cache_format)


def typed_rope(rope_cache: Tensor, cache_format: str) -> Tensor:
    """The rope cache as floats."""
    return rope_cache if cache_format == PLAIN else rope_cache.view(torch.bfloat16)
