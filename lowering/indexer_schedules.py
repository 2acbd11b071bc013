"""Tile shapes of an indexer's kernels."""

import dataclasses
import functools

import torch

from ..ir import formats
from ..ir.indexer import IndexerTopk
from ..kernels.specs import Schedule, padded
from ..kernels.targets import Target
from .hopper import TILE, is_aligned, obstacle
from .operands import field_of
from .schedules import shrinking

# A scoring warpgroup holds 64 products and 32 weights a thread. `rows` counts queries of 64 heads.
HOPPER_SCORES = Schedule(rows=6, keys=TILE, stages=6, worker_warps=(4, 4, 4), worker_registers=(152, 152, 56))
SCORES_DECODE = Schedule(rows=1, keys=64, warps=4, stages=3)
SCORES_PREFILL = Schedule(rows=4, keys=64, warps=4, stages=3)
# `keys` is the chunk held in registers, and `rows` the tile in which the winners are written.
TOPK = Schedule(rows=2048, keys=32768, warps=16)
# For few rows: the size of the sample, and of a chunk.
SAMPLE = Schedule(rows=1, keys=4096, warps=8)
BAND = Schedule(rows=1, keys=2048, warps=4)
WINNERS = dataclasses.replace(BAND, warps=8)


@functools.cache
def for_scores(queries: int, heads: int, itemsize: int) -> tuple[Schedule, ...]:
    best = SCORES_DECODE if queries == 1 or padded(heads) > 64 else SCORES_PREFILL
    if itemsize == 4:
        best = dataclasses.replace(best, rows=1, keys=32, stages=2)
    return tuple(shrinking(best, lambda _: True, least_rows=1))


def for_hopper_scores(target: Target, op: IndexerTopk, dtype: torch.dtype) -> Schedule | None:
    """For a prefill whose queries and keys are stored as the products take them."""
    field, heads = field_of(op.cache, op.q.shape[3], op.cache_format), padded(op.q.shape[2])
    if obstacle(target) or op.batch_invariant or op.scale_cache is not None or field.exponents or field.width != 128:
        return None
    rows, keys = HOPPER_SCORES.rows * 64 // heads, formats.FP8 if field.groups else op.cache.dtype
    queries = op.q.shape[0] * op.q.shape[1] // op.sequence_count
    if heads not in (32, 64) or queries < rows or not op.q.dtype == keys == dtype or dtype.itemsize > 2:
        return None
    first_values = op.cache.as_strided(
        (*op.cache.shape[:2], 1), (op.cache.stride(0), field.row_stride, op.cache.stride(2))
    )
    can_copy = is_aligned(op.q) and is_aligned(first_values, known_dim=1)
    return dataclasses.replace(HOPPER_SCORES, rows=rows) if can_copy else None
