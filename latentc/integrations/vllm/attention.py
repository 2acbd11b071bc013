"""One layer's cache write and attention, on vLLM's own cache."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.v1.attention.backend import MLAAttentionImpl

from ...ir import KvUpdate, MlaAttention, SparseAttention, formats
from . import RELEASE
from .metadata import EngineMetadata

FLASH_MLA_ROWS = "fp8_ds_mla"
_FLASH_MLA_WIDTHS = 512, 64
# What vLLM tells every backend, and the ops have no use for.
_UNUSED = {
    "num_kv_heads", "attn_type", "kv_sharing_target_layer_name", "q_lora_rank", "qk_head_dim", "v_head_dim",
    "kv_b_proj", "index_group_builder",
}  # fmt: skip
_logger = init_logger("vllm.latentc")


class LatentcImpl(MLAAttentionImpl):
    can_return_lse_for_decode = supports_dcp = supports_mtp_with_cp_non_trivial_interleave_size = True
    supports_pcp = supports_dense_mha_prefill = False

    def __init__(
        self, num_heads: int, head_size: int, scale: float, kv_cache_dtype: str, kv_lora_rank: int,
        qk_nope_head_dim: int, qk_rope_head_dim: int, indexer: Any = None, **others: Any,
    ) -> None:  # fmt: skip
        self.num_heads, self.head_size, self.scale, self.kv_cache_dtype = num_heads, head_size, scale, kv_cache_dtype
        self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim = (
            kv_lora_rank,
            qk_nope_head_dim,
            qk_rope_head_dim,
        )
        self.is_sparse, self.topk_indices_buffer = (
            "topk_indices_buffer" in others,
            others.pop("topk_indices_buffer", None),
        )
        self._indexer = indexer
        self._refuse([name for name, value in others.items() if value is not None and name not in _UNUSED])
        if indexer is not None:
            self._choose_indexer(indexer)

    def _refuse(self, unknown: list[str]) -> None:
        config = get_current_vllm_config()
        parallel, widths = config.parallel_config, (self.kv_lora_rank, self.qk_rope_head_dim)
        settings = dict.fromkeys(unknown, True) | {
            "enable_lora": config.lora_config is not None,
            "prefill_context_parallel_size": parallel.prefill_context_parallel_size > 1,
            "decode_context_parallel_size in a sparse model": self.is_sparse
            and parallel.decode_context_parallel_size > 1,
            f"{FLASH_MLA_ROWS} at widths {widths}": self.kv_cache_dtype == FLASH_MLA_ROWS
            and widths != _FLASH_MLA_WIDTHS,
        }
        if refused := [name for name, is_set in settings.items() if is_set]:
            raise ValueError(f"latentc's attention backend does not support {', '.join(refused)}")

    def _choose_indexer(self, indexer: Any) -> None:
        if RELEASE.has_indexer_module:
            from .indexer import take_over

            take_over(indexer)
        else:
            _logger.info_once(
                "This release of vLLM has no hook for the indexer, so latentc leaves vLLM's own in place."
            )

    def attach(self, layer: Any) -> None:
        """The layer holds the up-projections and the cache's scale, and vLLM passes it to only some calls."""
        if not isinstance(layer, MLAAttention) or getattr(layer, "non_causal_multi_token_decode", False):
            raise ValueError(f"latentc's attention backend does not support this model's {type(layer).__name__} layers")
        self.layer = layer

    @property
    def _cache_scale(self) -> float:
        """A flat e4m3 cache has one, which folds into the scores' scale and the output."""
        is_flat = self.kv_cache_dtype.startswith("fp8") and self.kv_cache_dtype != FLASH_MLA_ROWS
        return self.layer._k_scale_float if is_flat else 1.0

    def _caches(self, cache: Tensor) -> dict[str, Any]:
        cache_format, boundary = formats.PLAIN, self.kv_lora_rank
        if self.kv_cache_dtype == FLASH_MLA_ROWS:
            cache_format, cache = formats.FP8_ROW, cache.view(torch.uint8)
            boundary = formats.latent_bytes(cache_format, boundary)
        elif cache.dtype == torch.uint8:
            cache = cache.view(formats.FP8)
        rope = cache[..., boundary:] if self.qk_rope_head_dim else None
        return {"latent_cache": cache[..., :boundary], "rope_cache": rope, "cache_format": cache_format}

    def _attend(self, op: Any, requests: Any, q: Tensor, q_rope: Tensor, cache: Tensor, **more: Any) -> Any:
        factor = self._cache_scale
        out, lse = op.overload(
            q=requests.batched(q),
            q_rope=requests.batched(q_rope) if self.qk_rope_head_dim else None,
            scale=self.scale * factor,
            **self._caches(cache),
            **requests._asdict(),
            **more,
        )
        return (out if factor == 1 else out.mul_(factor)).flatten(0, 1), lse.flatten(0, 1)

    # vLLM's interface

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *scaling: Any
    ) -> None:
        if kv_cache.numel():
            slots, factor = slot_mapping.flatten(), self._cache_scale
            rows = (each[: len(slots)].flatten(1) for each in (kv_c_normed, k_pe))
            latent, rope = (each if factor == 1 else each.float() / factor for each in rows)
            parts = {"latent": latent, "rope": rope if self.qk_rope_head_dim else None}
            KvUpdate.overload(**self._caches(kv_cache), **parts, slot_mapping=slots, allow_repeats=True)

    def forward_mha(
        self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, kv_c_and_k_pe_cache: Tensor, attn_metadata: EngineMetadata,
        k_scale: Tensor, output: Tensor, output_scale: Tensor | None = None,
    ) -> None:  # fmt: skip
        """The new tokens are in the cache by now, so a first chunk and a later one are the same call."""
        q, q_rope = q.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        weights = {"key_weight": self.layer.W_UK_T, "value_weight": self.layer.W_UV.mT}
        out, _ = self._attend(MlaAttention, attn_metadata.expanded, q, q_rope, kv_c_and_k_pe_cache, **weights)
        output.copy_(out.flatten(1))

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: EngineMetadata, layer: Any
    ) -> tuple[Tensor, Tensor]:
        q, q_rope = q.split([self.kv_lora_rank, self.qk_rope_head_dim], -1) if isinstance(q, Tensor) else q
        requests = attn_metadata.absorbed
        assert requests is not None
        if not self.is_sparse:
            return self._attend(MlaAttention, requests, q, q_rope, kv_c_and_k_pe_cache)
        # A draft model is given the target's buffer after it is built.
        indices = requests.batched((self._indexer or self).topk_indices_buffer)
        return self._attend(SparseAttention, requests, q, q_rope, kv_c_and_k_pe_cache, indices=indices, distinct=True)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def record_logical_topk_ready(self) -> None:
        """The ops take the indices as the indexer leaves them, on its stream."""
