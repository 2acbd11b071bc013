"""Rewrites that save launches around the ops."""

from .bare_addresses import bare_addresses as bare_addresses
from .batch_counters import batch_counters as batch_counters
from .fold_searches import fold_searches as fold_searches
from .fuse_cache_writes import fuse_cache_writes as fuse_cache_writes
from .fuse_projected_rows import fuse_projected_rows as fuse_projected_rows
from .join_reshapes import join_reshapes as join_reshapes
from .merge_projections import merge_projections as merge_projections
from .scans import straighten_scans as straighten_scans
from .sort_routes import sort_routes as sort_routes
from .store_operands import store_operands as store_operands
from .sum_narrow_projections import sum_narrow_projections as sum_narrow_projections
