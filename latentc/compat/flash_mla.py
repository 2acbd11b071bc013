"""FlashMLA's decoding and sparse prefill functions, on any supported GPU and on the CPU.

Arguments, shapes and conventions are FlashMLA's: the log-sum-exp is natural, in fp32, leaves sinks out and is +inf
for a query without keys, whose output is 0. An index that is listed twice counts twice. The keywords `kernels` and
`checked` are those of latentc's ops.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ir import MlaAttention, SparseAttention, formats
from ..ir.attention import apply_sinks, merge_partials
from ..ir.checks import FLOATS, INTEGERS, expect, expect_together, expect_within

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

# DeepSeek-V4.1's rows have this many values and no rope part.
_V41_WIDTH = 512


@dataclass
class FlashMLASchedMeta:
    """Holds nothing: the kernels divide their work on the device, so one of these serves any shapes and lengths."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Takes and ignores the arguments of FlashMLA's older interface, as FlashMLA does."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    cache_format: str | None = None,
    kernels: str = "auto",
    checked: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the output `[batch, queries, heads, head_dim_v]` and the log-sum-exp `[batch, heads, queries]`.

    `q` is `[batch, queries, heads, width]` and `k_cache` `[blocks, block size, key heads, width or bytes]`.
    With `indices` `[batch, queries, k]`, which are slots, there is one key head, and `block_table` and `cache_seqlens`
    are not read.
    `cache_format` names the layout of both caches. Without it, 8-bit rows are "fp8_row", unless they are as long as
    those of "fp8_page_v4" or "fp4_row". An extra cache may be "fp4_row" beside any 8-bit one, as in DeepSeek-V4.1.
    """
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        raise ValueError("tile_scheduler_metadata must come from this module's get_mla_metadata")
    _refuse("; it must be None", num_splits=num_splits is not None)
    expect("q", q, ("batch", "queries", "heads", "width"), FLOATS)
    extra = {
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "extra_topk_length": extra_topk_length,
    }
    given = {"k_cache": k_cache, "indices": indices, "attn_sink": attn_sink, "topk_length": topk_length}
    _expect_device(q, **given, **extra, out=out)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    shared = _queries(q, "head_dim_v", head_dim_v, attn_sink) | {"scale": scale, "kernels": kernels, "checked": checked}
    shared["batch_invariant"] = enable_batch_invariant
    expect("out", out, (*q.shape[:3], head_dim_v), [q.dtype])
    stored_as = _format_of(k_cache, q, head_dim_v, cache_format, is_fp8_kvcache)

    if indices is None:
        sparse_only = {name: tensor is not None for name, tensor in (extra | {"topk_length": topk_length}).items()}
        _refuse(" without indices", is_fp8_kvcache=is_fp8_kvcache, **sparse_only)
        expect("k_cache", k_cache, ("blocks", "block size", "key heads", q.shape[-1]), FLOATS)
        shared |= {"block_table": block_table, "sinks": attn_sink}
        shared["key_end"] = _key_end(q, k_cache, block_table, cache_seqlens, causal, checked)
        result, lse = _attend_by_key_head(shared, q, k_cache, head_dim_v)
    else:
        _refuse(" with indices", causal=causal)
        expect_together(extra_k_cache=extra_k_cache, extra_indices_in_kvcache=extra_indices_in_kvcache)
        has_four_bit_extra = is_fp8_kvcache and _is_four_bit(extra_k_cache, q, head_dim_v)
        is_ambiguous = cache_format is None and stored_as == formats.FP8_ROW and head_dim_v == q.shape[-1] == _V41_WIDTH
        # Only DeepSeek-V4.1 has 4-bit rows.
        stored_as = formats.FP8_ROW_UE8M0 if is_ambiguous and has_four_bit_extra else stored_as
        first = shared | _caches("k_cache", k_cache, q, head_dim_v, stored_as)
        slots = _listed("indices", indices, "topk_length", topk_length, q)
        if is_ambiguous and not has_four_bit_extra:
            _warn_of_ambiguous_rows()
        if extra_k_cache is None or extra_indices_in_kvcache is None:
            _refuse(" without extra_k_cache", extra_topk_length=extra_topk_length is not None)
            result, lse = _attend_to_slots(first, slots, attn_sink)
        else:
            more = extra_indices_in_kvcache
            more = _listed("extra_indices_in_kvcache", more, "extra_topk_length", extra_topk_length, q)
            extra_format = formats.FP4_ROW if has_four_bit_extra else stored_as
            second = shared | _caches("extra_k_cache", extra_k_cache, q, head_dim_v, extra_format)
            exact = {"unrounded": True}  # rounding each part would add half to the error
            parts = *_attend_to_slots(first | exact, slots), *_attend_to_slots(second | exact, more)
            result, lse = merge_partials(*parts)
            result = (result if attn_sink is None else apply_sinks(result, lse, attn_sink)).to(q.dtype)
    return result if out is None else out.copy_(result), _with_empty_rows_at_infinity(lse).transpose(1, 2).contiguous()


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    indexer_topk: int = 0,
    *,
    out: Tensor | None = None,
    max_logits: bool = True,
    kernels: str = "auto",
    checked: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns the output `[queries, heads, d_v]`, and the largest logit and the log-sum-exp `[queries, heads]`.

    `q` is `[queries, heads, width]`, `kv` `[keys, 1, width]` and `indices` `[queries, 1, k]`. An index that is
    negative or beyond `kv` selects nothing. Without `max_logits`, the largest logit is None.
    """
    _refuse("; it must be 0, and out is a keyword", indexer_topk=isinstance(indexer_topk, Tensor) or indexer_topk != 0)
    expect("q", q, ("queries", "heads", "width"), FLOATS)
    expect("kv", kv, ("keys", 1, q.shape[-1]), FLOATS)
    _expect_device(q, kv=kv, indices=indices, attn_sink=attn_sink, topk_length=topk_length, out=out)
    q = q[:, None]
    arguments = _queries(q, "d_v", d_v, attn_sink) | _caches("kv", kv[None], q, d_v, formats.PLAIN)
    arguments |= {"scale": sm_scale, "with_maximum": max_logits, "kernels": kernels, "checked": checked}
    expect("out", out, (q.shape[0], q.shape[2], d_v), [q.dtype])
    slots = _listed("indices", indices, "topk_length", topk_length, q)
    result, lse = (each[:, 0] for each in _attend_to_slots(arguments, slots, attn_sink))
    lse, largest = (lse[..., 0], lse[..., 1].float().contiguous()) if max_logits else (lse, None)
    return result if out is None else out.copy_(result), largest, _with_empty_rows_at_infinity(lse)


