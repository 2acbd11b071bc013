"""The 8-bit formats' arithmetic as two pure ops, for a cache that does its own scatter and gather.

The paging passes fold them into `kv_update` and the readers.
"""

import torch
from torch import Tensor

from . import formats
from .checks import FLOATS, expect, expect_one_of
from .op import Op, define


@define
class EncodeRows(Op):
    """The bytes that `kv_update` stores for rows `[batch, tokens, width]`: e4m3 codes, scales, and the rope part."""

    name = "encode_rows"
    returns = "(Tensor, Tensor, Tensor)"

    latent: Tensor
    rope: Tensor | None
    cache_format: str

    def check(self) -> None:
        expect_one_of("cache_format", self.cache_format, formats.eight_bit_formats())
        expect("latent", self.latent, ("batch", "tokens", "width"), FLOATS)
        expect("rope", self.rope, (*self.latent.shape[:2], "width"), FLOATS)

    def empty_outputs(self) -> tuple[Tensor, ...]:
        *rows, width = self.latent.shape
        stored = formats.FORMATS[self.cache_format]
        widths = (
            stored.value_bytes(width),
            stored.scale_bytes(width),
            0 if self.rope is None else 2 * self.rope.shape[-1],
        )
        return tuple(self.latent.new_empty((*rows, size), dtype=torch.uint8) for size in widths)

    def reference(self) -> tuple[Tensor, ...]:
        codes, scales, rope = self.empty_outputs()
        for field, encoded in zip((codes, scales), formats.quantise(self.latent, self.cache_format), strict=True):
            field.copy_(encoded)
        if self.rope is not None and rope.numel():
            rope.view(torch.bfloat16).copy_(self.rope)
        return codes, scales, rope


@define
class DecodePages(Op):
    """The latents or keys `[pages, page size, width]`, in fp32, that 8-bit pages hold."""

    name = "decode_pages"
    returns = "Tensor"

    pages: Tensor
    width: int
    cache_format: str

    def check(self) -> None:
        expect_one_of("cache_format", self.cache_format, formats.eight_bit_formats())
        formats.check_cache("pages", self.pages, self.cache_format, (self.width,))

    def empty_outputs(self) -> Tensor:
        return self.pages.new_empty((*self.pages.shape[:2], self.width), dtype=torch.float32)

    def reference(self) -> Tensor:
        fields = formats.values_and_scales(self.pages, self.cache_format, self.width)
        return formats.dequantise(*fields, self.cache_format).contiguous()
