"""Decides whether an indexer can take the kernels that only sm_90 has, and launches them."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..ir import formats
from ..ir.indexer import IndexerTopk
from ..kernels.indexer_specs import HopperScoresSpec, HopperStepScoresSpec, HopperTopkSpec
from ..kernels.launchers import Arguments, BuildFailure, Launcher, TooLarge, needs_wide_offsets, strided
from ..kernels.specs import Schedule, Spec, padded
from ..kernels.targets import Target
from ..kernels.triton_internals import pages_descriptor
from . import operands
from .hopper import TILE, is_aligned, obstacle
from .schedules import ceil_div

# `rows` counts queries of 64 heads. A warpgroup of a prefill holds 128 products and 64 weights a thread.
PREFILL = Schedule(rows=8, keys=256, stages=4, worker_warps=(4, 1), worker_registers=(240, 24))
# More keys under way would only push more out of the L2 cache. Of 16-bit keys, two stages hold enough.
STEP = Schedule(rows=1, keys=TILE, stages=2, registers=128)
DRAFTS = Schedule(rows=2, keys=TILE, stages=4, registers=168)
_REGISTERS = 1 << 16  # of a multiprocessor
_LEAST_PIECE = 16  # keys that must lie in one page
# A table's width says little of the live keys, and starting a program costs about as much as two stages.
_LIKELY_KEYS, _STAGES_TO_START, _MOST_WAVES = 32768, 2, 8

# `rows` is the smallest sample, and `keys` the list's room. Three of these fill shared memory.
TOPK = Schedule(rows=1024, keys=4352, warps=8, registers=80)
# A program that fills its multiprocessor. Smaller ones would all crowd into the first that the scoring leaves.
STEP_TOPK = Schedule(rows=1024, keys=8192, warps=16, stages=2)
# Of one sequence. The choice does not look at their number, so that a batch which grows compiles nothing.
_MOST_STEP_QUERIES = 32
# With more, the sample is too coarse for the list's room.
_MOST_PICKED, _MOST_SAMPLED_KEYS = 2048, 1 << 18


def score(
    launcher: Launcher, op: IndexerTopk, dtype: torch.dtype, arguments: Arguments, fields: dict[str, Any]
) -> bool:
    """Whether it was launched. `arguments` and the spec's `fields` are those of the portable kernel."""
    if obstacle(launcher.target) or op.batch_invariant or not _copies_as_operands(op, dtype):
        return False
    heads, queries = padded(op.q.shape[2]), op.q.shape[0] * op.q.shape[1] // op.sequence_count
    fields = fields | {"paging": operands.paging_of(op, _LEAST_PIECE)}
    if queries * heads > 4 * 64:
        # A stage holds half as many 16-bit keys, and such queries take the room of one.
        keys, stages = PREFILL.keys // dtype.itemsize, PREFILL.stages + 1 - dtype.itemsize
        schedule = dataclasses.replace(PREFILL, rows=PREFILL.rows * 64 // heads, keys=keys, stages=stages)
        spec, splits = HopperScoresSpec(schedule=schedule, **fields), _prefill_splits(launcher.target, op, schedule)
        arguments = arguments | {"content_tiles": pages_descriptor(_key_rows(op).view(dtype), spec.piece)}
    else:
        schedule = STEP if queries <= 1 else dataclasses.replace(DRAFTS, rows=DRAFTS.rows * 64 // heads)
        schedule = schedule if dtype == formats.FP8 else dataclasses.replace(schedule, stages=2)
        spec, splits = HopperStepScoresSpec(schedule=schedule, **fields), _step_splits(launcher.target, op, schedule)
    blocks = operands.block_count(op, 1, schedule.rows)
    return _launched(launcher, spec, blocks * splits, arguments | {"blocks": blocks, "splits": splits})


def select(launcher: Launcher, op: IndexerTopk, scores: Tensor, best_scores: Tensor, best_keys: Tensor) -> bool:
    """Whether it was launched. The launch before it must be the scoring."""
    if obstacle(launcher.target) or op.k > _MOST_PICKED or op.key_limit > _MOST_SAMPLED_KEYS:
        return False
    arguments = strided("scores", scores, "r") | operands.visibility_arguments(op, op.key_limit)
    arguments |= strided("best_scores", best_scores, "r") | {"best_keys": best_keys, "k": op.k}
    spec = HopperTopkSpec(
        schedule=STEP_TOPK if len(scores) <= _MOST_STEP_QUERIES * op.sequence_count else TOPK,
        wide=needs_wide_offsets(arguments),
        visibility=operands.visibility_of(op),
    )
    return _launched(launcher, spec, operands.block_count(op, 1, 1), arguments)


def _launched(launcher: Launcher, spec: Spec, programs: int, arguments: Arguments) -> bool:
    with contextlib.suppress(TooLarge, BuildFailure):
        launcher.launch(spec, (programs,), arguments)
        return True
    return False


def _copies_as_operands(op: IndexerTopk, dtype: torch.dtype) -> bool:
    """Whether queries and keys are stored as the products take them."""
    field = operands.field_of(op.cache, op.q.shape[3], op.cache_format)
    if op.scale_cache is not None or field.exponents or field.width != 128 or padded(op.q.shape[2]) not in (32, 64):
        return False
    if not op.q.dtype == (formats.FP8 if field.groups else op.cache.dtype) == dtype or dtype.itemsize > 2:
        return False
    rows, in_pieces = _key_rows(op), operands.paging_of(op, _LEAST_PIECE).addressing != "keys"
    return in_pieces and is_aligned(op.q) and is_aligned(rows, known_dim=1) and all(rows.stride())


def _key_rows(op: IndexerTopk) -> Tensor:
    """The keys' values as they are stored, without their scales: `[pages, page size, width]`."""
    (pages, page_size, _), width = op.cache.shape, op.q.shape[3]
    row_stride = operands.field_of(op.cache, width, op.cache_format).row_stride
    page_stride = op.cache.stride(0) if pages > 1 else page_size * row_stride
    return op.cache.as_strided((pages, page_size, width), (page_stride, row_stride, op.cache.stride(2)))


def _live_blocks(op: IndexerTopk, schedule: Schedule) -> int:
    """Of a ragged batch, about so many have queries."""
    if op.query_start_loc is None:
        return operands.block_count(op, 1, schedule.rows)
    return max(op.sequence_count, ceil_div(op.q.shape[1], schedule.rows))


def _step_splits(target: Target, op: IndexerTopk, schedule: Schedule) -> int:
    """As many programs as run at once."""
    resident = _REGISTERS // (32 * schedule.warps * schedule.registers) * target.multiprocessors
    return max(1, min(resident // _live_blocks(op, schedule), op.key_limit // (schedule.stages * schedule.keys)))


def _prefill_splits(target: Target, op: IndexerTopk, schedule: Schedule) -> int:
    """Programs come in waves, and the last should be nearly full."""
    blocks, stages = _live_blocks(op, schedule), ceil_div(min(op.key_limit, _LIKELY_KEYS), schedule.keys)

    def stages_in_turn(splits: int) -> int:
        return ceil_div(blocks * splits, target.multiprocessors) * (ceil_div(stages, splits) + _STAGES_TO_START)

    return min(range(1, ceil_div(_MOST_WAVES * target.multiprocessors, blocks) + 1), key=stages_in_turn)
