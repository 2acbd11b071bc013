"""Puts packed modules in place of transformers' FP8 ones. They share the codes and scales, so nothing is copied."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

from ...driver.backend import DeclinedWarning
from ...ir.formats import FP8
from ...ir.weights import WeightFormat
from .gates import activation_of
from .modules import DOWN, GATE_UP, LEVELS, PackedExperts, PackedLinear, PackedModule, Packing
from .quantizer import PackedConfig, PackedQuantizer

_SCALES = "_scale_inv"


def take_over_fp8(model: Any) -> None:
    theirs = {path: each for path, each in model.named_modules() if isinstance(each, (FP8Linear, FP8Experts))}
    left = []
    for path, module in theirs.items():
        if (packed := _packed(module, model.dtype)) is not None:
            model.set_submodule(path, packed.train(module.training))
        elif next(module.parameters()).itemsize == 1:
            left.append(path)
    if left:
        warnings.warn(
            f"latentc cannot take over {len(left)} of transformers' FP8 modules, such as {left[0]}, and their kernels "
            "are opaque; load the checkpoint with latentc.from_pretrained",
            DeclinedWarning,
            stacklevel=3,
        )
    if len(left) < len(theirs):
        # This one refuses to save, where the other would write our names into a checkpoint of its format.
        model.hf_quantizer = PackedQuantizer(PackedConfig({}))


def _packed(module: Any, dtype: torch.dtype) -> PackedModule | None:
    names = {"weight": 1} if type(module) is FP8Linear else {GATE_UP: 2, DOWN: 1}
    stored = {name: (getattr(module, name, None), getattr(module, name + _SCALES, None)) for name in names}
    if any(type(each) is not nn.Parameter for pair in stored.values() for each in pair) or "forward" in vars(module):
        return None
    if any(codes.dtype != FP8 for codes, _ in stored.values()):  # type: ignore[union-attr]
        return None
    blocks = WeightFormat.parse("e4m3:{}x{}".format(*module.block_size or "**"))
    packings = {
        name: Packing(blocks, "auto", FP8, getattr(module, name + _SCALES).dtype, False, parts)
        for name, parts in names.items()
    }
    packed: PackedModule
    if "weight" in names:
        packed = PackedLinear(module, packings["weight"])
        packed.compute_dtype = dtype
    elif activation := activation_of(module, getattr(module, DOWN).shape[-1]):
        packed = PackedExperts(module, packings, *activation)
    else:
        return None
    for name in names:
        scales: Tensor = torch.atleast_2d(getattr(module, name + _SCALES).data)
        if scales.shape != (planned := getattr(packed, name + LEVELS[0])).shape:
            return None
        setattr(packed, name, nn.Parameter(getattr(module, name).data, requires_grad=False))
        setattr(packed, name + LEVELS[0], nn.Parameter(scales, False) if isinstance(planned, nn.Parameter) else scales)
    return packed
