"""The least that a decode step must read: the weights that it uses, once, and its cache."""

import torch
import transformers

from latentc.integrations import weightless

from .published import NEW_TOKENS, Call


def step_bytes(call: Call) -> float | None:
    """Halfway through the call, with each token's experts drawn evenly. Only for a dense attention in bf16."""
    if call.config.keys() & {"quantization_config", "index_topk"}:
        return None
    config = transformers.AutoConfig.for_model(**call.config)
    model = weightless.build(config, torch.bfloat16)
    chosen = 1 - (1 - config.num_experts_per_tok / config.n_routed_experts) ** call.batch
    weights = sum(each.nbytes * (chosen if each.ndim == 3 else 1) for each in model.parameters())
    rows = config.num_hidden_layers * call.batch * (call.prompt + NEW_TOKENS / 2)
    return (
        weights
        - model.get_input_embeddings().weight.nbytes
        + 2 * rows * (config.kv_lora_rank + config.qk_rope_head_dim)
    )
