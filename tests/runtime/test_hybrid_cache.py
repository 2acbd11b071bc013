"""Models with linear-attention or sliding-window layers on a `PagedCache`, against their stock cache."""

import copy

import pytest
import torch
import transformers

import latentc
from latentc.integrations.hf import CACHE_KEYWORD
from latentc.ir import MlaAttention, SparseAttention
from latentc.runtime import PoolFullError
from latentc.testing import Rewritten
from tests import families
from tests.optimize.pairs import prompts

pytestmark = pytest.mark.models
LINEAR, WINDOWED, POOLED = "kimi_linear", "dots3_note", "glm5_next"
HYBRID = [LINEAR, WINDOWED, POOLED, "bailing_hybrid"]
CLOSE = dict(atol=2e-4, rtol=1e-4)
IS_OLD = transformers.__version__.startswith("5.17.")


def built(family, **settings):
    model = families.build(family, **settings)
    if family == POOLED and IS_OLD:
        with pytest.raises(ValueError, match="upgrade transformers, or use a StaticCache"):
            latentc.PagedCache(model, 64)
        pytest.skip("this release's indexer reads the stock layer's keys")
    return model


def logits(model, ids, cache=None):
    with torch.no_grad():
        return model(ids, **{CACHE_KEYWORD: cache}).logits


def assert_generates_alike(model, cache, given, **options):
    options = dict(max_new_tokens=6, return_dict_in_generate=True, output_logits=True) | options
    cache.reset()
    want, got = (model.generate(**given, **options, **own) for own in ({}, {CACHE_KEYWORD: cache}))
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits, **CLOSE)


@pytest.mark.parametrize("family", HYBRID)
def test_generate_with_padding_beams_and_chunks(family):
    model = built(family)
    cache = latentc.PagedCache(model, 512, 48, page_size=8)
    assert_generates_alike(model, cache, prompts(19, 7, 2))
    assert_generates_alike(model, cache, prompts(9, 4), num_beams=2)
    assert_generates_alike(model, cache, prompts(13), prefill_chunk_size=5)
    assert cache.get_seq_length() == 18 and cache.free_tokens == 512 - 24


@pytest.mark.parametrize("family", [LINEAR, POOLED])
@pytest.mark.skipif(IS_OLD, reason="this release refuses drafts for a model with a recurrent state")
def test_drafts_are_taken_back(family):
    model = built(family)
    repeating = {"input_ids": torch.arange(20, 25).repeat(4)[None, :18]}
    assert_generates_alike(
        model, latentc.PagedCache(model, 128, 48, page_size=8), repeating, prompt_lookup_num_tokens=3
    )


@pytest.mark.parametrize("family", [LINEAR, WINDOWED, POOLED])
def test_rows_are_repeated_selected_and_copied_with_their_state(family):
    model, ids = built(family), prompts(14, 14)["input_ids"]
    cache = latentc.PagedCache(model, 256, 32, page_size=8)
    logits(model, ids[:, :11], cache)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 2]))
    for each in (copy.deepcopy(cache), cache):
        torch.testing.assert_close(
            logits(model, ids[[1, 0, 1], 11:], each), logits(model, ids)[[1, 0, 1], 11:], **CLOSE
        )


def test_a_linear_layer_may_come_last():
    model = built(LINEAR, layer_types=["full_attention", "linear_attention"])
    assert_generates_alike(model, latentc.PagedCache(model, 64, 32, page_size=8), prompts(9, 4))


