"""The whole backend on the CPU, as a user calls it."""

import pytest
import torch

import latentc
from latentc.ir import KvUpdate
from latentc.ir.op import EXECUTORS
from latentc.ir.reader import Reader
from latentc.lowering.dispatch import LOWERINGS
from tests import families
from tests.models.stepping import CAPACITY, cache_tensors, compare_steps, new_cache

pytestmark = pytest.mark.models


@pytest.fixture
def caches_seen(monkeypatch):
    """The addresses of the caches that the ops are handed at run time."""
    seen = set()
    for kind in LOWERINGS:
        if issubclass(kind, (KvUpdate, Reader)):

            def spy(op, execute=EXECUTORS[kind].execute):
                seen.update(tensor.data_ptr() for name, tensor in op.tensors().items() if name.endswith("_cache"))
                return execute(op)

            monkeypatch.setattr(EXECUTORS[kind], "execute", spy)
    return seen


@pytest.mark.parametrize(
    ("family", "attention_op"), [("deepseek_v3", "mla_attention"), ("deepseek_v32", "sparse_attention")]
)
@pytest.mark.quick("deepseek_v3-")
@pytest.mark.once
def test_decode_works_on_the_callers_cache(family, attention_op, caches_seen):
    model = families.build(family, first_k_dense_replace=2)
    compiled = torch.compile(model, backend="latentc", mode="reduce-overhead")
    with latentc.record() as reports:
        cache = compare_steps(model, compiled, "static", list(range(45, CAPACITY + 1)), left_pad=3, eager_until=45)
    assert [report.ops[attention_op] for report in reports] == [2]
    assert caches_seen == {tensor.data_ptr() for tensor in cache_tensors(cache) if tensor.ndim}

    before = [tensor.clone() for tensor in cache_tensors(cache)]
    step = dict(input_ids=families.prompt(2, 1)[0], attention_mask=torch.ones(2, CAPACITY, dtype=torch.int64))
    with pytest.raises((ValueError, RuntimeError), match="out of bounds"):
        compiled(**step, use_cache=True, **families.cache_argument(model, cache))
    torch.testing.assert_close(cache_tensors(cache), before, atol=0, rtol=0)


@pytest.mark.slow
def test_generate_after_model_compile():
    model = families.build("deepseek_v2", first_k_dense_replace=2, num_hidden_layers=1)
    ids, mask = families.prompt(2, 13, 3)
    want = model.generate(ids, attention_mask=mask, max_new_tokens=8, do_sample=False)
    model.compile(backend="latentc", dynamic=True)
    with latentc.record() as reports, torch.inference_mode():
        got = model.generate(ids, attention_mask=mask, max_new_tokens=8, do_sample=False)
    assert torch.equal(got, want)
    assert [report.ops for report in reports] == [{"mla_attention": 1}] * 2


def test_explain_names_ops_and_lines():
    model = families.build("deepseek_v3")
    explanation = latentc.explain(
        model, families.prompt()[0], **families.cache_argument(model, new_cache("static", model))
    )
    assert explanation.ops["kv_update"] == explanation.ops["mla_attention"] == 2
    assert "modeling_deepseek_v3.py:" in str(explanation)
    assert "reference" in str(explanation)
