"""Tile shapes of the expanded form."""

import dataclasses
import functools
from collections.abc import Iterator

from torch import Tensor

from ..ir.attention import Attention
from ..kernels.launchers import Arguments
from ..kernels.portable.expansion import EXPANDED_TILE
from ..kernels.prefill_specs import HopperPrefillSpec
from ..kernels.specs import AttentionSpec, Schedule
from ..kernels.triton_internals import tile_descriptor
from .operands import expanded_rows
from .schedules import Variant, shrinking

LIVE_KEYS = Schedule(rows=4096, keys=1, warps=16)
EXPAND = Schedule(rows=128, keys=128, warps=8, stages=3)
# A computing warpgroup holds queries, scores, probabilities and an accumulator, so the copying warps get what is left.
PREFILL = Schedule(rows=128, keys=EXPANDED_TILE.value, stages=2, worker_warps=(4, 1, 1), worker_registers=(240, 24, 24))
PORTABLE_PREFILL = Schedule(rows=128, keys=EXPANDED_TILE.value, warps=8, stages=2, interior_loop=True)


@functools.cache
def for_expansion(itemsize: int) -> tuple[Schedule, ...]:
    best = EXPAND if itemsize < 4 else Schedule(rows=64, keys=32, warps=4, stages=2)
    return tuple(shrinking(best, lambda _: True))


def in_order(schedule: Schedule) -> Schedule:
    """For a batch-invariant call. Which tiles are interior, and so come first, depends on a row's neighbours."""
    return dataclasses.replace(schedule, interior_loop=False)


def on_hopper(
    op: Attention, rope: Tensor | None, value: Tensor, claims: Tensor, gluon: bool
) -> Iterator[tuple[Schedule, Variant]]:
    """Best first."""
    if op.q.shape[3] != value.shape[3] or value.shape[3] not in (64, 128):
        return
    if gluon:
        tiles = _expanded_tiles(op, rope, value, PREFILL, gluon=True)
        yield PREFILL, Variant(HopperPrefillSpec, tiles | {"claims": claims})
    # Triton 3.9 puts a fence and a barrier before each product with a tile that the TMA unit did not copy.
    arguments = _expanded_tiles(op, rope, value, PORTABLE_PREFILL, gluon=False)
    schedule = in_order(PORTABLE_PREFILL) if op.batch_invariant else PORTABLE_PREFILL
    yield schedule, Variant(functools.partial(AttentionSpec, bulk_copies=True), arguments)


def _expanded_tiles(op: Attention, rope: Tensor | None, value: Tensor, schedule: Schedule, gluon: bool) -> Arguments:
    page_rows = expanded_rows(op.cache.shape[1])
    arguments: Arguments = {"content_page_rows": page_rows}
    for name, cache in {"content": op.cache, "value": value, "rope": rope}.items():
        if cache is not None:
            rows, width = len(cache) * page_rows * cache.shape[2:-1].numel(), cache.shape[-1]
            arguments[f"{name}_tiles"] = tile_descriptor(cache, (rows, width), width, (schedule.keys, width), gluon)
    return arguments
