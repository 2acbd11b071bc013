"""Quantised rows in FlashMLA's layouts, packed without any of latentc's code."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .cases import V4, V32, V41, V41_FP4, VALUES

E4M3 = torch.float8_e4m3fn


class Pool(NamedTuple):
    """Caches are filled at random from these rows, since quantising each afresh would take most of the suite's time.

    Row 0 is for slots that nobody selects: its bytes are NaN in every type, and its values are 0.
    """

    fields: list[Tensor]  # bytes, as 64-bit words. A block holds the first field of all its rows, and then the next
    values: Tensor


@functools.cache
def pool_of(layout: str, device: torch.device, dtype: torch.dtype) -> Pool:
    shape = 8192 if device.type == "cuda" else 1024, 576 if layout == V32 else VALUES
    rows = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    fields, values = _pack(layout, (rows / 10).clamp(-1, 1).bfloat16())
    for field in fields:
        field[0] = 0xFF
    values[0] = 0
    return Pool([field.view(torch.int64).to(device) for field in fields], values.to(device, dtype))


def cache_of(layout: str, pool: Pool, picks: Tensor) -> Tensor:
    """The cache whose slots hold the rows `picks` `[blocks, block size]`, with the suite's gaps between blocks."""
    blocks, block_size = picks.shape
    sizes = [block_size * field.shape[1] for field in pool.fields]
    gap = {V32: sizes[0] // block_size, V4: -sum(sizes) % (576 // 8)}.get(layout, 0)
    cache = picks.new_full((blocks, sum(sizes) + gap), -1)[:, : sum(sizes)]
    for place, field in zip(cache.split(sizes, 1), pool.fields, strict=True):
        place.copy_(field.index_select(0, picks.flatten()).view(place.shape))
    return cache.view(E4M3).view(blocks, block_size, 1, -1)


def _pack(layout: str, rows: Tensor) -> tuple[list[Tensor], Tensor]:
    if layout == V41_FP4:
        return _pack_e2m1(rows)
    coded, group = {V32: (512, 128), V4: (448, 64), V41: (512, 32)}[layout]
    groups, rest = rows[:, :coded].float().unflatten(1, (-1, group)), rows[:, coded:]
    exponents = (groups.abs().amax(-1, keepdim=True) / 448).clamp_min(1e-4).log2().ceil()
    codes = (groups / exponents.exp2()).to(E4M3)
    values = torch.cat([(codes.float() * exponents.exp2()).flatten(1), rest], 1)
    if layout == V32:
        return [_bytes(codes, exponents.exp2(), rest)], values
    biased = (exponents + 127).to(torch.uint8)
    if layout == V4:
        return [_bytes(codes, rest), _bytes(biased, torch.full_like(biased[:, 0], 0xFF))], values
    return [_bytes(codes, biased)], values


def _pack_e2m1(rows: Tensor) -> tuple[list[Tensor], Tensor]:
    groups = rows.float().unflatten(1, (-1, 16))
    scales = (groups.abs().amax(-1, keepdim=True) / 6).clamp(2**-9, 448).to(E4M3)
    steps, wanted = groups.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), groups.abs() / scales.float()
    below, above = (torch.bucketize(wanted, (steps[1:] + steps[:-1]) / 2, right=side) for side in (False, True))
    nearest = below.where(below % 2 == 0, above)
    low, high = (nearest + 8 * groups.signbit()).to(torch.uint8).unflatten(-1, (-1, 2)).unbind(-1)
    return [_bytes(low + 16 * high, scales)], (steps[nearest].copysign(groups) * scales.float()).flatten(1)


def _bytes(*parts: Tensor) -> Tensor:
    return torch.cat([part.flatten(1).contiguous().view(torch.uint8) for part in parts], 1)
