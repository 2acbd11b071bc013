"""Weights as the ops take them: floats, or codes with scales and a format.

A format is `code:ROWSxCOLUMNS`, where each block of that many rows and columns has one scale and `*` spans the whole
matrix. The last block of either axis may be partial. A value is `code * scale`, times the matrix's factor if any.

e4m3   One code a byte.
int4   Two a byte, the low four bits first. A code is its value plus 8.
e2m1   Two a byte, the low four bits first: a sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
"""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .checks import differs, expect
from .e2m1 import MAGNITUDES
from .formats import FP8, FP8_MAX

CODE_BITS = {"e4m3": 8, "int4": 4, "e2m1": 4}
NAMED_FORMATS = {
    "fp8_block": "e4m3:128x128",
    "fp8_channel": "e4m3:1x*",
    "int4": "int4:1x32",
    "mxfp4": "e2m1:1x32",
    "nvfp4": "e2m1:1x16",
}
CODE_DTYPES = (torch.uint8, torch.int8, torch.int32, FP8)
# These two hold an exponent alone: the scale is 2^(byte - 127).
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, FP8, *EXPONENT_DTYPES)
# How an op multiplies by e4m3 weights: in the rows' own type, in e4m3, or in whichever is faster.
PRODUCTS = ("wide", "fp8", "auto")
# For e4m3 products, so many values of a row share a scale.
ROW_GROUP = 128
SMALLEST_GROUP = 16

_NIBBLES = {"int4": range(-8, 8), "e2m1": (*MAGNITUDES, *(-value for value in MAGNITUDES))}
# A reference widens at most about this many weights at a time.
_SLAB = 1 << 20