def _refuse(circumstance: str, **is_given: bool) -> None:
    for name, given in is_given.items():
        if given:
            raise ValueError(f"{name} is not supported{circumstance}")


def _format_of(cache: Tensor, q: Tensor, value_width: int, named: str | None, fp8: bool) -> str:
    if named is not None:
        formats.expect_format(named, formats.attention_formats())
        if (named != formats.PLAIN) != bool(fp8):
            raise ValueError(f"cache_format is {named!r}, but is_fp8_kvcache is {fp8}")
        return named
    if not fp8:
        return formats.PLAIN
    if _is_four_bit(cache, q, value_width):
        return formats.FP4_ROW
    v4_bytes = formats.latent_bytes(formats.FP8_PAGE_V4, value_width)
    return formats.FP8_PAGE_V4 if value_width == q.shape[-1] and cache.shape[-1:] == (v4_bytes,) else formats.FP8_ROW


def _is_four_bit(cache: Tensor | None, q: Tensor, value_width: int) -> bool:
    row_bytes = formats.latent_bytes(formats.FP4_ROW, value_width)
    return cache is not None and value_width == q.shape[-1] and cache.shape[-1:] == (row_bytes,)


# Under torch.compile this runs while the call is traced, where a plain warning would break the graph.
@torch.compiler.assume_constant_result
def _warn_of_ambiguous_rows() -> None:
    warnings.warn(
        "latentc reads k_cache's 528-byte rows as fp8_row, with four fp32 scales each. DeepSeek-V4.1's rows are as "
        'long, but have 16 exponent bytes. Pass cache_format="fp8_row" or, for those, "fp8_row_ue8m0"',
        stacklevel=3,
    )


def _expect_device(q: Tensor, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device}, but q is on {q.device}")


def _queries(q: Tensor, name: str, value_width: int, attn_sink: Tensor | None) -> dict[str, Any]:
    if not 0 < value_width <= q.shape[-1]:
        raise ValueError(f"{name} is {value_width}, but the values are the first of a key's {q.shape[-1]} numbers")
    expect("attn_sink", attn_sink, q.shape[2:3], FLOATS)
    return {"q": q[..., :value_width], "q_rope": q[..., value_width:] if value_width < q.shape[-1] else None}


