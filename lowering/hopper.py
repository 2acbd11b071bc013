"""Decides whether an attention can take the schedules that only sm_90 has, and sets them up."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..ir import formats
from ..ir.attention import Attention
from ..kernels.launchers import Arguments
from ..kernels.source import EXPANDED_TILE, padded
from ..kernels.specs import AttentionSpec, HopperFewRowsSpec, HopperLatentSpec, HopperPrefillSpec, Schedule
from ..kernels.targets import Target
from ..kernels.triton_internals import gluon_obstacle, tile_descriptor
from .operands import expanded_rows

TILE = 64
LATENT = Schedule(rows=TILE, keys=TILE, stages=3)
FEW_ROWS = {rows: Schedule(rows=rows, keys=TILE, stages=2) for rows in (16, 32)}
PREFILL = Schedule(rows=128, keys=EXPANDED_TILE, stages=2)
PORTABLE_PREFILL = Schedule(rows=128, keys=EXPANDED_TILE, warps=8, stages=2, interior_loop=True)


class Variant(NamedTuple):
    spec: Callable[..., AttentionSpec]
    arguments: Arguments


PORTABLE = Variant(AttentionSpec, {})


def obstacle(target: Target) -> str | None:
    """Why no attention on this card and with this Triton gets a Hopper schedule."""
    return gluon_obstacle() if target.arch == 90 else f"they need sm_90, and this card is sm_{target.arch}"


def choices(
    target: Target, op: Attention, rope: Tensor | None, value: Tensor | None, slots: bool, whole_tiles: bool
) -> Iterator[tuple[Schedule, Variant]]:
    """Best first."""
    if target.arch != 90:
        return
    if reason := obstacle(target):
        warnings.warn(f"latentc uses its slower, portable kernels: {reason}", stacklevel=1)
    floats = (op.q, rope, value, op.cache if op.cache_format == formats.PLAIN else None)
    if (
        op.q.dtype not in (torch.bfloat16, torch.float16)
        or any(tensor is not None and tensor.dtype != op.q.dtype for tensor in floats)
        or not all(map(_is_aligned, (op.q, None if rope is None else op.q_rope)))
        or not all(_is_aligned(cache, known_dim=1) for cache in (op.cache, rope, value))
        or (rope is not None and rope.shape[-1] != 64)
    ):
        return
    if value is None:
        yield from filter(None, [] if reason else [_latent(op, rope, slots)])
    # The output leaves through the query's buffer.
    elif whole_tiles and op.q.shape[3] == value.shape[3] in (64, 128):
        if not reason:
            yield PREFILL, Variant(HopperPrefillSpec, _expanded_tiles(op, rope, value, PREFILL, gluon=True))
        # Triton 3.9 puts a fence and a barrier before each product with a tile that the TMA unit did not copy.
        arguments = _expanded_tiles(op, rope, value, PORTABLE_PREFILL, gluon=False)
        yield PORTABLE_PREFILL, Variant(functools.partial(AttentionSpec, bulk_copies=True), arguments)


def _latent(op: Attention, rope: Tensor | None, slots: bool) -> tuple[Schedule, Variant] | None:
    packed = op.cache_format != formats.PLAIN
    if op.q.shape[3] not in ((512,) if packed else (256, 512)):
        return None
    rows = padded(op.q.shape[1] * op.q.shape[2])
    # A ragged batch may hold a prefill, and a batch-invariant request must meet one kernel in any batch.
    few = rows in FEW_ROWS and op.query_start_loc is None and not (packed or op.batch_invariant)
    schedule, kind = (FEW_ROWS[rows], HopperFewRowsSpec) if few else (LATENT, HopperLatentSpec)
    caches = {"content": op.cache} | ({} if rope is None else {"rope": rope})
    tiled = op.block_table is None or op.cache.shape[1] % TILE == 0
    if packed or slots or not tiled or not all(map(_is_one_matrix, caches.values())):
        return schedule, Variant(kind, {})

    arguments: Arguments = {}
    for name, cache in caches.items():
        pages, page_size, width = cache.shape
        page_rows = cache.stride(0) // cache.stride(1)
        tile = TILE, width // 2 if name == "content" and not few else width
        shape = (pages - 1) * page_rows + page_size, width
        arguments |= {
            f"{name}_tiles": tile_descriptor(cache, shape, cache.stride(1), tile),
            f"{name}_page_rows": page_rows,
        }
    return schedule, Variant(functools.partial(kind, bulk_copies=True), arguments)


def _is_aligned(tensor: Tensor | None, known_dim: int | None = None) -> bool:
    """Whether Triton can tell that each row starts at a multiple of 16 bytes.

    Of a stride that is an argument it knows only whether 16 divides it. That of `known_dim` is in the source.
    """
    if tensor is None:
        return True
    steps = [
        step * (tensor.itemsize if dim == known_dim else tensor.shape[dim] > 1)
        for dim, step in enumerate(tensor.stride()[:-1])
    ]
    return tensor.stride(-1) == 1 and all(step % 16 == 0 for step in (tensor.data_ptr(), *steps))


def _is_one_matrix(cache: Tensor) -> bool:
    """Whether all pages' rows lie at one stride, and are few enough for the TMA unit to number."""
    page_step, row_step, _ = cache.stride()
    fits = row_step >= cache.shape[2] and row_step % 8 == 0
    return fits and page_step % row_step == 0 and (cache.shape[0] + 1) * (page_step // row_step) < 1 << 31


def _expanded_tiles(op: Attention, rope: Tensor | None, value: Tensor, schedule: Schedule, gluon: bool) -> Arguments:
    page_rows = expanded_rows(op.cache.shape[1])
    arguments: Arguments = {"page_rows": page_rows}
    for name, cache in {"key": op.cache, "value": value, "rope": rope}.items():
        if cache is not None:
            shape, tile = (cache.shape[0] * page_rows, cache.stride(1)), (schedule.keys, cache.shape[-1])
            arguments[f"{name}_tiles"] = tile_descriptor(cache, shape, cache.stride(1), tile, gluon)
    return arguments
