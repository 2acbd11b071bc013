"""The sparse indexer's selection, and the op that puts it in `torch.topk`'s order."""

from typing import Any

import torch
from torch import Tensor

from . import formats
from .checks import FLOATS, INTEGERS, expect
from .op import Op, added, define
from .reader import BLOCK_ELEMENTS, Queries, Reader


def select_best(scores: Tensor, visible: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` best visible scores of each row and their columns, ascending by column and padded with -inf and -1."""
    width = scores.shape[-1]
    # Adding 0 turns -0.0 into 0.0, so that they tie.
    order = (scores + 0.0).argsort(dim=-1, descending=True, stable=True)
    order = order.gather(-1, (~visible).gather(-1, order).argsort(dim=-1, stable=True))[..., :k]
    columns = order.where(visible.gather(-1, order), width).sort().values
    columns = torch.nn.functional.pad(columns, (0, k - columns.shape[-1]), value=width)
    picked = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).gather(-1, columns)
    return picked, columns.masked_fill(columns == width, -1)


@define
class IndexerTopk(Reader):
    """Scores each visible key as `sum over heads of weights * relu(q . key)` and keeps the best `k`.

    Returns scores and int32 key numbers, both `[batch, queries, k]`, ascending by key number and padded at the end
    with -inf and -1. The lowest number wins a tie, and NaN beats every score, as in `torch.topk`.
    `q` may be e4m3, with its scales folded into `weights` `[batch, queries, heads]`. So may a plain `key_cache`.
    `scale_cache` `[pages, page size]` holds a factor for each key's score.
    """

    name = counted_as = "indexer_topk"
    returns = "(Tensor, Tensor)"

    weights: Tensor
    key_cache: Tensor
    k: int
    scale_cache: Tensor | None = added(None)

    @property
    def cache(self) -> Tensor:
        return self.key_cache

    @property
    def cache_row(self) -> tuple[Any, ...]:
        return tuple(self.q.shape[3:])

    @property
    def accumulator(self) -> torch.dtype:
        return torch.float64 if self.q.dtype == torch.float64 else torch.float32

    def check(self) -> None:
        expect("q", self.q, ("batch", "queries", "heads", "width"), (*FLOATS, formats.FP8))
        expect("weights", self.weights, self.q.shape[:3], FLOATS)
        formats.expect_format(self.cache_format, formats.indexer_formats())
        formats.check_cache("key_cache", self.key_cache, self.cache_format, self.cache_row)
        expect("scale_cache", self.scale_cache, self.key_cache.shape[:2], FLOATS)
        self.check_addressing(mask_heads=1)
        if isinstance(self.k, int) and self.k < 0:
            raise ValueError(f"k is {self.k}; it cannot be negative")

    def empty_outputs(self) -> tuple[Tensor, Tensor]:
        shape = (*self.q.shape[:2], self.k)
        return self.q.new_empty(shape, dtype=self.accumulator), self.q.new_empty(shape, dtype=torch.int32)

    def reference(self) -> tuple[Tensor, Tensor]:
        scores, indices = self.empty_outputs()
        scores.fill_(-torch.inf)
        indices.fill_(-1)
        for sequence in self.sequences():
            for queries in sequence.blocks(self.span(sequence)[1]):
                first, last = self.span(queries)
                if first < last and self.cache.shape[0]:
                    keys = torch.arange(first, last, device=self.device)
                    visible, bias = self.visibility(queries, keys[None])
                    biased = (self._score(queries, keys)[:, None] + bias).to(self.accumulator)
                    picked, columns = select_best(biased[:, 0], visible[:, 0], self.k)
                    queries.of(scores).copy_(picked)
                    queries.of(indices).copy_(columns.where(columns < 0, columns + first))
        return scores, indices

    def _score(self, queries: Queries, keys: Tensor) -> Tensor:
        q, weights = (queries.of(tensor).to(self.accumulator) for tensor in (self.q, self.weights))
        parts = []
        for block in keys.split(max(1, BLOCK_ELEMENTS // max(q.shape[0] * q.shape[1], q.shape[2]))):
            where = self.locate(queries.sequence, block)
            rows = formats.read_rows(self.cache, self.cache_format, q.shape[2], where)
            scores = (weights[:, None] @ (q @ rows.to(self.accumulator).T).relu_())[:, 0]
            parts.append(scores if self.scale_cache is None else scores * self.scale_cache[where].to(scores.dtype))
        return torch.cat(parts, -1)


@define
class RankSelection(Op):
    """Gives `indexer_topk`'s results the meaning of `torch.topk`'s: best first, int64, and no -1.

    Padding becomes the lowest key numbers that were not selected, with the score `fill`. If the keys that the
    indexer skipped have scores of their own, `others` `[batch, queries, keys]` holds them, and the best come first.
    """

    name = "rank_selection"
    returns = "(Tensor, Tensor)"

    scores: Tensor
    indices: Tensor
    fill: float
    others: Tensor | None = None

    def check(self) -> None:
        expect("scores", self.scores, ("batch", "queries", "k"), FLOATS)
        expect("indices", self.indices, self.scores.shape, INTEGERS)
        if self.others is not None:
            expect("others", self.others, (*self.scores.shape[:2], "keys"), FLOATS)

    def empty_outputs(self) -> tuple[Tensor, Tensor]:
        return self.scores.new_empty(self.scores.shape), self.indices.new_empty(self.scores.shape, dtype=torch.int64)

    def reference(self) -> tuple[Tensor, Tensor]:
        padding = self.indices < 0
        # With n keys selected, at least k - n of the first k are not.
        others = torch.full_like(self.scores, self.fill) if self.others is None else self.others.to(self.scores.dtype)
        keys = others.shape[-1]
        taken = padding.new_zeros((*padding.shape[:-1], keys + 1))
        taken.scatter_(-1, self.indices.masked_fill(padding, keys).clamp_max(keys).long(), True)
        best = others.argsort(dim=-1, descending=True, stable=True)
        best = best.gather(-1, taken.gather(-1, best).argsort(dim=-1, stable=True))
        spare = best.gather(-1, (padding.cumsum(-1) - 1).clamp_min(0))
        scores = others.gather(-1, spare).where(padding, self.scores)
        order = (scores + 0.0).argsort(dim=-1, descending=True, stable=True)
        return scores.gather(-1, order), spare.where(padding, self.indices).gather(-1, order)
