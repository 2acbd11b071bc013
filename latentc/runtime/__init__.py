"""Metadata, caches and graph replay for serving loops. Importing it does not import transformers."""

from .addresses import write_runs
from .allocator import BlockAllocator, PoolFullError
from .batch import Batch
from .builders import AttentionBuilder, Builder, IndexerBuilder, Metadata, Rope, StepMetadata, build_metadata
from .drafts import count_kept, draft_batches, indexer_owner, last_kept
from .persistent import PersistentMetadata
from .replay import Replay

__all__ = [
    "AttentionBuilder",
    "Batch",
    "BlockAllocator",
    "Builder",
    "IndexerBuilder",
    "Metadata",
    "PersistentMetadata",
    "PoolFullError",
    "Replay",
    "Rope",
    "StepMetadata",
    "build_metadata",
    "count_kept",
    "draft_batches",
    "indexer_owner",
    "last_kept",
    "write_runs",
]
