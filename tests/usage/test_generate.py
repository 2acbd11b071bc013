"""`generate`, in the ways that people call it, gives eager's tokens with every attention layer lowered."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

import latentc
from latentc.integrations.hf import CACHE_KEYWORD
from tests import families

pytestmark = pytest.mark.filterwarnings("error::latentc.DeclinedWarning")

DENSE, SPARSE = "deepseek_v3", "deepseek_v32"


def build(family, **changes):
    return families.build(family, **dict(num_hidden_layers=1, first_k_dense_replace=1) | changes)


def generate(model, batch=2, length=13, **settings):
    ids, mask = families.prompt(batch, length, left_pad=3 if batch > 1 else 0, device=model.device)
    return model.generate(ids, attention_mask=mask, **dict(max_new_tokens=5, do_sample=False) | settings)


def compiled_steps(**settings):
    """The README's settings for `generate`, which transformers would otherwise heed on a GPU only."""
    config = transformers.CompileConfig(backend="latentc", **settings)
    config._compile_all_devices = True
    return dict(cache_implementation="static", compile_config=config)


def attentions(reports):
    return [report.ops["mla_attention"] + report.ops["sparse_attention"] for report in reports]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param(SPARSE, dict(do_sample=True, temperature=0.8, num_return_sequences=2), id="sampling"),
        pytest.param(SPARSE, dict(num_beams=3, cache_implementation="static"), id="beams", marks=pytest.mark.models),
        pytest.param(DENSE, dict(prefill_chunk_size=7), id="chunked prefill"),
    ],
)
@pytest.mark.slow
def test_strategies_after_model_compile(family, settings, inductor_settings):
    model = build(family)
    torch.manual_seed(0)
    want = generate(model, **settings)
    model.compile(backend="latentc")
    torch.manual_seed(0)
    with latentc.record() as reports:
        assert torch.equal(generate(model, **settings), want)
    assert set(attentions(reports)) == {1}


@pytest.mark.once
@pytest.mark.models
@pytest.mark.slow
def test_assisted_decoding_with_both_models_compiled(inductor_settings):
    model, assistant = build(DENSE, num_hidden_layers=2, first_k_dense_replace=2), build(DENSE)
    # The assistant is the model without its second layer, so some drafts are kept and some are rolled back.
    assistant.load_state_dict(model.state_dict(), strict=False)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    want = generate(model, batch=1, max_new_tokens=12)
    calls = []
    for each in (model, assistant):
        each.compile(backend="latentc", dynamic=True)
    with latentc.record() as reports, torch._dynamo.config.patch(recompile_limit=32):
        streamer = type("Streamer", (), {"put": lambda _, tokens: calls.append(tokens), "end": lambda _: None})()
        got = generate(model, batch=1, max_new_tokens=12, assistant_model=assistant, streamer=streamer)
    assert torch.equal(got, want)
    assert set(attentions(reports)) == {1, 2}
    assert 3 < len(calls[1:]) < 12


@pytest.mark.models
@pytest.mark.slow
def test_compile_config_with_chunked_prefill_under_inference_mode(inductor_settings):
    model = build(SPARSE)
    want = generate(model, length=14)
    with latentc.record() as reports, torch.inference_mode():
        got = generate(model, length=14, prefill_chunk_size=7, **compiled_steps(fullgraph=True))
    assert torch.equal(got, want)
    assert set(attentions(reports)) == {1}


@pytest.mark.smoke
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cache_that_a_compiled_chunk_makes_outlives_it_and_is_static(device, request):
    given = request.getfixturevalue("inductor_settings") if device == "cpu" else []
    model, settings = build(SPARSE, device=device), dict(length=21, return_dict_in_generate=True)
    want = generate(model, **settings).sequences
    for _ in range(3):
        got = generate(model, prefill_chunk_size=7, **settings, **compiled_steps())
        assert torch.equal(got.sequences, want)
    layer = got[CACHE_KEYWORD].layers[0]
    tensors = [
        value for value in vars(layer).values() if isinstance(value, torch.Tensor) and value.device == model.device
    ]
    assert len(tensors) >= 3 and all(
        tensor._dynamo_static_input_type for tensor in tensors if tensor.ndim or device != "cpu"
    )
    assert not given or not given[0]["triton.cudagraphs"]


