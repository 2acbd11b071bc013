"""Copies between transformers' `DynamicCache`, which is all that a caller sees, and the pages."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ...runtime.addresses import slots_of
from ...runtime.growing_cache import GrowingCache
from ...runtime.step import ATTENTION, INDEXER


def _slots(pages: GrowingCache, rows: Sequence[Hashable], real: np.ndarray) -> dict[str, Tensor]:
    """For each group, the slot of each column of the stock cache, or -1."""
    pages.allocator.max_length = max(pages.allocator.max_length, real.shape[1])
    device, stored = pages.layout.device, torch.from_numpy(real).to(pages.layout.device)
    table = torch.from_numpy(pages.allocator.describe(dict.fromkeys(rows, 0), len(rows))[:, 2:]).to(device)
    sequences = torch.arange(len(rows), device=device)[:, None]
    slots = slots_of(table, pages.block_size, sequences, stored.cumsum(1) - 1, stored)
    if not pages.layout.counted_masks:
        return dict.fromkeys(pages.groups, slots)
    # Such a model stores its indexer's keys without padding, from the left.
    return {ATTENTION: slots, INDEXER: slots.gather(1, (~stored).argsort(dim=1, stable=True))}


def _fields(layer: Any, group: str) -> Iterator[Tensor]:
    if group == ATTENTION:
        yield from (states.transpose(1, 2) for states in (layer.keys, layer.values))
    else:
        yield layer.compressed_states["indexer"] if hasattr(layer, "compressed_states") else layer.indexer_keys


def read_in(layers: Sequence[Any], pages: GrowingCache, rows: Sequence[Hashable], real: np.ndarray) -> None:
    """`real` says which of the stock layers' columns are no padding."""
    counts = {row: count for row, count in zip(rows, real.sum(1).tolist(), strict=True) if count}
    if not counts:
        return
    pages.make_room(counts)
    pages.allocator.extend(counts)
    for name, slots in _slots(pages, rows, real).items():
        group = pages.groups[name]
        for number in group.layers:
            given = zip(_fields(layers[number], name), group.fields, strict=True)
            group.write(number, slots, [states.reshape(*slots.shape, *field) for states, field in given])


def write_out(config: Any, pages: GrowingCache, rows: Sequence[Hashable], real: np.ndarray) -> list[Any]:
    """The layers of a new stock cache, which holds zeros for padding."""
    cache: Any = transformers.DynamicCache(config=config)
    for name, slots in _slots(pages, rows, real).items():
        for number, pools in pages.groups[name].pools.items():
            fields = [pool.flatten(0, 1)[slots.clamp_min(0)] for pool in pools]
            if name == ATTENTION:
                cache.update(*(each.transpose(1, 2) if each.ndim == 4 else each[:, None] for each in fields), number)
            elif pages.layout.counted_masks:
                counts = torch.nn.functional.pad((slots >= 0).cumsum(1), (1, 0))
                cache.update_compressed_states(fields[0], number, counts, slots.shape[1])
            else:
                cache.update_indexer(fields[0], number)
    return cache.layers
