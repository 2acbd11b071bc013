"""Lowers `indexer_topk`: scores into scratch, then their selection."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..ir import formats
from ..ir.indexer import IndexerTopk
from ..kernels.indexer_specs import BandSpec, BracketSpec, ScoresSpec, TopkSpec, WinnersSpec
from ..kernels.launchers import Launcher, needs_wide_offsets, strided
from ..kernels.portable.spread_topk import BAND_ROOM, TALLY_FIELDS
from ..kernels.specs import Schedule
from . import indexer_hopper, operands
from . import indexer_schedules as schedules
from .dispatch import lowers
from .schedules import ceil_div, first_that_fits

# More rows fill the card with a program for each chunk, and a single chunk takes only one launch that way.
_MOST_SPREAD_ROWS = 8
_WRITERS_PER_MULTIPROCESSOR = 2
_ROW_ALIGNMENT = 256  # a multiple of every tile of keys
# The scoring programs wanted for each multiprocessor, and the fewest tiles that are worth starting one.
_STEP_SPLITS, _PREFILL_SPLITS = (4, 4), (32, 4)


@lowers(IndexerTopk)
def lower_indexer_topk(op: IndexerTopk, launcher: Launcher) -> tuple[Tensor, Tensor]:
    chunk = schedules.TOPK.keys
    if op.key_limit > chunk and 2 * op.k > chunk:
        raise ValueError(f'indexer_topk: k is {op.k}; the kernels keep at most {chunk // 2}. Use kernels="reference"')
    scores, indices = op.empty_outputs()
    if not op.key_limit or not op.cache.numel() or not scores.numel():
        return scores.fill_(-torch.inf), indices.fill_(-1)
    width = _aligned(op.key_limit)
    select, band = (_select_spread, 2 * BAND_ROOM.value) if _spreads(op) else (select_topk, 0)
    for piece, outputs in operands.within_budget(op, 4 * max(width, band), scores, indices):
        scratch = scores.new_empty((piece.q.shape[0] * piece.q.shape[1], width))
        _score(launcher, piece, scratch)
        best = [output.flatten(0, 1) for output in outputs]
        if not indexer_hopper.select(launcher, piece, scratch, *best):
            select(launcher, piece, scratch, *best)
        del scratch  # before the next piece asks for its own
    return scores, indices


def _spreads(op: IndexerTopk) -> bool:
    return op.key_limit > schedules.TOPK.keys and op.q.shape[0] * op.q.shape[1] <= _MOST_SPREAD_ROWS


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
    fields: dict[str, Any] = {
        "wide": needs_wide_offsets(arguments),
        **({"dtype": "float8e4nv"} if dtype == formats.FP8 else operands.precision(dtype)),
        "native_fp8": launcher.target.has_fp8,
        "heads": op.q.shape[2],
        "content": operands.field_of(op.cache, op.q.shape[3], op.cache_format),
    }

    def launch(schedule: Schedule) -> None:
        spec = ScoresSpec(schedule=schedule, paging=operands.paging_of(op, schedule.keys), **fields)
        blocks = operands.block_count(op, 1, schedule.rows)
        programs, least_tiles = _PREFILL_SPLITS if schedule.rows > 1 else _STEP_SPLITS
        most = op.key_limit // (least_tiles * schedule.keys)
        splits = max(1, min(programs * launcher.target.multiprocessors // blocks, most))
        launcher.launch(spec, (blocks, splits), arguments | {"blocks": blocks, "splits": splits})

    if indexer_hopper.score(launcher, op, dtype, arguments, fields):
        return
    queries = 1 if op.batch_invariant else min(2, op.q.shape[1])
    first_that_fits(schedules.for_scores(queries, op.q.shape[2], dtype.itemsize), launch)


def _select_spread(launcher: Launcher, op: IndexerTopk, scores: Tensor, best_scores: Tensor, best_keys: Tensor) -> None:
    schedule, rows, blocks = schedules.BAND, len(scores), operands.block_count(op, 1, 1)
    chunks, bounds = ceil_div(op.key_limit, schedule.keys), operands.visibility_arguments(op, op.key_limit)
    tallies = best_keys.new_empty((rows, TALLY_FIELDS.value + chunks), dtype=torch.int32)
    bands = {"bands": tallies.new_empty((rows, 2, BAND_ROOM.value))}
    given = strided("scores", scores, "r") | strided("tallies", tallies, "r")
    best = strided("best_scores", best_scores, "r") | {"best_keys": best_keys, "k": op.k}
    wide, visibility = needs_wide_offsets(given | bounds | bands | best), operands.visibility_of(op)
    sample = BracketSpec(schedule=schedules.SAMPLE, wide=wide, visibility=visibility)
    launcher.launch(sample, (blocks, 2), given | bounds | {"k": op.k})
    launcher.launch(
        BandSpec(schedule=schedule, wide=wide, visibility=visibility), (blocks, chunks), given | bounds | bands
    )
    writers = max(1, min(chunks, _WRITERS_PER_MULTIPROCESSOR * launcher.target.multiprocessors // rows))
    launcher.launch(WinnersSpec(schedule=schedules.WINNERS, wide=wide), (rows, writers), given | bands | best)


def select_topk(launcher: Launcher, op: IndexerTopk, scores: Tensor, best_scores: Tensor, best_keys: Tensor) -> None:
    """Each round keeps the best `k` of every chunk, in order, until one chunk is left."""
    width, sources, schedule = op.key_limit, None, schedules.TOPK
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
        spec = TopkSpec(
            schedule=schedule,
            wide=needs_wide_offsets(arguments),
            visibility=operands.visibility_of(op),
        )
        launcher.launch(spec, (operands.block_count(op, 1, 1), chunks), arguments)
        if chunks == 1:
            return
        (scores, sources), width = kept, chunks * op.k
        op = dataclasses.replace(op, key_start=None, key_end=None, mask=None, holes=None, query_start_loc=None)
