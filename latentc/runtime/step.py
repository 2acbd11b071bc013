"""One step of a `PagedCache`, as the transformers cache that a model is called with."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..integrations.hf import CACHE_KEYWORD
from . import host_calls
from .batch import Batch
from .builders import StepMetadata, build_metadata
from .drafts import draft_batches, indexer_owner, last_kept
from .groups import CacheGroup
from .layout import Layout
from .reservation import Reservation

ATTENTION, INDEXER = "attention", "indexer"


class GroupedCache(Cache):
    """Answers transformers' questions about layers for a cache that keeps pools by group instead."""

    is_compileable = True

    def __init__(self, layout: Layout, groups: Mapping[str, CacheGroup], max_length: int) -> None:
        super().__init__(layers=[])
        self.layout, self.groups, self.max_length = layout, groups, max_length

    def __len__(self) -> int:
        return self.layout.model_layers

    @property
    def is_initialized(self) -> bool:
        return True

    @property
    def is_sliding(self) -> list[bool]:
        return [False] * self.layout.model_layers

    is_linear = is_dummy = is_sliding

    def is_last_write(self, group: str, layer: int) -> bool:
        """Whether a forward stores nothing after this."""
        return layer == self.layout.last_layer and (group == INDEXER or layer not in self.layout.indexed)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.max_length

    def is_recording_past(self, layer_idx: int) -> bool:
        """Pages can be rolled back without any record."""
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0


class Step(GroupedCache):
    """The metadata of one padded batch, built once for all layers. Running it changes no request's length.

    Call the model with `inputs()`. `lookahead` is how many positions after the batch's are reserved for drafts.
    """

    def __init__(
        self,
        cache: GroupedCache,
        batch: Batch,
        lookahead: int = 0,
        aligned: bool = True,
        reservation: Reservation | None = None,
        metadata: StepMetadata | None = None,
    ) -> None:
        super().__init__(cache.layout, cache.groups, cache.max_length)
        self.batch, self.lookahead, self.reservation = batch, lookahead, reservation
        self._is_for_the_model = False
        self.builders = {name: group.builder for name, group in self.groups.items()}
        self.reads, self.slots = build_metadata(self.builders, batch) if metadata is None else metadata
        self.shift: Tensor | None = None
        self.key_slots: Tensor | None = None
        if aligned and self.layout.counted_masks:
            # Such a model takes the new tokens to be the last keys of every row, so each row's past ends there.
            self.shift = (batch.capacity - batch.seq_lens + batch.query_lens).int()
            self.key_slots = self.groups[ATTENTION].key_slots(self.reads[ATTENTION], self.shift, self._aligned_width)

    @property
    def _aligned_width(self) -> int:
        return self.batch.capacity + self.batch.positions.shape[1]

    @property
    def position_ids(self) -> Tensor:
        return self.reads[ATTENTION].positions

    def attention_mask(self) -> Tensor:
        """The mask that the model's layers take: additive, or cumulative counts of tokens."""
        device, dtype = self.batch.seq_lens.device, self.layout.dtype
        if self.shift is not None:
            counts = torch.arange(self._aligned_width + 1, device=device) - self.shift[:, None]
            return counts.clamp_min(0).minimum(self.reads[INDEXER].seq_lens[:, None])
        visible = torch.arange(self.batch.capacity, device=device) < self.reads[ATTENTION].key_end[:, None, :, None]
        return torch.where(visible, torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)

    def inputs(self) -> dict[str, Any]:
        """The model's keyword arguments, apart from the tokens."""
        self._is_for_the_model = True
        mask: Any = self.attention_mask()
        if self.shift is not None:
            mask = dict.fromkeys(self.layout.counted_masks, mask)
        return {"attention_mask": mask, "position_ids": self.position_ids, CACHE_KEYWORD: self}

    def drafts(self, kept: Tensor, count: int) -> list["Step"]:
        """The `count` one-token steps that follow this one, if each request keeps `kept` of its tokens."""
        if count > self.lookahead:
            raise ValueError(f"{count} draft steps need lookahead={count}; this step has room for {self.lookahead}")
        batches = draft_batches(self.builders, self.batch, kept, count, self.max_length)
        return [Step(self, batch, reservation=self.reservation) for batch in batches]

    def selection_for(self, draft: "Step", indices: Tensor, kept: Tensor) -> Tensor:
        """Of this step's top-k `indices`, those of each request's last kept token, as `draft` numbers its keys."""
        if self.shift is None or draft.shift is None:
            # Such a model takes no -1, and its mask hides a padded row's keys.
            return last_kept(indices, self.batch, kept)
        indices = last_kept(indices, self.batch, kept, padding=-1)
        return (indices + (draft.shift - self.shift)[:, None, None]).where(indices >= 0, -1)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        raise ValueError("a Step's requests have lengths of their own; call the model with **step.inputs()")

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self.get_seq_length(), 0

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        rows = [states.transpose(1, 2) for states in (key_states, value_states)]
        if not self.layout.is_expanded:
            rows = [field.squeeze(2) for field in rows]
        owner = self.layout.shares.get(layer_idx, layer_idx)
        keys, values = self._exchange(ATTENTION, layer_idx, owner, rows, self.key_slots)
        if self.layout.is_expanded:
            return keys.transpose(1, 2), values.transpose(1, 2)
        return keys[:, None], values[:, None]

    def update_indexer(self, indexer_key_states: Tensor, layer_idx: int) -> Tensor:
        owner = indexer_owner(layer_idx, self.layout.shares, self.layout.indexed)
        return self._exchange(INDEXER, layer_idx, owner, [indexer_key_states], None)[0]

    def update_compressed_states(
        self, states: Tensor, layer_idx: int, attention_mask: Tensor, query_length: int, group_size: int = 1
    ) -> Tensor:
        if group_size != 1:
            raise ValueError(f"PagedCache keeps one indexer key a token; group_size is {group_size}")
        return self.update_indexer(states, layer_idx)

    def _exchange(
        self, name: str, layer: int, owner: int, rows: list[Tensor], key_slots: Tensor | None
    ) -> list[Tensor]:
        """Stores a layer's new rows, unless it only reads its `owner`'s cache, and returns all the rows."""
        group = self.groups[name]
        if owner not in group.pools:
            raise ValueError(f"the cache has no layer {layer}; pass draft_layers for layers after the model's own")
        for new, field in zip(rows, group.fields, strict=True):
            if new.shape != (*self.batch.positions.shape, *field):
                raise ValueError(
                    f"layer {layer} gave the {name} cache rows of shape {list(new.shape)}, but this step takes "
                    f"{[*self.batch.positions.shape, *field]}"
                )
            if (new.dtype, new.device) != (self.layout.dtype, self.layout.device):
                raise ValueError(
                    f"layer {layer} gave {new.dtype} on {new.device} to a cache of {self.layout.dtype} on "
                    f"{self.layout.device}"
                )
        slots = self.slots[name]
        if self.reservation is not None and self.reservation.revoked:
            slots = host_calls.refuse_step(slots)
        if owner == layer:
            group.write(layer, slots, [new.detach() for new in rows])
            self._note_progress(name, layer)
        return group.gather(owner, self.reads[name], key_slots)

    def _note_progress(self, name: str, layer: int) -> None:
        if self.reservation is None:
            return
        if self.is_last_write(name, layer):
            self.reservation.interrupted = False
        elif layer == 0 and not torch.compiler.is_compiling() and self._is_for_the_model:
            self.reservation.start()
