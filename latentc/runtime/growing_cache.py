"""A `PagedCache` whose pool and longest request grow with need."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .batch import Batch
from .builders import Metadata, StepMetadata
from .paged_cache import PagedCache
from .step import Step

_LEAST_CAPACITY = 256
_HEADROOM = 1.25


class GrowingCache(PagedCache):
    """Call `make_room` before each step. It moves the pools, which ends the life of any graph captured on them."""

    def __init__(self, config: Any, dtype: torch.dtype, device: torch.device) -> None:
        # A sparse model that has no more keys than it picks is another graph.
        self._least_capacity = max(_LEAST_CAPACITY, 2 * (getattr(config, "index_topk", None) or 0))
        super().__init__(config, _LEAST_CAPACITY, _LEAST_CAPACITY, dtype=dtype, device=device)
        self.moves = 0

    def make_room(self, counts: Mapping[Hashable, int]) -> None:
        allocator = self.allocator
        longest = max(self._least_capacity, *(allocator.length(name) + count for name, count in counts.items()))
        allocator.max_length = 1 << (longest - 1).bit_length()
        # Beyond its whole blocks, a request may start one and have to copy one that it shares.
        missing = sum(count // self.block_size + 2 for count in counts.values()) - allocator.free_blocks
        if missing > 0:
            needed = allocator.blocks + missing
            try:
                self._grow(int(_HEADROOM * needed))
            except torch.OutOfMemoryError:
                self._grow(needed)

    def _grow(self, blocks: int) -> None:
        self.moves += 1
        for group in self.groups.values():
            group.resize(blocks + 1)
        self.allocator.grow(blocks)

    def upload(self, array: np.ndarray) -> Tensor:
        return self._pool.upload(array)

    def _describe(self, counts: Mapping[Hashable, int], shape: tuple[int, int]) -> np.ndarray:
        """With all that the builders would derive, since `step_of` runs uncompiled and each result costs a launch."""
        description = super()._describe(counts, shape)
        new, lengths, table = description[:, :1], description[:, 1:2], description[:, 2:]
        token = np.arange(shape[1])
        positions = np.where(is_real := token < new, lengths - new + token, 0)
        pages, offsets = np.divmod(positions, self.block_size)
        slots = np.where(is_real, np.take_along_axis(table, pages, 1) * self.block_size + offsets, -1)
        return np.concatenate([new.cumsum(0), lengths, positions, positions + is_real, slots, table], 1, dtype=np.int32)

    def step_of(self, description: Tensor, width: int, lookahead: int = 0) -> Step:
        """Without the view that a sparse model takes of its keys, which each layer makes inside its own graph."""

        def own(part: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
            # Compiled code guards on strides, even on those of a single row. And no two groups may share addresses.
            return torch.empty_like(part, dtype=dtype, memory_format=torch.contiguous_format).copy_(part)

        positions, key_end, slots, table = description[:, 2:].tensor_split([width, 2 * width, 3 * width], 1)
        metadata = StepMetadata({}, {})
        for name in self.groups:
            addresses = own(table), own(description[:, 1]), own(key_end), own(positions, torch.int64)
            metadata.reads[name], metadata.slots[name] = Metadata(*addresses, None, None, None), own(slots, torch.int64)
        first, starts = next(iter(metadata.reads.values())), torch.nn.functional.pad(description[:, 0], (1, 0))
        batch = Batch(starts, first.seq_lens, first.positions, first.block_table, self.block_size)
        return Step(self, batch, lookahead, aligned=False, metadata=metadata)
