"""The rewrites, and the order in which they run."""

from . import fusion, paging, parallel
from .assemble_cat import assemble_cat
from .assemble_softmax import assemble_softmax
from .batch_slots import batch_slots
from .drop_ranking import drop_ranking
from .fold_weights import fold_weights
from .functionalise_locals import functionalise_locals
from .manager import Context, Declined, Pass, run_passes
from .mask_bounds import mask_bounds
from .match_attention import match_attention, match_sparse_attention
from .match_indexer import match_indexer
from .merge_cache_writes import merge_cache_writes
from .pair_einsums import pair_einsums
from .protect_searchsorted import protect_searchsorted
from .real_rotation import real_rotation
from .share_metadata import share_metadata, share_operands
from .split_cache_writes import split_cache_writes
from .unpack_weights import unpack_weights

PIPELINE: tuple[Pass, ...] = (
    unpack_weights,
    assemble_cat,
    functionalise_locals,
    pair_einsums,
    assemble_softmax,
    real_rotation,
    *parallel.EARLY_PASSES,
    share_operands,
    match_sparse_attention,
    match_attention,
    match_indexer,
    split_cache_writes,
    *fusion.EARLY_PASSES,
    mask_bounds,
    *parallel.LATE_PASSES,
    *paging.PASSES,
    fusion.fold_searches,
    protect_searchsorted,
    share_metadata,
    merge_cache_writes,
    batch_slots,
    drop_ranking,
    fold_weights,
    *fusion.LATE_PASSES,
)

__all__ = ["PIPELINE", "Context", "Declined", "Pass", "run_passes"]
