"""Describes an op's tensors to a kernel: one part goes into the spec, the other into the launch."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..ir import formats
from ..ir.reader import Reader, hiding_threshold
from ..kernels.launchers import Arguments, strided
from ..kernels.portable.expansion import EXPANDED_TILE
from ..kernels.specs import Field, Paging, Visibility
from .schedules import ceil_div

# Work is cut so that no one temporary exceeds this, unless a single query's does.
SCRATCH_BYTES = 512 << 20

ReaderT = TypeVar("ReaderT", bound=Reader)
_PER_QUERY = ("q", "q_rope", "weights", "indices", "key_start", "key_end", "mask", "holes")
_CACHES = ("latent_cache", "rope_cache", "value_cache", "key_cache", "scale_cache")


def precision(dtype: torch.dtype) -> dict[str, Any]:
    """The spec fields for products in `dtype`. fp32 follows torch's TF32 setting."""
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return {"dtype": str(dtype).removeprefix("torch."), "tf32": tf32}


def expanded_rows(keys: int) -> int:
    """The rows that a sequence takes up in the scratch of expanded keys, which holds whole tiles."""
    return EXPANDED_TILE.value * ceil_div(keys, EXPANDED_TILE.value)


def field_of(cache: Tensor, width: int, cache_format: str = formats.PLAIN) -> Field:
    stored = formats.FORMATS[cache_format]
    if not stored.is_8_bit:
        return Field(width, cache.stride(1))
    row_stride = stored.value_bytes(width) if stored.scales_after_page else cache.stride(1)
    layout = stored.scales_after_page, stored.floors_scale, stored.exponents, stored.tail, stored.scale_bytes(width)
    return Field(width, row_stride, stored.group_of(width), *layout, stored.four_bit)


def as_loaded(tensor: Tensor | None) -> Tensor | None:
    """Not every GPU has a type for e4m3, so kernels load it as bytes."""
    return tensor.view(torch.uint8) if tensor is not None and tensor.dtype == formats.FP8 else tensor


def cache_arguments(name: str, cache: Tensor | None) -> Arguments:
    """Row strides are constants of the spec, so they are left out."""
    arguments = strided(name, as_loaded(cache), "prhc" if cache is not None and cache.ndim == 4 else "prc")
    arguments.pop(f"{name}_stride_r", None)
    return arguments


def typed_rope(rope_cache: Tensor | None, cache_format: str) -> Tensor | None:
    if rope_cache is None or not rope_cache.shape[-1]:
        return None
    return formats.typed_rope(rope_cache, cache_format)


def paging_of(op: Reader, tile: int) -> Paging:
    if op.block_table is None:
        return Paging()
    page_size = op.cache.shape[1]
    return Paging("keys" if page_size % tile else "tiles", page_size)


def paging_arguments(op: Reader) -> Arguments:
    return strided("table", op.block_table, "rc") | {"pages": op.cache.shape[0], "page_size": op.cache.shape[1]}


def visibility_of(op: Reader) -> Visibility:
    additive = op.mask is not None and op.mask.dtype != torch.bool
    return Visibility(
        key_end=op.key_end is not None,
        mask=None if op.mask is None else "additive" if additive else "bool",
        hiding_threshold=hiding_threshold(op.mask.dtype) if op.mask is not None and additive else 0.0,
    )


def visibility_arguments(op: Reader, key_limit: int) -> Arguments:
    return {
        **strided("key_start", op.key_start, "bt"),
        **strided("key_end", op.key_end, "bt"),
        **strided("mask", op.mask, "bthc"),
        **strided("holes", op.holes, "bt"),
        **strided("starts", op.query_start_loc, "r"),
        "sequences": op.sequence_count,
        "tokens": op.q.shape[1],
        "key_limit": key_limit,
    }


def block_count(op: Reader, rows_per_query: int, tile: int) -> int:
    """How many tiles of rows `search_sequence` numbers."""
    batch, tokens = op.q.shape[:2]
    if op.query_start_loc is None:
        return batch * ceil_div(tokens * rows_per_query, tile)
    return tokens * rows_per_query // tile + op.sequence_count + 1


def restrict(op: ReaderT, batches: slice, tokens: slice) -> ReaderT:
    """`op` for some of its queries, as views."""
    changes: dict[str, Any] = {}
    for name, tensor in op.tensors().items():
        if name in _PER_QUERY:
            changes[name] = op.per_query(tensor)[batches, tokens]
        elif name == "query_start_loc":
            changes[name] = tensor.clamp(tokens.start, tokens.stop) - tokens.start
        elif op.query_start_loc is None and name in (_CACHES if op.block_table is None else ("block_table",)):
            changes[name] = tensor[batches]
    return dataclasses.replace(op, **changes)


def within_budget(op: ReaderT, bytes_per_query: int, *outputs: Tensor) -> Iterator[tuple[ReaderT, list[Tensor]]]:
    """Pieces of `op` and of its outputs whose scratch fits the budget."""
    batch, tokens = op.q.shape[:2]
    queries = max(1, SCRATCH_BYTES // max(1, bytes_per_query))
    if batch * tokens <= queries:
        yield op, list(outputs)
        return
    batch_step, token_step = max(1, queries // tokens), ceil_div(tokens, ceil_div(tokens, queries))
    for first_batch in range(0, batch, batch_step):
        for first_token in range(0, tokens, token_step):
            where = slice(first_batch, first_batch + batch_step), slice(first_token, first_token + token_step)
            yield restrict(op, *where), [output[where] for output in outputs]
