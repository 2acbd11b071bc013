"""Experts and attention across the ranks of a one-dimensional `DeviceMesh`. Only `ShardedCache` needs transformers."""

from typing import Any

from ...ir.shards import Sharding
from ...lowering.distributed.collectives import measure_traffic
from ...lowering.distributed.policy import Policy
from .context import DecodeContext, ShardedBuilder
from .experts import method_for, set_policy
from .mesh import group_name, shard_experts, shard_heads
from .token_split import TokenPlan, TokenSplit

__all__ = [
    "DecodeContext",
    "Policy",
    "ShardedBuilder",
    "Sharding",
    "TokenPlan",
    "TokenSplit",
    "group_name",
    "measure_traffic",
    "method_for",
    "set_policy",
    "shard_experts",
    "shard_heads",
]


def __getattr__(name: str) -> Any:
    if name != "ShardedCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .sharded_cache import ShardedCache

    return ShardedCache
