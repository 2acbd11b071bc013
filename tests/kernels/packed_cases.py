"""Packed weights drawn at random, with values worked out in float64 by code that the ops do not share."""

import math
from typing import NamedTuple

import torch

from latentc.ir import Moe, Project

FP8 = torch.float8_e4m3fn
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


class Kind(NamedTuple):
    format: str
    code: str
    block: tuple
    scales: torch.dtype
    codes: torch.dtype = torch.uint8
    factor: bool = False


KINDS = {
    "fp8_block": Kind("fp8_block", "e4m3", (128, 128), torch.float32, FP8),
    "fp8_block, powers of two": Kind("fp8_block", "e4m3", (128, 128), torch.float8_e8m0fnu, FP8),
    "fp8_channel": Kind("fp8_channel", "e4m3", (1, None), torch.bfloat16, FP8),
    "fp8 by tensor": Kind("e4m3:*x*", "e4m3", (None, None), torch.float32),
    "mxfp8": Kind("e4m3:1x32", "e4m3", (1, 32), torch.uint8),
    "int4": Kind("int4", "int4", (1, 32), torch.bfloat16, torch.int32),
    "int4 in 128s": Kind("int4:1x128", "int4", (1, 128), torch.float16, torch.int32),
    "mxfp4": Kind("mxfp4", "e2m1", (1, 32), torch.uint8),
    "nvfp4": Kind("nvfp4", "e2m1", (1, 16), FP8, factor=True),
}


class Drawn(NamedTuple):
    codes: torch.Tensor
    scales: list | None
    values: torch.Tensor


def drawn(kind, *shape, dtype=None):
    """Matrices whose products keep a row's size. Without a kind, plain ones of `dtype`."""
    *leading, rows, columns = shape
    if kind is None:
        values = (torch.randn(shape) / columns**0.5).to(dtype)
        return Drawn(values, None, values.double())
    if kind.code == "e4m3":
        codes = (50 * torch.randn(shape)).to(FP8)
        values, codes = codes.double(), codes.view(torch.uint8)
    else:
        nibbles = torch.randint(16, shape)
        table = torch.arange(-8, 8) if kind.code == "int4" else torch.tensor(E2M1 + [-value for value in E2M1])
        values, codes = table.double()[nibbles], (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)
    block = [size or whole for size, whole in zip(kind.block, (rows, columns), strict=True)]
    typical = 1 / (columns**0.5 * float(values.std()))
    scales = (0.5 + 2 * torch.rand(*leading, math.ceil(rows / block[0]), math.ceil(columns / block[1])).double()) / 1.6
    factors = [typical * (0.5 + torch.rand(*leading, 1, 1))] * kind.factor
    scales *= 1 if factors else typical
    if kind.scales in (torch.uint8, torch.float8_e8m0fnu):
        stored, scales = (scales.log2().round() + 127).to(torch.uint8).view(kind.scales), scales.log2().round().exp2()
    else:
        stored = scales.to(kind.scales)
        scales = stored.double()
    values *= scales[..., torch.arange(rows)[:, None] // block[0], torch.arange(columns) // block[1]]
    return Drawn(codes.view(kind.codes), [stored, *factors], values * math.prod(factors))


def project_case(kind, tokens, width, outputs, dtype=torch.bfloat16, **settings):
    rows, weights = torch.randn(tokens, width).to(dtype), [drawn(kind, count, width) for count in outputs]
    scales = [level for weight in weights for level in weight.scales]
    op = Project(rows=rows, weights=[w.codes for w in weights], scales=scales, weight_format=kind.format, **settings)
    return op, [rows.double() @ weight.values.T for weight in weights]


def moe_cases(
    kind, shared_kind, tokens=3, experts=4, top_k=2, size=160, width=96, shared=64, dtype=torch.bfloat16, **settings
):
    """The op, and the same with its weights' values in float64."""
    given = dict(
        hidden=torch.randn(tokens, size).to(dtype),
        expert_ids=torch.rand(tokens, experts).topk(top_k).indices,
        expert_weights=torch.rand(tokens, top_k),
        **settings,
    )
    packed, plain = (
        dict(weight_format=kind.format if kind else "", shared_format=shared_kind.format if shared_kind else ""),
        {},
    )
    for prefix, own, leading, inner in [("", kind, [experts], width), ("shared_", shared_kind, [], shared)]:
        for name, shape in dict(gate=(inner, size), up=(inner, size), down=(size, inner)).items() if inner else ():
            weight = drawn(own, *leading, *shape, dtype=dtype)
            packed |= {f"{prefix}{name}_weight": weight.codes, f"{prefix}{name}_scales": weight.scales}
            plain[f"{prefix}{name}_weight"] = weight.values
    return Moe(**given, **packed), Moe(**given, **plain)
