"""Tiny stock transformers models with random weights, scaled so that attention and sparsity move the logits."""

import copy
from collections import Counter
from typing import NamedTuple

import pytest
import torch
import transformers

from latentc.integrations.hf import cache_argument as cache_argument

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
LINEAR_ATTENTION = dict(layer_types=["linear_attention", "full_attention"], linear_head_dim=16, linear_num_heads=2)
VISION = dict(hidden_size=16, intermediate_size=16)


class Family(NamedTuple):
    """`layers` and `indexers` count the attention layers and the indexers of the tiny model."""

    settings: dict
    layers: int = 2
    indexers: int = 0
    vision: dict | None = None  # for a model that has no class for text alone
    dense_layers: int | None = None  # by default all without an indexer, and none with one
    joined_layers: int = 0  # those with two kinds of key, of which one is read densely

    @property
    def ops(self):
        dense = self.layers * (not self.indexers) if self.dense_layers is None else self.dense_layers
        return Counter(
            mla_attention=dense + self.joined_layers, sparse_attention=self.layers - dense, indexer_topk=self.indexers
        )


# By `model_type`.
FAMILIES = {
    "axk1": Family(SECOND_ROUTED_BY_TYPE),
    "axk2": Family(SECOND_ROUTED_BY_TYPE | INDEXER, indexers=2),
    "bailing_hybrid": Family(
        SECOND_ROUTED | dict(num_local_experts=8, layer_group_size=2, head_dim=16, q_lora_rank=None), layers=1
    ),
    "deepseek_v2": Family(SECOND_ROUTED | dict(q_lora_rank=None, rope_parameters=YARN)),
    "deepseek_v3": Family(SECOND_ROUTED | dict(n_group=2, rope_parameters=YARN)),
    "deepseek_v32": Family(SECOND_ROUTED | INDEXER | dict(n_group=2, rope_parameters=YARN), indexers=2),
    "dots3_note": Family(
        SECOND_ROUTED_BY_TYPE | INDEXER | dict(
            head_dim=48, shared_experts_intermediate_size=32, layer_types=["indexed_attention", "sliding_attention"],
            sliding_window=6, swa_num_attention_heads=2, swa_num_key_value_heads=2, swa_q_lora_rank=80,
            swa_kv_lora_rank=32, swa_head_dim=64, swa_qk_nope_head_dim=48, swa_v_head_dim=24,
        ),
        indexers=1, dense_layers=1,
    ),
    "glm4_moe_lite": Family(SECOND_ROUTED_BY_TYPE),
    "glm5_next": Family(
        SECOND_ROUTED_BY_TYPE | INDEXER | LINEAR_ATTENTION
        | dict(qk_rope_head_dim=0, index_kpool=2, hc_mult=2, hc_sinkhorn_iters=2),
        layers=1, indexers=1,
        vision=VISION | dict(depth=1, num_heads=2, out_hidden_size=96, projection_intermediate_size=16),
    ),
    "glm_moe_dsa": Family(SECOND_ROUTED | SHARED_INDEXER, indexers=1),
    "hy_v4": Family(SECOND_ROUTED_BY_TYPE | SHARED_INDEXER | dict(hc_mult=2), indexers=1),
    "hy_v4_vl": Family(
        SECOND_ROUTED_BY_TYPE | SHARED_INDEXER
        | dict(hc_mult=2, rope_parameters=dict(rope_type="default", rope_theta=10000.0, mrope_section=[4, 2, 2])),
        indexers=1,
        vision=VISION | dict(num_hidden_layers=1, num_attention_heads=2, out_hidden_size=96, max_image_size=64),
    ),
    "kimi_k25": Family(
        SECOND_ROUTED | dict(model_type="deepseek_v3"), vision=VISION | dict(num_hidden_layers=1, num_attention_heads=2)
    ),
    "kimi_linear": Family(SECOND_ROUTED_BY_TYPE | LINEAR_ATTENTION | dict(q_lora_rank=None), layers=1),
    # One of its layers holds two attentions.
    "longcat_flash": Family(dict(
        num_layers=1, head_dim=16, ffn_hidden_size=128, moe_topk=2, n_routed_experts=8, zero_expert_num=2,
        expert_ffn_hidden_size=32,
    )),
    "minicpm3": Family(dict(scale_emb=2, dim_model_base=48)),
    "mistral4": Family(SECOND_ROUTED | dict(rope_parameters=SHORT_YARN)),
    # The second layer reads the first one's cache and selection.
    "mistral_large4": Family(
        SECOND_ROUTED | SHARED_INDEXER | dict(kv_source_layers=[0, 0], rope_parameters=YARN), indexers=1,
        vision=VISION | dict(num_hidden_layers=1, num_attention_heads=2),
    ),
    "sarvam_mla": Family(SECOND_ROUTED | dict(q_lora_rank=None)),
    "youtu": Family({}),
}  # fmt: skip
# Not MLA, but with an indexer or with keys that are also the values.
ONE_INDEXED = dict(num_hidden_layers=1, layer_types=["indexed_attention"], num_key_value_heads=2, head_dim=32)
RELATIVES = {
    "deepseek_v4": Family(
        EXPERTS | INDEXER | dict(
            num_hidden_layers=3, num_key_value_heads=1, head_dim=64, sliding_window=6, o_groups=2, o_lora_rank=24,
            layer_types=["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
            compress_rates=dict(compressed_sparse_attention=2, heavily_compressed_attention=8),
            mlp_layer_types=["moe"] * 3, hc_mult=2, hc_sinkhorn_iters=2,
        ),
        layers=3, indexers=1, dense_layers=2, joined_layers=2,
    ),
    "qwen4": Family(
        ONE_INDEXED | dict(hc_count=2, hc_lowrank=8, indexer_head_dim=32, indexer_budget=8, indexer_compress_ratio=2),
        layers=1, indexers=1,
    ),
    "kolibri1_1": Family(
        ONE_INDEXED | dict(
            index_topk=8, index_pool_size=16, index_compression=2, index_num_heads=2, index_num_local_tokens=2,
            index_num_sink_tokens=1, mlp_only_intermediate_size=32,
        ),
        layers=1, dense_layers=0,
    ),
    "minimax_m3_vl": Family(
        ONE_INDEXED | dict(
            mlp_layer_types=["dense"], dense_intermediate_size=32, rotary_dim=16, index_n_heads=2, index_head_dim=32,
            index_block_size=4, index_topk_blocks=3,
        ),
        layers=1, dense_layers=0,
    ),
}  # fmt: skip
# One of each kind of layer. Tests of anything but matching need no more.
CORE = ["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "hy_v4", "minicpm3", "mistral4"]


def build(family, attention="sdpa", dtype=torch.float32, device="cpu", experts=None, **changes):
    """A family that has no SDPA, because of its sinks, gets eager attention."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    described = (FAMILIES | RELATIVES)[family]
    settings, vision = SIZES | described.settings | changes, described.vision
    config_class = transformers.CONFIG_MAPPING[family]
    if vision is not None:
        settings = dict(text_config=settings, vision_config=vision, tie_word_embeddings=False)
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config_class]
    else:
        # Not every family is in the table of causal language models.
        by_name = getattr(transformers, config_class.__name__.replace("Config", "ForCausalLM"), None)
        model_class = by_name or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
        config_class = config_class.sub_configs.get("text_config", config_class)

    def config():
        return config_class(**copy.deepcopy(settings))

    generator = torch.Generator().manual_seed(0)
    state = {name: _drawn(name, tensor, generator) for name, tensor in model_class(config()).state_dict().items()}
    transformers.utils.logging.disable_progress_bar()
    # Loading, unlike `model.to(dtype)`, keeps in fp32 what a real checkpoint keeps in fp32.
    model = model_class.from_pretrained(
        None, config=config(), state_dict=state, dtype=dtype,
        attn_implementation=attention if model_class._supports_sdpa else "eager",
        **({"experts_implementation": experts} if experts else {}),
    )  # fmt: skip
    model.generation_config.eos_token_id = None
    return model.to(device).eval()


def _drawn(name, tensor, generator):
    noise = torch.randn(tensor.shape, generator=generator)
    if "embed_tokens" in name or name.endswith("sinks"):
        return noise
    if name.endswith(("A_log", "dt_bias")):
        return 0.1 * noise - 1
    if tensor.ndim <= 1:
        return 0.1 * noise + (not name.endswith("bias"))
    peaked = name.endswith(("q_proj.weight", "q_b_proj.weight", "q_gate_proj.weight"))
    return noise * (1 + peaked) / tensor.shape[-1] ** 0.5


def prompt(batch=2, length=13, left_pad=0, device="cpu", seed=1):
    """Token ids and their attention mask. The first row starts with `left_pad` tokens of padding."""
    ids = torch.randint(16, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    ids[0, :left_pad] = mask[0, :left_pad] = 0
    return ids.to(device), mask.to(device)
