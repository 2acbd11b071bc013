"""The sparse indexer, as a module in place of vLLM's, with a cache layer that needs no DeepGEMM."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.v1.attention.backend import AttentionBackend

from ...ir import IndexerTopk, KvUpdate, formats
from ...lowering.operands import SCRATCH_BYTES
from .metadata import RequestsBuilder

_OP = "latentc::vllm_indexer"


class IndexerBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "LATENTC_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[RequestsBuilder]:
        return RequestsBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, block_size, head_size


class IndexerCache(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type[IndexerBackend]:
        return IndexerBackend


@torch.library.custom_op(_OP, mutates_args=["selected"])
def _select(layer_name: str, q: Tensor, keys: Tensor, weights: Tensor, selected: Tensor) -> None:
    context = get_forward_context()
    if not isinstance(context.attn_metadata, dict):
        # vLLM measures this run's memory, and gives the rest to the caches.
        q.new_empty(SCRATCH_BYTES, dtype=torch.uint8)
        return
    step, cache = context.attn_metadata[layer_name], context.no_compile_layers[layer_name].kv_cache
    requests, slots = step.absorbed, step.slot_mapping
    KvUpdate.overload(cache, None, keys[: len(slots)], None, slots, formats.FP8_PAGE, allow_repeats=True)
    queries = requests.batched(q), requests.batched(weights)
    _, indices = IndexerTopk.overload(
        *queries, cache, selected.shape[1], cache_format=formats.FP8_PAGE, **requests._asdict()
    )
    requests.batched(selected).copy_(indices)


class IndexerOp(nn.Module):
    def __init__(self, layer_name: str, topk_indices_buffer: Tensor) -> None:
        super().__init__()
        self.layer_name, self.topk_indices_buffer = layer_name, topk_indices_buffer

    def forward(self, hidden_states: Tensor, q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
        _select(self.layer_name, q, keys, weights, self.topk_indices_buffer)
        return self.topk_indices_buffer


def take_over(indexer: Any) -> None:
    """Replaces two children of this one module. A class in vLLM's registry would change other backends' models too."""
    compilation, old = get_current_vllm_config().compilation_config, indexer.k_cache
    if isinstance(old, IndexerCache):
        return
    if type(old) is not DeepseekV32IndexerCache or indexer.quant_block_size != indexer.head_dim:
        raise ValueError(f"latentc's attention backend does not support this model's {type(indexer).__name__}")
    del compilation.static_forward_context[old.prefix]
    indexer.k_cache = IndexerCache(old.head_dim, old.dtype, old.prefix, old.cache_config)
    indexer.indexer_op = IndexerOp(old.prefix, indexer.topk_indices_buffer)
    # Its work depends on the step, so a graph that vLLM cuts at its own indexer must be cut at this one.
    if "vllm::sparse_attn_indexer" in (cuts := compilation.splitting_ops or []) and _OP not in cuts:
        cuts.append(_OP)