@pytest.mark.slow
def test_autocast_is_as_close_to_fp32_as_eagers():
    model = build(DENSE)
    settings = dict(max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    right = generate(model, **settings)
    with latentc.record() as reports, torch.autocast("cpu", torch.bfloat16):
        eager, got = generate(model, **settings), generate(model, **settings, **compiled_steps())
    assert attentions(reports) == [1]
    assert torch.equal(got.sequences[:, :-1], right.sequences[:, :-1])
    assert (got.logits[1] - right.logits[1]).norm() <= 1.5 * (eager.logits[1] - right.logits[1]).norm()


def test_two_models_of_one_shape_share_a_graph_but_not_their_weights(inductor_settings):
    first, second, other = build(DENSE), build(DENSE), build(SPARSE)
    second.model.layers[0].self_attn.kv_b_proj.weight.neg_()
    models = [first, second, other] * 2
    want = [generate(model) for model in models]
    with latentc.record() as reports:
        got = [generate(model, **compiled_steps()) for model in models]
    torch.testing.assert_close(got, want)
    assert not torch.equal(want[0], want[1])
    assert attentions(reports) == [1, 1]


def test_one_thread_generates_while_another_compiles(inductor_settings):
    models = [build(DENSE), build(SPARSE)]
    want = [generate(model) for model in models]
    # Each counts its first call, so whichever compiles first keeps running through the other's compilation.
    ready = [threading.Event() for _ in models]

    def serve(number):
        try:
            results = [generate(models[number], **compiled_steps())]
        finally:
            ready[number].set()
        while len(results) < 3 or not ready[1 - number].wait(0.2):
            results.append(generate(models[number], **compiled_steps()))
        return results

    with latentc.record() as reports, ThreadPoolExecutor(2) as pool:
        for results, right in zip(pool.map(serve, range(2)), want, strict=True):
            assert all(torch.equal(result, right) for result in results)
    assert attentions(reports) == [1, 1]


@pytest.mark.parametrize("family", [DENSE, pytest.param(SPARSE, marks=pytest.mark.models)])
@pytest.mark.slow
def test_twenty_calls_of_other_sizes_stay_within_the_recompile_limit(family, inductor_settings):
    model, draw = build(family), random.Random(0)
    sizes = [(draw.choice([1, 2, 3, 4, 5, 8, 16]), draw.choice([4, 5, 7, 8, 13, 16, 24, 64, 200])) for _ in range(20)]
    with latentc.record() as reports, torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for batch, length in sizes:
            got = generate(model, batch, length, max_new_tokens=3, max_cache_len=256, **compiled_steps())
            assert torch.equal(got, generate(model, batch, length, max_new_tokens=3))
    assert attentions(reports) == [1] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("family", [DENSE, SPARSE])
def test_the_readmes_call_replays_cuda_graphs(family):
    model = build(family, device="cuda", num_hidden_layers=2, first_k_dense_replace=2)
    steps = dict(max_new_tokens=8, cache_implementation="static")
    config = transformers.CompileConfig(backend="latentc")
    counters.clear()
    with latentc.record() as reports:
        for length in (13, 9):
            want = generate(model, length=length, max_new_tokens=8)
            assert torch.equal(generate(model, length=length, **steps, compile_config=config), want)
        with torch.profiler.profile() as profile:
            got = generate(model, length=9, **steps, compile_config=config)
    assert torch.equal(got, want)
    assert attentions(reports) == [2]
    assert not counters["inductor"]["cudagraph_skips"]
    assert [event.name for event in profile.events()].count("cudaGraphLaunch") == 7


@pytest.mark.gpu
def test_two_threads_capture_and_replay_on_one_card():
    models = [build(DENSE, device="cuda", num_hidden_layers=2, first_k_dense_replace=2) for _ in range(2)]
    models[1].model.layers[0].self_attn.kv_b_proj.weight.neg_()
    want = [generate(model, max_new_tokens=8) for model in models]
    generate(models[0], max_new_tokens=8, **compiled_steps())
    with ThreadPoolExecutor(2) as pool:
        got = pool.map(lambda model: [generate(model, max_new_tokens=8, **compiled_steps()) for _ in range(4)], models)
        torch.testing.assert_close(list(got), [[right] * 4 for right in want])
