"""Draws a case's inputs on the device, without waiting for it."""

import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentc.compat import flash_mla

from .cases import V41, VALUES, Case, Dense, Prefill, Selection, Sparse
from .rows import cache_of, pool_of

# With more queries, the suite only asks that the call runs. Here the last few are checked too.
_MOST_CHECKED_QUERIES, _LAST_FEW = 65535, 64


class Problem(NamedTuple):
    """An item is a sequence in dense decoding, and otherwise a single query."""

    call: Callable[[str], dict[str, Tensor]]  # from `kernels` to results `[items, queries, heads, ...]`
    q: Tensor  # [items, queries, heads, width]
    keys: Callable[[slice], Tensor]  # of some items: [items, key heads, keys, width]
    hidden: Tensor  # [items, queries, keys]
    scale: float
    sinks: Tensor | None = None
    first_checked: int = 0


def draw(case: Case, device: torch.device, precision: torch.dtype) -> Problem:
    """`precision` is that of the keys for the reference."""
    random.seed(case.seed)
    torch.manual_seed(case.seed)
    if isinstance(case, Dense):
        return _dense(case, device, precision)
    return _sparse(case, device, precision) if isinstance(case, Sparse) else _prefill(case, device, precision)


def _dense(case: Dense, device: torch.device, precision: torch.dtype) -> Problem:
    lengths, longest, table, blocks = _sequences(case, case.keys, 64, device)
    q = _normal((case.batch, case.queries, case.heads, 576), device).clamp_(-1, 1)
    cache = _normal((blocks, 64, case.key_heads, 576), device).clamp_(-1, 1)
    position = torch.arange(max(longest, 1), device=device)
    slots, is_live = table[:, position // 64] * 64 + position % 64, position < lengths[:, None]
    cache.masked_fill_(_unused(slots, is_live, blocks * 64).view(blocks, 64, 1, 1), torch.nan)
    table = table.int().masked_fill_(64 * torch.arange(table.shape[1], device=device) >= lengths[:, None], 2147480000)
    rows = slots[:, None] * case.key_heads + torch.arange(case.key_heads, device=device)[:, None]
    ends = lengths[:, None] + case.causal * torch.arange(1 - case.queries, 1, device=device)

    def call(kernels: str) -> dict[str, Tensor]:
        return _decode(q, cache, table, lengths, causal=case.causal, kernels=kernels)

    def keys(items: slice) -> Tensor:
        return _take(cache.view(-1, 576), rows[items]).nan_to_num_().to(precision)

    return Problem(call, q, keys, position >= ends[..., None], 576**-0.5)


def _sparse(case: Sparse, device: torch.device, precision: torch.dtype) -> Problem:
    q = _with_gaps(_normal((case.batch, case.queries, case.heads, case.width), device, deviation=1).clamp_(-1, 1))
    sinks, scale = _sinks(case, device), case.width**-0.55
    settings: dict[str, Any] = {"softmax_scale": scale, "attn_sink": sinks, "is_fp8_kvcache": True}
    # V4.1's rows are as long as others, and have to be named unless 4-bit rows give them away.
    settings |= {"cache_format": "fp8_row_ue8m0"} if case.selections[-1].layout == V41 else {}
    names = ("k_cache", "indices", "topk_length"), ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
    pools: list[Tensor] = []
    picks, hidden = [], []
    for selection, own_names in zip(case.selections, names, strict=False):
        pool = pool_of(selection.layout, device, precision)
        slots, cut, is_read, blocks = _select(case, selection, device)
        held = torch.randint(1, len(pool.values), (blocks * selection.block_size,), device=device)
        held.masked_fill_(_unused(slots, is_read, len(held)), 0)
        cache = cache_of(selection.layout, pool, held.view(blocks, -1))
        settings |= dict(zip(own_names, (cache, _with_gaps(slots.int()), cut), strict=True))
        picks.append(held[slots.clamp_min(0)] + sum(len(each) for each in pools))
        pools.append(pool.values)
        hidden.append(~is_read)
    values, picked = torch.cat(pools), _by_query(torch.cat(picks, 2))

    def call(kernels: str) -> dict[str, Tensor]:
        results = _decode(q, block_table=None, cache_seqlens=None, kernels=kernels, **settings)
        return {name: _by_query(result) for name, result in results.items()}

    hidden_keys = _by_query(torch.cat(hidden, 2))
    return Problem(call, _by_query(q), lambda items: _take(values, picked[items]), hidden_keys, scale, sinks)


def _select(case: Sparse, selection: Selection, device: torch.device) -> tuple[Tensor, Tensor | None, Tensor, int]:
    """Slots `[batch, queries, count]`, their lengths, which of them are read, and the cache's number of blocks."""
    size, count = selection.block_size, selection.topk
    lengths, longest, table, blocks = _sequences(case, selection.keys, size, device)
    lengths = lengths[:, None, None]
    positions = _shuffled((case.batch, case.queries, max(longest, count)), lengths, count)
    is_valid = (positions < lengths) & (torch.rand(positions.shape, dtype=torch.float32, device=device) >= case.invalid)
    pages = table.gather(1, (positions * is_valid // size).flatten(1)).view_as(positions)
    cut, is_listed = _cut(selection.cut, case.batch, count, device)
    return (pages * size + positions % size).where(is_valid, -1), cut, is_valid & is_listed, blocks


def _prefill(case: Prefill, device: torch.device, precision: torch.dtype) -> Problem:
    shape, is_huge = (case.queries, case.heads, case.width), case.queries > _MOST_CHECKED_QUERIES
    q_mean, kv_mean = random.uniform(-0.05, 0.05), random.uniform(-0.05, 0.05)
    if is_huge:
        # The queries overlap in memory, or they would take another 13 GB.
        q = _normal((case.queries + case.heads, case.width), device, q_mean).as_strided(shape, (case.width,) * 2 + (1,))
    else:
        q = _with_gaps(_normal(shape, device, q_mean))
    kv = _normal((case.keys, 1, case.width), device, kv_mean)
    if case.amplified:
        chosen = torch.randperm(case.keys, device=device)[: case.keys // 50]
        kv[chosen] *= kv.new_empty(len(chosen), 1, 1).uniform_(1, 256)
    nonsense = [-(2**31), -123456, -1, case.keys, 114514, 1919810, 2147480000, 2**31 - 1]
    listed = _shuffled((case.queries, 1, max(case.keys, case.count)), _sent([case.keys], device), case.count)
    listed = listed.where(listed < case.keys, _sent(nonsense, device)[torch.randint_like(listed, len(nonsense))])
    if case.some_empty:
        listed.masked_fill_(_normal((case.queries, 1, 1), device, deviation=1) < -2, random.choice(nonsense))
    sinks, (cut, is_listed) = _sinks(case, device), _cut(case.cut, case.queries, case.count, device)
    given = q, _with_gaps(kv), _with_gaps(listed.int()), 0.5, VALUES, sinks, cut
    hidden, values = (listed < 0) | (listed >= case.keys) | ~is_listed, kv[:, 0].to(precision)

    def call(kernels: str) -> dict[str, Tensor]:
        results: Any = flash_mla.flash_mla_sparse_fwd(*given, kernels=kernels)
        return {name: result[:, None] for name, result in zip(("out", "largest", "lse"), results, strict=True)}

    def keys(items: slice) -> Tensor:
        return _take(values, listed[items].clamp(0, case.keys - 1))

    return Problem(call, q[:, None], keys, hidden, 0.5, sinks, is_huge * (case.queries - _LAST_FEW))


def _decode(*given: Any, **settings: Any) -> dict[str, Tensor]:
    metadata, splits = flash_mla.get_mla_metadata()
    settings |= {"head_dim_v": VALUES, "tile_scheduler_metadata": metadata, "num_splits": splits}
    out, lse = flash_mla.flash_mla_with_kvcache(*given, **settings)
    return {"out": out, "lse": lse.mT}


def _sequences(case: Dense | Sparse, mean: int, size: int, device: torch.device) -> tuple[Tensor, int, Tensor, int]:
    """Lengths, the longest, a shuffled table of blocks of `size`, and the number of blocks.

    The suite also allocates a block for each entry beyond a sequence's end. To save memory, four stand for them all.
    """
    vary = functools.partial(random.normalvariate, mean, mean / 2)
    lengths = [max(int(vary()), case.queries) if case.varying else mean for _ in range(case.batch)]
    lengths = [0 if case.some_empty and random.random() < 0.5 else length for length in lengths]
    counts = [-(-length // size) for length in lengths]
    blocks, (sent_lengths, sent_counts) = sum(counts) + 4, _sent([lengths, counts], device)
    column = torch.arange(4 * max(1, -(-max(counts) // 4)), device=device)
    table = torch.randperm(blocks, device=device)[((sent_counts.cumsum(0) - sent_counts)[:, None] + column) % blocks]
    return sent_lengths.int(), max(lengths), table, blocks


def _shuffled(shape: tuple[int, ...], limits: Tensor, count: int) -> Tensor:
    """`count` distinct positions along the last axis, in random order, those below `limits` first."""
    noise = torch.rand(shape, dtype=torch.float32, device=limits.device)
    return noise.masked_fill_(torch.arange(shape[-1], device=limits.device) >= limits, -1).topk(count).indices


def _cut(is_cut: bool, rows: int, count: int, device: torch.device) -> tuple[Tensor | None, Tensor]:
    lengths = torch.randint(0 if is_cut else count, count + 1, (rows,), dtype=torch.int32, device=device)
    return lengths if is_cut else None, torch.arange(count, device=device) < lengths[:, None, None]


def _unused(slots: Tensor, is_read: Tensor, capacity: int) -> Tensor:
    return is_read.new_ones(capacity + 1).index_fill_(0, slots.where(is_read, capacity).flatten(), False)[:-1]


def _sinks(case: Sparse | Prefill, device: torch.device) -> Tensor | None:
    sinks, choice = torch.randn(2, case.heads, dtype=torch.float32, device=device)
    return sinks.where(choice.abs() <= 0.5, choice * torch.inf) if case.sinks else None


def _normal(shape: tuple[int, ...], device: torch.device, mean: float = 0, deviation: float = 0.1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, deviation)


def _with_gaps(tensor: Tensor) -> Tensor:
    """A copy that is contiguous along no axis but the last."""
    larger = tensor.new_empty([size + 1 for size in tensor.shape[:-1]] + [tensor.shape[-1] + 128])
    return larger[tuple(map(slice, tensor.shape))].copy_(tensor)


def _sent(numbers: list[Any], device: torch.device) -> Tensor:
    return torch.tensor(numbers).to(device, non_blocking=True)


def _take(rows: Tensor, numbers: Tensor) -> Tensor:
    return rows.index_select(0, numbers.flatten()).view(*numbers.shape, -1)


def _by_query(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1)[:, None]
