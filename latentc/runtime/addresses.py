"""The pure functions that builders share. None synchronises, and each returns tensors of its own."""

from typing import NamedTuple

import torch
from torch import Tensor


def split_blocks(block_table: Tensor, pages_per_block: int) -> Tensor:
    """The table of a cache in which block `b` is the `pages_per_block` pages from `b * pages_per_block` on."""
    within = torch.arange(pages_per_block, dtype=torch.int32, device=block_table.device)
    return (block_table.int()[:, :, None] * pages_per_block + within).flatten(1)


def slots_of(page_table: Tensor, page_size: int, sequences: Tensor, positions: Tensor, wanted: Tensor) -> Tensor:
    """The slot of each position in its sequence where `wanted`, and -1 elsewhere."""
    positions = positions.where(wanted, 0)
    pages = page_table[sequences, positions // page_size]
    return (pages.to(positions.dtype) * page_size + positions % page_size).where(wanted & (pages >= 0), -1)


class Runs(NamedTuple):
    """Three int32 arrays as long as the slot mapping, padded with zeros."""

    lengths: Tensor
    rows: Tensor
    slots: Tensor


def write_runs(slot_mapping: Tensor, page_size: int) -> Runs:
    """The longest runs of adjacent rows whose slots are consecutive within one page. Each is one contiguous copy."""
    slots = slot_mapping.flatten()
    count, live = slots.shape[0], slots >= 0
    before = torch.nn.functional.pad(slots, (1, 0), value=-1)[:-1]
    starts = live & ((slots != before + 1) | (slots % page_size == 0))
    # Skipped rows add to one entry past the end.
    run = (starts.cumsum(0) - 1).where(live, count)

    def total(terms: Tensor) -> Tensor:
        return slots.new_zeros(count + 1, dtype=torch.int32).scatter_add_(0, run, terms.int())[:count]

    return Runs(total(live), total(torch.arange(count, device=slots.device) * starts), total(slots * starts))
