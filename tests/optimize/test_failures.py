"""What `optimize` declines, and what a failed call leaves behind."""

import copy
import functools
import warnings
import weakref

import pytest
import torch
import transformers

import latentc
from latentc.integrations.generation.fingerprint import fingerprint
from latentc.integrations.generation.pieces import MOST_TOKENS, pieces
from latentc.integrations.hf import CACHE_KEYWORD
from latentc.ir import torch_internals
from latentc.runtime.groups import CacheGroup
from tests import families
from tests.optimize.pairs import DENSE, Pair, prompts

SMALL = dict(num_hidden_layers=1)


def with_a_hook(pair):
    for model in (pair.stock, pair.fast):
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: 2 * out)
    return prompts(4), {}


def right_padded(pair):
    return {name: each.flip(1) for name, each in prompts(5, 3).items()}, {}


DECLINED = {
    "layers.0.mlp has a hook": with_a_hook,
    "ends in padding": right_padded,
    "has no cache": lambda pair: (prompts(4), dict(use_cache=False)),
    "has a StaticCache": lambda pair: (prompts(4), dict(cache_implementation="static")),
    "output_attentions": lambda pair: (prompts(4), dict(output_attentions=True)),
    "training mode": lambda pair: (prompts(4), {} if pair.fast.train() else None),
    "rotary_emb is in training mode": lambda pair: (prompts(4), {} if pair.fast.model.rotary_emb.train() else None),
    "disable_compile": lambda pair: (prompts(4), dict(disable_compile=True)),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_a_call_that_cannot_be_paged_is_right_and_says_why(reason):
    pair = Pair.of(DENSE, attention="eager", **SMALL)
    inputs, options = DECLINED[reason](pair)
    with pytest.warns(latentc.DeclinedWarning, match=reason), latentc.record() as reports:
        pair.generate(inputs, **options)
    assert not reports


def test_a_model_with_nothing_of_ours_is_told_of_the_static_cache(inductor_settings, monkeypatch):
    sizes = dict(vocab_size=families.VOCABULARY, hidden_size=32, intermediate_size=32, num_attention_heads=2)
    pair = Pair(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **SMALL)).eval())
    with pytest.warns(latentc.DeclinedWarning, match="neither latent attention nor an indexer"):
        want, _ = pair.generate(prompts(4))
    monkeypatch.setattr(type(pair.fast), "_valid_auto_compile_criteria", lambda *_: True)
    tokens = pair.fast.generate(**prompts(4), max_new_tokens=4, cache_implementation="static")
    assert torch.equal(tokens, want.sequences) and inductor_settings


def test_a_model_that_transformers_cannot_compile_gets_no_static_cache(monkeypatch):
    pair = Pair.of("kimi_linear")
    monkeypatch.setattr(type(pair.fast.model), "_can_compile_fullgraph", False)
    with pytest.warns(latentc.DeclinedWarning, match="cannot compile it"), latentc.record() as reports:
        pair.fast.generate(**prompts(4), max_new_tokens=2)
    assert not reports


def test_a_custom_loop_gets_a_real_cache():
    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **given):
        model(input_ids, **{CACHE_KEYWORD: given[CACHE_KEYWORD]})
        return given[CACHE_KEYWORD].layers[0].keys

    pair = Pair.of(DENSE, **SMALL)
    with pytest.warns(latentc.DeclinedWarning, match="custom loop"):
        want, got = (
            each.generate(**prompts(4), custom_generate=loop, max_length=5) for each in (pair.stock, pair.fast)
        )
    assert torch.equal(got, want)


def test_a_generate_that_is_not_transformers_own_is_reported():
    model = families.build(DENSE, **SMALL)
    model.generate = lambda ids: model(ids, use_cache=True)[CACHE_KEYWORD]
    with pytest.warns(latentc.DeclinedWarning, match="custom loop"):
        assert latentc.optimize(model).generate(prompts(4)["input_ids"]).layers[0].keys.shape[2] == 4


