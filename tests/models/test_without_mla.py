"""Models with no MLA, indexer or routed experts reach Inductor as Dynamo traced them, and without a word."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from latentc.driver.options import Options
from latentc.driver.rewrite import rewrite

SIZES = dict(
    vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4, pad_token_id=0,
    bos_token_id=1, eos_token_id=2,
)  # fmt: skip
IDS = torch.arange(3, 17).view(2, 7)
TEXT, PAIR = dict(input_ids=IDS), dict(input_ids=IDS, decoder_input_ids=IDS[:, :5])
# Each has something of MLA: heads that share keys, a cat before a projection, sums of products, cross-attention.
MODELS = {
    "llama": (dict(num_key_value_heads=1), TEXT),
    "gemma2": (dict(num_key_value_heads=2, head_dim=32), TEXT),
    "gpt_neox": ({}, TEXT),
    "gpt_bigcode": ({}, TEXT),
    "bloom": ({}, TEXT),
    "bert": ({}, TEXT),
    "deberta-v2": (dict(relative_attention=True, pos_att_type=["p2c", "c2p"]), TEXT),
    "xlnet": (dict(d_head=8, d_inner=48), TEXT),
    "t5": (dict(d_kv=32, d_ff=48, num_decoder_layers=1), PAIR),
    "vit": (dict(image_size=8, patch_size=4), dict(pixel_values=torch.ones(2, 3, 8, 8))),
}


def assert_untouched(function, *args, dynamic=False, **kwargs):
    graphs = []

    def backend(module, inputs):
        before = str(module.graph)
        report = rewrite(module, Options.parse())
        graphs.append((dict(report.ops), report.declined, report.notes, str(module.graph) == before))
        return module.forward

    torch.compile(function, backend=backend, dynamic=dynamic)(*args, **kwargs)
    assert graphs and all(graph == ({}, [], [], True) for graph in graphs), graphs


@pytest.mark.parametrize(("family", "attention"), [(family, "eager") for family in MODELS] + [("llama", "sdpa")])
@pytest.mark.quick("llama", "bert-", "bloom")
def test_stock_models(family, attention):
    settings, given = MODELS[family]
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    assert_untouched(transformers.AutoModel.from_config(config, attn_implementation=attention).eval(), **given)


def heads(x, weight):
    return F.linear(x, weight).unflatten(-1, (4, -1)).transpose(1, 2)


def narrow_context(x, context, weights):
    """A diffusion model's cross-attention."""
    return F.scaled_dot_product_attention(heads(x, weights[0]), *(heads(context, weight) for weight in weights[1:]))


def joined_streams(x, context, weights):
    joined = torch.cat([x[..., :8], context], 1)
    return F.scaled_dot_product_attention(*(heads(joined, weight[:, :8]) for weight in weights))


def unprojected_memory(x, context, weights):
    """A recurrent decoder's attention to its encoder."""
    return (F.linear(x, weights[0][:8]) @ context.mT).softmax(-1) @ context


@pytest.mark.parametrize("function", [narrow_context, joined_streams, unprojected_memory])
def test_attention_that_is_linear_in_something_narrow(function):
    weights = [torch.randn(64, width) for width in (64, 8, 8)]
    assert_untouched(function, torch.randn(2, 5, 64), torch.randn(2, 7, 8), weights)
