"""The IR: torch custom ops, each with argument checks, a shape rule and a plain-PyTorch reference."""

from .attention import MlaAttention, SparseAttention
from .indexer import IndexerTopk, RankSelection
from .kv_update import CacheSlots, KvUpdate
from .materialise import Materialise
from .op import KERNELS, Op, bind, op_class

__all__ = [
    "KERNELS",
    "CacheSlots",
    "IndexerTopk",
    "KvUpdate",
    "Materialise",
    "MlaAttention",
    "Op",
    "RankSelection",
    "SparseAttention",
    "bind",
    "op_class",
]
