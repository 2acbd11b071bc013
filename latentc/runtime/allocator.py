"""The host's record of which request holds which blocks. It touches no tensor."""

import operator
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

NULL_BLOCK = 0


class PoolFullError(RuntimeError):
    """A step needs more blocks than are free. Nothing was changed: remove a request, or run fewer tokens."""


@dataclass
class _Request:
    length: int
    blocks: np.ndarray


class BlockAllocator:
    """Hands out blocks 1 to `blocks`, counts references to them, and unshares a block before it is written.

    Block 0 belongs to nobody, and pads tables. A call that raises changes nothing.
    """

    def __init__(self, blocks: int, block_size: int, max_length: int) -> None:
        self.blocks, self.block_size, self.max_length = blocks, block_size, max_length
        self._references = np.zeros(blocks + 1, np.int32)
        self._free = list(range(blocks, NULL_BLOCK, -1))
        self._requests: dict[Hashable, _Request] = {}

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    @property
    def lengths(self) -> dict[Hashable, int]:
        return {name: request.length for name, request in self._requests.items()}

    def length(self, name: Hashable) -> int:
        return self._find(name).length

    def add(self, name: Hashable) -> None:
        if name in self._requests:
            raise ValueError(f"request {name!r} is already in the cache")
        self._requests[name] = _Request(0, np.zeros(0, np.int32))

    def remove(self, name: Hashable) -> None:
        self.truncate(name, 0)
        del self._requests[name]

    def fork(self, parent: Hashable, child: Hashable, length: int | None = None) -> None:
        source = self._find(parent)
        length = self._within(parent, source.length if length is None else length)
        self.add(child)
        shared = source.blocks[: self._blocks_for(length)].copy()
        self._references[shared] += 1
        self._requests[child] = _Request(length, shared)

    def truncate(self, name: Hashable, length: int) -> None:
        request = self._find(name)
        request.length = self._within(name, length)
        request.blocks, dropped = np.split(request.blocks, [self._blocks_for(length)])
        self._references[dropped] -= 1
        self._free += dropped[self._references[dropped] == 0][::-1].tolist()

    def extend(
        self, counts: Mapping[Hashable, int], lookahead: int = 0, lookback: int = 0, lengthen: bool = True
    ) -> list[tuple[int, int]]:
        """Lengthens requests by `counts`, and returns the blocks to copy, as (from, to), before they are written.

        `lookahead` more positions after the new tokens, and `lookback` before them, also become writable.
        Without `lengthen` the room is made, and the lengths stay.
        """
        if lookahead < 0:
            raise ValueError(f"lookahead is {lookahead}; it cannot be negative")
        plans, needed = [], 0
        leaving: Counter[int] = Counter()
        for name, count in counts.items():
            request = self._find(name)
            length = request.length + operator.index(count)
            if count < 1:
                raise ValueError(f"request {name!r} is given {count} tokens; it needs at least 1")
            if length > self.max_length:
                raise ValueError(f"request {name!r} would have {length} tokens, but max_length is {self.max_length}")
            last = self._blocks_for(min(length + lookahead, self.max_length))
            shared = []
            for column in range(max(request.length - lookback, 0) // self.block_size, min(last, len(request.blocks))):
                block = request.blocks[column]
                # The last of several sharers keeps the block.
                if self._references[block] - leaving[block] > 1:
                    leaving[block] += 1
                    shared.append(column)
            fresh = max(last - len(request.blocks), 0)
            needed += len(shared) + fresh
            plans.append((request, length, shared, fresh))
        if needed > len(self._free):
            raise PoolFullError(
                f"the cache's pool is full: this step needs {needed} more blocks of {self.block_size} tokens, and "
                f"{len(self._free)} of {self.blocks} are free. No request was changed"
            )

        copies = []
        for request, length, shared, fresh in plans:
            for column in shared:
                copies.append((int(request.blocks[column]), self._take()))
                self._references[request.blocks[column]] -= 1
                request.blocks[column] = copies[-1][1]
            if fresh:
                request.blocks = np.append(request.blocks, np.array([self._take() for _ in range(fresh)], np.int32))
            if lengthen:
                request.length = length
        return copies

    @property
    def table_width(self) -> int:
        return self._blocks_for(self.max_length)

    def describe(self, counts: Mapping[Hashable, int], rows: int) -> np.ndarray:
        """For each of `rows`: its request's count, its length and its block table. Later rows are padding, all 0."""
        description = np.zeros((rows, 2 + self.table_width), np.int32)
        for row, (name, count) in zip(description, counts.items(), strict=False):
            request = self._find(name)
            row[0], row[1], row[2 : 2 + len(request.blocks)] = count, request.length, request.blocks
        return description

    def _find(self, name: Hashable) -> _Request:
        if name not in self._requests:
            raise KeyError(f"request {name!r} is not in the cache")
        return self._requests[name]

    def _within(self, name: Hashable, length: int) -> int:
        if not 0 <= operator.index(length) <= self.length(name):
            raise ValueError(f"request {name!r} has {self.length(name)} tokens, so it cannot be cut to {length}")
        return operator.index(length)

    def _blocks_for(self, length: int) -> int:
        return -(-length // self.block_size)

    def _take(self) -> int:
        block = self._free.pop()
        self._references[block] = 1
        return block
