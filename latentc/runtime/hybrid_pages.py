"""What a `PagedCache` does for a model that also has linear-attention or sliding-window layers."""

import contextlib
import copy
import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor
from transformers import Cache

from ..ir.torch_internals import tree_map_only
from .latent_pages import LatentPages
from .layout import Layout
from .step import ATTENTION, INDEXER


class HybridPages(LatentPages):
    """Pages hold the latents that grow with the context. transformers' static layers hold the rest, for the rows.

    That rest cannot be rebuilt for an earlier length, so there are no requests apart from the rows.
    """

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        self._config = getattr(model, "config", model)
        self._renew_layers()

    def _adapt_layout(self, layout: Layout) -> Layout:
        if layout.indexed and not layout.counted_masks:
            raise ValueError(
                f"with transformers {transformers.__version__}, PagedCache cannot hold a model that has both an "
                "indexer and linear-attention layers; upgrade transformers, or use a StaticCache"
            )
        if layout.attention_layers[-1] >= layout.model_layers or layout.shares:
            self._refuse("draft_layers")
        self._indexed = layout.indexed
        # These indexers may pool their keys, and then keep an unfinished group beside them.
        return dataclasses.replace(layout, indexer_layers=(), counted_masks=())

    def _renew_layers(self) -> None:
        """They allocate on their first use, which the layers whose latents are paged never get."""
        self.layers = transformers.StaticCache(self._config, max_cache_len=self._capacity).layers
        self._running, self._rows.was_refused = None, False

    # Requests

    def _refuse(self, what: str) -> NoReturn:
        raise ValueError(
            f"{what} is not available for a model with linear-attention or sliding-window layers, whose state "
            "belongs to the whole batch; pass the cache to forward or generate"
        )

    def add(self, request: Hashable) -> None:
        self._refuse("add")

    def remove(self, request: Hashable) -> None:
        self._refuse("remove")

    def fork(self, parent: Hashable, child: Hashable, length: int | None = None) -> None:
        self._refuse("fork")

    def rollback(self, request: Hashable, tokens: int) -> None:
        self._refuse("rollback")

    def select(self, requests: Iterable[Hashable]) -> None:
        self._refuse("select")

    def _check_step(self, counts: Any, shape: tuple[int, int]) -> None:
        self._refuse("a prepared step")

    @contextlib.contextmanager
    def atomic(self, requests: Iterable[Hashable] | None = None) -> Iterator[None]:
        """This keeps a copy of the other layers' state. If the block also replaces the rows, none remain."""
        self._expect_whole()
        layers, rows = copy.deepcopy(self.layers), self.rows
        try:
            with super().atomic():
                yield
        except BaseException:
            self.layers, self._rows.was_refused = layers, False
            if self.rows != rows:
                self.reset()
            raise

    # A forward. It starts with layer 0, and its tokens count once the last layer has stored them.

    def _expect_whole(self) -> None:
        if self._running is None and not self._rows.was_refused:
            return
        if self._rows.tokens:
            raise ValueError(
                "the last forward failed after it may have changed a linear-attention or sliding-window layer's "
                "state; reset() the cache. A forward inside cache.atomic() is undone when it fails"
            )
        self.reset()

    def _join(self, rows: int, tokens: int) -> None:
        """Makes room in the pages before the first change to any state."""
        if self._running is None:
            with self._refused_in_time():
                self._start(rows, tokens)

    @contextlib.contextmanager
    def _refused_in_time(self) -> Iterator[None]:
        """A compiled graph may change a state before it asks for room, and does not come by here."""
        try:
            yield
        finally:
            self._rows.was_refused = False

    def _before_reading(self, layer: int | None) -> None:
        if layer == 0:
            self._expect_whole()
            # A decode step changes the state in place, without another word to the cache.
            with self._refused_in_time():
                self._rows.expect_room()

    def _finish(self, group: str, layer: int) -> None:
        if layer == self.layout.model_layers - 1 and (group == INDEXER or layer not in self._indexed):
            self._count_tokens(layer, self.buffers()[-1])

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx == 0:
            self._expect_whole()
            self._join(key_states.shape[0], key_states.shape[2])
        if layer_idx in self.layout.unpaged:
            states = self.layers[layer_idx].update(key_states, value_states)
        else:
            states = self._step(layer_idx).update(key_states, value_states, layer_idx)
        self._finish(ATTENTION, layer_idx)
        return states

    def update_compressed_states(self, states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        keys = Cache.update_compressed_states(self, states, layer_idx, *args, **kwargs)
        self._finish(INDEXER, layer_idx)
        return keys

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        self._before_reading(layer_idx)
        return super().has_previous_state(layer_idx, state_idx)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        self._before_reading(layer_idx)
        return super().get_recurrent_state(layer_idx, state_idx)

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        self._join(self.batch_size, 1)
        super().increase_count(layer_idx, state_idx)

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        self._join(conv_states.shape[0], conv_states.shape[-1])
        return super().update_conv_state(conv_states, layer_idx, *args, **kwargs)

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        self._join(self.batch_size, 1)
        states = super().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)
        self._finish(ATTENTION, layer_idx)
        return states

    # The rest of transformers' interface

    @property
    def is_sliding(self) -> list[bool]:
        return [getattr(layer, "is_sliding", False) for layer in self.layers]

    @property
    def is_linear(self) -> list[bool]:
        return [layer in self.layout.unpaged and not sliding for layer, sliding in enumerate(self.is_sliding)]

    def is_recording_past(self, layer_idx: int) -> bool:
        return Cache.is_recording_past(self, layer_idx)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return Cache.get_recurrent_states_to_keep(self, layer_idx)

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self.layers[layer_idx].get_seq_length() if self.is_sliding[layer_idx] else self.get_seq_length()

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        if self.is_sliding[layer_idx]:
            return Cache.get_mask_sizes(self, query_length, layer_idx)
        return super().get_mask_sizes(query_length)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove < 0 and not self.is_croppable:
            raise ValueError("this model's linear-attention or sliding-window layers cannot give tokens back")
        with self.atomic():
            for layer in self.layers:
                if tokens_to_remove or getattr(layer, "record_past", False):
                    layer.crop(tokens_to_remove)
            super().crop(tokens_to_remove)

    def _keep_rows(self, picks: list[int]) -> None:
        self._expect_whole()
        super()._keep_rows(picks)
        index = torch.tensor(picks, dtype=torch.int64, device=self.layout.device)

        def picked(state: Tensor) -> Tensor:
            if state.ndim == 0:
                return state
            # A captured step stays valid while the addresses do.
            return state.copy_(state[index]) if len(state) == len(index) else state[index]

        for layer in self.layers:
            vars(layer).update(tree_map_only(Tensor, picked, vars(layer)))
        if not picks:
            self._renew_layers()

    def reset(self) -> None:
        super().reset()
        self._renew_layers()
