"""With `batch_invariant`, a query gets the same bits alone as among others."""

import dataclasses

import pytest
import torch
import transformers

from latentc.ir import MlaAttention, Moe
from latentc.lowering.operands import restrict
from latentc.testing import Rewritten
from tests import families
from tests.cases import assert_attention, attention_case, indexer_case
from tests.parallel.moe_cases import moe_case

LENGTHS = (600, 37, 1200)
CASES = {
    "dense": dict(sinks=True),
    "projected": dict(projected=(32, 24), queries=3),
    "sparse": dict(selected=200, projected=(32, 24), queries=2),
    "sparse per head": dict(selected=200, per_head=(48, 24), heads=2),
    "DeepSeek's widths": dict(latent=512, rope=64, heads=64, page_size=64, scale=0.07, projected=(128, 128)),
}


def first_query(op):
    return restrict(op, slice(0, 1), slice(0, 1))


@pytest.fixture
def kernels(runner):
    if runner.kernels == "reference":
        pytest.skip("the references leave their products to torch")
    return runner


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick("reference", "projected", "interpret-dense")
def test_attention(kernels, name):
    if "latent" in CASES[name] and kernels.kernels == "interpret":
        pytest.skip("only a card has other schedules at these widths")
    op, want = attention_case(LENGTHS, dtype=torch.bfloat16, **CASES[name])
    op = dataclasses.replace(op, batch_invariant=True)
    together, alone = kernels(op), kernels(first_query(op))
    assert_attention(together, want, torch.bfloat16)
    assert all(torch.equal(a[:1, :1], b) for a, b in zip(together, alone, strict=True))


def test_without_the_option_the_bits_do_depend_on_the_batch(kernels):
    op, _ = attention_case((300, 37, 400 if kernels.kernels == "interpret" else 40_000), oracle=False)
    assert not torch.equal(kernels(op)[0][:1], kernels(first_query(op))[0])


def test_a_ragged_batch_and_a_wider_table(kernels):
    op, _ = attention_case(LENGTHS, queries=[2, 5, 1], dtype=torch.bfloat16, oracle=False)
    op = dataclasses.replace(op, batch_invariant=True)
    alone = dataclasses.replace(first_query(op), query_start_loc=None, block_table=op.block_table[:1, :38])
    assert torch.equal(kernels(op)[0][:, :1], kernels(alone)[0])


def test_indexer(kernels):
    op = dataclasses.replace(indexer_case(queries=5, dtype=torch.bfloat16)[0], batch_invariant=True)
    assert all(torch.equal(a[:1, :1], b) for a, b in zip(kernels(op), kernels(first_query(op)), strict=True))


def test_moe(kernels):
    op = moe_case(tokens=140, dtype=torch.bfloat16, batch_invariant=True)
    per_token = {name: getattr(op, name)[:1] for name in ("hidden", "expert_ids", "expert_weights")}
    assert torch.equal(kernels(op)[:1].cpu(), kernels(dataclasses.replace(op, **per_token)).cpu())


def test_the_expanded_form_is_refused(runner):
    op, _ = attention_case(projected=(32, 24), form="expanded", oracle=False)
    with pytest.raises(ValueError, match="takes the absorbed form"):
        runner(dataclasses.replace(op, batch_invariant=True))


@pytest.mark.slow
def test_the_option_frees_a_models_logits_from_its_batch_mates():
    model = families.build("deepseek_v2", num_hidden_layers=1, first_k_dense_replace=0)
    compiled = Rewritten(model, options={"kernels": "interpret", "batch_invariant": True})

    def last_rows_logits(mates_padding):
        ids, mask = families.prompt(2, 150, mates_padding)
        cache = families.cache_argument(model, transformers.DynamicCache(config=model.config))
        model(ids[:, :-1], attention_mask=mask[:, :-1], **cache)
        return compiled(ids[:, -1:], attention_mask=mask, **cache).logits[1]

    assert torch.equal(last_rows_logits(2), last_rows_logits(140))
    assert [call["batch_invariant"] for kind in (MlaAttention, Moe) for call in compiled.calls(kind)] == [True, True]
