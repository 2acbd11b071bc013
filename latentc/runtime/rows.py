"""The requests that a plain `forward` or `generate` advances together, and their state on the device."""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ir import Materialise
from ..ir.torch_internals import mark_static_address
from . import host_calls
from .allocator import PoolFullError
from .pool import Pool


class Rows:
    """`start` and `finish` run inside a `forward`, and can be compiled. All else is the host's."""

    def __init__(self, pool: Pool, indexer_skips_padding: bool) -> None:
        self.pool, self.allocator, self._skips_padding = pool, pool.allocator, indexer_skips_padding
        self.requests: list[Hashable] = []
        # Their length, for compiled code, and the most padding that any of them has kept out of its indexer.
        self.length, self.padding = (torch.zeros((), dtype=torch.int64, device=pool.device) for _ in range(2))
        self.lookback = 0
        self._made = 0
        self._columns = self.allocator.table_width
        # A block table for each number of rows, and the one in use if the rows have room for one more token.
        self._tables: dict[int, Tensor] = {}
        self._ready: Tensor | None = None
        self._uploaded: np.ndarray | None = None
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._register()

    def _register(self) -> None:
        self._handle = host_calls.handle_for(self)
        for tensor in (self.length, self.padding, *self._tables.values()):
            mark_static_address(tensor)

    @property
    def tokens(self) -> int:
        """Their length, as the host knows it."""
        return self.allocator.length(self.requests[0]) if self.requests else 0

    def start(self, rows: int, tokens: int) -> Tensor:
        """The block table of a `forward`, with room for its tokens."""
        if self._ready is None or tokens != 1 or self._ready.shape[0] != rows:
            return host_calls.reserve_rows(self._handle, self.length, rows, tokens, self._columns)
        # With no other reader of the table, Inductor is free to run `advance_rows` last.
        return Materialise.overload(self._ready)

    def finish(self, table: Tensor, tokens: int) -> None:
        """Once every layer has stored the tokens. A `forward` that fails earlier never counts."""
        host_calls.advance_rows(self._handle, self._ready, table, tokens)
        self.length.add_(tokens)

    def reserve(self, rows: int, tokens: int) -> Tensor:
        """The host's half of `start`, for a `forward` that was not prepared ahead."""
        if rows != len(self.requests):
            if self.tokens:
                raise ValueError(
                    f"the batch has {rows} rows, but the cache holds {len(self.requests)}; reset() it first"
                )
            self.keep([])
            self.requests = self._new_names(rows)
            for request in self.requests:
                self.allocator.add(request)
        return self.pool.upload(self._make_room(tokens))

    def advance(self, tokens: int, table: Tensor | None) -> None:
        """The host's half of `finish`. `table` is the tensor that stands for the ready one in a compiled graph."""
        self.pool.extend(dict.fromkeys(self.requests, tokens))
        self._look_ahead(table)

    def select(self, requests: Iterable[Hashable]) -> None:
        requests = list(requests)
        lengths = {self.allocator.length(request) for request in requests}
        if len(lengths) > 1 or len(set(requests)) < len(requests):
            raise ValueError("rows must be different requests of one length; use prepare() for uneven lengths")
        for request in self.requests:
            # This frees the block that it had reserved ahead.
            self.allocator.truncate(request, self.allocator.length(request))
        self.requests, self._uploaded = requests, None
        self.length.fill_(max(lengths, default=0))
        self._look_ahead()

    def release(self, changed: Collection[Hashable]) -> None:
        """Rows that are changed one by one no longer advance together. They stay in the cache as requests."""
        if any(request in changed for request in self.requests):
            self.requests = [request for request in self.requests if request not in changed]
            self.select([])

    def keep(self, picks: list[int]) -> None:
        """Replaces the rows by forks of those at `picks`."""
        if any(not 0 <= pick < len(self.requests) for pick in picks):
            raise ValueError(f"the indices {picks} are not all among the cache's {len(self.requests)} rows")
        old, new = self.requests, self._new_names(len(picks))
        if len(set(picks)) < len(picks):
            self._note_sharing()
        for pick, request in zip(picks, new, strict=True):
            self.allocator.fork(old[pick], request)
        self.requests = []
        for request in old:
            self.allocator.remove(request)
        self.select(new)

    def cut_to(self, length: int) -> None:
        for request in self.requests:
            self.allocator.truncate(request, length)
        self.select(self.requests)

    def note_fork(self, parent: Hashable) -> None:
        if parent in self.requests:
            self._note_sharing()
            self._look_ahead()

    def _note_sharing(self) -> None:
        # Indexer keys are stored without padding, so the next ones can land in a shared page that looks finished.
        if self._skips_padding:
            self.lookback = max(self.lookback, int(self.padding))

    def _new_names(self, count: int) -> list[Hashable]:
        self._made += count
        return [("row", number) for number in range(self._made - count, self._made)]

    def _make_room(self, tokens: int) -> np.ndarray:
        """Makes the next `tokens` writable, and returns the block table."""
        counts = dict.fromkeys(self.requests, tokens)
        self.pool.extend(counts, lookback=self.lookback, lengthen=False)
        return np.ascontiguousarray(self.allocator.describe(counts, len(counts))[:, 2:])

    def _look_ahead(self, table: Tensor | None = None) -> None:
        """Prepares the next decode step now, so that it can start without the host. It reports any lack of room."""
        self._ready, rows = None, len(self.requests)
        if not 0 < self.tokens < self.allocator.max_length:
            return
        try:
            blocks = self._make_room(1)
        except PoolFullError:
            return
        if rows not in self._tables:
            with torch.inference_mode(False):
                self._tables[rows] = torch.zeros(blocks.shape, dtype=torch.int32, device=self.pool.device)
            mark_static_address(self._tables[rows])
        if self._uploaded is None or not np.array_equal(blocks, self._uploaded):
            self.pool.upload(blocks, self._tables[rows] if table is None else table)
        self._ready, self._uploaded = self._tables[rows], blocks
