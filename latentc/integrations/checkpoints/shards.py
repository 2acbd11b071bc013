"""Cuts the scales that every rank has read whole down to its share of the codes."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ...ir.weights import SMALLEST_GROUP
from .errors import ModelError
from .modules import LEVELS, Packing


def cut_scales(module: nn.Module, path: str, name: str, packing: Packing) -> Packing:
    """Returns how the module's share is packed. Where a shard ends inside a block, the blocks become smaller."""
    codes = getattr(module, name)
    placements = codes.placements if isinstance(codes, DTensor) else ()
    cuts = [
        (axis, placement.dim % codes.ndim) for axis, placement in enumerate(placements) if hasattr(placement, "dim")
    ]
    if not cuts:
        return packing
    (axis, dim), *others = cuts
    rank, ranks, parts = codes.device_mesh.get_local_rank(axis), codes.device_mesh.size(axis), 1
    size = codes.shape[dim]
    block: int | None = 1
    if dim == codes.ndim - 1:
        size, block = size * packing.format.columns_in(codes.dtype), packing.format.block_columns
    elif dim == codes.ndim - 2:
        parts = getattr(placements[axis], "split_factor", 1)
        size, block = size // parts, packing.format.block_rows
    step = math.gcd(block or 1, size // ranks)
    follows_plan = isinstance(getattr(module, name + LEVELS[0]), DTensor)
    cuts_block = block is not None and step != block
    if others or codes.shape[dim] % (parts * ranks) or (cuts_block and (follows_plan or step < SMALLEST_GROUP)):
        raise ModelError(f"{path}.{name} cannot be cut among {ranks} ranks: its {packing.format} scales do not divide")
    share = packing.in_blocks_within(step) if cuts_block else packing
    for level, scales in zip(LEVELS, packing.scales(module, name), strict=False):
        if isinstance(scales, DTensor):
            continue
        # The factor, like a scale for all rows or columns, belongs to every share.
        if dim < codes.ndim - 2 or (block and level == LEVELS[0]):
            own = torch.arange(rank * size // ranks, (rank + 1) * size // ranks, step) // (block or 1)
            scales = _picked(scales, dim, torch.cat([part * scales.shape[dim] // parts + own for part in range(parts)]))
        if cuts_block and level == LEVELS[0]:
            scales = _refined(scales, codes, codes.ndim * 2 - 3 - dim, packing, share)
        setattr(
            module,
            name + level,
            nn.Parameter(scales, False) if isinstance(getattr(module, name + level, None), nn.Parameter) else scales,
        )
    return share


def _refined(scales: Tensor, codes: Any, dim: int, before: Packing, after: Packing) -> Tensor:
    """Repeats the scales along the axis that was not cut, whose blocks have shrunk too."""
    if dim == codes.ndim - 1:
        size, parts = codes.shape[dim] * before.format.columns_in(codes.dtype), 1
        old, new = before.format.block_columns, after.format.block_columns
    else:
        size, parts = codes.shape[dim] // before.parts, before.parts
        old, new = before.format.block_rows, after.format.block_rows
    if old is None or new is None:
        return scales
    own = torch.arange(0, size, new) // old
    return _picked(scales, dim, torch.cat([part * scales.shape[dim] // parts + own for part in range(parts)]))


def _picked(scales: Tensor, dim: int, index: Tensor) -> Tensor:
    stored = scales.view(torch.uint8) if scales.itemsize == 1 else scales
    return stored.index_select(dim, index.to(scales.device)).view(scales.dtype)
