"""What latentc and vLLM both run: published configs, and calls of `generate` on them."""

from typing import Any, NamedTuple

V2_LITE: dict[str, Any] = dict(
    architectures=["DeepseekV2ForCausalLM"], model_type="deepseek_v2", torch_dtype="bfloat16",
    num_hidden_layers=27, first_k_dense_replace=1, moe_layer_freq=1,
    vocab_size=102400, bos_token_id=100000, eos_token_id=100001, tie_word_embeddings=False,
    hidden_size=2048, intermediate_size=10944, hidden_act="silu", rms_norm_eps=1e-6,
    num_attention_heads=16, num_key_value_heads=16, attention_bias=False,
    q_lora_rank=None, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    moe_intermediate_size=1408, n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6, n_group=1,
    topk_group=1, norm_topk_prob=False, routed_scaling_factor=1.0, scoring_func="softmax", topk_method="greedy",
    max_position_embeddings=163840, rope_theta=10000,
    rope_scaling=dict(
        type="yarn", factor=40, original_max_position_embeddings=4096, beta_fast=32, beta_slow=1, mscale=0.707,
        mscale_all_dim=0.707,
    ),
)  # fmt: skip
# With 4 of its 61 layers.
V32: dict[str, Any] = dict(
    architectures=["DeepseekV32ForCausalLM"], model_type="deepseek_v32", torch_dtype="bfloat16",
    num_hidden_layers=4, first_k_dense_replace=3, num_nextn_predict_layers=1, moe_layer_freq=1,
    vocab_size=129280, bos_token_id=0, eos_token_id=1, tie_word_embeddings=False,
    hidden_size=7168, intermediate_size=18432, hidden_act="silu", rms_norm_eps=1e-6,
    num_attention_heads=128, num_key_value_heads=128, attention_bias=False,
    q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    index_n_heads=64, index_head_dim=128, index_topk=2048,
    moe_intermediate_size=2048, n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, n_group=8,
    topk_group=4, norm_topk_prob=True, routed_scaling_factor=2.5, scoring_func="sigmoid", topk_method="noaux_tc",
    max_position_embeddings=163840, rope_theta=10000,
    rope_scaling=dict(
        type="yarn", factor=40, original_max_position_embeddings=4096, beta_fast=32, beta_slow=1, mscale=1.0,
        mscale_all_dim=1.0,
    ),
    quantization_config=dict(
        quant_method="fp8", fmt="e4m3", scale_fmt="ue8m0", activation_scheme="dynamic", weight_block_size=[128, 128]
    ),
)  # fmt: skip
NEW_TOKENS = 128


class Call(NamedTuple):
    config: dict[str, Any]
    batch: int
    prompt: int


CALLS = {
    "G1": Call(V2_LITE, 8, 32),
    "G2": Call(V2_LITE, 1, 32),
    "G3": Call(V2_LITE, 4, 4096),
    "G4": Call(V2_LITE, 32, 4096),
    "G5": Call(V2_LITE, 1, 32768),
    "F1": Call(V32, 4, 16384),
}