def _caches(name: str, cache: Tensor, q: Tensor, value_width: int, stored_as: str) -> dict[str, Any]:
    rope_width, boundary = q.shape[-1] - value_width, value_width
    if stored_as != formats.PLAIN:
        boundary = formats.latent_bytes(stored_as, value_width)
        expect(
            name, cache, ("blocks", "block size", 1, boundary + 2 * rope_width), (formats.FP8, torch.int8, torch.uint8)
        )
        cache = cache.view(torch.uint8)
    else:
        expect(name, cache, ("blocks", "block size", 1, q.shape[-1]), FLOATS)
    return {
        "latent_cache": cache[:, :, 0, :boundary],
        "rope_cache": cache[:, :, 0, boundary:] if rope_width else None,
        "cache_format": stored_as,
    }


def _attend_by_key_head(arguments: dict[str, Any], q: Tensor, cache: Tensor, value_width: int) -> tuple[Tensor, Tensor]:
    """Neighbouring query heads share a key head."""
    heads, key_heads = q.shape[2], cache.shape[2]
    if not key_heads or heads % key_heads:
        raise ValueError(f"k_cache has {key_heads} key heads, which do not divide q's {heads} heads")
    results = []
    for number in range(key_heads):
        own = slice(number * heads // key_heads, (number + 1) * heads // key_heads)
        sinks = None if arguments["sinks"] is None else arguments["sinks"][own]
        part = _queries(q[:, :, own], "head_dim_v", value_width, sinks) | {"sinks": sinks}
        part |= _caches("k_cache", cache[:, :, number, None], q, value_width, formats.PLAIN)
        results.append(MlaAttention.overload(**arguments | part))
    out, lse = (parts[0] if key_heads == 1 else torch.cat(parts, 2) for parts in zip(*results, strict=True))
    return out, lse


def _key_end(
    q: Tensor, k_cache: Tensor, block_table: Tensor | None, lengths: Tensor | None, causal: bool, checked: bool
) -> Tensor:
    if block_table is None or lengths is None:
        raise ValueError("block_table and cache_seqlens are needed without indices")
    expect("block_table", block_table, (q.shape[0], "blocks"), INTEGERS)
    expect("cache_seqlens", lengths, q.shape[:1], INTEGERS)
    _expect_device(q, block_table=block_table, cache_seqlens=lengths)
    if (checked or q.device.type == "cpu") and not torch.compiler.is_compiling():
        expect_within("cache_seqlens", lengths, 0, block_table.shape[1] * k_cache.shape[1])
    if not causal or q.shape[1] == 1:
        return lengths[:, None]
    return lengths[:, None] + torch.arange(1 - q.shape[1], 1, dtype=lengths.dtype, device=q.device)


def _listed(name: str, indices: Tensor, length_name: str, lengths: Tensor | None, q: Tensor) -> Tensor:
    """`indices` with -1 after each row's length."""
    expect(name, indices, (*q.shape[:2], "k"), INTEGERS)
    expect(length_name, lengths, q.shape[:1], INTEGERS)
    if lengths is None:
        return indices
    return indices.where(torch.arange(indices.shape[-1], device=q.device) < lengths[:, None, None], -1)


def _attend_to_slots(arguments: dict[str, Any], slots: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """All queries become one sequence, whose keys are all the slots of the cache in order."""
    rows, cache = slots.shape[:2], arguments["latent_cache"]

    def joined(*names: str) -> dict[str, Tensor]:
        return {name: arguments[name].flatten(0, 1)[None] for name in names if arguments[name] is not None}

    has_pages = formats.FORMATS[arguments["cache_format"]].scales_after_page
    if cache.shape[0] == 1 or (cache.stride(0) == cache.shape[1] * cache.stride(1) and not has_pages):
        arguments = arguments | joined("latent_cache", "rope_cache")
    else:
        arguments = arguments | {"block_table": torch.arange(cache.shape[0], device=cache.device)[None]}
    arguments |= joined("q", "q_rope")
    # `distinct` spares the search for repeats, and so leaves them counted as FlashMLA counts them.
    out, lse = SparseAttention.overload(**arguments, indices=slots.flatten(0, 1)[None], sinks=sinks, distinct=True)
    return out[0].unflatten(0, rows), lse[0].unflatten(0, rows)


def _with_empty_rows_at_infinity(lse: Tensor) -> Tensor:
    return lse.float().masked_fill(lse == -torch.inf, torch.inf)
