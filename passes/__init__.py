"""The rewrites, in the stages and the order in which they run."""

from typing import NamedTuple

from . import experts, fusion, paging, parallel
from .assemble_cat import assemble_cat
from .assemble_masks import assemble_masks
from .assemble_softmax import assemble_softmax
from .batch_slots import batch_slots
from .drop_ranking import drop_ranking
from .fold_weights import fold_weights
from .functionalise_locals import functionalise_locals
from .manager import Context, Declined, Pass, PassRun, run_passes
from .mask_bounds import mask_bounds
from .match_attention import match_attention, match_sparse_attention
from .match_indexer import match_indexer
from .merge_cache_writes import merge_cache_writes
from .pair_einsums import pair_einsums
from .protect_searchsorted import protect_searchsorted
from .real_rotation import real_rotation
from .select_gathered_rows import select_gathered_rows
from .share_metadata import share_metadata, share_operands
from .split_cache_writes import split_cache_writes
from .split_joined_keys import split_joined_keys
from .unpack_weights import unpack_weights


class Stage(NamedTuple):
    name: str
    afterwards: str  # what later stages rely on, of all that was not declined
    passes: dict[Pass, str]  # each with its reason for standing there


STAGES = (
    Stage("canonicalise", "temporaries are not written, and each of these computations has one spelling", {
        unpack_weights: "first, so that no matcher need know of weight formats",
        assemble_cat: "before writes become pure, which would hide that the slices fill one tensor",
        assemble_masks: "it takes the writes to part of a tensor, which have no pure twin",
        functionalise_locals: "the tracer stops at any tensor that is written",
        pair_einsums: "a contraction has two operands in all that follows",
        real_rotation: "the tracer does not follow complex numbers",
        parallel.functionalise_reductions: "an in-place all-reduce would hide what follows the experts",
        share_operands: "keys and values must come from one latent, and a softmax's powers be one tensor",
        assemble_softmax: "it looks for the product behind the exponentials, so after the einsums",
    }),
    Stage("match", "experts, attention, indexers and contiguous cache writes are ops, under the model's masks", {
        experts.match_moe: "before cache writes, which the experts' unsort resembles",
        match_sparse_attention: "dense attention would take the selection for a plain mask",
        match_attention: "it takes what is left, and gives the reasons for both",
        split_joined_keys: "it parts the op, since one mask over all keys shows no selection",
        select_gathered_rows: "before cache writes, so that the op reads the cache and not a copy",
        match_indexer: "after attention, so that it can tell whether anything else uses its results",
        split_cache_writes: "a cache is what an op reads, so after all of them",
    }),
    Stage("address", "ops find their keys by bounds, block tables and slots, in the memory where those lie", {
        fusion.join_reshapes: "the matchers' reshapes hide a mask's axes",
        mask_bounds: "ranks and pages can only move bounds, not masks",
        parallel.localise_attention: "it removes the all-gather that lies in front of the gather from pages",
        paging.fold_gathers: "only a block table shows that a tensor is a pool",
        paging.split_pool_writes: "it looks for the writes to those pools",
        paging.separate_addresses: "before equal computations are shared, which would join the two groups' addresses",
    }),
    Stage("share", "metadata is computed once a step, a layer writes each cache once, and ops take packed weights", {
        fusion.fold_searches: "a search that is folded needs no protection",
        protect_searchsorted: "before sharing, so that all layers have one buffer",
        share_metadata: "every layer's bounds and slots now exist",
        merge_cache_writes: "two writes are known to have the same slots only once those are one node",
        batch_slots: "the positions must be one node for all layers",
        drop_ranking: "it compares the indexer's bounds with the attention's, node by node",
        fold_weights: "no op is made or changed after this that could take a packed weight",
    }),
    Stage("fuse", "the ops' arguments are final", {
        fusion.fuse_cache_writes: "a write with a formula could no longer be merged",
        fusion.join_reshapes: "projections share their rows only if those are one node",
        fusion.merge_projections: "it takes the wide projections, and the narrow ones beside them",
        fusion.fuse_projected_rows: "rows feed one op only once their projections are merged",
        fusion.sum_narrow_projections: "it takes those that are left",
        fusion.sort_routes: "no later pass could read the router's top-k in a sort",
        fusion.straighten_scans: "the analyses of masks have read the scans as the model wrote them",
        fusion.bare_addresses: "no later pass relies on a bound being in range",
        fusion.store_operands: "it counts the ops that take a tensor, so after the last is made",
        fusion.batch_counters: "last, since no read of a counter may follow its advance",
    }),
)  # fmt: skip
PIPELINE: tuple[Pass, ...] = tuple(rewrite for stage in STAGES for rewrite in stage.passes)

__all__ = ["PIPELINE", "STAGES", "Context", "Declined", "Pass", "PassRun", "run_passes"]
