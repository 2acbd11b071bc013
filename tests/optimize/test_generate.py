"""An optimised model's `generate` gives the stock one's tokens and logits."""

import copy
import random
import threading

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import latentc
from latentc.integrations.generation import engine, pieces
from latentc.integrations.hf import CACHE_KEYWORD
from tests import families
from tests.checkpoints import published
from tests.optimize.pairs import DENSE, ONE_KIND, SPARSE, Pair, nothing_declined, prompts

pytestmark = [pytest.mark.models, *nothing_declined]
HYBRID = {"bailing_hybrid", "dots3_note", "glm5_next", "kimi_linear"}


def repeating(length):
    """So that drafts which are looked up in the prompt are found."""
    return {"input_ids": torch.arange(20, 25).repeat(length)[None, :length]}


def followed_by(result, mask, more):
    grown = torch.nn.functional.pad(mask, (0, result.sequences.shape[1] - mask.shape[1]), value=1)
    return {
        "input_ids": torch.cat([result.sequences, more["input_ids"]], 1),
        "attention_mask": torch.cat([grown, more["attention_mask"]], 1),
    }


def numbers_tokenizer():
    # The matcher of stop strings spells each token after this word.
    vocabulary = {"abcdef": 1} | {str(number): number for number in range(families.VOCABULARY) if number != 1}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", padding_side="left")


def strategies(pair):
    pair.generate(prompts(13, 7, 2))
    pair.generate(prompts(9, 4), do_sample=True, top_k=20, num_return_sequences=2)
    pair.generate(prompts(66, 63), num_beams=3, max_new_tokens=6)
    pair.generate(prompts(12, 3), prefill_chunk_size=5)
    embedded = pair.stock.get_input_embeddings()(prompts(5, 5)["input_ids"])
    pair.generate({"inputs_embeds": embedded})
    with torch.inference_mode():
        pair.generate(prompts(3, 6))


def early_ends(pair):
    want, _ = pair.generate(prompts(6, 5), max_new_tokens=6)
    ends = [int(want.sequences[0, 7]), int(want.sequences[1, 9])]
    for result in pair.generate(prompts(6, 5), max_new_tokens=20, eos_token_id=ends):
        assert result.sequences.shape[1] <= 10 and result[CACHE_KEYWORD].get_seq_length() < 10
    stop = dict(stop_strings=list(map(str, ends)), tokenizer=numbers_tokenizer())
    assert pair.generate(prompts(6, 5), max_new_tokens=20, **stop)[1].sequences.shape[1] <= 10


def a_chat(pair):
    """The second turn is padded too, which leaves holes."""
    first = prompts(11, 4)
    want, got = pair.generate(first)
    assert type(got[CACHE_KEYWORD]) is transformers.DynamicCache
    second = followed_by(want, first["attention_mask"], prompts(2, 70, seed=2))
    # Each model goes on from the other's cache.
    pair.generate(second, caches=(got[CACHE_KEYWORD], want[CACHE_KEYWORD]))
    assert want[CACHE_KEYWORD].get_seq_length() == second["input_ids"].shape[1] + 3


def a_cache_of_the_callers(pair):
    cache, given = transformers.DynamicCache(config=pair.stock.config), prompts(9, 9)
    tokens = pair.fast.generate(**given, max_new_tokens=3, **{CACHE_KEYWORD: cache})
    logits = pair.stock(tokens[:, -1:], **{CACHE_KEYWORD: cache}).logits
    torch.testing.assert_close(logits, pair.stock(tokens).logits[:, -1:], atol=2e-4, rtol=1e-4)


def hidden_states(pair):
    want, got = pair.generate(prompts(5, 5), output_hidden_states=True)
    torch.testing.assert_close(got.hidden_states, want.hidden_states, atol=2e-4, rtol=1e-4)


def drafts(pair):
    pair.generate(repeating(23), prompt_lookup_num_tokens=3, max_new_tokens=8)
    pair.generate(repeating(9), assistant_model=families.build("youtu", num_hidden_layers=1), max_new_tokens=6)


def a_stream(pair):
    streamer = transformers.generation.streamers.BaseStreamer()
    streamed = []
    streamer.put, streamer.end = lambda tokens: streamed.extend(tokens.flatten().tolist()), lambda: None
    thread = threading.Thread(target=lambda: pair.fast.generate(**prompts(7), max_new_tokens=5, streamer=streamer))
    thread.start()
    thread.join()
    assert streamed == pair.stock.generate(**prompts(7), max_new_tokens=5)[0].tolist()