def test_a_batch_of_no_rows_fails_as_in_eager():
    with pytest.warns(latentc.DeclinedWarning, match="no token"), pytest.raises(RuntimeError, match="0 elements"):
        Pair.of(DENSE, **SMALL).fast.generate(torch.zeros(0, 4, dtype=torch.long), max_new_tokens=1)


def test_a_call_that_fails_while_it_is_traced_leaves_later_ones_compiled_whole(inductor_settings):
    pair = Pair.of(DENSE, **SMALL)
    with pytest.raises(RuntimeError, match="dtype"):
        pair.fast.generate(inputs_embeds=torch.zeros(1, 4, pair.fast.config.hidden_size).double(), max_new_tokens=1)
    with latentc.record() as reports:
        pair.generate(prompts(4), max_new_tokens=1)
    assert [report.ops["mla_attention"] for report in reports] == [1]


def test_a_hook_on_every_module_is_called():
    def doubling(module, inputs, out):
        return 2 * out if isinstance(module, torch.nn.Linear) else None

    pair = Pair.of(DENSE, **SMALL)
    hooked = torch.nn.modules.module.register_module_forward_hook(doubling)
    with hooked, pytest.warns(latentc.DeclinedWarning, match="every module has a hook"), latentc.record() as reports:
        pair.generate(prompts(4))
    assert not reports


@pytest.mark.slow
@pytest.mark.models
def test_a_hybrid_model_is_compiled_on_the_static_cache_that_the_warning_names(inductor_settings, monkeypatch):
    pair = Pair.of("kimi_linear")
    with pytest.warns(latentc.DeclinedWarning, match='returns a cache, pass cache_implementation="static"'):
        want, _ = pair.generate(prompts(6, 6))
    # transformers compiles on accelerators alone.
    monkeypatch.setattr(type(pair.fast), "_valid_auto_compile_criteria", lambda *_: True)
    with latentc.record() as reports:
        tokens = pair.fast.generate(**prompts(6, 6), max_new_tokens=4, cache_implementation="static")
    assert torch.equal(tokens, want.sequences) and reports[0].ops["mla_attention"] == 1


def test_running_out_of_memory_leaves_the_model_and_the_callers_cache_usable(inductor_settings, monkeypatch):
    pair, given = Pair.of(DENSE, **SMALL), prompts(250)
    cache = transformers.DynamicCache(config=pair.stock.config)
    pair.stock(given["input_ids"][:, :9], **{CACHE_KEYWORD: cache})
    before, resize = copy.deepcopy(cache), CacheGroup.resize

    def resize_within(group, blocks):
        if blocks > 7:
            raise torch.OutOfMemoryError("CUDA out of memory")
        resize(group, blocks)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match="fewer or shorter sequences"):
        patch.setattr(CacheGroup, "resize", resize_within)
        pair.fast.generate(**given, max_new_tokens=200, **{CACHE_KEYWORD: cache})
    assert torch.equal(cache.layers[0].keys, before.layers[0].keys)
    assert "forward" not in vars(pair.fast.model) and "forward" not in vars(pair.fast.model.layers[0])
    pair.generate(given, caches=(before, cache))


def test_bad_arguments():
    with pytest.raises(TypeError, match="can generate, not Linear"):
        latentc.optimize(torch.nn.Linear(1, 1))
    model = families.build(DENSE, **SMALL)
    with pytest.raises(ValueError, match="strikt"):
        latentc.optimize(model, {"strikt": True})
    with pytest.raises(ValueError, match="captures whole steps itself"):
        latentc.optimize(model, {"mode": "reduce-overhead"})
    assert "generate" not in vars(model)
    assert latentc.optimize(model).generate is latentc.optimize(model).generate


