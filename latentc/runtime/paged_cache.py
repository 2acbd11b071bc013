"""A paged cache for unmodified transformers models."""

from typing import Any

from .hybrid_pages import HybridPages
from .latent_pages import LatentPages
from .layout import unpaged_layers


class PagedCache(LatentPages):
    """A pool of `max_tokens` tokens, shared by requests of up to `max_length` tokens each.

    Pass it to `forward` or `generate` as any cache: its `rows` are then requests that advance together. Or `add`
    requests and `prepare` each step, whose requests may have any lengths. `model` may be a config, with `dtype`
    and `device`. `draft_layers` adds caches for layers numbered after the model's own, and `shares` maps those
    that only read another layer's cache to that layer.
    """

    def __new__(cls, model: Any = None, *args: Any, **kwargs: Any) -> "PagedCache":
        is_hybrid = cls is PagedCache and model is not None and unpaged_layers(getattr(model, "config", model))
        return super().__new__(HybridPagedCache if is_hybrid else cls)


class HybridPagedCache(HybridPages, PagedCache):
    """What `PagedCache` gives for a model with linear-attention or sliding-window layers."""
