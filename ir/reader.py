"""What the ops that read a cache share: finding a query's sequence, its visible keys and their rows."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from . import formats
from .checks import FLOATS, INTEGERS, differs, expect, expect_nonzero, expect_within
from .op import Op, arguments

# No temporary of a reference grows past about this many elements, whatever the context.
BLOCK_ELEMENTS = 1 << 22


def hiding_threshold(dtype: torch.dtype) -> float:
    """An additive mask hides a key where it is at or below this value. Any other value is a bias, however large."""
    return torch.finfo(dtype).min


class Queries(NamedTuple):
    """Queries of one sequence: they are `q[batch, tokens]`."""

    sequence: int
    batch: int
    tokens: slice

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[self.batch, self.tokens]

    def blocks(self, elements_each: int) -> Iterator["Queries"]:
        step = max(1, BLOCK_ELEMENTS // max(1, elements_each))
        for first in range(self.tokens.start, self.tokens.stop, step):
            yield self._replace(tokens=slice(first, min(first + step, self.tokens.stop)))


@arguments
class Reader(Op):
    """`q` is `[batch, queries, heads, width]`. Keys are numbered within their sequence.

    key_end, key_start   `[batch, queries]`: a query sees keys `key_start <= key < key_end`.
    block_table          `[sequences, pages]`. Without it, sequence `i` is page `i` of the cache.
    query_start_loc      `[sequences + 1]`, for a ragged batch `[1, tokens, ...]`. Later tokens are padding.
    mask                 `[batch, queries, heads, keys]`: True where visible, or added to the scores.
    holes                `[batch, queries]`: False promises that the mask changes nothing within the bounds.
    batch_invariant      the kernels give a query the same bits whatever other queries the call holds.

    Bounds, mask and holes broadcast along any axis of size 1. A mask of any other width hides the keys beyond it.
    """

    q: Tensor
    key_end: Tensor | None = None
    key_start: Tensor | None = None
    block_table: Tensor | None = None
    query_start_loc: Tensor | None = None
    mask: Tensor | None = None
    holes: Tensor | None = None
    cache_format: str = formats.PLAIN
    batch_invariant: bool = False

    @property
    def cache(self) -> Tensor:
        raise NotImplementedError

    @property
    def cache_row(self) -> tuple[Any, ...]:
        """The shape of the values in one of its rows."""
        raise NotImplementedError

    @property
    def sequence_count(self) -> Any:
        return self.q.shape[0] if self.query_start_loc is None else self.query_start_loc.shape[0] - 1

    @property
    def capacity(self) -> Any:
        """The most keys that a sequence can address."""
        return self.cache.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])

    @property
    def mask_spans_keys(self) -> bool:
        """Whether there is a mask with a column for each key, rather than one column for all."""
        return self.mask is not None and not statically_known_true(self.mask.shape[-1] == 1)

    @property
    def key_limit(self) -> Any:
        """Keys from this number on are hidden, whatever the bounds say."""
        if self.mask is None or not self.mask_spans_keys:
            return self.capacity
        return torch.sym_min(self.capacity, self.mask.shape[-1])

    @property
    def has_keys(self) -> bool:
        """False if the shapes alone show that no query sees a key."""
        return bool(self.key_limit and self.cache.shape[0] and self.sequence_count)

    def check_addressing(self, mask_heads: Any) -> None:
        rows = self.q.shape[:2]
        expect("query_start_loc", self.query_start_loc, ("sequences + 1",), INTEGERS)
        if self.query_start_loc is not None:
            expect_nonzero("the length of query_start_loc", self.query_start_loc.shape[0])
            if differs(rows[0], 1):
                raise ValueError("with query_start_loc, q must be [1, tokens, heads, width]")
        expect_nonzero("the width of the cache's rows", self.cache_row[-1])
        expect("block_table", self.block_table, (self.sequence_count, "pages"), INTEGERS)
        if self.block_table is None and differs(self.cache.shape[0], self.sequence_count):
            raise ValueError(
                f"without a block_table, the cache needs one page for each of the {self.sequence_count} sequences; "
                f"it has {self.cache.shape[0]}"
            )
        expect("key_end", self.key_end, rows, INTEGERS, broadcast=True)
        expect("key_start", self.key_start, rows, INTEGERS, broadcast=True)
        expect("mask", self.mask, (*rows, mask_heads, "keys"), (torch.bool, *FLOATS), broadcast=True)
        expect("holes", self.holes, rows, [torch.bool], broadcast=True)
        if self.holes is not None and self.mask is None:
            raise ValueError("holes needs a mask")

    def check_values(self) -> None:
        if self.query_start_loc is not None:
            expect_within("query_start_loc", self.query_start_loc, 0, self.q.shape[1])
            if self.query_start_loc[:1].tolist() != [0] or (self.query_start_loc.diff() < 0).any():
                raise ValueError("query_start_loc must start at 0 and never fall")
        for name, bound in (("key_end", self.key_end), ("key_start", self.key_start)):
            if bound is not None and bound.numel() and int(bound.max()) > self.capacity:
                raise ValueError(f"{name} holds {int(bound.max())}, but a sequence has room for {self.capacity} keys")
        if self.block_table is not None and self.key_limit:
            for queries in self.sequences():
                used = self.block_table[queries.sequence, self.pages_in_use(queries)]
                expect_within("block_table", used, 0, self.cache.shape[0] - 1)
        if self.cache_format != formats.PLAIN and self.has_keys:
            self._check_scales()

    def _check_scales(self) -> None:
        _, stored = formats.values_and_scales(self.cache, self.cache_format, *self.cache_row)
        for queries, keys in itertools.chain.from_iterable(map(self.keys_to_read, self.sequences())):
            scales = stored[self.locate(queries.sequence, keys)]
            impossible = formats.has_impossible_scales(scales, self.cache_format)
            if impossible.any():
                # Rows that nobody sees may hold anything.
                seen = self.visibility(queries, keys)[0].any(1).sum_to_size(keys.shape) > 0
                if (found := scales[impossible & seen]).numel():
                    raise ValueError(formats.blame_scales(found[0], self.cache_format))

    def keys_to_read(self, sequence: Queries) -> Iterator[tuple[Queries, Tensor]]:
        """Blocks of the queries, each with keys `[queries or 1, n]` that include all that it sees."""
        heads = 1 if self.mask is None else self.mask.shape[2]
        for queries in sequence.blocks(heads * self.span(sequence)[1]):
            yield queries, torch.arange(*self.span(queries), device=self.device)[None]

    def pages_in_use(self, queries: Queries) -> Any:
        """An index of the block table's columns that `queries` read."""
        first, last = self.span(queries)
        return slice(first // self.cache.shape[1], -(-last // self.cache.shape[1]))

    def sequences(self) -> Iterator[Queries]:
        batch, tokens = self.q.shape[:2]
        if self.query_start_loc is None:
            yield from (Queries(row, row, slice(0, tokens)) for row in range(batch) if tokens)
            return
        edges = self.query_start_loc.clamp(0, tokens).tolist()
        yield from (Queries(i, 0, slice(a, b)) for i, (a, b) in enumerate(itertools.pairwise(edges)) if a < b)

    def per_query(self, tensor: Tensor) -> Tensor:
        """`tensor` with its batch and query axes at full size."""
        return tensor.expand(*self.q.shape[:2], *tensor.shape[2:])

    def bounds(self, queries: Queries) -> tuple[Tensor, Tensor]:
        def bound(given: Tensor | None, default: int) -> Tensor:
            given = torch.full((1, 1), default, device=self.device) if given is None else given
            return queries.of(self.per_query(given)).clamp(0, self.key_limit)

        return bound(self.key_start, 0), bound(self.key_end, self.key_limit)

    def span(self, queries: Queries) -> tuple[int, int]:
        """The smallest range that holds every key within the bounds of `queries`."""
        start, end = self.bounds(queries)
        live = start < end
        return (int(start[live].min()), int(end[live].max())) if live.any() else (0, 0)

    def visibility(self, queries: Queries, keys: Tensor) -> tuple[Tensor, Tensor | float]:
        """For `keys` `[queries or 1, n]`: which are visible, `[queries, heads or 1, n]`, and what their scores gain."""
        start, end = self.bounds(queries)
        visible = ((keys >= start[:, None]) & (keys < end[:, None]))[:, None]
        if self.mask is None:
            return visible, 0.0
        mask = queries.of(self.per_query(self.mask))
        mask = mask.take_along_dim(keys.clamp(0, mask.shape[-1] - 1)[:, None].long(), -1)
        if self.holes is not None:
            neutral = mask.new_full((), mask.dtype == torch.bool)
            mask = mask.where(queries.of(self.per_query(self.holes))[:, None, None], neutral)
        if mask.dtype == torch.bool:
            return visible & mask, 0.0
        return visible & ~(mask <= hiding_threshold(mask.dtype)), mask

    def locate(self, sequence: int, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Page numbers and offsets of `keys`. Keys outside the cache give some valid row."""
        pages, page_size = self.cache.shape[:2]
        keys = keys.clamp(0, self.capacity - 1).long()
        if self.block_table is None:
            return torch.full_like(keys, sequence), keys
        return self.block_table[sequence][keys // page_size].clamp(0, pages - 1).long(), keys % page_size
