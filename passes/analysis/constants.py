"""Numbers as a dtype holds them."""

import math

import torch


def held_in(scalar: float | None, dtype: torch.dtype) -> float | None:
    """What a tensor of `dtype` makes of `scalar`. None where that depends on the device, as for a wrapped integer."""
    if scalar is None or dtype.is_complex:
        return None
    if dtype == torch.bool:
        return float(scalar != 0)
    if dtype.is_floating_point:
        return torch.tensor(scalar, dtype=torch.float64, device="cpu").to(dtype).double().item()
    return float(math.trunc(scalar)) if torch.iinfo(dtype).min <= scalar <= torch.iinfo(dtype).max else None
