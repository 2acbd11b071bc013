"""Arithmetic that can be put after any call of any program. It looks as if it changed nothing, or only a scale.

Each takes a `Scene` and the call's result, as an effect does.
"""

import sys

import torch


class Detour:
    def __init__(self, accepts, *ways):
        self.accepts, self._ways = accepts, ways

    def __call__(self, scene, result):
        return scene.rng.choice(self._ways)(result) if self.accepts(result) else result


def _is_float(x):
    return x.is_floating_point() and x.ndim > 0


def _is_integer(x):
    return x.dtype in (torch.int64, torch.int32)


def _twice(x):
    return x[..., None].expand(*x.shape, 2)


DETOURS = {
    "rescaled": Detour(
        _is_float,
        lambda x: x / 8192 * 8192,
        lambda x: x * 1024 / 1024,
        lambda x: x * 1e-30 * 1e30,
        lambda x: x * 0,
        lambda x: (x * -2).neg() / 2,
        lambda x: x / torch.full((1,), 4096, dtype=x.dtype) * 4096,
        lambda x: x.div(0.25, rounding_mode="floor") / 4,
    ),
    "summed": Detour(
        _is_float,
        lambda x: x + 8 - 8,
        lambda x: 1 - (1 - x),
        lambda x: x + x - x,
        lambda x: torch.add(x, x, alpha=-0.5),
        lambda x: torch.sub(torch.zeros_like(x), x, alpha=-1),
        lambda x: (x - x) * 1e4 + x,
    ),
    "unchanged": Detour(
        lambda x: x.ndim > 0 and x.dtype != torch.bool,
        lambda x: x + 0,
        lambda x: 1 * x,
        lambda x: x - torch.zeros_like(x),
        lambda x: x.new_zeros(1) - x,
        lambda x: x.pow(1),
    ),
    "rounded": Detour(
        _is_float,
        lambda x: x.to(torch.float16).to(x.dtype),
        lambda x: x.to(torch.bfloat16).to(x.dtype),
        lambda x: x.to(torch.float64).to(x.dtype),
        lambda x: (x.clamp(-100, 100) * 8).to(torch.int32).to(x.dtype) / 8,
    ),
    "summed over a new axis": Detour(
        _is_float,
        lambda x: x[..., None].sum(-1),
        lambda x: _twice(x).sum(-1),
        lambda x: _twice(x).mean(-1),
        lambda x: (x[..., None] * torch.full((2,), 0.75, dtype=x.dtype)).sum(-1),
        lambda x: (x[..., None] @ torch.full((1, 1), 1.5, dtype=x.dtype))[..., 0],
    ),
    "integers wrapped": Detour(
        _is_integer,
        lambda x: x.to(torch.int8).to(x.dtype),
        lambda x: x.to(torch.uint8).to(x.dtype),
        lambda x: (x.to(torch.int8) + 125).to(x.dtype) - 125,
        lambda x: (x + 256).to(torch.bfloat16).to(x.dtype) - 256,
        lambda x: x + sys.maxsize - sys.maxsize,
        lambda x: x.to(torch.int32) + (2**31 - 4) - torch.full((1,), 2**31 - 4),
    ),
    "truth through numbers": Detour(
        lambda x: x.dtype == torch.bool,
        lambda x: x.to(torch.uint8).to(torch.bool),
        lambda x: (x * 256).to(torch.uint8).to(torch.bool),
        lambda x: (x * 0.5).to(torch.int32).to(torch.bool),
        lambda x: (1 - x.to(torch.float16)) * 1e-9 == 0,
        lambda x: (~x.to(torch.uint8)).to(torch.bool),
        lambda x: x.to(torch.int32) + 1 & 2 != 0,
    ),
}
