"""What a transformers model keeps in its cache, read from its config and from the installed version."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from packaging.version import Version

# Before this release, sparse models expand the latent and then cache it.
LATENT_SPARSE_CACHE_SINCE = "5.18"
_PAGED_TYPES = {"full_attention", "indexed_attention", "deepseek_sparse_attention"}
# What these keep does not grow with the context.
_UNPAGED_TYPES = {"linear_attention", "sliding_attention"}


def unpaged_layers(config: Any) -> frozenset[int]:
    types = getattr(config.get_text_config(decoder=True), "layer_types", None) or ()
    return frozenset(layer for layer, kind in enumerate(types) if kind in _UNPAGED_TYPES)


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    device: torch.device
    model_layers: int
    attention_layers: tuple[int, ...]
    last_layer: int  # of the model's own, the last that stores anything
    indexer_layers: tuple[int, ...]
    shares: Mapping[int, int]
    latent_fields: tuple[tuple[int, ...], ...]
    attention_fields: tuple[tuple[int, ...], ...]
    indexer_width: int
    counted_masks: tuple[str, ...]  # the layer types whose mask is cumulative counts of tokens
    unpaged: frozenset[int] = frozenset()
    # `indexer_layers` again. Under `dynamic=True` Dynamo makes a tuple's numbers symbolic, and `in` then finds none.
    indexed: frozenset[int] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "indexed", frozenset(self.indexer_layers))

    @classmethod
    def of(
        cls, config: Any, dtype: torch.dtype, device: torch.device, draft_layers: int, shares: Mapping[int, int]
    ) -> "Layout":
        types = set(getattr(config, "layer_types", None) or ())
        if unknown := types - _PAGED_TYPES - _UNPAGED_TYPES:
            raise ValueError(f"PagedCache cannot hold layers of type {', '.join(sorted(unknown))}")
        unpaged = unpaged_layers(config)
        if len(unpaged) == config.num_hidden_layers:
            raise ValueError(f"PagedCache has nothing to hold: all layers are of type {', '.join(sorted(types))}")
        layers = [layer for layer in range(config.num_hidden_layers + draft_layers) if layer not in unpaged]
        # The other layers may have widths of their own.
        config = config.per_layer_config[layers[0]] if unpaged and config.is_heterogeneous else config
        if not getattr(config, "kv_lora_rank", None):
            raise ValueError(f"PagedCache is for models with latent attention; {config.model_type} has no kv_lora_rank")
        # Layers that take an earlier one's keys inside the model never store any.
        modes = enumerate(getattr(config, "kv_sharing_modes", None) or ())
        reusing = {layer for layer, mode in modes if mode in ("reuse", "reuse_but_indexer")}
        storing = tuple(layer for layer in layers if layer not in shares and layer not in reusing)
        for layer, target in shares.items():
            if layer < config.num_hidden_layers or layer not in layers or target not in storing:
                raise ValueError(f"shares maps {layer} to {target}; it must map draft layers to layers with a cache")

        sparse = getattr(config, "index_topk", None) is not None
        kinds = (getattr(config, "indexer_types", None) or [])[: config.num_hidden_layers]
        indexed = [layer for layer in layers if sparse and kinds[layer : layer + 1] != ["shared"]]
        fields = latent = (config.kv_lora_rank,), (config.qk_rope_head_dim,)
        if sparse and Version(transformers.__version__).release < Version(LATENT_SPARSE_CACHE_SINCE).release:
            heads = config.num_attention_heads
            fields = (heads, config.qk_nope_head_dim + config.qk_rope_head_dim), (heads, config.v_head_dim)  # type: ignore[assignment]
        counted = sparse and hasattr(transformers.Cache, "update_compressed_states")
        return cls(
            dtype=dtype,
            device=device,
            model_layers=config.num_hidden_layers,
            attention_layers=storing,
            last_layer=max(layer for layer in (*storing, *indexed) if layer < config.num_hidden_layers),
            indexer_layers=tuple(layer for layer in indexed if shares.get(layer) not in indexed),
            shares=dict(shares),
            latent_fields=latent,
            attention_fields=fields,
            indexer_width=config.index_head_dim if sparse else 0,
            counted_masks=tuple(sorted(types)) if counted else (),
            unpaged=unpaged,
        )

    @property
    def is_expanded(self) -> bool:
        return self.attention_fields != self.latent_fields
