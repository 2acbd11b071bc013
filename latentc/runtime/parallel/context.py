"""Decode context parallelism through the direct ops: the sharded cache's addresses, and attention across it."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ...ir import MlaAttention, SparseAttention
from ...ir.shards import GatherHeads, GatherShards, MergeShards, Sharding
from ..addresses import slots_of
from ..batch import Batch
from ..builders import AttentionBuilder, Metadata, Rope
from .mesh import ranks_of


class ShardedBuilder(AttentionBuilder):
    """For a latent cache of which this rank stores one share. Tables and slots are local; lengths stay global.

    The indexer's cache is not sharded. An `IndexerBuilder` splits the same blocks into more pages of its own.
    """

    def __init__(self, page_size: int, sharding: Sharding, rope: Rope | None = None) -> None:
        super().__init__(page_size, rope)
        if page_size % sharding.interleave:
            raise ValueError(f"page_size is {page_size}, which is not a multiple of interleave={sharding.interleave}")
        self.sharding = sharding

    @property
    def page_span(self) -> int:
        return self.page_size * self.sharding.ranks

    def slots(self, batch: Batch) -> Tensor:
        positions = batch.positions.long()
        owned = batch.written_tokens() & (self.sharding.owner(positions) == self.sharding.rank)
        rows = self.sharding.row(positions)
        return slots_of(self.block_table(batch), self.page_size, batch.token_sequences(), rows, owned)


class DecodeContext:
    """The ranks of `mesh` shard a latent cache in runs of `interleave` tokens. Its methods can be compiled."""

    def __init__(self, mesh: DeviceMesh, interleave: int = 1) -> None:
        ranks = ranks_of(mesh)
        self.group: str = ranks.group.group_name
        self.sharding = Sharding(ranks.size, ranks.rank, interleave)

    def builder(self, page_size: int, rope: Rope | None = None) -> ShardedBuilder:
        return ShardedBuilder(page_size, self.sharding, rope)

    def attend(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        latent_cache: Tensor,
        rope_cache: Tensor | None,
        scale: float,
        metadata: Metadata,
        *,
        indices: Tensor | None = None,
        key_weight: Tensor | None = None,
        value_weight: Tensor | None = None,
        sinks: Tensor | None = None,
        own_heads: bool = False,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        """`mla_attention` or, with the top-k's global `indices`, `sparse_attention`, over every rank's rows.

        All ranks bring the same tokens. With `own_heads` each brings different heads, as under tensor parallelism.
        """
        if unknown := options.keys() - {"cache_format", "softcap", "kernels", "checked", "distinct"}:
            raise ValueError(f"attend takes no {', '.join(sorted(unknown))}; its visibility comes from the metadata")
        if (key_weight is None) != (value_weight is None):
            raise ValueError("key_weight and value_weight must be given together")
        if own_heads:
            q = q if key_weight is None else torch.einsum("bqhd,hdc->bqhc", q, key_weight)
            both = GatherHeads.overload(self.group, q if q_rope is None else torch.cat([q, q_rope], -1))
            q, q_rope = both[..., : q.shape[-1]], None if q_rope is None else both[..., q.shape[-1] :]
        else:
            options |= {"key_weight": key_weight, "value_weight": value_weight}
        # Each draft token has a bound of its own, which the local length alone could not give.
        options |= metadata.addressing() | {"key_end": self.sharding.length(metadata.key_end)}
        if indices is not None:
            options["indices"] = self.sharding.select(indices)
        attention = MlaAttention if indices is None else SparseAttention
        partial = attention.overload(
            q=q, q_rope=q_rope, latent_cache=latent_cache, rope_cache=rope_cache, scale=scale, **options
        )
        out, lse = MergeShards.overload(self.group, *partial, sinks, own_heads)
        if own_heads and value_weight is not None:
            out = torch.einsum("bqhc,hdc->bqhd", out, value_weight)
        return out, lse

    def join(self, latent_cache: Tensor, rope_cache: Tensor, metadata: Metadata) -> tuple[Tensor, Tensor]:
        """Unsharded caches with one page for each of the batch's requests, in the same format.

        This is for ranks that bring different tokens, as under prefill context parallelism on the same mesh.
        """
        table = metadata.block_table.clamp(0, latent_cache.shape[0] - 1)
        rows = [cache[table].flatten(1, 2) for cache in (latent_cache, rope_cache)]
        return GatherShards.overload(self.group, *rows, self.sharding.interleave)