@pytest.mark.parametrize("family", [DENSE, SPARSE])
@pytest.mark.quick(f"[{DENSE}]")
@pytest.mark.once
def test_every_way_to_call_shares_four_graphs_among_all_layers(family, inductor_settings):
    pair = Pair.of(family, **ONE_KIND)
    with latentc.record() as reports:
        for use in (strategies, early_ends, a_chat, a_cache_of_the_callers, hidden_states, drafts, a_stream):
            use(pair)
    attention = "mla_attention" if family == DENSE else "sparse_attention"
    assert [report.ops[attention] for report in reports] == [1] * 4


@pytest.mark.parametrize("family", sorted(families.FAMILIES.keys() - HYBRID))
@pytest.mark.quick(SPARSE)
@pytest.mark.once
def test_families(family, inductor_settings):
    if family == "longcat_flash" and transformers.__version__.startswith("5.17."):
        pytest.skip("this release breaks the graph in every layer")
    pair, given = Pair.of(family, **ONE_KIND if family == SPARSE else {}), prompts(21, 6)
    with latentc.record() as reports:
        want, got = pair.generate(given)
        more = followed_by(want, given["attention_mask"], prompts(2, 3, seed=2))
        pair.generate(more, caches=(got[CACHE_KEYWORD], want[CACHE_KEYWORD]))
    attention = "sparse_attention" if families.FAMILIES[family].indexers else "mla_attention"
    assert reports and all(report.ops[attention] for report in reports)


@pytest.mark.smoke
@pytest.mark.once
def test_a_short_prompt_is_replayed_once_its_like_has_come_before(inductor_settings, monkeypatch):
    monkeypatch.setattr(engine, "CAPTURING_DEVICES", ("cpu",))
    pair, shapes = Pair.of(DENSE, **ONE_KIND), []
    pair.generate(prompts(150, 150), max_new_tokens=1)
    for lengths in [(21, 6), (30, 2), (7, 32), (33, 40), (150, 150), (64, 50)]:
        pair.generate(prompts(*lengths), max_new_tokens=1)
        shapes.append([key[0] for key in pair.fast.generate._engine._replays])
    assert shapes == [[], *[[(2, 32)]] * 4, [(2, 32), (2, 64)]]


@pytest.mark.parametrize("family", sorted(HYBRID))
@pytest.mark.slow
def test_hybrid_families_share_their_steps_among_lengths(family, inductor_settings):
    if family == "glm5_next" and transformers.__version__.startswith("5.17."):
        pytest.skip("this release breaks the graph in every layer")
    pair = Pair.of(family)
    with latentc.record() as reports:
        for given in (prompts(21, 6), prompts(70, 33), prompts(9), prompts(8, 8, 3)):
            want, got = (model.generate(**given, max_new_tokens=5) for model in (pair.stock, pair.fast))
            assert torch.equal(got, want)
    assert 1 <= len(reports) <= 4
    assert all(report.ops["mla_attention"] + report.ops["sparse_attention"] for report in reports)


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen4"])
@pytest.mark.slow
def test_an_indexer_without_mla_gets_a_static_cache_whatever_dynamos_limit(family, inductor_settings):
    if transformers.__version__.startswith("5.17."):
        pytest.skip("this release cannot compile it")
    pair = Pair.of(family)
    with latentc.record() as reports, torch.compiler.config.patch(recompile_limit=1):
        for given in (prompts(21, 6), prompts(9)):
            want, got = (model.generate(**given, max_new_tokens=4) for model in (pair.stock, pair.fast))
            assert torch.equal(got, want)
    assert len(reports) > 1 and all(report.ops["indexer_topk"] for report in reports)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("family", [DENSE, SPARSE])
def test_two_hundred_calls_compile_eight_graphs_and_hold_no_more_memory(family, device, monkeypatch):
    monkeypatch.setattr(pieces, "MOST_TOKENS", 256)
    pair, draw = Pair.of(family, num_hidden_layers=3, device=device), random.Random(0)
    ways = [{}, {}, dict(do_sample=True), dict(num_beams=2), dict(repetition_penalty=1.3), dict(prefill_chunk_size=40)]
    calls = [
        ([draw.choice([1, 2, 7, 64, 65, 300]) for _ in range(draw.choice([1, 1, 2, 3, 7]))], draw.choice(ways))
        for _ in range(100)
    ]
    held = []
    with latentc.record() as reports:
        # A short prompt is captured when its like comes again, so all graphs exist only after the second pass.
        for _ in range(3):
            for lengths, options in calls:
                pair.generate(prompts(*lengths, device=device), max_new_tokens=3, **options)
            pools = sum(pool.nbytes for pool in pair.fast.generate._engine._cache.buffers())
            held.append(torch.cuda.memory_allocated() if device == "cuda" else pools)
    assert len(reports) <= 8 and held[2] <= held[1]


