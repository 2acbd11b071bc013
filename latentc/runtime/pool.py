"""The memory of a `PagedCache`: every group's pages, and the host's record of who holds them."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ir.torch_internals import mark_static_address
from .allocator import BlockAllocator, Copies
from .groups import CacheGroup


class Pool:
    def __init__(
        self, groups: Mapping[str, CacheGroup], max_tokens: int, max_length: int, device: torch.device
    ) -> None:
        self.groups, self.device = groups, device
        block_size = math.lcm(*(group.builder.page_span for group in groups.values()))
        self.allocator = BlockAllocator(-(-max_tokens // block_size), block_size, max_length)
        for group in groups.values():
            group.allocate(self.allocator.blocks + 1, block_size, device)
        self._mark()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._mark()

    def _mark(self) -> None:
        for buffer in self.buffers():
            mark_static_address(buffer)

    def buffers(self) -> list[Tensor]:
        return [buffer for group in self.groups.values() for buffer in group.buffers()]

    def extend(self, counts: Mapping[Hashable, int], **room: Any) -> None:
        """`BlockAllocator.extend`, with the copies that it asks for."""
        self.allocator.extend(counts, copy=self._copy_blocks, **room)

    def _copy_blocks(self, copies: Copies) -> None:
        sources, targets = self.upload(np.array(copies)).T
        for group in self.groups.values():
            group.copy_blocks(sources, targets)

    def upload(self, array: np.ndarray, out: Tensor | None = None) -> Tensor:
        source = torch.from_numpy(array)
        if self.device.type == "cuda":
            # A copy from pageable memory may wait for the device. torch reuses pinned memory only once it was read.
            source = source.pin_memory()
        return source.to(self.device, non_blocking=True) if out is None else out.copy_(source, non_blocking=True)
