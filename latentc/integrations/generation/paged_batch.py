"""The sequences of one `generate`, held as requests without padding."""

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicLayer

from ...runtime.growing_cache import GrowingCache
from . import stock_cache
from .engine import DecoderCall, Engine
from .pieces import pieces

# A decode step, or the check of a few drafts.
_MOST_CAPTURED_TOKENS = 8


class PagedBatch(DynamicLayer):
    """While `generate` runs, this is the one layer of its `DynamicCache`. It counts padding, as that cache does."""

    def __init__(self, engine: Engine, pages: GrowingCache, rows: int, in_one_piece: bool) -> None:
        super().__init__()
        self._engine, self._pages, self._in_one_piece = engine, pages, in_one_piece
        self._names = itertools.count()
        self._rows: list[Hashable] = [next(self._names) for _ in range(rows)]
        self._real = np.zeros((rows, 0), bool)  # which of the columns so far are no padding
        for row in self._rows:
            pages.add(row)

    def read_in(self, layers: list[Any], real: np.ndarray) -> None:
        stock_cache.read_in(layers, self._pages, self._rows, real)
        self._real = real

    def write_out(self, config: Any) -> list[Any]:
        return stock_cache.write_out(config, self._pages, self._rows, self._real)

    def run(self, inputs: dict[str, Tensor], real: np.ndarray, settings: dict[str, Any], cache: Cache) -> Any:
        """The decoder's outputs for `inputs` `[rows, tokens, ...]`, with zeros where a token is not `real`."""
        if not real.any():
            # Only a call that runs tells what the outputs look like.
            outputs = self.run(inputs, ~real, settings, cache)
            self.crop(-real.shape[1])
            self._real = np.concatenate([self._real, real], 1)
            return outputs
        counts = real.sum(1).tolist()
        wanted = {row: count for row, count in zip(self._rows, counts, strict=True) if count}
        self._pages.make_room(wanted)
        is_step = self._real.size and real.shape[1] <= _MOST_CAPTURED_TOKENS and real.all() and not self._in_one_piece
        if is_step and (captured := self._engine.replay(inputs, settings, (len(real), real.shape[1]))):
            replay, call = captured
            results = replay(wanted, *inputs.values())
        else:
            results = ()
            whole = [{row: range(count) for row, count in enumerate(counts) if count}]
            for piece in whole if self._in_one_piece else pieces(counts):
                call, results = self._run_piece(piece, inputs, settings, real, results)
        self._real = np.concatenate([self._real, real], 1)
        return call.outputs(results, cache)

    def _run_piece(
        self, piece: dict[int, range], inputs: dict[str, Tensor], settings: dict[str, Any], real: np.ndarray,
        results: tuple[Tensor, ...],
    ) -> tuple[DecoderCall, tuple[Tensor, ...]]:  # fmt: skip
        places = [row * real.shape[1] + np.flatnonzero(real[row])[own.start : own.stop] for row, own in piece.items()]
        width, counts = max(map(len, places)), {self._rows[row]: len(own) for row, own in piece.items()}
        # A short row repeats its last token, which is then neither stored nor attended to.
        taken = self._pages.upload(np.stack([np.pad(own, (0, width - len(own)), "edge") for own in places]))
        given = {name: each.flatten(0, 1)[taken] for name, each in inputs.items()}
        if not self._in_one_piece and (captured := self._engine.prompt_replay(given, settings)):
            replay, call = captured
            computed = replay(counts, *given.values())
        else:
            call = self._engine.call(tuple(inputs), settings)
            computed = call(self._pages.prepare(counts), *given.values())
        kept = np.concatenate([row * width + np.arange(len(own)) for row, own in enumerate(places)])
        sources, targets = self._pages.upload(np.stack([kept, np.concatenate(places)]))
        results = results or tuple(each.new_zeros(*real.shape, *each.shape[2:]) for each in computed)
        for result, each in zip(results, computed, strict=True):
            result.flatten(0, 1)[targets] = each[:, :width].flatten(0, 1)[sources]
        return call, results

    # What `generate` asks of a cache's layer

    def get_seq_length(self) -> int:
        return self._real.shape[1]

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("this cache belongs to a generate() that is under way, and only that can add to it")

    def crop(self, tokens_to_remove: int) -> None:
        """Before transformers 5.27, a positive number is the length to keep."""
        if count := int(tokens_to_remove):
            for row, removed in zip(self._rows, self._real[:, count:].sum(1).tolist(), strict=True):
                self._pages.rollback(row, removed)
            self._real = self._real[:, :count]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        picks, earlier = beam_idx.tolist(), self._rows
        self._rows, self._real = [next(self._names) for _ in picks], self._real[picks]
        for pick, row in zip(picks, self._rows, strict=True):
            self._pages.fork(earlier[pick], row)
        for row in earlier:
            self._pages.remove(row)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.arange(len(self._rows))[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self._rows)).repeat_interleave(repeats))
