"""The kernel workloads: each one's op, the peers that compute the same, and the work that it must do."""

import dataclasses
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from latentc.ir import IndexerTopk, MlaAttention, SparseAttention, formats
from latentc.ir.reader import Reader

LATENT, ROPE, TOPK, SCALE = 512, 64, 2048, 192**-0.5
INDEX_HEADS, INDEX_WIDTH = 64, 128
INDEXER_PEER = "DeepGEMM + vLLM's top-k"


@dataclasses.dataclass
class Workload:
    op: Reader
    peers: dict[str, Callable[[], Callable[[], Tensor]]]  # each prepares a peer, and gives the call to time
    flop: int
    bytes: int


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def _pages(sequences: int, context: int, page_size: int, uneven: bool = False) -> tuple[Tensor, Tensor]:
    """A shuffled block table, and lengths. Uneven ones are mostly short."""
    torch.manual_seed(0)
    lengths = (torch.rand(sequences) ** 3 * context).clamp(min=2) if uneven else torch.full((sequences,), context)
    table = torch.randperm(sequences * -(-context // page_size)).view(sequences, -1)
    return table.int().cuda(), lengths.int().cuda()


def _causal_ends(lengths: Tensor, queries: int) -> Tensor:
    return (lengths[:, None] + torch.arange(1 - queries, 1, device="cuda")).int()


def _flash_mla() -> Any:
    from vllm.third_party.flashmla import flash_mla_interface

    return flash_mla_interface


def _deep_gemm() -> Any:
    from vllm.third_party import deep_gemm

    return deep_gemm


def _flash_attention() -> Any:
    from vllm import vllm_flash_attn

    return vllm_flash_attn


def _vllm_ops() -> Any:
    importlib.import_module("vllm._custom_ops")
    return torch.ops._C


def _split(q: Tensor, cache: Tensor, latent: int = LATENT) -> dict[str, Any]:
    names = "q", "q_rope", "latent_cache", "rope_cache"
    return dict(zip(names, (*q.split([latent, ROPE], -1), *cache.split([latent, ROPE], -1)), strict=True))


def decode(
    sequences: int,
    heads: int,
    context: int,
    queries: int = 1,
    uneven: bool = False,
    page_size: int = 64,
    latent: int = LATENT,
) -> Workload:
    table, lengths = _pages(sequences, context, page_size, uneven)
    q, cache = _normal(sequences, queries, heads, latent + ROPE), _normal(table.numel(), page_size, latent + ROPE)
    ends = _causal_ends(lengths, queries)
    op = MlaAttention(**_split(q, cache, latent), scale=SCALE, block_table=table, key_end=ends)

    def flash_mla() -> Callable[[], Tensor]:
        attend, plan = _flash_mla().flash_mla_with_kvcache, _flash_mla().get_mla_metadata()[0]
        return lambda: attend(q, cache[:, :, None], table, lengths, latent, plan, softmax_scale=SCALE, causal=True)[0]

    def flash_attention() -> Callable[[], Tensor]:
        starts = queries * torch.arange(sequences + 1, device="cuda", dtype=torch.int32)
        shared = dict(max_seqlen_q=queries, max_seqlen_k=int(lengths.max()), cu_seqlens_q=starts, causal=True)
        plan = _flash_attention().get_scheduler_metadata(
            batch_size=sequences, num_heads_q=heads, num_heads_kv=1, headdim=ROPE, headdim_v=latent,
            cache_seqlens=lengths, qkv_dtype=q.dtype, page_size=page_size, **shared,
        )  # fmt: skip
        q_v, q_rope = (part.flatten(0, 1).contiguous() for part in (op.q, op.q_rope))
        return partial(
            _flash_attention().flash_attn_varlen_func, q=q_rope, q_v=q_v, k=cache[:, :, None, latent:],
            v=cache[:, :, None, :latent], seqused_k=lengths, block_table=table, softmax_scale=SCALE, fa_version=3,
            scheduler_metadata=plan, **shared,
        )  # fmt: skip

    def vllm_triton() -> Callable[[], Tensor]:
        from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

        # vLLM's rule for the number of splits.
        splits = min(1 << (max(1, context // 512) - 1).bit_length(), 264)
        keys, one = cache[:, :, None], torch.ones((), device="cuda")
        out, lse = _normal(sequences, heads, latent), _normal(sequences, heads)
        parts = _normal(sequences, heads, splits, latent + 1, dtype=torch.float32)
        given = q[:, 0], keys, keys[..., :latent], out, lse, table, lengths, parts, splits, SCALE, page_size

        def call() -> Tensor:
            decode_attention_fwd(*given, k_scale=one, v_scale=one, is_mla=True)
            return out

        return call

    peers = {"FlashMLA": flash_mla} if (page_size, latent) == (64, LATENT) else {"vLLM Triton": vllm_triton}
    peers["FlashAttention-3"] = flash_attention
    tokens = int(lengths.sum())
    return Workload(op, peers, 2 * tokens * heads * queries * (2 * latent + ROPE), 2 * tokens * (latent + ROPE))


def _selections(sequences: int, queries: int, context: int) -> Tensor:
    """Slots `[1, all queries, TOPK]`, in no order."""
    chosen = torch.rand(sequences, queries, context, device="cuda").topk(TOPK).indices
    return (chosen + context * torch.arange(sequences, device="cuda")[:, None, None]).int().view(1, -1, TOPK)


def sparse_decode(sequences: int, heads: int, context: int, queries: int = 1) -> Workload:
    tokens, rows = sequences * context, sequences * queries
    fields = _normal(tokens, LATENT).to(formats.FP8), torch.rand(tokens, 4, device="cuda"), _normal(tokens, ROPE)
    cache = torch.cat([field.view(torch.uint8) for field in fields], 1)[None]
    q, slots = _normal(1, rows, heads, LATENT + ROPE), _selections(sequences, queries, context)
    latent_cache, rope_cache = formats.split_fp8_rows(cache, LATENT)
    op = SparseAttention(
        q=q[..., :LATENT], q_rope=q[..., LATENT:], latent_cache=latent_cache, rope_cache=rope_cache, scale=SCALE,
        indices=slots, distinct=True, cache_format=formats.FP8_ROW,
    )  # fmt: skip

    def peer() -> Callable[[], Tensor]:
        attend, plan = _flash_mla().flash_mla_with_kvcache, _flash_mla().get_mla_metadata()[0]
        given = q.view(sequences, queries, heads, -1), cache.view(-1, 64, 1, 656), None, None, LATENT, plan
        indices = slots.view(sequences, queries, TOPK)
        return lambda: attend(*given, softmax_scale=SCALE, is_fp8_kvcache=True, indices=indices)[0]

    return Workload(op, {"FlashMLA": peer}, 2 * rows * heads * TOPK * (2 * LATENT + ROPE), rows * TOPK * 656)


def sparse_prefill(queries: int, heads: int, context: int) -> Workload:
    q, cache = _normal(1, queries, heads, LATENT + ROPE), _normal(1, context, LATENT + ROPE)
    slots = _selections(1, queries, context)
    op = SparseAttention(**_split(q, cache), scale=SCALE, indices=slots, distinct=True)

    def peer() -> Callable[[], Tensor]:
        attend = _flash_mla().flash_mla_sparse_fwd
        return lambda: attend(q[0], cache[0, :, None], slots[0, :, None], SCALE)[0]

    return Workload(
        op, {"FlashMLA": peer}, 2 * queries * heads * TOPK * (2 * LATENT + ROPE), 2 * q.nbytes + cache.nbytes
    )


def _indexer(
    pages: int, page_size: int, rows: tuple[int, int], **addressing: Any
) -> tuple[IndexerTopk, Tensor, Tensor]:
    keys, scales = _normal(pages, page_size * INDEX_WIDTH).to(formats.FP8), torch.rand(pages, page_size, device="cuda")
    cache = torch.cat([keys.view(torch.uint8), scales.view(torch.uint8)], 1).view(pages, page_size, -1)
    q, weights = (
        _normal(*rows, INDEX_HEADS, INDEX_WIDTH).to(formats.FP8),
        _normal(*rows, INDEX_HEADS, dtype=torch.float32),
    )
    op = IndexerTopk(q=q, weights=weights, key_cache=cache, k=TOPK, cache_format=formats.FP8_PAGE, **addressing)
    return op, keys, scales


def indexer_decode(sequences: int, context: int) -> Workload:
    table, lengths = _pages(sequences, context, 64)
    ends = _causal_ends(lengths, 1)
    op, _, _ = _indexer(table.numel(), 64, (sequences, 1), block_table=table, key_end=ends)

    def peer() -> Callable[[], Tensor]:
        gemm = _deep_gemm()
        plan = gemm.get_paged_mqa_logits_metadata(ends, 64, gemm.get_num_sms())
        given = op.q, op.cache[:, :, None], op.weights[:, 0], ends, table, plan, context, False
        select = _vllm_ops().cooperative_topk if sequences <= 32 else _vllm_ops().persistent_topk
        picks, scratch = ends.new_empty(sequences, TOPK), ends.new_zeros(1 << 20, dtype=torch.uint8)

        def call() -> Tensor:
            select(gemm.fp8_paged_mqa_logits(*given), ends, picks, scratch, TOPK, context)
            return picks

        return call

    return Workload(op, {INDEXER_PEER: peer}, 2 * sequences * context * INDEX_HEADS * INDEX_WIDTH, op.cache.nbytes)


def indexer_prefill(queries: int, context: int) -> Workload:
    ends = _causal_ends(torch.tensor([context], device="cuda"), queries)
    op, keys, scales = _indexer(1, context, (1, queries), key_end=ends)

    def peer() -> Callable[[], Tensor]:
        bounds, picks = (torch.zeros_like(ends[0]), ends[0]), ends.new_empty(queries, TOPK)
        given = op.q[0], (keys.view(context, -1), scales[0]), op.weights[0], *bounds, False

        def call() -> Tensor:
            scores = _deep_gemm().fp8_mqa_logits(*given)
            _vllm_ops().top_k_per_row_prefill(scores, *bounds, picks, queries, *scores.stride(), TOPK)
            return picks

        return call

    return Workload(op, {INDEXER_PEER: peer}, 2 * int(ends.sum()) * INDEX_HEADS * INDEX_WIDTH, op.q.nbytes)


def projected(queries: int, heads: int, context: int) -> tuple[MlaAttention, Tensor, Tensor, Tensor]:
    """Causal attention with its up-projections, and the queries, cache and weight that it holds views of."""
    q, cache = _normal(1, queries, heads, 128 + ROPE), _normal(1, context, LATENT + ROPE)
    weight = _normal(heads, 256, LATENT) / LATENT**0.5
    op = MlaAttention(
        q=q[..., :128], q_rope=q[..., 128:], latent_cache=cache[..., :LATENT], rope_cache=cache[..., LATENT:],
        scale=SCALE, key_weight=weight[:, :128], value_weight=weight[:, 128:],
        key_end=_causal_ends(torch.tensor([context], device="cuda"), queries),
    )  # fmt: skip
    return op, q, cache, weight


def prefill(tokens: int, heads: int) -> Workload:
    """Both sides start from the latent, so both pay for expanding it."""
    op, q, cache, weight = projected(tokens, heads, tokens)

    def expand() -> Tensor:
        return torch.nn.functional.linear(cache[..., :LATENT], weight.flatten(0, 1)).view(1, tokens, heads, 256)

    # The peers are spared joining the rope part to their keys.
    keys = torch.cat([expand()[..., :128], cache[:, :, None, LATENT:].expand(-1, -1, heads, -1)], -1)

    def cudnn() -> Callable[[], Tensor]:
        by_head = [tensor.transpose(1, 2).contiguous() for tensor in (q, keys, expand()[..., 128:])]

        def call() -> Tensor:
            expand()
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)

        return call

    def flash_attention() -> Callable[[], Tensor]:
        starts = torch.tensor([0, tokens], device="cuda", dtype=torch.int32)
        attend = partial(
            _flash_attention().flash_attn_varlen_func, q=q[0], k=keys[0], cu_seqlens_q=starts, cu_seqlens_k=starts,
            max_seqlen_q=tokens, max_seqlen_k=tokens, causal=True, fa_version=3,
        )  # fmt: skip
        return lambda: attend(v=expand()[0, ..., 128:])

    peers = {"cuBLAS + cuDNN": cudnn, "cuBLAS + FlashAttention-3": flash_attention}
    return Workload(op, peers, heads * tokens * (tokens * 320 + 2 * LATENT * 256), 2 * q.nbytes)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "D1": partial(decode, 128, 16, 4096),
    "D2": partial(decode, 1, 16, 32768),
    "D3": partial(decode, 64, 16, 16384, uneven=True),
    "D4": partial(decode, 128, 64, 4096),
    "D5": partial(decode, 128, 128, 4096),
    "D6": partial(decode, 128, 128, 4096, queries=2),
    "S1": partial(sparse_decode, 128, 128, 16384, queries=2),
    "S2": partial(sparse_decode, 8, 64, 32768),
    "S3": partial(sparse_prefill, 4096, 128, 32768),
    "I1": partial(indexer_decode, 64, 32768),
    "I2": partial(indexer_prefill, 4096, 32768),
    "I3": partial(indexer_decode, 4, 65536),
    "P1": partial(prefill, 8192, 128),
    "P2": partial(prefill, 2000, 16),
}
# Shapes between those.
BETWEEN: dict[str, Callable[[], Workload]] = {
    "K1": partial(decode, 3, 128, 8192),
    "K2": partial(decode, 48, 128, 4096),
    "K3": partial(decode, 48, 40, 16384, uneven=True),
    "K4": partial(decode, 48, 16, 500),
    "K5": partial(decode, 3, 128, 500),
    "K6": partial(decode, 3, 40, 100_000),
    "K7": partial(decode, 48, 64, 4096, latent=256),
    "K8": partial(decode, 48, 128, 4096, page_size=16),
    "K9": partial(sparse_decode, 48, 128, 100_032),
    "K10": partial(indexer_decode, 3, 100_032),
}
