"""PagedCache in eager mode, against transformers' own cache and against solo runs."""

import copy
import random
import subprocess
import sys

import pytest
import torch
import transformers

import latentc
from latentc.runtime import PoolFullError
from tests import families
from tests.runtime.helpers import (
    EXPANDED,
    assert_logits,
    assert_same_bytes,
    model_of,
    needs_latent,
    quiet,
    run_step,
    snapshot,
    solo_logits,
    tokens,
)  # fmt: skip

pytestmark = [pytest.mark.models, quiet]
BOTH = ["deepseek_v3", "deepseek_v32"]


def paged(model, max_tokens=256, max_length=48, **settings):
    return latentc.PagedCache(model, max_tokens, max_length, **{"page_size": 4} | settings)


def forward(model, cache, ids, **arguments):
    return model(ids, **families.cache_argument(model, cache), **arguments).logits


def generate(model, cache, ids, mask, **settings):
    given = {} if cache is None else families.cache_argument(model, cache)
    return model.generate(ids, attention_mask=mask, max_new_tokens=8, do_sample=False, **given, **settings)


@pytest.mark.parametrize("family", families.CORE)
def test_generate_equals_the_stock_cache(family):
    model, prompt = model_of(family), families.prompt(left_pad=5)
    assert torch.equal(generate(model, paged(model), *prompt), generate(model, None, *prompt))


@pytest.mark.parametrize("second_indexer", ["shared", "full"])
def test_a_last_layer_that_reuses_keys_gets_no_pool(second_indexer):
    model, prompt = (
        families.build("mistral_large4", indexer_types=["full", second_indexer]),
        families.prompt(left_pad=5),
    )
    cache = paged(model)
    assert torch.equal(generate(model, cache, *prompt), generate(model, None, *prompt))
    assert [len(group.pools) for group in cache.groups.values()] == [1, 1 + (second_indexer == "full")]


@pytest.mark.parametrize("family", BOTH)
def test_beams_reorder_and_share_their_prefix(family):
    model, prompt = model_of(family), families.prompt(left_pad=6)
    cache, settings = paged(model), dict(num_beams=3, return_dict_in_generate=True, output_scores=True)
    ours, stock = generate(model, cache, *prompt, **settings), generate(model, None, *prompt, **settings)
    assert torch.equal(ours.sequences, stock.sequences)
    assert_logits(torch.stack(ours.scores), torch.stack(stock.scores))
    assert 256 - cache.free_tokens < sum(cache.lengths.values())


@pytest.mark.parametrize("family", BOTH)
def test_assisted_generation_rolls_rejected_drafts_back(family):
    model = model_of(family)
    ids = torch.tensor([tokens(4, 0) * 4])
    drafted = generate(model, paged(model), ids, torch.ones_like(ids), prompt_lookup_num_tokens=3)
    assert torch.equal(drafted, generate(model, None, ids, torch.ones_like(ids)))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", families.CORE)
def test_prefill_and_decode_mix_in_one_padded_batch(family, attention):
    model, histories = model_of(family, attention), {}
    cache = paged(model, indexer_page_size=8, one_buffer=attention == "eager")
    for name in "abc":
        cache.add(name)
    run_step(model, model, cache, histories, {"a": tokens(20, 0), "b": tokens(3, 1)})
    run_step(model, model, cache, histories, {"b": tokens(1, 2), "c": tokens(30, 3), "a": tokens(4, 4)}, shape=(4, 32))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", BOTH)
