"""Rewrites that save launches around the ops. Where one cannot prove its conditions, it leaves the graph silently."""

from ..manager import Pass
from .batch_counters import batch_counters
from .fold_searches import fold_searches as fold_searches
from .fuse_cache_writes import fuse_cache_writes
from .join_reshapes import join_reshapes
from .merge_projections import merge_projections
from .sort_routes import sort_routes
from .store_operands import store_operands
from .sum_narrow_projections import sum_narrow_projections

EARLY_PASSES: tuple[Pass, ...] = (join_reshapes,)
LATE_PASSES: tuple[Pass, ...] = (
    fuse_cache_writes,
    join_reshapes,
    merge_projections,
    sum_narrow_projections,
    sort_routes,
    store_operands,
    batch_counters,
)
