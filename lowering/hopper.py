"""Decides whether an attention can take the schedules that only sm_90 has, and sets them up."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..ir import formats
from ..ir.attention import Attention
from ..kernels.launchers import Arguments
from ..kernels.specs import (
    AttentionSpec,
    HopperFewRowsSpec,
    HopperLatentSpec,
    QueryPiece,
    Schedule,
    padded,
)
from ..kernels.targets import Target
from ..kernels.triton_internals import gluon_obstacle, tile_descriptor
from . import prefill_schedules
from .schedules import Variant, ceil_div

# A warpgroup's product has 64 rows, and the three warpgroups of a multiprocessor have 504 registers a thread in all.
TILE = 64
# Three tiles of keys fill shared memory. An accumulator takes 128 registers, and its warpgroup 32 more.
LATENT = Schedule(rows=TILE, keys=TILE, stages=3, worker_warps=(4, 4), worker_registers=(160, 160))
# Warpgroups that also gather or widen rows have no time to spare, so their accumulators are seldom rescaled. The
# largest probability is then rounded too, which adds up to a tenth to the error.
LAGGING = dataclasses.replace(LATENT, slack=6)
# By the latent's width, the columns of each half that the scoring warpgroup holds. Of its 184 registers, ptxas keeps 26
# from the products and the scores take 32, so the last 16 columns of 512 stay in shared memory.
QUERY_PIECES = {
    512: [(0, 0, 256), (1, 0, 128), (1, 128, 64), (1, 192, 32), (1, 224, 16)],
    256: [(0, 0, 128), (1, 0, 128)],
}
# Two blocks of queries leave room for two tiles of keys. The plan, over 512 sequences, needs the 80 registers. With 16
# rows, half of all registers are enough, and a program can set itself up beside those of the kernel before.
FEW_ROWS = {
    rows: Schedule(rows=rows, keys=TILE, stages=2, registers=registers, worker_warps=(4,), worker_registers=(80,))
    for rows, registers in ((16, 128), (32, 0))
}


def obstacle(target: Target) -> str | None:
    """Why no attention on this card and with this Triton gets a Hopper schedule."""
    return gluon_obstacle() if target.arch == 90 else f"they need sm_90, and this card is sm_{target.arch}"


def choices(
    target: Target, op: Attention, rope: Tensor | None, value: Tensor | None, slots: bool, claims: Tensor | None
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
        or not all(map(is_aligned, (op.q, None if rope is None else op.q_rope)))
        or not all(is_aligned(cache, known_dim=1) for cache in (op.cache, rope, value))
        or (rope is not None and rope.shape[-1] != 64)
    ):
        return
    if value is None:
        yield from filter(None, [] if reason else [_latent(op, rope, slots)])
    elif claims is not None:
        yield from prefill_schedules.on_hopper(op, rope, value, claims, gluon=not reason)


def _latent(op: Attention, rope: Tensor | None, slots: bool) -> tuple[Schedule, Variant] | None:
    packed = op.cache_format != formats.PLAIN
    # The widening of 8-bit rows is written for one format.
    if op.q.shape[3] not in ((512,) if packed else QUERY_PIECES) or (packed and op.cache_format != formats.FP8_ROW):
        return None
    # Of a ragged batch this is the mean, so any prefill in it is short. Its rows take several blocks.
    rows = padded(ceil_div(op.q.shape[0] * op.q.shape[1], op.sequence_count) * op.q.shape[2])
    # A batch-invariant request must meet one kernel in any batch.
    few = rows in FEW_ROWS and not (packed or op.batch_invariant)
    pieces = tuple(QueryPiece(*piece) for piece in QUERY_PIECES[op.q.shape[3]])
    kind: Callable[..., AttentionSpec] = functools.partial(HopperLatentSpec, query_pieces=pieces)
    schedule, kind = (FEW_ROWS[rows], HopperFewRowsSpec) if few else (LAGGING if packed or slots else LATENT, kind)
    caches = {"content": op.cache} | ({} if rope is None else {"rope": rope})
    tiled = op.block_table is None or op.cache.shape[1] % TILE == 0
    if packed or slots or not tiled or not all(map(is_one_matrix, caches.values())):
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


def merge_for(rows: int) -> Schedule:
    """A program is large, since smaller ones would crowd onto the multiprocessors that the attention leaves first."""
    return Schedule(rows=1, keys=1, warps=min(rows // 2, 16), registers=96)


def is_aligned(tensor: Tensor | None, known_dim: int | None = None) -> bool:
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


def is_one_matrix(cache: Tensor) -> bool:
    """Whether all pages' rows lie at one stride, and are few enough for the TMA unit to number."""
    page_step, row_step, _ = cache.stride()
    fits = row_step >= cache.shape[2] and row_step % 8 == 0
    return fits and page_step % row_step == 0 and (cache.shape[0] + 1) * (page_step // row_step) < 1 << 31
