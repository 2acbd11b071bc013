"""Turns vLLM's description of a step into the ops' addressing, once for all layers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_dcp_group
from vllm.model_executor.layers.attention.mla_attention import MLACommonDecodeMetadata, MLACommonMetadata
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from ...runtime.batch import Batch


class Requests(NamedTuple):
    """Neighbouring requests of a step, which one call of an op takes."""

    key_end: Tensor  # `[requests, tokens of each]`, or with `query_start_loc` `[1, tokens]`
    block_table: Tensor
    query_start_loc: Tensor | None

    def batched(self, per_token: Tensor) -> Tensor:
        return per_token[: self.key_end.numel()].unflatten(0, self.key_end.shape)


@dataclass
class EngineMetadata(MLACommonMetadata):
    """vLLM gives its `num_decode_tokens` first tokens absorbed queries, and leaves the others' as they are."""

    absorbed: Requests | None = None
    expanded: Requests | None = None
    seq_lens: Tensor | None = None


class RequestsBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    reorder_batch_threshold: int
    expands = False  # whether prefills are set apart

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True, supports_dcp_with_varlen=True)
        parallel = vllm_config.parallel_config
        self._ranks, self._stripe = parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size
        self._rank = get_dcp_group().rank_in_group if self._ranks > 1 else 0
        # A captured step finds its bounds at this address.
        self._key_end = torch.zeros(
            vllm_config.scheduler_config.max_num_batched_tokens, dtype=torch.int32, device=device
        )
        self._tokens_after = torch.arange(len(self._key_end) - 1, -1, -1, dtype=torch.int32, device=device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> EngineMetadata:
        step = common_attn_metadata
        if step.causal is not True:
            raise ValueError("latentc's attention backend is causal, and this step is not")
        decodes, decode_tokens = step.num_reqs, step.num_actual_tokens
        if self.expands:
            decodes, _, decode_tokens, _ = split_decodes_and_prefills(step, self.reorder_batch_threshold, True)
        prefills = range(decodes, step.num_reqs)
        longest_prefill = int(step.seq_lens_cpu_upper_bound[decodes : step.num_reqs].max()) if prefills else 0
        lengths = step.seq_lens if self._ranks == 1 else step.dcp_local_seq_lens
        return EngineMetadata(
            num_reqs=step.num_reqs,
            max_query_len=step.max_query_len,
            max_seq_len=step.max_seq_len,
            num_actual_tokens=step.num_actual_tokens,
            query_start_loc=step.query_start_loc,
            slot_mapping=step.slot_mapping,
            num_decodes=decodes,
            num_decode_tokens=decode_tokens,
            num_prefills=len(prefills),
            decode=MLACommonDecodeMetadata(step.block_table_tensor[:decodes], lengths[:decodes], None),
            absorbed=self._requests(step, range(decodes), range(decode_tokens), step.max_seq_len),
            expanded=self._requests(step, prefills, range(decode_tokens, step.num_actual_tokens), longest_prefill),
            seq_lens=lengths,
        )

    def _requests(self, step: Any, requests: range, tokens: range, longest: int) -> Requests | None:
        if not requests or not tokens:
            return None
        rows, edges = slice(requests.start, requests.stop), slice(requests.start, requests.stop + 1)
        counts = step.query_start_loc_cpu[edges].diff().tolist()
        width, table, lengths = counts[0], step.block_table_tensor[rows], step.seq_lens[rows]
        # A captured step is padded with empty requests, whose tokens are there all the same.
        real = len(counts) - counts.count(0)
        is_uniform = len(tokens) == width * len(counts) and counts[:real] == [width] * real
        page_size = self.kv_cache_spec.block_size
        if not is_uniform or width > self.reorder_batch_threshold:
            # No such step is captured, and the ops size their scratch by the table.
            table = table[:, : -(-longest // page_size)]
        if not is_uniform:
            batch = Batch.ragged(step.query_start_loc[edges].diff(), lengths, table, page_size, len(tokens))
            key_end = (batch.positions + 1).where(batch.real_tokens(), 0).int()[None]
            return Requests(self._on_this_rank(key_end), table, batch.query_start_loc)
        if width == 1 and self._ranks == 1:
            return Requests(lengths[:, None], table, None)
        key_end = self._key_end[tokens.start : tokens.stop].view(len(counts), width)
        return Requests(key_end.copy_(self._on_this_rank(lengths[:, None] - self._tokens_after[-width:])), table, None)

    def _on_this_rank(self, keys: Tensor) -> Tensor:
        """How many of a sequence's first `keys` it holds. The ranks take stripes of keys in turn."""
        if self._ranks == 1:
            return keys
        rounds, rest = keys // (self._ranks * self._stripe), keys % (self._ranks * self._stripe)
        return rounds * self._stripe + (rest - self._rank * self._stripe).clamp(0, self._stripe)
