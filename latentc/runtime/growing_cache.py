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

    def step_of(self, description: Tensor, width: int, lookahead: int = 0) -> Step:
        """Without the view that a sparse model takes of its keys, which each layer makes inside its own graph.

        This runs uncompiled in every step, so it derives what the builders would in a quarter of their launches.
        """
        # Compiled code guards on strides, even on those of a single row.
        parts = description[:, :2].T, description[:, 2:]
        (counts, lengths), table = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        token = torch.arange(width, device=table.device)
        is_padding = token >= counts[:, None]
        positions = ((lengths - counts)[:, None] + token).masked_fill_(is_padding, 0)
        key_end = (positions.int() + 1).masked_fill_(is_padding, 0)
        pages = table.gather(1, positions // self.block_size)
        slots = torch.add(positions % self.block_size, pages, alpha=self.block_size).masked_fill_(is_padding, -1)
        starts = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        batch, metadata = Batch(starts, lengths, positions, table, self.block_size), StepMetadata({}, {})
        for name in self.groups:
            # No two groups may share their addresses.
            own = Tensor.clone if metadata.reads else Tensor.contiguous
            metadata.reads[name] = Metadata(own(table), own(lengths), own(key_end), own(positions), None, None, None)
            metadata.slots[name] = own(slots)
        return Step(self, batch, lookahead, aligned=False, metadata=metadata)
