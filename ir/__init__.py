"""The IR: torch custom ops, each with argument checks, a shape rule and a plain-PyTorch reference."""

from .attention import MlaAttention, SparseAttention
from .indexer import IndexerTopk, RankSelection
from .kv_update import CacheSlots, KvUpdate
from .materialise import Materialise
from .moe import Moe, ReduceIfNeeded
from .op import KERNELS, Op, bind, op_class
from .project import Dequantise, Project, ProjectHeads
from .shards import GatherHeads, GatherShards, MergeShards

__all__ = [
    "KERNELS",
    "CacheSlots",
    "Dequantise",
    "GatherHeads",
    "GatherShards",
    "IndexerTopk",
    "KvUpdate",
    "Materialise",
    "MergeShards",
    "MlaAttention",
    "Moe",
    "Op",
    "Project",
    "ProjectHeads",
    "RankSelection",
    "ReduceIfNeeded",
    "SparseAttention",
    "bind",
    "op_class",
]
