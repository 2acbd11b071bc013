"""The host's record of which request holds which blocks. It touches no tensor."""

import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .reservation import Reservation

NULL_BLOCK = 0
Copies = list[tuple[int, int]]


class PoolFullError(RuntimeError):
    """A step needs more blocks than are free. Nothing was changed: remove a request, or run fewer tokens."""


class Padding(NamedTuple):
    """Bounds on how many of a request's tokens are padding. A cut may or may not have removed some."""

    least: int = 0
    most: int = 0

    def cut(self, length: int, to: int) -> "Padding":
        return Padding(max(self.least - (length - to), 0), min(self.most, to)) if self.most else self


@dataclass
class _Request:
    length: int
    blocks: np.ndarray
    padding: Padding


class BlockAllocator:
    """Hands out blocks 1 to `blocks`, counts references to them, and unshares a block before it is written.

    Block 0 belongs to nobody, and pads tables. A call that raises changes nothing.
    """

    def __init__(self, blocks: int, block_size: int, max_length: int) -> None:
        self.blocks, self.block_size, self.max_length = blocks, block_size, max_length
        self._references = np.zeros(blocks + 1, np.int32)
        self._free = list(range(blocks, NULL_BLOCK, -1))
        self._requests: dict[Hashable, _Request] = {}
        self._reservations: weakref.WeakSet[Reservation] = weakref.WeakSet()
        self._started: set[Reservation] = set()

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a weak set would still point to the original's members.
        return self.__dict__ | {"_reservations": list(self._reservations)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_reservations": weakref.WeakSet(state["_reservations"])}

    def __contains__(self, name: Hashable) -> bool:
        return name in self._requests

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    @property
    def lengths(self) -> dict[Hashable, int]:
        return {name: request.length for name, request in self._requests.items()}

    def length(self, name: Hashable) -> int:
        return self._find(name).length

    def padding(self, name: Hashable) -> Padding:
        return self._find(name).padding

    def note_padding(self, name: Hashable, padding: Padding) -> None:
        self._find(name).padding = padding

    def grow(self, blocks: int) -> None:
        self._references = np.pad(self._references, (0, blocks - self.blocks))
        self._free[:0] = range(blocks, self.blocks, -1)
        self.blocks = blocks

    def add(self, name: Hashable) -> None:
        if name in self._requests:
            raise ValueError(f"request {name!r} is already in the cache")
        self._requests[name] = _Request(0, np.zeros(0, np.int32), Padding())

    def remove(self, name: Hashable) -> None:
        self.truncate(name, 0)
        del self._requests[name]

    def fork(self, parent: Hashable, child: Hashable, length: int | None = None) -> None:
        source = self._find(parent)
        length = self._within(parent, source.length if length is None else length)
        self.expect_stored(parent, length)
        self.add(child)
        shared = source.blocks[: self._blocks_for(length)].copy()
        self._references[shared] += 1
        self._requests[child] = _Request(length, shared, source.padding.cut(source.length, length))
        for reservation, start, _ in self._reserved_for(parent):
            reservation.revoked |= start // self.block_size < len(shared)

    def truncate(self, name: Hashable, length: int) -> None:
        request, length = self._find(name), self._within(name, length)
        request.length, request.padding = length, request.padding.cut(request.length, length)
        kept = self._blocks_for(length)
        if kept < len(request.blocks):
            request.blocks, dropped = request.blocks[:kept], request.blocks[kept:]
            self._references[dropped] -= 1
            self._free += dropped[self._references[dropped] == 0][::-1].tolist()
        for reservation, start, end in self._reserved_for(name):
            reservation.revoked |= length < end
            if length <= start:
                del reservation.spans[name]

    def extend(
        self,
        counts: Mapping[Hashable, int],
        lookahead: int = 0,
        lookback: int = 0,
        lengthen: bool = True,
        copy: Callable[[Copies], None] | None = None,
    ) -> Copies:
        """Lengthens requests by `counts`, and returns the blocks to copy, as (from, to), before they are written.

        `lookahead` more positions after the new tokens, and `lookback` before them, also become writable.
        Without `lengthen` the room is made, and the lengths stay. `copy` gets any copies before anything changes.
        """
        if operator.index(lookahead) < 0:
            raise ValueError(f"lookahead is {lookahead}; it cannot be negative")
        plans, needed = [], 0
        sources: list[int] = []
        leaving: dict[int, int] = {}
        for name, count in counts.items():
            request = self._find(name)
            length = request.length + operator.index(count)
            if count < 1:
                raise ValueError(f"request {name!r} is given {count} tokens; it needs at least 1")
            if length > self.max_length:
                raise ValueError(f"request {name!r} would have {length} tokens, but max_length is {self.max_length}")
            if self._started:
                self.expect_stored(name, request.length)
            first = max(request.length - lookback, 0) // self.block_size
            last = self._blocks_for(min(length + lookahead, self.max_length))
            shared = []
            for column, block in enumerate(request.blocks[first:last].tolist(), first):
                # The last of several sharers keeps the block.
                if self._references.item(block) - leaving.get(block, 0) > 1:
                    leaving[block] = leaving.get(block, 0) + 1
                    shared.append(column)
                    sources.append(block)
            fresh = max(last - len(request.blocks), 0)
            needed += len(shared) + fresh
            plans.append((name, request, length, shared, fresh))
        if needed > len(self._free):
            raise PoolFullError(
                f"the cache's pool is full: this step needs {needed} more blocks of {self.block_size} tokens, and "
                f"{len(self._free)} of {self.blocks} are free. No request was changed"
            )

        copies = list(zip(sources, reversed(self._free), strict=False))
        if copies:
            if copy is not None:
                copy(copies)
            for name, request, _, shared, _ in plans:
                self._unshare(name, request, shared)
        for _, request, length, _, fresh in plans:
            if fresh:
                request.blocks = np.append(request.blocks, np.array([self._take() for _ in range(fresh)], np.int32))
            if lengthen:
                request.length = length
        return copies

    def reserve(self, counts: Mapping[Hashable, int], lookahead: int) -> Reservation:
        """For the step that computes the tokens by which requests have just been lengthened."""
        reservation = Reservation({}, self._started)
        for name, count in counts.items():
            length = self._requests[name].length
            reservation.spans[name] = length - count, min(length + lookahead, self.max_length)
        self._reservations.add(reservation)
        return reservation

    def expect_stored(self, name: Hashable, length: int) -> None:
        """Raises if a forward failed while it stored any of a request's first `length` tokens."""
        for reservation in list(self._started):
            start, _ = reservation.spans.get(name, (length, length))
            if not (reservation.interrupted and reservation.spans):
                self._started.remove(reservation)
            elif start < length:
                raise ValueError(
                    f"a forward did not store the last {self.length(name) - start} tokens of request {name!r} in every "
                    "layer; run its step again, or rollback those tokens"
                )

    @property
    def table_width(self) -> int:
        return self._blocks_for(self.max_length)

    def describe(self, counts: Mapping[Hashable, int], rows: int) -> np.ndarray:
        """For each of `rows`: its request's count, its length and its block table. Later rows are padding, all 0."""
        description = np.zeros((rows, 2 + self.table_width), np.int32)
        for row, (name, count) in zip(range(rows), counts.items(), strict=False):
            request = self._find(name)
            description[row, 0], description[row, 1] = count, request.length
            description[row, 2 : 2 + len(request.blocks)] = request.blocks
        return description

    def _unshare(self, name: Hashable, request: _Request, columns: list[int]) -> None:
        for column in columns:
            self._references[request.blocks[column]] -= 1
            request.blocks[column] = self._take()
            for reservation, _, _ in self._reserved_for(name):
                reservation.revoked = True

    def _reserved_for(self, name: Hashable) -> Iterator[tuple[Reservation, int, int]]:
        return ((each, *each.spans[name]) for each in self._reservations if name in each.spans)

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
