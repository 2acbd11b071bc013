"""Rewrites that save launches around the ops. Where one cannot prove its conditions, it leaves the graph silently."""

from ..manager import Pass
from .fuse_cache_writes import fuse_cache_writes

PASSES: tuple[Pass, ...] = (fuse_cache_writes,)