@dataclass(frozen=True)
class WeightFormat:
    code: str
    block_rows: int | None  # None spans the matrix
    block_columns: int | None

    def __post_init__(self) -> None:
        columns = self.block_columns
        if columns is not None and (columns < SMALLEST_GROUP or columns & (columns - 1)):
            raise ValueError(f"a block of scales has {columns} columns; expected a power of two from {SMALLEST_GROUP}")

    @staticmethod
    @functools.cache
    def parse(text: str) -> "WeightFormat":
        size = r"([1-9]\d*|\*)"
        found = re.fullmatch(f"({'|'.join(CODE_BITS)}):{size}x{size}", NAMED_FORMATS.get(text, text))
        if found is None:
            raise ValueError(f"the weight format is {text!r}; expected {', '.join(NAMED_FORMATS)} or code:ROWSxCOLUMNS")
        return WeightFormat(found[1], *(None if size == "*" else int(size) for size in found.groups()[1:]))

    def __str__(self) -> str:
        return f"{self.code}:{self.block_rows or '*'}x{self.block_columns or '*'}"

    @property
    def name(self) -> str:
        return next((name for name, text in NAMED_FORMATS.items() if text == str(self)), str(self))

    def columns_in(self, dtype: torch.dtype) -> int:
        """How many codes one element of this type holds."""
        return 8 * dtype.itemsize // CODE_BITS[self.code]

    def blocks(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of a matrix's scales."""
        return -(-rows // (self.block_rows or rows)), -(-columns // (self.block_columns or columns))


@dataclass(frozen=True)
class Weight:
    """Matrices `[..., rows, columns]`. `scales` holds the blocks' scales, and then perhaps a factor for each matrix.

    Without a format, `codes` holds the values themselves.
    """

    codes: Tensor
    scales: tuple[Tensor, ...] = ()
    format: WeightFormat | None = None

    @classmethod
    def of(cls, codes: Tensor, scales: Sequence[Tensor] | None, weight_format: str) -> "Weight":
        return cls(codes, tuple(scales or ()), WeightFormat.parse(weight_format) if weight_format else None)

    @property
    def shape(self) -> tuple[Any, ...]:
        if self.format is None or not self.codes.ndim:
            return tuple(self.codes.shape)
        return (*self.codes.shape[:-1], self.codes.shape[-1] * self.format.columns_in(self.codes.dtype))

    @property
    def takes_fp8_products(self) -> bool:
        stored = self.format
        return stored == WeightFormat.parse("fp8_block") or (
            stored is not None and stored.code == "e4m3" and stored.block_columns is None
        )

    def __getitem__(self, matrices: int | slice) -> "Weight":
        return Weight(self.codes[matrices], tuple(level[matrices] for level in self.scales), self.format)

    def check(self, name: str, shape: Sequence[Any], like: Tensor) -> None:
        """`like` has the device, and the type that unpacked values must have."""
        for tensor in (self.codes, *self.scales):
            if tensor.device != like.device:
                raise ValueError(f"{name} is on {tensor.device}, but other arguments are on {like.device}")
        if self.format is None:
            if self.scales:
                raise ValueError(f"{name} has scales, but no format is given")
            return expect(name, self.codes, shape, [like.dtype])
        expect(name, self.codes, (*shape[:-1], "codes"), CODE_DTYPES)
        if not isinstance(shape[-1], str) and differs(self.shape[-1], shape[-1]):
            raise ValueError(f"{name} holds {self.shape[-1]} {self.format.code} codes a row; expected {shape[-1]}")
        if any(not differs(size, 0) and isinstance(size, int) for size in self.shape[-2:]):
            raise ValueError(f"{name} is packed, so it cannot be empty")
        if len(self.scales) not in (1, 2):
            raise ValueError(f"{name} has {len(self.scales)} tensors of scales; expected one, or one and a factor")
        *matrices, rows, columns = self.shape
        expect(f"the scales of {name}", self.scales[0], (*matrices, *self.format.blocks(rows, columns)), SCALE_DTYPES)
        for factor in self.scales[1:]:
            expect(f"the factor of {name}", factor, (*matrices, 1, 1), [torch.float32])

    def values(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """Those rows of every matrix, rounded once to `dtype`."""
        if self.format is None:
            return self.codes[..., rows, :].to(dtype)
        *_, height, width = self.shape
        codes = self.codes[..., rows, :].contiguous().view(torch.uint8)
        if self.format.code == "e4m3":
            values = codes.view(FP8).float()
        else:
            table = torch.tensor(_NIBBLES[self.format.code], dtype=torch.float32, device=codes.device)
            values = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
        block = torch.arange(height, device=codes.device)[rows] // (self.format.block_rows or height)
        scales = scale_values(self.scales[0])[..., block, :]
        values *= scales.repeat_interleave(self.format.block_columns or width, -1)[..., :width]
        return (values * self.scales[1] if self.scales[1:] else values).to(dtype)

    def project(self, rows: Tensor, products: str = "wide") -> Tensor:
        """`rows @ matrix.T` for a single matrix."""
        if self.format is None:
            return torch.nn.functional.linear(rows, self.codes)
        source = rounded_to_fp8(rows) if products == "fp8" else rows
        slabs = _slabs(self.shape[0], self.shape[1])
        return torch.cat([source @ self.values(source.dtype, slab).T for slab in slabs], -1).to(rows.dtype)

    def project_heads(self, rows: Tensor, transposed: bool = False) -> Tensor:
        """`rows @ matrix.T` or, `transposed`, `rows @ matrix`, for `[heads, tokens, width]` and a matrix a head."""

        def product(source: Tensor, matrices: Tensor) -> Tensor:
            return torch.bmm(source, matrices if transposed else matrices.mT)

        if self.format is None:
            return product(rows, self.codes)
        slabs = _slabs(self.shape[0], math.prod(self.shape[1:]))
        return torch.cat([product(rows[slab], self[slab].values(rows.dtype)) for slab in slabs])


def scale_values(scales: Tensor) -> Tensor:
    """In fp32."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def rounded_to_fp8(rows: Tensor) -> Tensor:
    """The values, in fp32, that e4m3 products see of `rows`."""
    width = rows.shape[-1]
    groups = torch.nn.functional.pad(rows.float(), (0, -width % ROW_GROUP)).unflatten(-1, (-1, ROW_GROUP))
    # A tensor divisor: CUDA divides by a number through its reciprocal, which can round differently.
    scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / groups.new_full((), FP8_MAX)
    return ((groups / scales).to(FP8).float() * scales).flatten(-2)[..., :width]


def check_products(products: str, weights: Sequence[Weight], rows: Tensor) -> None:
    if products not in PRODUCTS:
        raise ValueError(f"products is {products!r}; valid values: {', '.join(PRODUCTS)}")
    if products == "fp8" and not (rows.itemsize == 2 and all(weight.takes_fp8_products for weight in weights)):
        raise ValueError('products="fp8" needs 16-bit rows, and e4m3 weights with scales by channel or by 128 x 128')


def _slabs(count: int, elements_each: int) -> Iterator[slice]:
    step = max(1, _SLAB // elements_each)
    return (slice(first, first + step) for first in range(0, max(1, count), step))
