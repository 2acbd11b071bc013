"""The requests that a plain `forward` or `generate` advances together, and their state on the device."""

import operator
from collections.abc import Collection, Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ir import Materialise
from ..ir.torch_internals import mark_static_address
from . import host_calls
from .allocator import Padding, PoolFullError
from .pool import Pool


class Rows:
    """`start` and `finish` run inside a `forward`, and can be compiled. All else is the host's."""

    def __init__(self, pool: Pool, indexer_skips_padding: bool) -> None:
        self.pool, self.allocator, self._skips_padding = pool, pool.allocator, indexer_skips_padding
        self.requests: list[Hashable] = []
        # Their length, for compiled code, and the most padding that any of them has kept out of its indexer.
        self.length, self.padding = (torch.zeros((), dtype=torch.int64, device=pool.device) for _ in range(2))
        # Whether a forward has set `padding` since the host read it, and each row's own, where the host was given it.
        self._padding_is_unread = False
        self._row_padding: Tensor | None = None
        self._forward_has_room = False
        self.was_refused = False  # whether the host has failed a forward, perhaps in the middle of its graph
        # Counting inside the graph costs no launch, but Inductor may then count before the layers have run.
        self.counts_in_graph = pool.device.type == "cuda"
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

    def length_now(self) -> Tensor:
        """Their length on the device, as a value that `finish` leaves alone."""
        if self.counts_in_graph or not torch.compiler.is_compiling():
            return self.length.clone()
        # Inductor would drop a clone, and may then read the length after `advance_rows` has changed it.
        return Materialise.overload(self.length)

    def start(self, rows: int, tokens: int) -> Tensor:
        """The block table of a `forward`, with room for its tokens."""
        if self._ready is None or tokens != 1 or self._ready.shape[0] != rows:
            return host_calls.reserve_rows(self._handle, self.length, rows, tokens, self._columns)
        # With no other reader of the table, Inductor is free to run `advance_rows` last.
        return Materialise.overload(self._ready)

    def expect_room(self) -> None:
        """Raises if not even one more token fits."""
        if self._ready is None and self.requests:
            self.start(len(self.requests), 1)

    def finish(self, table: Tensor, tokens: int, padding: Tensor | None, last_pool: Tensor) -> None:
        """Counts the tokens, once the last layer has stored them in `last_pool`."""
        if self.counts_in_graph:
            host_calls.advance_rows(self._handle, self._ready, table, tokens, None if tokens == 1 else padding)
            self.length.add_(tokens)
        else:
            host_calls.advance_rows(self._handle, self._ready, table, tokens, padding, self.length, last_pool)
        if padding is not None:
            self.padding.copy_(padding.max())

    def reserve(self, rows: int, tokens: int) -> Tensor:
        """The host's half of `start`, for a `forward` that was not prepared ahead."""
        if rows == len(self.requests):
            blocks = self._make_room(self.requests, tokens)
        elif self.tokens:
            raise ValueError(f"the batch has {rows} rows, but the cache holds {len(self.requests)}; reset() it first")
        else:
            blocks = self._start_new(rows, tokens)
        self._forward_has_room = True
        return self.pool.upload(blocks)

    def advance(self, tokens: int, table: Tensor | None, padding: Tensor | None, length: Tensor | None) -> None:
        """The host's half of `finish`. In a compiled graph, `table` and `length` stand for the rows' own."""
        self.pool.extend(dict.fromkeys(self.requests, tokens))
        if length is not None:
            length.fill_(self.tokens)
        self._forward_has_room, self._padding_is_unread = False, self._skips_padding
        if padding is not None:
            self._row_padding = padding.clone()
        self._look_ahead(table)

    def select(self, requests: Iterable[Hashable]) -> None:
        requests = list(requests)
        lengths = {self.allocator.length(request) for request in requests}
        if len(lengths) > 1 or len(set(requests)) < len(requests):
            raise ValueError("rows must be different requests of one length; use prepare() for uneven lengths")
        for request in requests:
            self.allocator.expect_stored(request, max(lengths))
        self.read_padding()
        for request in self.requests:
            # This frees the block that it had reserved ahead.
            self.allocator.truncate(request, self.allocator.length(request))
        self.requests, self._uploaded, self._forward_has_room = requests, None, False
        self.length.fill_(max(lengths, default=0))
        self._look_ahead()

    def recover(self) -> None:
        """Frees the room that a failed `forward` has left reserved."""
        if self._forward_has_room:
            self.select(self.requests)

    def holds_any(self, requests: Collection[Hashable]) -> bool:
        return bool(self.requests) and any(request in requests for request in self.requests)

    def release(self, changed: Collection[Hashable]) -> None:
        """Rows that are changed one by one no longer advance together. They stay in the cache as requests."""
        if self.holds_any(changed):
            self.read_padding()
            self.requests = [request for request in self.requests if request not in changed]
            self.select([])

    def keep(self, picks: list[int]) -> None:
        """Replaces the rows by forks of those at `picks`."""
        if any(not 0 <= operator.index(pick) < len(self.requests) for pick in picks):
            raise ValueError(f"the indices {picks} are not all among the cache's {len(self.requests)} rows")
        self.read_padding()
        new = self._new_names(len(picks))
        for pick, request in zip(picks, new, strict=True):
            self.allocator.fork(self.requests[pick], request)
        self._remove_all()
        self.select(new)

    def cut_to(self, length: int) -> None:
        self.read_padding()
        for request in self.requests:
            self.allocator.truncate(request, length)
        self.select(self.requests)

    def fork(self, parent: Hashable, child: Hashable, length: int | None) -> None:
        is_row = parent in self.requests
        if is_row:
            self.read_padding()
        self.allocator.fork(parent, child, length)
        if is_row:
            self._look_ahead()

    def read_padding(self) -> None:
        """Has each row's request remember its padding. This waits for the device, so only a change of rows does it."""
        if not self._padding_is_unread:
            return
        most = int(self.padding)
        counted = [0] * len(self.requests) if self._row_padding is None else self._row_padding.tolist()
        for request, least in zip(self.requests, counted, strict=True):
            known = self.allocator.padding(request)
            self.allocator.note_padding(request, Padding(max(known.least, least), max(known.most, least, most)))
        self._padding_is_unread, self._row_padding = False, None

    def _start_new(self, rows: int, tokens: int) -> np.ndarray:
        """Replaces the rows, which are empty, once the new ones are sure to fit."""
        self.recover()
        new = self._new_names(rows)
        for request in new:
            self.allocator.add(request)
        try:
            blocks = self._make_room(new, tokens)
        except BaseException:
            for request in new:
                self.allocator.remove(request)
            raise
        self._remove_all()
        self.requests = new
        return blocks

    def _remove_all(self) -> None:
        for request in self.requests:
            self.allocator.remove(request)
        self.requests = []

    def _new_names(self, count: int) -> list[Hashable]:
        names: list[Hashable] = []
        while len(names) < count:
            name, self._made = ("row", self._made), self._made + 1
            if name not in self.allocator:
                names.append(name)
        return names

    def _make_room(self, requests: list[Hashable], tokens: int) -> np.ndarray:
        """Makes the next `tokens` writable, and returns the block table."""
        # Indexer keys are stored without padding, so the next ones can land in a shared page that looks finished.
        padded = requests if self._skips_padding else ()
        lookback = max((self.allocator.padding(request).most for request in padded), default=0)
        counts = dict.fromkeys(requests, tokens)
        self.pool.extend(counts, lookback=lookback, lengthen=False)
        return np.ascontiguousarray(self.allocator.describe(counts, len(counts))[:, 2:])

    def _look_ahead(self, table: Tensor | None = None) -> None:
        """Prepares the next decode step now, so that it can start without the host. It reports any lack of room."""
        self._ready, rows = None, len(self.requests)
        if not 0 < self.tokens < self.allocator.max_length:
            return
        try:
            blocks = self._make_room(self.requests, 1)
        except PoolFullError:
            return
        if rows not in self._tables:
            with torch.inference_mode(False):
                self._tables[rows] = torch.zeros(blocks.shape, dtype=torch.int32, device=self.pool.device)
            mark_static_address(self._tables[rows])
        if self._uploaded is None or not np.array_equal(blocks, self._uploaded):
            self.pool.upload(blocks, self._tables[rows] if table is None else table)
        self._ready, self._uploaded = self._tables[rows], blocks
