"""Stock models whose graph is cut by hooks: each miss is warned of once, and each remedy works."""

import re
import warnings

import accelerate
import pytest
import torch

import latentc
from tests import families
from tests.runtime.helpers import EXPANDED

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("inductor_settings")]
slow = pytest.mark.slow
IDS = families.prompt(2, 20)[0]


def printing(*_):
    print(end="")


AT_THE_PRINT = rf"a graph break at \S*test_cut_models.py:{printing.__code__.co_firstlineno + 1} "


def hooked(family, pattern, **changes):
    model = families.build(family, **changes)
    for name, module in model.named_modules():
        if re.search(pattern, name):
            module.register_forward_hook(printing)
    return model


def compiled(model):
    """The reports of one call as one, and its warnings."""
    with latentc.record() as reports, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = torch.compile(model, backend="latentc")(IDS).logits
    torch.testing.assert_close(got, model(IDS).logits, atol=1e-3, rtol=0)
    return latentc.Explanation(reports), [str(w.message) for w in caught if w.category is latentc.DeclinedWarning]


def assert_warns_once(model, reason):
    report, messages = compiled(model)
    assert len(messages) == 1 and re.search(reason, messages[0]), messages
    return report


def assert_quiet(model, **ops):
    report, messages = compiled(model)
    assert not messages and not report.declined and {op: report.ops[op] for op in ops} == ops
    torch.compiler.reset()


@pytest.mark.once
@pytest.mark.slow
def test_a_hook_on_the_up_projection():
    report = assert_warns_once(hooked("minicpm3", "kv_b_proj$"), rf"attention at \S*minicpm3.py:\d+: {AT_THE_PRINT}")
    assert not report.ops and report.declined[0].module == "model.layers.0.self_attn"


@slow
def test_an_attention_with_no_rope_key_is_known_by_its_matrices():
    model = hooked(
        "kimi_linear",
        "kv_b_proj$",
        qk_rope_head_dim=0,
        num_hidden_layers=1,
        layer_types=["full_attention"],
        mlp_layer_types=["dense"],
    )
    assert_warns_once(model, f"attention .*{AT_THE_PRINT}")


@slow
def test_a_hook_inside_an_indexer():
    _, messages = compiled(hooked("deepseek_v32", "weights_proj$", num_hidden_layers=1))
    assert sum(bool(re.search(f"indexer at [^;]*{AT_THE_PRINT}", message)) for message in messages) == 1


@slow
@pytest.mark.parametrize("pattern", ["o_proj$", "kv_a_layernorm$", "mlp.gate$", r"layers.\d+$"])
def test_a_hook_outside_the_patterns_is_harmless(pattern):
    assert_quiet(hooked("deepseek_v3", pattern), mla_attention=2, moe=1)


@slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions of torch have one count for all callers")
def test_explain_agrees_each_time_and_leaves_dynamos_limit_to_the_user():
    model = hooked("minicpm3", r"layers.0.self_attn.kv_b_proj$")
    explanations = [latentc.explain(model, IDS) for _ in range(2)]
    report = assert_warns_once(model, AT_THE_PRINT)
    assert report.ops == {"mla_attention": 1}
    assert [(each.ops, each.declined) for each in explanations] == [(report.ops, report.declined)] * 2


@slow
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_offloaded_layers(family):
    model = accelerate.cpu_offload(families.build(family), torch.device("cpu"))
    _, messages = compiled(model)
    (message,) = (message for message in messages if "x attention" in message)
    assert re.search(r"2 x attention .*a graph break at \S*accelerate.*keep the attention on the device", message)


@slow
def test_strict_raises_for_offloaded_layers():
    model = accelerate.cpu_offload(families.build("minicpm3"), torch.device("cpu"))
    with pytest.raises(Exception, match=r"DeclinedError.*offloaded"):
        torch.compile(model, backend="latentc", options={"strict": True})(IDS)


@slow
def test_attention_that_is_kept_on_the_device_lowers():
    model = families.build("minicpm3")
    for layer in model.model.layers:
        accelerate.cpu_offload(layer.mlp, torch.device("cpu"))
    assert_quiet(model, mla_attention=2)


@slow
def test_an_offloaded_model_without_latent_attention_is_quiet():
    import transformers

    config = transformers.LlamaConfig(**families.SIZES | dict(num_key_value_heads=1))
    assert_quiet(accelerate.cpu_offload(transformers.LlamaForCausalLM(config).eval(), torch.device("cpu")))


@slow
def test_an_attention_that_is_hidden_from_dynamo():
    model = families.build("minicpm3")
    attention = model.model.layers[1].self_attn
    attention.forward = torch.compiler.disable(attention.forward)
    report = assert_warns_once(model, "1 x attention .*torch.compiler.disable")
    assert report.ops == {"mla_attention": 1} and report.declined[0].module == "model.layers.1.self_attn"


@slow
def test_layers_beyond_dynamos_limit():
    model = hooked("minicpm3", r"layers.\d+$", num_hidden_layers=5)
    # The second round must not be judged by the limit that the first one exceeded.
    for _ in range(2):
        with torch._dynamo.config.patch(recompile_limit=3):
            report = assert_warns_once(
                model, f"2 x attention .*{AT_THE_PRINT}.*raise torch.compiler.config.recompile_limit"
            )
        assert report.ops == {"mla_attention": 3}
        torch.compiler.reset()
    with torch.compiler.config.patch(recompile_limit=6):
        assert_quiet(model, mla_attention=5)


@slow
@pytest.mark.skipif(EXPANDED, reason="5.17 has no decorator that its modules share")
def test_a_shared_decorator_beyond_dynamos_limit():
    with torch._dynamo.config.patch(recompile_limit=3):
        report = assert_warns_once(hooked("minicpm3", "o_proj$"), f"attention .*{AT_THE_PRINT}.*recompile_limit")
    assert not report.ops


@slow
@pytest.mark.skipif(not EXPANDED, reason="its own code breaks the graph only in transformers 5.17")
def test_a_family_that_breaks_the_graph_in_every_layer():
    with torch._dynamo.config.patch(recompile_limit=2):
        _, messages = compiled(families.build("longcat_flash", num_layers=3))
    assert any(
        re.search(r"attention .*a graph break at \S*longcat_flash.py.*recompile_limit", each) for each in messages
    )


@slow
def test_experts_in_transformers_loop():
    assert_warns_once(families.build("deepseek_v3", experts="eager"), 'experts .*experts_implementation="grouped_mm"')
    torch.compiler.reset()
    assert_quiet(families.build("deepseek_v3", experts="grouped_mm"), moe=1)
