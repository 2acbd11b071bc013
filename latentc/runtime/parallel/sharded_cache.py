"""Decode context parallelism for unmodified transformers models."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ...ir.shards import GatherShards
from ..builders import Metadata
from ..groups import CacheGroup
from ..paged_cache import PagedCache
from ..step import ATTENTION
from .context import DecodeContext
from .mesh import expect_divisible, ranks_of


class ShardedGroup(CacheGroup):
    """Stores this rank's rows, and hands the model every rank's. `localise_attention` removes that gather."""

    def __init__(self, whole: CacheGroup, context: DecodeContext, own_heads: bool) -> None:
        builder = context.builder(whole.builder.page_size, whole.builder.rope)
        super().__init__(builder, whole.layers, whole.fields, whole.dtype, whole.cache_format, whole.one_buffer)
        self.context, self.own_heads = context, own_heads

    def key_slots(self, metadata: Metadata, shift: Tensor, width: int) -> Tensor:
        """No one rank has slots for the shifted view, so these are positions in the gathered cache."""
        return torch.arange(width, dtype=torch.int32, device=shift.device) - shift[:, None]

    def gather(self, layer: int, metadata: Metadata, key_slots: Tensor | None = None) -> list[Tensor]:
        sharding = self.context.sharding
        latent, rope = super().gather(layer, metadata._replace(seq_lens=sharding.length(metadata.seq_lens)))
        shift, width = (None, 0) if key_slots is None else (-key_slots[:, 0], key_slots.shape[1])
        group, interleave = self.context.group, sharding.interleave
        return list(GatherShards.overload(group, latent, rope, interleave, shift, width, self.own_heads))


class ShardedCache(PagedCache):
    """A `PagedCache` whose latents are dealt out among the ranks of `mesh`, in runs of `interleave` tokens.

    Every rank keeps all of the indexer's keys. `max_tokens` counts the ranks together, and all of them must make the
    same calls. `own_heads` says whether the ranks attend with different heads. By default that is assumed unless
    `model` shows that none of its parameters is distributed.
    """

    def __init__(
        self,
        model: Any,
        max_tokens: int,
        max_length: int | None = None,
        *,
        mesh: DeviceMesh,
        interleave: int = 1,
        own_heads: bool | None = None,
        **options: Any,
    ) -> None:
        self.context = DecodeContext(mesh, interleave)
        config = getattr(model, "config", model).get_text_config(decoder=True)
        is_module = isinstance(model, torch.nn.Module)
        distributed = not is_module or any(isinstance(weight, DTensor) for weight in model.parameters())
        self.own_heads = distributed if own_heads is None else own_heads
        if own_heads:
            expect_divisible(config.num_attention_heads, "heads", mesh.size())
        super().__init__(model, max_tokens, max_length, **options)
        if not ranks_of(mesh).backend(self.layout.device.type):
            backends = dist.get_backend_config(mesh.get_group())
            raise ValueError(f"the cache is on {self.layout.device}, which the mesh ({backends}) cannot reach")
        self._agree(mesh)

    def adapt_groups(self, groups: dict[str, CacheGroup]) -> dict[str, CacheGroup]:
        # A cache that holds every head is of use only to ranks that attend with every head.
        own_heads = self.own_heads and len(groups[ATTENTION].fields[0]) == 1
        return groups | {ATTENTION: ShardedGroup(groups[ATTENTION], self.context, own_heads)}

    def _agree(self, mesh: DeviceMesh) -> None:
        group: Any = self.groups[ATTENTION]
        settings = {
            "interleave": self.context.sharding.interleave,
            "own_heads": group.own_heads,
            "max_length": self.max_length,
            "block size": self.block_size,
            "pools": [(tuple(pool.shape), pool.dtype) for pool in self.buffers()],
        }
        proposals: list[Any] = [None] * mesh.size()
        dist.all_gather_object(proposals, settings, group=ranks_of(mesh).group)
        if differing := [name for name in settings if any(other[name] != settings[name] for other in proposals)]:
            raise ValueError(f"the ranks must make equal caches, but theirs differ in {', '.join(differing)}")