def test_random_joins_leaves_forks_and_rollbacks(family, seed):
    model, draw, histories = model_of(family), random.Random(seed), {}
    cache = paged(model, 96, 40, page_size=draw.choice([2, 4]), indexer_page_size=4, one_buffer=bool(seed))
    done = set()
    for turn in range(60):
        action = draw.choice(["join", "leave", "fork", "rollback", "step", "step", "step"]) if histories else "join"
        name = draw.choice(list(histories) or [None])
        if action == "join":
            cache.add(turn)
            histories[turn] = []
        elif action == "leave":
            cache.remove(name)
            del histories[name]
        elif action == "fork":
            length = draw.randint(len(histories[name]) // 2, len(histories[name]))
            cache.fork(name, turn, length)
            histories[turn] = histories[name][:length]
        elif action == "rollback":
            count = draw.randint(0, min(6, len(histories[name])))
            cache.rollback(name, count)
            histories[name] = histories[name][: len(histories[name]) - count]
        else:
            names = draw.sample(list(histories), min(len(histories), 3))
            new = {n: tokens(draw.choice([1, 1, 4, 13]), 100 * turn + n) for n in names}
            try:
                run_step(model, model, cache, histories, {n: t for n, t in new.items() if len(histories[n] + t) <= 40})
            except PoolFullError:
                action = "full"
            except ValueError as error:
                assert "at least one request" in str(error)
        done.add(action)
        assert cache.lengths == {name: len(history) for name, history in histories.items()}
        assert 96 - cache.free_tokens <= sum(-(-len(history) // 4) * 4 for history in histories.values())
    assert done >= {"join", "leave", "fork", "rollback", "step"}
    cache.reset()
    assert cache.free_tokens == 96


def test_a_full_pool_leaves_every_request_intact():
    model, histories = model_of("deepseek_v32"), {}
    cache = paged(model, 24)
    cache.add("a")
    run_step(model, model, cache, histories, {"a": tokens(14, 0)})
    cache.fork("a", "b")
    histories["b"], before = histories["a"], snapshot(cache)
    with pytest.raises(PoolFullError, match="needs 3 more blocks of 4 tokens, and 2 of 6 are free"):
        cache.prepare({"a": 1, "b": 7})
    assert cache.lengths == {"a": 14, "b": 14} and cache.free_tokens == 8
    assert_same_bytes(cache.buffers(), before)
    run_step(model, model, cache, histories, {"a": tokens(1, 1), "b": tokens(6, 2)})


def test_a_forward_that_fails_is_taken_back():
    model, ids = model_of("deepseek_v32"), torch.tensor([tokens(21, 0)])
    cache = paged(model, 20)
    with pytest.raises(PoolFullError):
        forward(model, cache, ids)
    assert cache.get_seq_length() == 0 and cache.free_tokens == 20
    forward(model, cache, ids[:, :10])

    def fail(*_):
        raise torch.OutOfMemoryError

    with model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(torch.OutOfMemoryError):
        forward(model, cache, ids[:, 10:15])
    assert cache.get_seq_length() == 10
    with pytest.warns(UserWarning, match="did not reach layer 1's cache"):
        logits = forward(model, cache, ids[:, 10:20])
    assert_logits(logits[0], solo_logits(model, ids[0, :20].tolist())[10:])


@pytest.mark.parametrize("family", BOTH)
def test_rejected_and_unused_rows_may_hold_nan(family):
    model, histories = model_of(family), {}
    cache = paged(model)
    for buffer in cache.buffers():
        buffer.fill_(torch.nan)
    cache.add("a")
    run_step(model, model, cache, histories, {"a": tokens(19, 0)}, shape=(2, 20))


def test_a_prompt_is_computed_once_and_generate_continues_its_forks():
    model, ids = model_of("deepseek_v32"), torch.tensor([tokens(16, 0) + tokens(3, seed) for seed in (1, 2)])
    cache = paged(model)
    forward(model, cache, ids[:1, :16])
    cache.fork(cache.rows[0], "other")
    # One more page is ready for the row's next token.
    assert cache.free_tokens == 256 - 16 - 4
    cache.select([*cache.rows, "other"])
    duplicate = copy.deepcopy(cache)
    for each in (cache, duplicate):
        assert torch.equal(*(generate(model, given, ids, torch.ones_like(ids)) for given in (each, None)))


@needs_latent
@pytest.mark.parametrize(("attention", "indexer"), [(True, False), (False, True), (True, True)])
def test_eight_bit_storage_is_chosen_for_each_group(attention, indexer):
    # With every key selected, rounding cannot flip a choice.
    model, ids = model_of("deepseek_v32", index_topk=32, first_k_dense_replace=2), torch.tensor([tokens(30, 0)])
    cache = paged(model, fp8_attention=attention, fp8_indexer=indexer, one_buffer=True)
    stored = {name: (group.buffers()[0].dtype, group.buffers()[0].shape[-1]) for name, group in cache.groups.items()}
    assert stored["attention"] == ((torch.uint8, 64 + 4 + 32) if attention else (torch.float32, 80))
    assert stored["indexer"] == ((torch.uint8, 36) if indexer else (torch.float32, 32))
    logits = torch.cat([forward(model, cache, part)[0] for part in ids.split(20, 1)])
    exact = solo_logits(model, ids[0].tolist())
    error = (logits - exact).norm() / exact.norm()
    assert 1e-3 < error < 2**-4 if attention else error < 1e-5


@pytest.mark.skipif(not EXPANDED, reason="only transformers 5.17 caches expanded keys")
def test_expanded_keys_are_reported_with_their_cost():
    with pytest.warns(UserWarning, match=r"288 numbers a token and layer in place of 80.*5\.18"):
        paged(model_of("deepseek_v32"))
    with pytest.raises(ValueError, match=r"fp8_attention needs the latent.*5\.18"):
        paged(model_of("deepseek_v32"), fp8_attention=True)


def test_it_answers_what_generate_asks_only_on_a_gpu():
    cache = paged(model_of("deepseek_v3"))
    cache.activate_past_recording()
    cache.crop(0)
    assert cache.is_croppable and cache.is_compileable and cache.get_recurrent_states_to_keep() == 0


def test_mistakes_are_named():
    model = model_of("deepseek_v3")
    cache = paged(model)
    forward(model, cache, torch.tensor([tokens(5, 0)]))
    cache.add("a")
    for error, message, mistake in [
        (ValueError, "no kv_lora_rank", lambda: paged(transformers.LlamaConfig())),
        (ValueError, "max_tokens is 0", lambda: paged(model, 0)),
        (ValueError, "page_size is 0", lambda: paged(model, page_size=0)),
        (ValueError, "fp8_indexer is set", lambda: paged(model, fp8_indexer=True)),
        (ValueError, "shares maps 1 to 0", lambda: paged(model, shares={1: 0})),
        (ValueError, "already in the cache", lambda: cache.add("a")),
        (KeyError, "'b' is not in the cache", lambda: cache.prepare({"a": 1, "b": 1})),
        (ValueError, "max_length is 48", lambda: cache.prepare({"a": 49})),
        (ValueError, "do not fit the shape", lambda: cache.prepare({"a": 3}, shape=(1, 2))),
        (ValueError, "cannot be cut to -1", lambda: cache.rollback("a", 1)),
        (ValueError, "cannot be cut to -1", lambda: cache.crop(-6)),
        (ValueError, "of one length", lambda: cache.select(["a", *cache.rows])),
        (ValueError, "has 2 rows, but the cache holds 1", lambda: forward(model, cache, torch.ones(2, 1).long())),
        (ValueError, "not all among", lambda: cache.reorder_cache(torch.tensor([1]))),
    ]:
        with pytest.raises(error, match=message):
            mistake()
        assert list(cache.lengths.values()) == [5, 0]
    with pytest.raises(ValueError, match=r"gave torch\.float32 on cpu to a cache of torch\.bfloat16"):
        forward(model, paged(model, dtype=torch.bfloat16), torch.ones(1, 1).long())
    with pytest.raises(ValueError, match=r"shape \[1, 2, 64\], but this step takes \[1, 3, 64\]"):
        cache.prepare({"a": 3}).update(torch.ones(1, 1, 2, 64), torch.ones(1, 1, 2, 16), 0)


@pytest.mark.once
def test_the_runtime_imports_without_transformers():
    script = """
import sys
sys.modules["transformers"] = None
from latentc import *
import latentc, latentc.runtime
try:
    latentc.PagedCache
except ImportError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert 'needs transformers: pip install "transformers>=' in result.stdout
