"""One builder for each cache group turns the common `Batch` into that group's own metadata."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .addresses import slots_of, split_blocks
from .batch import Batch


@dataclass(frozen=True, eq=False)
class Rope:
    """A rotary embedding. Its pairs are adjacent values if `interleaved`, and otherwise half the width apart."""

    inv_freq: Tensor
    interleaved: bool = False
    scale: float = 1.0

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines `[*positions.shape, rope width]`, in fp32."""
        angles = positions[..., None].float() * self.inv_freq.float()
        angles = angles.repeat_interleave(2, -1) if self.interleaved else torch.cat([angles, angles], -1)
        return angles.cos() * self.scale, angles.sin() * self.scale


class Metadata(NamedTuple):
    """What one group's readers need. Its tokens are `[1, tokens]` or `[sequences, width]`. It has no slots."""

    block_table: Tensor
    seq_lens: Tensor
    key_end: Tensor
    positions: Tensor
    query_start_loc: Tensor | None
    cos: Tensor | None
    sin: Tensor | None

    def addressing(self) -> dict[str, Any]:
        """Keyword arguments for `mla_attention`, `sparse_attention` or `indexer_topk`."""
        return {"block_table": self.block_table, "key_end": self.key_end, "query_start_loc": self.query_start_loc}


class MetadataBuilder:
    """Addresses a cache whose pages have `page_size` rows. A subclass may override any one derivation."""

    def __init__(self, page_size: int, rope: Rope | None = None) -> None:
        if not isinstance(page_size, int) or page_size < 1:
            raise ValueError(f"page_size is {page_size!r}; it must be a positive integer")
        self.page_size = page_size
        self.rope = rope

    @property
    def page_span(self) -> int:
        """The positions that one page covers. That is more than its rows if the cache is sharded."""
        return self.page_size

    def pages_per_block(self, block_size: int) -> int:
        if block_size % self.page_span:
            raise ValueError(f"block_size is {block_size}, which is not a whole number of pages of {self.page_span}")
        return block_size // self.page_span

    def block_table(self, batch: Batch) -> Tensor:
        table = split_blocks(batch.block_table, self.pages_per_block(batch.block_size))
        # Whatever a padded row still holds from an earlier request is dropped.
        return table.where(batch.seq_lens[:, None] > 0, 0)

    def seq_lens(self, batch: Batch) -> Tensor:
        return batch.seq_lens.to(torch.int32, copy=True)

    def key_end(self, batch: Batch) -> Tensor:
        """How many keys each token sees, shaped like `batch.positions`. Padding sees none."""
        return (batch.positions + 1).where(batch.real_tokens(), 0).int()

    def slots(self, batch: Batch) -> Tensor:
        """The slot mapping, shaped like `batch.positions`. It is for `kv_update` alone."""
        table, positions = self.block_table(batch), batch.positions.long()
        return slots_of(table, self.page_size, batch.token_sequences(), positions, batch.written_tokens())

    def build(self, batch: Batch) -> Metadata:
        positions = torch.atleast_2d(batch.positions.long().where(batch.real_tokens(), 0))
        cos, sin = (None, None) if self.rope is None else self.rope.tables(positions)
        return Metadata(
            block_table=self.block_table(batch),
            seq_lens=self.seq_lens(batch),
            key_end=torch.atleast_2d(self.key_end(batch)),
            positions=positions,
            query_start_loc=batch.query_start_loc.to(torch.int32, copy=True) if batch.is_ragged else None,
            cos=cos,
            sin=sin,
        )


Builder = MetadataBuilder  # its name in the first release


class IndexerBuilder(MetadataBuilder):
    """For the indexer's key cache. The group runs no attention, so it cannot advance a batch."""


class AttentionBuilder(MetadataBuilder):
    """For the latent cache. Its group runs attention, and so is the one that advances a batch between drafts."""

    def advance(self, batch: Batch, max_length: int) -> Batch:
        """One more token for each request that has queries. One that has no room gets position 0 and length 1."""
        live = batch.query_lens > 0
        overflowed = live & (batch.seq_lens >= min(max_length, batch.capacity))
        if batch.overflowed is not None:
            overflowed = overflowed | batch.overflowed
        seq_lens = (batch.seq_lens + 1).where(~overflowed, 1).where(live, 0)
        advanced = Batch.padded(live.int(), seq_lens, batch.block_table, batch.block_size, 1)
        return dataclasses.replace(advanced, overflowed=overflowed)


class StepMetadata(NamedTuple):
    """By group: what its readers take and, apart from that, what its `kv_update` takes."""

    reads: dict[str, Metadata]
    slots: dict[str, Tensor]


def build_metadata(builders: Mapping[str, MetadataBuilder], batch: Batch, checked: bool = False) -> StepMetadata:
    """Every group's metadata, once for all of its layers. `checked` also checks values that are on a GPU."""
    if not torch.compiler.is_compiling():
        batch.check(checked)
    return StepMetadata(
        {name: builder.build(batch) for name, builder in builders.items()},
        {name: builder.slots(batch) for name, builder in builders.items()},
    )
