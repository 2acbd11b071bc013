"""The smallest models that show what a cache does, and ways to make them fail."""

import contextlib
import functools

import pytest
import torch
import transformers

from latentc.runtime import PoolFullError

VOCABULARY = 64
# A token whose embedding is NaN, and one that has none.
POISON, UNKNOWN = VOCABULARY - 1, VOCABULARY


@functools.cache
def tiny_model(sparse):
    sizes = dict(
        vocab_size=VOCABULARY, hidden_size=16, intermediate_size=16, num_hidden_layers=2, first_k_dense_replace=2,
        num_attention_heads=2, num_key_value_heads=2, q_lora_rank=8, kv_lora_rank=16, qk_rope_head_dim=4,
        qk_nope_head_dim=4, v_head_dim=8, initializer_range=0.3,
    )  # fmt: skip
    # With many heads, no two keys tie at a score of 0.
    indexer = dict(index_topk=3, index_head_dim=8, index_n_heads=32)
    config = transformers.DeepseekV32Config(**sizes, **indexer) if sparse else transformers.DeepseekV3Config(**sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    model.model.embed_tokens.weight[POISON] = torch.nan
    return model


class Interruption(Exception):
    pass


@contextlib.contextmanager
def failing_in(module):
    """The block must fail: once it reaches `module`, or earlier for lack of room."""

    def fail(*_):
        raise Interruption

    with module.register_forward_pre_hook(fail), pytest.raises((Interruption, PoolFullError)):
        yield
