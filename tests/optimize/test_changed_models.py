"""`optimize` beside what else users do to a model: compile it, wrap its methods, or change its depth."""

import copy

import pytest
import torch
import transformers

import latentc
from latentc.integrations.hf import CACHE_KEYWORD
from tests import families
from tests.optimize.pairs import DENSE, ONE_KIND, Pair, nothing_declined, prompts

pytestmark = [pytest.mark.models, pytest.mark.once, *nothing_declined]


def compiled(part):
    return torch.compile(part, backend="latentc")


def hide_signatures(model):
    for module in (model.model, *model.model.layers):
        module.forward = (lambda forward: lambda *args, **named: forward(*args, **named))(module.forward)


CHANGES = {
    "the compiled model": lambda model: model.compile(backend="latentc"),
    "a compiled forward": lambda model: setattr(model, "forward", compiled(model.forward)),
    "a compiled generate": lambda model: setattr(model, "generate", compiled(model.generate)),
    "a wrapped decoder": lambda model: setattr(model, "model", compiled(model.model)),
    "the decoder's forward": lambda model: setattr(model.model, "forward", compiled(model.model.forward)),
    "compiled layers": lambda model: [layer.compile(backend="latentc") for layer in model.model.layers],
    "a wrapped layer": lambda model: model.model.layers.__setitem__(0, compiled(model.model.layers[0])),
    "hidden signatures": hide_signatures,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.quick("the compiled model", "a wrapped layer")
def test_the_layers_still_share_their_graph(change, inductor_settings):
    pair = Pair.of(DENSE, **ONE_KIND)
    change(pair.fast)
    before = [dict(vars(module)) for module in pair.fast.modules()]
    with latentc.record() as reports:
        pair.generate(prompts(4, 2), max_new_tokens=1)
        pair.generate(prompts(7, 3, 5), max_new_tokens=1)
    assert [report.ops["mla_attention"] for report in reports] == [1]
    assert [vars(module) for module in pair.fast.modules()] == before


def test_what_torch_compile_returned_may_be_given():
    model = families.build(DENSE, **ONE_KIND)
    wrapper = compiled(model)
    assert latentc.optimize(wrapper) is wrapper and wrapper.generate is vars(model)["generate"]


def test_a_declined_call_keeps_the_models_own_compile(inductor_settings):
    pair = Pair.of(DENSE, num_hidden_layers=1)
    pair.fast.compile(backend="latentc")
    for model in (pair.stock, pair.fast):
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: 2 * out)
    with pytest.warns(latentc.DeclinedWarning, match="has a hook"), latentc.record() as reports:
        pair.generate(prompts(4), max_new_tokens=1)
    assert [report.ops["mla_attention"] for report in reports] == [1]


def test_the_pool_follows_the_models_depth(inductor_settings):
    pair = Pair.of(DENSE, **ONE_KIND)
    pair.generate(prompts(4), max_new_tokens=1)
    last_layers = [model.model.layers.pop(1) for model in (pair.stock, pair.fast)]
    pair.stock.config.num_hidden_layers = pair.fast.config.num_hidden_layers = 1
    pair.generate(prompts(4), max_new_tokens=1)
    for model, layer in zip((pair.stock, pair.fast), last_layers, strict=True):
        model.model.layers.append(layer)
        model.config.num_hidden_layers = 2
    pair.generate(prompts(4), max_new_tokens=1)


def test_a_wrapper_may_keep_a_cache_and_run_several_loops(inductor_settings):
    def chatting(model):
        model = copy.deepcopy(model)
        generate, model.kept = model.generate, transformers.DynamicCache(config=model.config)

        def two_turns(length):
            first = generate(**prompts(length), max_new_tokens=1, **{CACHE_KEYWORD: model.kept})
            return generate(torch.cat([first, first], 1), max_new_tokens=1, **{CACHE_KEYWORD: model.kept})

        model.generate = two_turns
        return model

    model = families.build(DENSE, **ONE_KIND)
    stock, fast = chatting(model), latentc.optimize(chatting(model))
    with latentc.record() as reports:
        assert torch.equal(fast.generate(5), stock.generate(5))
    torch.testing.assert_close(fast.kept.layers[1].keys, stock.kept.layers[1].keys, atol=2e-4, rtol=1e-4)
    assert len(reports) == 1


@pytest.mark.slow
def test_a_copy_of_a_hybrid_model_decodes_with_its_own_weights(inductor_settings):
    pair = Pair.of("kimi_linear")
    pair.fast.generate(**prompts(4), max_new_tokens=3)
    copies = copy.deepcopy(pair.stock), copy.deepcopy(pair.fast)
    for model in copies:
        model.lm_head.weight.neg_()
    with latentc.record() as reports:
        want, got = (model.generate(**prompts(4), max_new_tokens=3) for model in copies)
    assert torch.equal(got, want) and not reports


def test_a_hybrid_model_whose_adapter_adds_tokens_is_declined():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    pair = Pair(peft.get_peft_model(families.build("kimi_linear"), config).eval())
    with pytest.warns(latentc.DeclinedWarning, match="tokens that its adapter adds"):
        want, got = (model.generate(**prompts(4), max_new_tokens=2) for model in (pair.stock, pair.fast))
    assert torch.equal(got, want)
