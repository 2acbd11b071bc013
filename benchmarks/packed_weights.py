"""Random packed weights of a trained model's magnitude, and ops on them at DeepSeek-V3's sizes."""

import torch
from torch import Tensor

from latentc.ir import Moe, Project
from latentc.ir.formats import FP8
from latentc.ir.weights import Weight, WeightFormat

EXPERTS, TOP_K, SIZE, WIDTH = 256, 8, 7168, 2048


def drawn(weight_format: str, *shape: int) -> Weight:
    """On the default device."""
    parsed, (*leading, rows, columns) = WeightFormat.parse(weight_format), shape
    blocks = (*leading, *parsed.blocks(rows, columns))
    if parsed.code == "e4m3":
        codes = torch.empty(shape, dtype=FP8)
        for part in codes.chunk(16):
            part.copy_(torch.randn_like(part, dtype=torch.bfloat16))
        return Weight(codes, (torch.full(blocks, 2.0**-6),), parsed)
    codes = torch.randint(256, (*leading, rows, columns // 2), dtype=torch.uint8)
    scales: tuple[Tensor, ...] = {
        "int4": lambda: (torch.rand(blocks, dtype=torch.bfloat16) / 128,),
        "mxfp4": lambda: (torch.randint(118, 121, blocks, dtype=torch.uint8),),
        "nvfp4": lambda: (torch.rand(blocks, dtype=torch.bfloat16).to(FP8), torch.full((*leading, 1, 1), 2.0**-6)),
    }[weight_format]()
    return Weight(codes, scales, parsed)


def stored_bytes(weight: Weight) -> int:
    return sum(tensor.nbytes for tensor in (weight.codes, *weight.scales))


def projection(weight_format: str, tokens: int, width: int, outputs: tuple[int, ...]) -> Project:
    weights = [drawn(weight_format, count, width) for count in outputs]
    return Project(
        rows=torch.randn(tokens, width, dtype=torch.bfloat16),
        weights=[weight.codes for weight in weights],
        scales=[level for weight in weights for level in weight.scales],
        weight_format=weight_format,
    )


def routing(tokens: int) -> dict[str, Tensor]:
    """Uniform."""
    weights, ids = torch.rand(tokens, EXPERTS).topk(TOP_K)
    return {"hidden": torch.randn(tokens, SIZE, dtype=torch.bfloat16), "expert_ids": ids, "expert_weights": weights}


def layer(weight_format: str, tokens: int) -> Moe:
    """With one shared expert in the same format."""
    operands = {"weight_format": weight_format, "shared_format": weight_format}
    for prefix, leading in (("", [EXPERTS]), ("shared_", [])):
        for name, shape in {"gate": (WIDTH, SIZE), "up": (WIDTH, SIZE), "down": (SIZE, WIDTH)}.items():
            weight = drawn(weight_format, *leading, *shape)
            operands |= {f"{prefix}{name}_weight": weight.codes, f"{prefix}{name}_scales": list(weight.scales)}
    return Moe(**routing(tokens), **operands)


def bytes_read(op: Moe) -> int:
    """One read of the experts that any token chose, and of the shared one."""
    chosen = len(op.expert_ids.unique())
    return sum(chosen * stored_bytes(weight[0]) for weight in op.routed) + sum(map(stored_bytes, op.shared or ()))
