"""A captured step keeps the addresses that it was captured with, so each later step must put its own values there."""

from unittest import mock

import pytest
import torch

from latentc.ir import MlaAttention
from latentc.kernels.targets import TARGETS
from latentc.lowering.preview import Preview

backend = pytest.importorskip("vllm.v1.attention.backend")


@pytest.mark.parametrize("width", [1, 3])
def test_a_padded_step_is_seen_through_the_metadata_of_its_capture(width):
    from latentc.integrations.vllm.metadata import RequestsBuilder

    config = mock.Mock(speculative_config=None, **{"scheduler_config.max_num_batched_tokens": 64})
    config.parallel_config.decode_context_parallel_size = 1
    builder = RequestsBuilder(mock.Mock(block_size=64), [], config, torch.device("cpu"))
    builder.expands, builder.reorder_batch_threshold = True, width
    lengths, table = torch.zeros(4, dtype=torch.int32), torch.zeros(4, 8, dtype=torch.int32)

    def build(*real):
        lengths.copy_(torch.tensor([*real, 0, 0, 0][:4]))
        starts = (width * torch.arange(5).clamp_max(len(real))).int()
        step = backend.CommonAttentionMetadata(
            query_start_loc=starts, query_start_loc_cpu=starts, seq_lens=lengths, num_reqs=4,
            num_actual_tokens=4 * width,
            max_query_len=width, max_seq_len=max(real), block_table_tensor=table, slot_mapping=torch.arange(4 * width),
        )  # fmt: skip
        return builder.build(0, step).absorbed

    captured = build(width, width, width, width)
    build(300, 7)
    assert captured.key_end.clamp_min(0).tolist() == [[298, 299, 300][-width:], [5, 6, 7][-width:], *[[0] * width] * 2]
    assert captured.block_table.is_set_to(table) and captured.query_start_loc is None

    # As vLLM lays out its queries and its cache.
    cache, absorbed = torch.zeros(9, 64, 576).bfloat16(), torch.zeros(8, 4 * width, 512).bfloat16().transpose(0, 1)
    q_rope = torch.zeros(4 * width, 8, 192).bfloat16()[..., 128:]
    op = MlaAttention(
        q=captured.batched(absorbed), q_rope=captured.batched(q_rope), latent_cache=cache[..., :512],
        rope_cache=cache[..., 512:], scale=0.1, kernels="reference", **captured._asdict(),
    )  # fmt: skip
    assert Preview(op).kernels(TARGETS[90])[0].spec.name == "hopper_few_rows_split_decode"
    assert Preview(op).kernels(TARGETS[80])[0].spec.name == "split_decode"