@pytest.mark.parametrize("family", [LINEAR, WINDOWED])
def test_what_the_cache_refuses_changes_nothing(family):
    model, ids = built(family), prompts(20)["input_ids"]
    cache, want = latentc.PagedCache(model, 16, 32, page_size=8), logits(model, ids)
    logits(model, ids[:, :11], cache)
    with pytest.raises(PoolFullError):
        logits(model, ids[:, 11:], cache)
    with pytest.raises((ValueError, RuntimeError), match=r"cannot give tokens back|activate_past_recording"):
        cache.crop(-2)
    (row,) = cache.rows
    for call in (lambda: cache.prepare({row: 1}), lambda: cache.fork(row, "b"), lambda: cache.rollback(row, 1)):
        with pytest.raises(ValueError, match="pass the cache to forward or generate"):
            call()
    torch.testing.assert_close(logits(model, ids[:, 11:16], cache), want[:, 11:16], **CLOSE)
    before = copy.deepcopy([vars(layer) for layer in cache.layers])
    with pytest.raises(PoolFullError):
        logits(model, ids[:, 16:17], cache)
    for layer, earlier in zip(cache.layers, before, strict=True):
        for name in {"conv_states", "recurrent_states", "keys"} & earlier.keys():
            torch.testing.assert_close(getattr(layer, name), earlier[name], atol=0, rtol=0)


@pytest.mark.parametrize("family", [LINEAR, WINDOWED])
def test_a_forward_that_fails_between_layers_is_undone_or_noticed(family):
    model, ids = built(family), prompts(14)["input_ids"]
    cache, want = latentc.PagedCache(model, 64, 32, page_size=8), logits(model, ids)

    def fail_in(tokens):
        with model.model.layers[0].register_forward_hook(lambda *_: 1 / 0):
            logits(model, tokens, cache)

    with pytest.raises(ZeroDivisionError):
        fail_in(ids[:, 3:])
    logits(model, ids[:, :9], cache)
    with pytest.raises(ZeroDivisionError), cache.atomic():
        logits(model, ids[:, :2], cache)
        fail_in(ids[:, :2])
    torch.testing.assert_close(logits(model, ids[:, 9:12], cache), want[:, 9:12], **CLOSE)
    assert cache.free_tokens == 64 - 16
    with pytest.raises(ZeroDivisionError):
        fail_in(ids[:, 12:13])
    with pytest.raises(ValueError, match=r"reset\(\) the cache"):
        logits(model, ids[:, 12:13], cache)
    cache.reset()
    torch.testing.assert_close(logits(model, ids, cache), want, **CLOSE)


@pytest.mark.parametrize("family", [LINEAR, WINDOWED, POOLED])
@pytest.mark.quick(LINEAR)
@pytest.mark.once
def test_compiled_steps_read_the_pages_through_their_table(family):
    model, ids = built(family), prompts(18, 18)["input_ids"]
    cache, want = latentc.PagedCache(model, 64, 32, page_size=8), logits(model, ids)
    logits(model, ids[:, :15], cache)
    compiled = Rewritten(lambda token: model(token, **{CACHE_KEYWORD: cache}).logits, dynamic=None)
    got = torch.cat([compiled(token) for token in ids[:, 15:].split(1, 1)], 1)
    torch.testing.assert_close(got, want[:, 15:], **CLOSE)
    assert len(compiled.reports) <= 1 + (family == WINDOWED) and not compiled.reports[0].declined
    attention = MlaAttention if family == LINEAR else SparseAttention
    assert compiled.calls(attention)[0]["block_table"] is not None


@pytest.mark.slow
@pytest.mark.once
def test_under_inductor_a_forward_without_room_is_undone_or_noticed():
    model, ids = built(LINEAR), prompts(20)["input_ids"]
    cache, want = latentc.PagedCache(model, 16, 32, page_size=8), logits(model, ids)
    compiled = torch.compile(model, backend="latentc", fullgraph=True)
    logits(model, ids[:, :14], cache)
    got = torch.cat([logits(compiled, token, cache) for token in ids[:, 14:16].split(1, 1)], 1)
    torch.testing.assert_close(got, want[:, 14:16], **CLOSE)
    with pytest.raises(PoolFullError), cache.atomic():
        logits(compiled, ids[:, 16:17], cache)
    with pytest.raises(PoolFullError):
        logits(compiled, ids[:, 16:17], cache)
    with pytest.raises(ValueError, match=r"reset\(\) the cache"):
        logits(model, ids[:, 16:17], cache)
