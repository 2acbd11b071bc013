"""With `batch_invariant`, a query gets the same bits alone as among others."""

import dataclasses

import pytest
import torch
import transformers

from latentc.ir import MlaAttention, Moe
from latentc.kernels.launchers import RecordingLauncher
from latentc.kernels.targets import TARGETS
from latentc.lowering import operands, run_with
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
EXPANDED = {
    "left padding": dict(projected=(32, 24), heads=2, queries=130, lengths=(330, 140), left_pad=70, sinks=True),
    "DeepSeek's widths": CASES["DeepSeek's widths"] | dict(heads=2, queries=300, lengths=(1500, 300)),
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


@pytest.mark.parametrize("name", EXPANDED)
@pytest.mark.quick("reference", "interpret-left padding")
def test_the_expanded_form(kernels, name, monkeypatch):
    if "latent" in EXPANDED[name] and kernels.kernels == "interpret":
        pytest.skip("only a card has other schedules at these widths")
    op, want = attention_case(dtype=torch.bfloat16, form="expanded", **EXPANDED[name])
    op = dataclasses.replace(op, batch_invariant=True)
    together = kernels(op)
    assert_attention(together, want, torch.bfloat16)
    # Nor may the form depend on whether a call fits the budget.
    monkeypatch.setattr(operands, "SCRATCH_BYTES", 1)
    for tokens in (slice(0, 1), slice(5, 70), slice(129, 130)):
        alone = kernels(restrict(op, slice(0, 1), tokens))
        assert all(torch.equal(a[:1, tokens], b) for a, b in zip(together, alone, strict=True))


@pytest.mark.parametrize("form", ["auto", "expanded"])
def test_a_prefill_and_a_decode_step_take_the_same_kernels(form):
    op, _ = attention_case(**EXPANDED["DeepSeek's widths"], dtype=torch.bfloat16, form=form, oracle=False)
    op, recorders = dataclasses.replace(op, batch_invariant=True), [RecordingLauncher(TARGETS[90]) for _ in range(2)]
    run_with(op, recorders[0])
    run_with(first_query(op), recorders[1])
    prefill, step = ([launch.kernel.identifier for launch in recorder.launches] for recorder in recorders)
    assert prefill == step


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