CHANGES = {
    "a moved weight": lambda layer: setattr(layer.mlp.up_proj.weight, "data", layer.mlp.up_proj.weight.clone()),
    "a setting": lambda layer: setattr(layer.self_attn, "scaling", 0.5),
    "the config": lambda layer: setattr(layer.self_attn.config, "rope_interleave", False),
    "a module": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.ReLU()),
    "a module's class": lambda layer: setattr(layer.input_layernorm, "__class__", torch.nn.Identity),
    "a patched forward": lambda layer: setattr(layer.mlp, "forward", torch.sin),
    "a hook": lambda layer: layer.mlp.register_forward_hook(print),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_that_a_replay_would_miss_shows_in_the_fingerprint(change):
    decoder = families.build(DENSE, **SMALL).model
    before = fingerprint(decoder)
    decoder.norm.weight.add_(1)
    assert fingerprint(decoder) == before
    change(decoder.layers[0])
    assert fingerprint(decoder) != before


def test_the_fingerprint_shows_a_patched_class(monkeypatch):
    decoder = families.build(DENSE, **SMALL).model
    before = fingerprint(decoder)
    monkeypatch.setattr(type(decoder.norm), "forward", lambda self, states: states)
    assert fingerprint(decoder) != before


def test_the_fingerprint_tells_a_patch_from_one_that_is_gone_and_holds_no_weight():
    module = torch.nn.Sequential(torch.nn.Linear(1, 1))
    module[0].forward = lambda states: states
    before = fingerprint(module)
    del module[0].forward
    module[0].forward = lambda states: -states
    assert fingerprint(module) != before
    weight = weakref.ref(module[0].weight)
    del module[0]
    assert weight() is None


def test_captured_steps_last_until_the_model_changes(inductor_settings):
    pair = Pair.of(DENSE, **SMALL)

    def captured_in_a_call():
        pair.generate(prompts(5, 3))
        (replay, _), *others = pair.fast.generate._engine._replays.values()
        assert not others
        return replay

    first = captured_in_a_call()
    assert captured_in_a_call() is first
    for model in (pair.stock, pair.fast):
        model.model.layers[0] = copy.deepcopy(model.model.layers[0])
        model.model.layers[0].mlp.forward = torch.sin
    with latentc.record() as reports:
        assert captured_in_a_call() is not first
    assert reports
    with_a_hook(pair)
    with pytest.warns(latentc.DeclinedWarning, match="has a hook"):
        pair.generate(prompts(5, 3))


@pytest.mark.parametrize(
    ("counts", "calls"),
    [([32] * 8, 1), ([4096] * 32, 8), ([40000], 3), ([9000, 0, 30, 5, 8990], 3), ([900, 700, 1], 2)],
)
def test_pieces_cover_each_token_in_order_with_little_padding(counts, calls):
    planned = list(pieces(counts))
    for row, count in enumerate(counts):
        assert [token for piece in planned for token in piece.get(row, ())] == list(range(count))
    for piece in planned:
        lengths = list(map(len, piece.values()))
        assert max(lengths) * len(lengths) <= min(MOST_TOKENS, sum(lengths) + 256)
    assert len(planned) == calls


def test_only_the_warnings_about_transformers_own_cached_functions_are_turned_off(monkeypatch):
    monkeypatch.setattr(torch._dynamo.utils, "warn_once_cache", set())

    @functools.lru_cache
    def own():
        return 1

    def asks_both(x):
        return x + own() + transformers.utils.is_torch_available()

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        Pair.of(DENSE, **SMALL)
        torch.compile(asks_both, backend="eager")(torch.ones(1))
    messages = [str(each.message) for each in seen if "lru_cache" in str(each.message)]
    assert messages and all(__file__ in message for message in messages)


@pytest.mark.slow
def test_inductor_warns_of_complex_numbers_only_where_it_computes_with_them(monkeypatch):
    def warning_as_inductor(module, inputs, settings):
        warnings.warn("Torchinductor does not support code generation for complex operators.", stacklevel=1)
        return module.forward

    monkeypatch.setattr(torch_internals, "compile_with_inductor", warning_as_inductor)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Torchinductor")
        Pair.of("deepseek_v2", **SMALL).generate(prompts(4), max_new_tokens=1)
    with pytest.warns(match="complex operators"):
        torch.compile(lambda x: x * x, backend="latentc")(torch.ones(2, dtype=torch.complex64))
