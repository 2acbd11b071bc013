"""Rows of 4-bit floats, two a byte with the low bits first, and an e4m3 scale for each group of them."""

import itertools

import torch
from torch import Tensor

# By a code's three low bits. The fourth is the sign.
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E4M3 = torch.float8_e4m3fn


def encode(rows: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """The bytes of the codes and of the scales. No code is NaN or infinite, so such a value makes its scale NaN."""
    groups = rows.float().unflatten(-1, (rows.shape[-1] // group, group))
    sizes = groups.abs()
    largest = sizes.amax(-1, keepdim=True)
    # A tensor divisor: CUDA divides by a number through its reciprocal, which can round differently.
    needed = (largest / largest.new_full((), MAGNITUDES[-1])).clamp(2.0**-9, torch.finfo(_E4M3).max)
    scale_bytes = needed.to(_E4M3).view(torch.uint8).masked_fill(~largest.isfinite(), 0x7F)
    scales = scale_bytes.view(_E4M3).float()
    codes = 8 * (groups.signbit() & largest.isfinite()).to(torch.uint8)
    for code, (low, high) in enumerate(itertools.pairwise(MAGNITUDES)):
        # The even code wins a tie.
        codes += (torch.ge if code % 2 else torch.gt)(sizes, (low + high) / 2 * scales)
    codes = codes.flatten(-2)
    return codes[..., ::2] | codes[..., 1::2] << 4, scale_bytes[..., 0]


def decode(values: Tensor, scales: Tensor, group: int) -> Tensor:
    """In fp32."""
    codes = torch.stack([values & 15, values >> 4], -1).flatten(-2).to(torch.int16)
    # In an fp16's low exponent bits, a code is its value over 2^14.
    small = ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16)
    return small.float() * 2.0**14 * scales.view(_E4M3).float().repeat_interleave(group, -1)
