"""Metadata, caches and graph replay for serving loops. Only `paged_cache` and `step` need transformers."""

from .allocator import BlockAllocator, PoolFullError
from .batch import Batch
from .builders import AttentionBuilder, Builder, IndexerBuilder, Metadata, Rope, StepMetadata, build_metadata
from .drafts import draft_batches, indexer_owner, last_kept

__all__ = [
    "AttentionBuilder",
    "Batch",
    "BlockAllocator",
    "Builder",
    "IndexerBuilder",
    "Metadata",
    "PoolFullError",
    "Rope",
    "StepMetadata",
    "build_metadata",
    "draft_batches",
    "indexer_owner",
    "last_kept",
]
