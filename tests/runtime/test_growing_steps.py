"""Under the plain compile line, a step on a cache that grows by concatenation is captured once for many lengths."""

import copy

import pytest
import torch
import transformers
from torch.nn import functional as F

import latentc
from latentc.driver.growing_steps import hold_caches
from latentc.driver.inductor import compile_graph
from latentc.driver.options import Options
from latentc.driver.rewrite import rewrite
from latentc.passes.graph import Decline
from latentc.runtime import capture, growing_step
from tests import families
from tests.runtime.helpers import quiet


def holding(reasons, inductor=False):
    def backend(module, inputs):
        rewrite(module, Options.parse())
        try:
            held = hold_caches(module, inputs)
        except Decline as reason:
            held = reasons.append(str(reason))
        if held is None:
            return module.forward
        compiled = compile_graph(held.module, held.inputs, {}) if inductor else held.module.forward
        return growing_step.GrowingStep(compiled, held.growth)

    return backend


def assert_generates_alike(model, compiled, batch, padding, **options):
    ids, mask = families.prompt(batch, 6, padding, device=model.device)
    given = dict(attention_mask=mask, max_new_tokens=13, return_dict_in_generate=True, output_logits=True, **options)
    got, want = (each.generate(ids, eos_token_id=None, **given) for each in (compiled, model))
    torch.testing.assert_close(got.logits, want.logits, atol=2e-4, rtol=1e-4)


@quiet
@pytest.mark.models
@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("padding", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_generate_is_captured_for_each_batch_and_capacity(captures, monkeypatch, padding, inductor):
    monkeypatch.setattr(growing_step, "_LEAST_CAPACITY", 16)
    model, reasons = families.build("deepseek_v2"), []
    (compiled := copy.deepcopy(model)).compile(backend=holding(reasons, inductor))
    for batch in (2, 3, 4, 3):
        assert_generates_alike(model, compiled, batch, padding)
    assert not reasons and len(captures) == 3 * 2


def step(q, rows, past, key_weight, value_weight, after=None):
    cache = torch.cat([past, rows], 1)
    keys, values = (torch.einsum("bkl,hdl->bhkd", cache, weight) for weight in (key_weight, value_weight))
    out = F.scaled_dot_product_attention(q, keys, values).contiguous()
    return (out if after is None else after(out, cache)), cache


def assert_follows_its_cache(reasons, after=None, lengths=(3, 4, 5, 6, 300, 4, 5)):
    compiled, weights, kept = (
        torch.compile(step, backend=holding(reasons), fullgraph=True),
        torch.randn(2, 3, 8, 16),
        [],
    )
    for length in lengths:
        given = torch.randn(2, 3, 1, 8), torch.randn(2, 1, 16), torch.randn(2, length, 16), *weights, after
        kept.append((compiled(*given), step(*given)))
    for got, want in kept:
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
        assert got[1].is_contiguous() and torch.equal(got[1], want[1])


def test_any_cache_may_come_next_and_earlier_results_stay(captures):
    assert_follows_its_cache(reasons := [])
    assert not reasons and len(captures) == 1


def test_a_large_cache_is_not_held(captures, monkeypatch):
    monkeypatch.setattr(growing_step, "card_memory", lambda device: 1 << 10)
    assert_follows_its_cache(reasons := [])
    assert not reasons and not captures


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda out, cache: out + cache.sum(), "something other than an attention reads a cache"),
        (lambda out, cache: out * cache.shape[1], "depends on the cache's length"),
        (lambda out, cache: out.index_put((out > 0,), out.sum()), "may wait for the card"),
    ],
)
def test_other_steps_run_as_they_are(captures, after, reason):
    assert_follows_its_cache(reasons := [], after)
    assert not captures and [reason in each for each in reasons] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize(("padding", "options"), [(0, {}), (2, {"num_beams": 2})])
def test_on_a_card(monkeypatch, padding, options):
    model, captures, record = families.build("deepseek_v2", device="cuda"), [], capture.record
    monkeypatch.setattr(capture, "record", lambda *given: captures.append(1) or record(*given))
    (compiled := copy.deepcopy(model)).compile(backend="latentc")
    for _ in range(2):
        assert_generates_alike(model, compiled, 2, padding, **options)
    assert len(captures) == 1


@quiet
@pytest.mark.gpu
def test_a_sparse_model_is_told_of_optimize():
    model = families.build("deepseek_v32", device="cuda", num_hidden_layers=1)
    if not hasattr(transformers.DynamicCache, "update_compressed_states"):
        pytest.skip("this transformers stores a sparse model's keys expanded")
    (compiled := copy.deepcopy(model)).compile(backend="latentc")
    with latentc.record() as reports:
        assert_generates_alike(model, compiled, 2, 0)
    assert any("latentc.optimize" in note for report in reports for note in report.notes)
