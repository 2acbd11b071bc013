"""Lowers `indexer_topk`: scores into scratch, then one or more rounds of selection."""

import contextlib
import dataclasses

import torch
from torch import Tensor

from ..ir import formats
from ..ir.indexer import IndexerTopk
from ..kernels.launchers import BuildFailure, Launcher, TooLarge, needs_wide_offsets, strided
from ..kernels.specs import HopperScoresSpec, Schedule, ScoresSpec, TopkSpec
from . import hopper, operands, schedules
from .dispatch import lowers
from .schedules import ceil_div

_ROW_ALIGNMENT = 256  # a multiple of every tile of keys
# The scoring programs wanted for each multiprocessor, and the fewest tiles that are worth starting one.
_PORTABLE_SPLITS, _HOPPER_SPLITS = (32, 4), (16, 32)


@lowers(IndexerTopk)
def lower_indexer_topk(op: IndexerTopk, launcher: Launcher) -> tuple[Tensor, Tensor]:
    chunk = schedules.TOPK.keys
    if op.key_limit > chunk and 2 * op.k > chunk:
        raise ValueError(f'indexer_topk: k is {op.k}; the kernels keep at most {chunk // 2}. Use kernels="reference"')
    scores, indices = op.empty_outputs()
    if not op.key_limit or not op.cache.numel() or not scores.numel():
        return scores.fill_(-torch.inf), indices.fill_(-1)
    width = _aligned(op.key_limit)
    for piece, outputs in operands.within_budget(op, 4 * width, scores, indices):
        scratch = scores.new_empty((piece.q.shape[0] * piece.q.shape[1], width))
        _score(launcher, piece, scratch)
        select_topk(launcher, piece, scratch, *(output.flatten(0, 1) for output in outputs))
        del scratch  # before the next piece asks for its own
    return scores, indices


def _aligned(width: int) -> int:
    return _ROW_ALIGNMENT * ceil_div(width, _ROW_ALIGNMENT)


def _operand_dtype(op: IndexerTopk, launcher: Launcher) -> torch.dtype:
    """The narrowest type that holds the queries and the keys exactly."""
    keys = op.cache.dtype if op.cache_format == formats.PLAIN else formats.FP8
    wider = {op.q.dtype, keys} - {formats.FP8}
    if not wider:
        return formats.FP8 if launcher.target.has_fp8 else torch.float16
    return wider.pop() if len(wider) == 1 else torch.float32


def _score(launcher: Launcher, op: IndexerTopk, scratch: Tensor) -> None:
    unmasked = dataclasses.replace(op, mask=None, holes=None)
    dtype = _operand_dtype(op, launcher)
    arguments = {
        **strided("q", operands.as_loaded(op.q), "bthc"),
        **strided("weights", op.weights, "bth"),
        **operands.cache_arguments("content", op.cache),
        **strided("key_scales", op.scale_cache, "rc"),
        **operands.paging_arguments(op),
        **operands.visibility_arguments(unmasked, op.key_limit),
        **strided("scores", scratch, "r"),
    }

    def launch(schedule: Schedule, kind: type[ScoresSpec] = ScoresSpec) -> None:
        spec = kind(
            schedule=schedule,
            wide=needs_wide_offsets(arguments),
            **({"dtype": "float8e4nv"} if dtype == formats.FP8 else operands.precision(dtype)),
            native_fp8=launcher.target.has_fp8,
            heads=op.q.shape[2],
            content=operands.field_of(op.cache, op.q.shape[3], op.cache_format),
            paging=operands.paging_of(op, schedule.keys),
        )
        blocks = operands.block_count(op, 1, schedule.rows)
        programs, least_tiles = _HOPPER_SPLITS if spec.gluon else _PORTABLE_SPLITS
        most = op.key_limit // (least_tiles * schedule.keys)
        splits = max(1, min(programs * launcher.target.multiprocessors // blocks, most))
        launcher.launch(spec, (blocks, splits), arguments | {"blocks": blocks, "splits": splits})

    if special := hopper.scores_schedule(launcher.target, op, dtype):
        with contextlib.suppress(TooLarge, BuildFailure):
            return launch(special, HopperScoresSpec)
    queries = 1 if op.batch_invariant else min(2, op.q.shape[1])
    schedules.first_that_fits(schedules.for_scores(queries, op.q.shape[2], dtype.itemsize), launch)


def select_topk(launcher: Launcher, op: IndexerTopk, scores: Tensor, best_scores: Tensor, best_keys: Tensor) -> None:
    """Each round keeps the best `k` of every chunk, in order, until one chunk is left."""
    width, sources = op.key_limit, None
    schedule = schedules.TOPK_DECODE if op.q.shape[1] == 1 else schedules.TOPK
    while True:
        chunks = ceil_div(width, schedule.keys)
        shape = scores.shape[0], _aligned(chunks * op.k)
        kept = (best_scores, best_keys) if chunks == 1 else (best_scores.new_empty(shape), best_keys.new_empty(shape))
        arguments = {
            **strided("scores", scores, "r"),
            **strided("sources", sources, ""),
            **operands.visibility_arguments(op, width),
            "best_scores": kept[0],
            "best_keys": kept[1],
            "best_scores_stride_r": kept[0].stride(0),
            "k": op.k,
        }
        blocks = operands.block_count(op, 1, 1)
        # Multiprocessors that would idle share out the writing of the winners.
        parts = max(1, min(launcher.target.multiprocessors // (blocks * chunks), op.k // schedule.rows))
        spec = TopkSpec(
            schedule=schedule,
            wide=needs_wide_offsets(arguments),
            visibility=operands.visibility_of(op),
        )
        launcher.launch(spec, (blocks, chunks, parts), arguments)
        if chunks == 1:
            return
        (scores, sources), width = kept, chunks * op.k
        op = dataclasses.replace(op, key_start=None, key_end=None, mask=None, holes=None, query_start_loc=None)
