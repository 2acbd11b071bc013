"""Tile shapes of an indexer's portable kernels."""

import dataclasses
import functools

from ..kernels.specs import Schedule, padded
from .schedules import shrinking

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