@pytest.mark.slow
def test_a_pipeline(inductor_settings):
    pair, tokenizer = Pair.of(DENSE, **ONE_KIND), numbers_tokenizer()
    with latentc.record() as reports:
        want, got = (
            transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")(
                ["20 21 22 23", "99 98"], max_new_tokens=4, do_sample=False, batch_size=2
            )
            for model in (pair.stock, pair.fast)
        )
    assert got == want and len(reports) == 2


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_adapter_is_followed_as_it_is_switched(device, inductor_settings):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_b_proj", "kv_b_proj"], init_lora_weights=False)
    pair = Pair(peft.get_peft_model(families.build(DENSE, device=device, **ONE_KIND), config).eval())
    with latentc.record() as reports:
        adapted, _ = pair.generate(prompts(6, 3, device=device))
    with pair.stock.disable_adapter(), pair.fast.disable_adapter():
        plain, _ = pair.generate(prompts(6, 3, device=device))
    assert reports and not torch.allclose(adapted.logits[-1], plain.logits[-1], atol=1e-2)


@pytest.mark.slow
def test_a_rope_that_follows_the_length_sees_the_whole_prompt(inductor_settings, monkeypatch):
    monkeypatch.setattr(pieces, "MOST_TOKENS", 8)
    rope = dict(rope_type="dynamic", rope_theta=10000.0, factor=4.0)
    Pair.of("youtu", max_position_embeddings=16, rope_parameters=rope).generate(prompts(40, 5))


@pytest.mark.slow
def test_the_model_drafts_for_itself(inductor_settings):
    Pair.of(DENSE, **ONE_KIND).generate(repeating(9), assistant_early_exit=1, max_new_tokens=6)


@pytest.mark.slow
def test_a_copy_generates_with_its_own_weights_whatever_attention_it_was_loaded_with(inductor_settings):
    fast = latentc.optimize(families.build(DENSE, attention="flex_attention", **ONE_KIND))
    pair = Pair(families.build(DENSE, **ONE_KIND))
    pair.fast = copy.deepcopy(fast)
    fast.lm_head.weight.zero_()
    with latentc.record() as reports:
        pair.generate(prompts(4), max_new_tokens=1)
    assert [report.ops["mla_attention"] for report in reports] == [1]
    assert pair.fast.config._attn_implementation == "flex_attention"


@pytest.mark.slow
def test_mtp_drafts_are_lowered_too(tmp_path, inductor_settings):
    """The model loads its draft layer from the checkpoint, where it follows the model's own."""
    if not hasattr(transformers.GenerationConfig(), "use_mtp"):
        pytest.skip("this transformers has no use_mtp")
    model, size = families.build(DENSE, num_hidden_layers=1, first_k_dense_replace=0), families.SIZES["hidden_size"]
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    draft = {name.replace("layers.0", "layers.1"): each.clone() for name, each in saved.items() if "layers.0" in name}
    draft |= {f"model.layers.1.{name}.weight": torch.ones(size) for name in ("enorm", "hnorm", "shared_head.norm")}
    draft["model.layers.1.eh_proj.weight"] = torch.randn(size, 2 * size) / size
    save_file(saved | draft, tmp_path / "model.safetensors")
    pair = Pair(type(model).from_pretrained(tmp_path))
    for each in (pair.stock, pair.fast):
        each._keys_to_ignore_on_load_unexpected = {r"model\.layers\.1\..*"}
    with latentc.record() as reports:
        pair.generate(prompts(9), use_mtp=True, max_new_tokens=6, eos_token_id=None)
        graphs = len(reports)
        pair.generate(prompts(14, seed=2), use_mtp=True, max_new_tokens=6, eos_token_id=None)
    assert any("mtp_block" in op.module for report in reports for op in report.rewrites if op.op == "mla_attention")
    assert len(reports) == graphs <= 8


@pytest.mark.once
def test_the_weights_of_transformers_fp8_loader_are_taken_over(tmp_path, monkeypatch, inductor_settings):
    # Without a card, the loader would dequantise.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    sizes = published.SIZES | dict(num_hidden_layers=1, first_k_dense_replace=0, moe_intermediate_size=128)
    pair = Pair(published.publish(tmp_path, **sizes))
    pair.fast = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, device_map="cpu")
    addresses = {each.data_ptr() for each in pair.fast.parameters() if each.itemsize == 1}
    latentc.optimize(pair.fast)
    assert addresses and addresses == {each.data_ptr() for each in pair.fast.parameters() if each.itemsize == 1}
    with latentc.record() as reports:
        pair.generate(prompts(5), max_new_tokens=1)
    assert [(report.ops["mla_attention"], report.ops["moe"]) for report in reports] == [(1, 1)]
    with pytest.raises(ValueError, match="not serializable"):
        pair.fast.save_pretrained(tmp_path / "again")
