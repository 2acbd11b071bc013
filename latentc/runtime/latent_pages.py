"""What a `PagedCache` does for a model whose layers all keep their latents in pages."""

import contextlib
import math
import operator
import warnings
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ..ir import formats
from .batch import Batch
from .builders import AttentionBuilder, IndexerBuilder
from .groups import CacheGroup
from .layout import LATENT_SPARSE_CACHE_SINCE, Layout
from .pool import Pool
from .rows import Rows
from .step import ATTENTION, INDEXER, GroupedCache, Step


class LatentPages(GroupedCache):
    def __init__(
        self,
        model: Any,
        max_tokens: int,
        max_length: int | None = None,
        *,
        page_size: int = 64,
        indexer_page_size: int | None = None,
        one_buffer: bool = False,
        fp8_attention: bool = False,
        fp8_indexer: bool = False,
        draft_layers: int = 0,
        shares: Mapping[int, int] | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        config = getattr(model, "config", model).get_text_config(decoder=True)
        _expect_at_least(1, max_tokens=max_tokens, max_length=max_length, indexer_page_size=indexer_page_size)
        _expect_at_least(0, draft_layers=draft_layers)
        dtype = dtype or getattr(model, "dtype", None) or torch.get_default_dtype()
        placed = torch.empty(0, device=device or getattr(model, "device", None)).device
        layout = self._adapt_layout(Layout.of(config, dtype, placed, draft_layers, shares or {}))
        if layout.is_expanded:
            _report_expanded(layout, refuse=fp8_attention)
        if fp8_indexer and not layout.indexer_layers:
            raise ValueError(f"fp8_indexer is set, but {config.model_type} has no indexer whose keys are paged")

        groups = {
            ATTENTION: CacheGroup(
                AttentionBuilder(page_size),
                layout.attention_layers,
                layout.attention_fields,
                dtype,
                formats.FP8_ROW if fp8_attention else formats.PLAIN,
                one_buffer,
            )
        }
        if layout.indexer_layers:
            groups[INDEXER] = CacheGroup(
                IndexerBuilder(indexer_page_size or page_size),
                layout.indexer_layers,
                [(layout.indexer_width,)],
                dtype,
                formats.FP8_PAGE if fp8_indexer else formats.PLAIN,
            )
        max_length = max_length or min(max_tokens, config.max_position_embeddings)
        super().__init__(layout, self.adapt_groups(groups), max_length)

        self._pool = Pool(self.groups, max_tokens, max_length, placed)
        self.allocator = self._pool.allocator
        self.block_size = self.allocator.block_size
        self._capacity = self.allocator.table_width * self.block_size
        self._rows = Rows(self._pool, bool(layout.counted_masks))
        # The step of the plain `forward` that is under way, and each row's padding once an indexer has counted it.
        self._running: Step | None = None
        self._padding: Tensor | None = None

    def _adapt_layout(self, layout: Layout) -> Layout:
        if layout.unpaged:
            raise ValueError(f"{type(self).__name__} cannot hold linear-attention or sliding-window layers")
        return layout

    def adapt_groups(self, groups: dict[str, CacheGroup]) -> dict[str, CacheGroup]:
        """Where a subclass replaces a group or its builder, before any memory is allocated."""
        return groups

    def __repr__(self) -> str:
        used = self.allocator.blocks * self.block_size - self.free_tokens
        return f"PagedCache({len(self.lengths)} requests, {used} tokens in use, {self.free_tokens} free)"

    def buffers(self) -> list[Tensor]:
        return self._pool.buffers()

    # Requests

    @property
    def lengths(self) -> dict[Hashable, int]:
        return self.allocator.lengths

    @property
    def free_tokens(self) -> int:
        return self.allocator.free_blocks * self.block_size

    def add(self, request: Hashable) -> None:
        self.allocator.add(request)

    def remove(self, request: Hashable) -> None:
        self._rows.release([request])
        self.allocator.remove(request)

    def fork(self, parent: Hashable, child: Hashable, length: int | None = None) -> None:
        """Adds `child` with the first `length` tokens of `parent`, whose pages they share until one writes there."""
        self._rows.fork(parent, child, length)

    def rollback(self, request: Hashable, tokens: int) -> None:
        """Forgets the last `tokens` of a request, and frees the pages after those that remain."""
        self._read_padding([request])
        self.allocator.truncate(request, self.allocator.length(request) - tokens)
        self._rows.release([request])

    @contextlib.contextmanager
    def atomic(self, requests: Iterable[Hashable] | None = None) -> Iterator[None]:
        """If the block raises, the rows and `requests`, by default all, give back the tokens that they gained in it."""
        rows, length = self._rows.requests, self.allocator.length
        lengths = self.lengths if requests is None else {name: length(name) for name in (*requests, *rows)}
        try:
            yield
        except BaseException:
            self._restore(lengths, rows)
            raise

    def _restore(self, lengths: Mapping[Hashable, int], rows: list[Hashable]) -> None:
        allocator, later_rows = self.allocator, self._rows.requests
        self._rows.select([])
        for name, length in lengths.items():
            if name in allocator and allocator.length(name) > length:
                allocator.truncate(name, length)
        if not any(lengths[row] for row in rows):
            for row in later_rows:
                if row not in lengths:
                    allocator.remove(row)
        if all(row in allocator and allocator.length(row) == lengths[row] for row in rows):
            self._rows.select(rows)
        self._running = None

    def prepare(self, counts: Mapping[Hashable, int], lookahead: int = 0, shape: tuple[int, int] | None = None) -> Step:
        """Lengthens each request by its count of tokens, and returns the step that must now compute them.

        The model's input has a row for each request, in this order, padded on the right; `shape` pads it further.
        """
        rows, width = map(operator.index, shape or (len(counts), max(counts.values(), default=0)))
        with self.reserving(counts, lookahead, (rows, width)) as description:
            return self.step_of(description, width, lookahead)

    def reserve(
        self, counts: Mapping[Hashable, int], lookahead: int, shape: tuple[int, int], out: Tensor | None = None
    ) -> Tensor:
        """The host's half of `prepare`. Its result reaches the device in one copy, into `out` if given."""
        with self.reserving(counts, lookahead, shape, out) as description:
            return description

    @contextlib.contextmanager
    def reserving(
        self, counts: Mapping[Hashable, int], lookahead: int, shape: tuple[int, int], out: Tensor | None = None
    ) -> Iterator[Tensor]:
        """`reserve`, which is taken back if the block raises."""
        self._check_step(counts, shape)
        self._rows.recover()
        rows = self._rows.requests
        earlier = {row: self._rows.tokens for row in rows}
        self._pool.extend(counts, lookahead=lookahead)
        reservation = self.allocator.reserve(counts, lookahead)
        try:
            self._rows.release(counts)
            description: Any = self._pool.upload(self._describe(counts, shape), out)
            description.reservation = reservation
            yield description
        except BaseException:
            self._restore(earlier | {name: start for name, (start, _) in reservation.spans.items()}, rows)
            raise

    def _describe(self, counts: Mapping[Hashable, int], shape: tuple[int, int]) -> np.ndarray:
        return self.allocator.describe(counts, shape[0])

    def _check_step(self, counts: Mapping[Hashable, int], shape: tuple[int, int]) -> None:
        rows, width = map(operator.index, shape)
        if min(rows, width) < 1:
            raise ValueError("a step needs at least one request and one token")
        if len(counts) > rows or max(counts.values(), default=0) > width:
            raise ValueError(f"counts of {list(counts.values())} do not fit the shape {shape}")
        if self.layout.counted_masks:
            self._read_padding(counts)
            for request in counts:
                if self.allocator.padding(request).least:
                    raise ValueError(f"request {request!r} holds padding; select() it, and pass the model its mask")

    def _read_padding(self, requests: Collection[Hashable]) -> None:
        if self._rows.holds_any(requests):
            self._rows.read_padding()

    def step_of(self, description: Tensor, width: int, lookahead: int = 0) -> Step:
        """The device's half of `prepare`, which can be compiled and captured."""
        batch = Batch.padded(description[:, 0], description[:, 1], description[:, 2:], self.block_size, width)
        return Step(self, batch, lookahead, reservation=getattr(description, "reservation", None))

    # Rows: the requests that a plain `forward` or `generate` advances together

    @property
    def rows(self) -> list[Hashable]:
        return list(self._rows.requests)

    def select(self, requests: Iterable[Hashable]) -> None:
        """Makes `requests`, which must be equally long, the rows. With none, the next `forward` starts new ones."""
        self._rows.select(requests)

    # transformers' interface

    @property
    def batch_size(self) -> int:
        return len(self._rows.requests) or -1

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._rows.length_now() if torch.compiler.is_compiling() else self._rows.tokens

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self._capacity, 0

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx == 0:
            self._start(key_states.shape[0], key_states.shape[2])
        states = self._step(layer_idx).update(key_states, value_states, layer_idx)
        self._finish(ATTENTION, layer_idx)
        return states

    def update_indexer(self, indexer_key_states: Tensor, layer_idx: int) -> Tensor:
        keys = self._step(layer_idx).update_indexer(indexer_key_states, layer_idx)
        self._finish(INDEXER, layer_idx)
        return keys

    def update_compressed_states(
        self, states: Tensor, layer_idx: int, attention_mask: Tensor, query_length: int, group_size: int = 1
    ) -> Tensor:
        step = self._step(layer_idx)
        if attention_mask.ndim != 2:
            raise ValueError("PagedCache takes no packed sequences; use prepare() for requests of uneven length")
        if self._padding is None:
            # The model leaves padding out of the indexer's keys, so that group has lengths of its own.
            # A slice leaves `query_length` symbolic, which an index would not.
            before, after = attention_mask[:, -query_length - 1 :][:, 0], attention_mask[:, -1]
            batch = Batch.padded(after - before, after, step.batch.block_table, self.block_size, query_length)
            builder = step.builders[INDEXER]
            step.reads[INDEXER], step.slots[INDEXER] = builder.build(batch), builder.slots(batch)
            self._padding = step.batch.seq_lens - after
        keys = step.update_compressed_states(states, layer_idx, attention_mask, query_length, group_size)
        self._finish(INDEXER, layer_idx)
        return keys

    def _start(self, rows: int, tokens: int) -> None:
        if self._running is not None:
            # From here, a forward that failed looks the same as a model that skips its last cache update.
            warnings.warn(
                f"the last forward did not reach layer {self.layout.last_layer}'s cache, so PagedCache dropped its "
                "tokens. Unless it failed, the model does not store what its config says",
                stacklevel=2,
            )
        table = self._rows.start(rows, tokens)
        # Inductor crashes on the running sum of a `full` whose value is symbolic.
        counts = table.new_zeros(rows) + tokens
        batch = Batch.padded(counts, counts + self._rows.length_now(), table, self.block_size, tokens)
        self._running, self._padding = Step(self, batch, aligned=False), None

    def _step(self, layer: int) -> Step:
        if self._running is None:
            raise ValueError(f"layer {layer} ran outside the model's forward; give it a step from prepare()")
        return self._running

    def _finish(self, group: str, layer: int) -> None:
        if self.is_last_write(group, layer):
            self._count_tokens(layer, self.groups[group].pools[layer][-1])

    def _count_tokens(self, layer: int, last_pool: Tensor) -> None:
        batch = self._step(layer).batch
        self._rows.finish(batch.block_table, batch.positions.shape[1], self._padding, last_pool)
        self._running, self._padding = None, None

    def crop(self, tokens_to_remove: int) -> None:
        """Removes the last `-tokens_to_remove` tokens of every row."""
        if tokens_to_remove > 0:
            raise ValueError("crop takes a negative number: how many tokens to remove")
        if tokens_to_remove:
            self._rows.cut_to(self._rows.tokens + int(tokens_to_remove))

    def _keep_rows(self, picks: list[int]) -> None:
        self._rows.keep(picks)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._keep_rows(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        self._keep_rows(torch.arange(len(self.rows))[torch.as_tensor(indices).cpu()].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        _expect_at_least(0, repeats=operator.index(repeats))
        self._keep_rows([row for row in range(len(self.rows)) for _ in range(repeats)])

    def reset(self) -> None:
        """Removes every request. Buffers keep their addresses, so compiled and captured graphs stay valid."""
        self._rows.select([])
        for request in self.lengths:
            self.allocator.remove(request)
        self._running = None


def _expect_at_least(least: int, **numbers: int | None) -> None:
    for name, number in numbers.items():
        if number is not None and (not isinstance(number, int) or number < least):
            raise ValueError(f"{name} is {number!r}; it must be an integer of at least {least}")


def _report_expanded(layout: Layout, refuse: bool) -> None:
    expanded, latent = (sum(map(math.prod, fields)) for fields in (layout.attention_fields, layout.latent_fields))
    message = (
        f"transformers {transformers.__version__} hands this model's cache expanded keys and values: {expanded} "
        f"numbers a token and layer in place of {latent}, or {expanded / latent:.0f} times the memory, with no 8-bit "
        f"format. transformers {LATENT_SPARSE_CACHE_SINCE} and later hand over the latent"
    )
    if refuse:
        raise ValueError(f"fp8_attention needs the latent, but {message}")
    warnings.warn(message, stacklevel=3)
