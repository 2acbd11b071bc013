"""The batches of speculative decoding's draft steps, and what those steps take over from the first."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..ir.checks import INTEGERS, expect
from .batch import Batch
from .builders import Builder

Layer = TypeVar("Layer", bound=Hashable)


def attention_group(builders: Mapping[str, Builder]) -> str:
    """The one group that runs attention, known by its being able to `advance`. The others only hold a cache."""
    able = [name for name, builder in builders.items() if callable(getattr(builder, "advance", None))]
    if len(able) != 1:
        raise ValueError(f"drafting needs exactly one group that runs attention; of {list(builders)}, {len(able)} do")
    return able[0]


def count_kept(tokens: Tensor, predicted: Tensor, batch: Batch, is_draft: Tensor | None = None) -> Tensor:
    """Greedy verification: how many of each row's `tokens` come before the first draft that the model did not predict.

    `predicted[i, j]` is the model's choice after `tokens[i, j]`. By default every token but a row's first is a draft.
    """
    if batch.is_ragged or not tokens.shape == predicted.shape == batch.positions.shape:
        raise ValueError("tokens and predicted must have the shape of a padded batch's positions")
    agreed = tokens[:, 1:] == predicted[:, :-1]
    if is_draft is not None:
        agreed = agreed | ~is_draft[:, 1:]
    return (1 + ((~agreed).cumsum(1) == 0).sum(1)).minimum(batch.query_lens)


def draft_batches(
    builders: Mapping[str, Builder], batch: Batch, kept: Tensor, count: int, max_length: int | None = None
) -> list[Batch]:
    """The `count` one-token batches `[sequences, 1]` that follow `batch`, if requests keep `kept` of its queries.

    Each advances once, whatever the number of groups; every builder then derives its metadata from the result.
    """
    primary: Any = builders[attention_group(builders)]
    state = dataclasses.replace(batch, seq_lens=batch.seq_lens - batch.query_lens + _kept(batch, kept))
    batches = []
    for _ in range(count):
        state = primary.advance(state, batch.capacity if max_length is None else max_length)
        batches.append(state)
    return batches


def last_kept(values: Tensor, batch: Batch, kept: Tensor, padding: float = 0) -> Tensor:
    """From `values` for each query of `batch`, such as its top-k, those `[sequences, 1, ...]` of the last kept ones."""
    kept = _kept(batch, kept)
    sequences, width = kept.shape[0], batch.positions.shape[-1]
    firsts = batch.query_start_loc[:-1] if batch.is_ragged else torch.arange(sequences, device=kept.device) * width
    picked = values.flatten(0, 1)[(firsts + kept - 1).where(kept > 0, 0)][:, None]
    return picked.masked_fill((kept == 0).view(-1, *[1] * (picked.ndim - 1)), padding)


def _kept(batch: Batch, kept: Tensor) -> Tensor:
    """`kept` with 0 for padded rows, and within each request's queries even where it could not be checked."""
    queries = batch.query_lens
    if not torch.compiler.is_compiling():
        expect("kept", kept, queries.shape, INTEGERS)
        if kept.device != queries.device:
            raise ValueError(f"kept is on {kept.device}, but the batch is on {queries.device}")
        if kept.device.type == "cpu" and ((kept < 1) | (kept > queries))[queries > 0].any():
            raise ValueError(f"kept is {kept.tolist()}; requests keep from 1 to all of {queries.tolist()} queries")
    return kept.clamp_min(1).minimum(queries)


def indexer_owner(layer: Layer, shares: Mapping[Layer, Layer], indexed: Collection[Layer]) -> Layer:
    """Whose indexer cache and metadata `layer` uses: those of the layer whose cache it `shares`, or else its own.

    `indexed` holds the layers that have them. The attention's metadata is never a stand-in.
    """
    if layer in shares and shares[layer] in indexed:
        return shares[layer]
    if layer in indexed:
        return layer
    target = f", and neither has layer {shares[layer]}, whose cache it shares" if layer in shares else ""
    raise LookupError(f"layer {layer} has no indexer metadata{target}")
