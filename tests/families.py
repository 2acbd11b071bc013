"""Tiny stock transformers models with random weights, scaled so that attention and sparsity move the logits."""

import copy

import pytest
import torch
import transformers

from latentc.hf import cache_argument as cache_argument

VOCABULARY = 256
# No two widths are equal, so a swapped dimension cannot go unnoticed.
SIZES = dict(
    vocab_size=VOCABULARY, hidden_size=96, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=4, q_lora_rank=80, kv_lora_rank=64, qk_rope_head_dim=16, qk_nope_head_dim=32, v_head_dim=24,
    max_position_embeddings=4096, pad_token_id=0, bos_token_id=1, eos_token_id=2, tie_word_embeddings=False,
)  # fmt: skip
EXPERTS = dict(
    moe_intermediate_size=32, n_routed_experts=8, num_experts_per_tok=2, n_shared_experts=1, n_group=1, topk_group=1
)
SECOND_ROUTED = EXPERTS | dict(first_k_dense_replace=1)
SECOND_ROUTED_BY_TYPE = EXPERTS | dict(mlp_layer_types=["dense", "sparse"])
YARN = dict(
    rope_type="yarn", rope_theta=10000.0, factor=4.0, original_max_position_embeddings=1024, beta_fast=32.0,
    beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0,
)  # fmt: skip
# With 16 heads a score of exactly 0, and with it a tie that eager breaks arbitrarily, is rare.
INDEXER = dict(index_topk=8, index_head_dim=32, index_n_heads=16)
SHARED_INDEXER = INDEXER | dict(indexer_types=["full", "shared"])
# Mistral 4 scales queries by position beyond its original context, so that context is short.
SHORT_YARN = YARN | dict(factor=512.0, original_max_position_embeddings=8, llama_4_scaling_beta=0.1)

# Name: the prefix of its classes, and its settings.
DENSE = {
    "deepseek_v2": ("DeepseekV2", SECOND_ROUTED | dict(q_lora_rank=None, rope_parameters=YARN)),
    "deepseek_v3": ("DeepseekV3", SECOND_ROUTED | dict(n_group=2, rope_parameters=YARN)),
    "glm4_moe_lite": ("Glm4MoeLite", SECOND_ROUTED_BY_TYPE),
    "minicpm3": ("MiniCPM3", dict(scale_emb=2, dim_model_base=48)),
    "mistral4": ("Mistral4", SECOND_ROUTED | dict(rope_parameters=SHORT_YARN)),
}
SPARSE = {
    "deepseek_v32": ("DeepseekV32", SECOND_ROUTED | INDEXER | dict(n_group=2, rope_parameters=YARN)),
    "glm_moe_dsa": ("GlmMoeDsa", SECOND_ROUTED | SHARED_INDEXER),
    "hy_v4": ("HYV4", SECOND_ROUTED_BY_TYPE | SHARED_INDEXER | dict(hc_mult=2)),
}
FAMILIES = DENSE | SPARSE


def build(family, attention="sdpa", dtype=torch.float32, device="cpu", experts=None, **changes):
    prefix, settings = FAMILIES[family]
    if not hasattr(transformers, f"{prefix}Config"):
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    model_class = getattr(transformers, f"{prefix}ForCausalLM")

    def config():
        return getattr(transformers, f"{prefix}Config")(**copy.deepcopy(SIZES | settings | changes))

    generator = torch.Generator().manual_seed(0)
    state = {name: _drawn(name, tensor, generator) for name, tensor in model_class(config()).state_dict().items()}
    transformers.utils.logging.disable_progress_bar()
    # Loading, unlike `model.to(dtype)`, keeps in fp32 what a real checkpoint keeps in fp32.
    model = model_class.from_pretrained(
        None, config=config(), state_dict=state, dtype=dtype, attn_implementation=attention,
        **({"experts_implementation": experts} if experts else {}),
    )  # fmt: skip
    model.generation_config.eos_token_id = None
    return model.to(device).eval()


def _drawn(name, tensor, generator):
    noise = torch.randn(tensor.shape, generator=generator)
    if "embed_tokens" in name or name.endswith("sinks"):
        return noise
    if tensor.ndim == 1:
        return 0.1 * noise + (not name.endswith("bias"))
    peaked = name.endswith(("q_proj.weight", "q_b_proj.weight"))
    return noise * (1 + peaked) / tensor.shape[-1] ** 0.5


def prompt(batch=2, length=13, left_pad=0, device="cpu", seed=1):
    """Token ids and their attention mask. The first row starts with `left_pad` tokens of padding."""
    ids = torch.randint(16, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    ids[0, :left_pad] = mask[0, :left_pad] = 0
    return ids.to(device), mask.to(device)
