"""Stock models through the whole backend, on a card."""

import pytest
import torch

import latentc
from tests import families
from tests.models.stepping import compare_steps, new_cache

pytestmark = [pytest.mark.models, pytest.mark.gpu]


@pytest.mark.parametrize(
    ("family", "attention", "cache", "cuts", "eager_until"),
    [
        ("deepseek_v3", "sdpa", "static", [30], 0),
        ("deepseek_v2", "eager", "dynamic", [20, 21], 20),
        ("deepseek_v32", "sdpa", "static", [9, 40], 9),
        ("hy_v4", "eager", "static", [30, 31], 30),
    ],
)
def test_fp32_logits(family, attention, cache, cuts, eager_until):
    model = families.build(family, attention, device="cuda")
    with latentc.record() as reports:
        compare_steps(model, torch.compile(model, backend="latentc"), cache, cuts, 3, eager_until)
    (report,) = reports
    assert report.ops["mla_attention"] + report.ops["sparse_attention"] == 2
    assert {rewrite.runs_on for rewrite in report.rewrites} == {"triton"}


@pytest.mark.parametrize("family", ["minicpm3", "deepseek_v32"])
def test_a_decode_step_is_one_graph_launch(family):
    model = families.build(family, device="cuda", **({"first_k_dense_replace": 2} if family != "minicpm3" else {}))
    compiled = torch.compile(model, backend="latentc", mode="reduce-overhead")
    cache = compare_steps(model, compiled, "static", list(range(30, 37)), eager_until=30)
    step = dict(
        input_ids=families.prompt(2, 1, device="cuda")[0], use_cache=True, **families.cache_argument(model, cache)
    )
    with torch.profiler.profile() as profile:
        compiled(**step)
        torch.cuda.synchronize()
    calls = [event.name for event in profile.events()]
    assert calls.count("cudaGraphLaunch") == 1
    assert not any(name.startswith("latentc::") for name in calls)


def test_generate_with_a_static_cache():
    model = families.build("minicpm3", device="cuda")
    ids, mask = families.prompt(2, 13, 3, "cuda")
    settings = dict(attention_mask=mask, max_new_tokens=12, do_sample=False)
    want = model.generate(ids, **settings)
    config = pytest.importorskip("transformers").CompileConfig(backend="latentc")
    with latentc.record() as reports:
        got = model.generate(
            ids, **settings, compile_config=config, **families.cache_argument(model, new_cache("static", model))
        )
    assert torch.equal(got, want)
    assert [report.ops["mla_attention"] for report in reports] == [2]
