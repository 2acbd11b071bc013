"""Plain `torch.compile` on a model that another library has quantised: it lowers, or says what to do instead."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.integrations import finegrained_fp8

import latentc
from latentc.testing import Rewritten
from tests import families
from tests.checkpoints.published import SIZES, publish, relative_error, step_logits

pytestmark = [pytest.mark.models, pytest.mark.once]
ONE_LAYER = SIZES | dict(num_hidden_layers=1, first_k_dense_replace=1, index_head_dim=128)


def with_bitsandbytes(folder, family="deepseek_v3", sizes=ONE_LAYER, **settings):
    pytest.importorskip("bitsandbytes")
    families.build(family, **sizes).save_pretrained(folder)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=nf4, device_map="cpu"
    )
    for module in model.modules():
        # Some processors would get a layout of their own, which Dynamo cannot trace.
        module.support_avx512bf16_for_cpu = False
    return model


def with_torchao(config, only="", family="deepseek_v3"):
    quantization, model = pytest.importorskip("torchao.quantization"), families.build(family, **ONE_LAYER)
    chosen = lambda module, name: type(module) is torch.nn.Linear and name.endswith(only)  # noqa: E731
    quantization.quantize_(model, config(quantization), chosen)
    return model


def assert_lowered(model):
    compiled = Rewritten(model)
    assert relative_error(step_logits(model, compiled), step_logits(model)) < 1e-4
    assert compiled.ops["mla_attention"] + compiled.ops["sparse_attention"] == 1
    assert len(compiled.graphs) == 1 and not compiled.declined
    return compiled


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_generate_with_dynamic_sizes(tmp_path, request, library, inductor):
    if not inductor:
        request.getfixturevalue("inductor_settings")
    if library == "torchao":
        model = with_torchao(lambda q: q.Int8WeightOnlyConfig())
    else:
        model = with_bitsandbytes(tmp_path, sizes=dict(num_hidden_layers=1, first_k_dense_replace=1))
    ids, _ = families.prompt()
    want = model.generate(ids, max_new_tokens=4)
    model.compile(backend="latentc", dynamic=True)
    with latentc.record() as reports:
        assert torch.equal(model.generate(ids, max_new_tokens=4), want)
    assert [(report.ops["mla_attention"], report.declined) for report in reports] == [(1, [])] * 2


@pytest.mark.parametrize(("family", "nested"), [("deepseek_v3", True), ("deepseek_v32", False)])
@pytest.mark.slow
def test_nf4_keeps_its_kernels_for_all_but_the_up_projection(tmp_path, family, nested):
    compiled = assert_lowered(with_bitsandbytes(tmp_path, family, bnb_4bit_use_double_quant=nested))
    assert compiled.aten_ops["eye"] <= 1


@pytest.mark.parametrize(
    ("config", "only"),
    [
        (lambda q: q.Int8WeightOnlyConfig(), "lm_head"),
        (lambda q: q.Float8WeightOnlyConfig(), ""),
        (lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)), ""),
        (lambda q: q.Int8DynamicActivationInt8WeightConfig(), "lm_head"),
    ],
)
@pytest.mark.quick("lm_head0")
def test_torchao(config, only):
    assert_lowered(with_torchao(config, only))


def test_a_packed_kernel_of_atens():
    model = families.build("deepseek_v3", **ONE_LAYER)
    up = model.model.layers[0].self_attn.kv_b_proj
    scales = up.weight.abs().amax(1) / 127
    codes = (up.weight / scales[:, None]).round().to(torch.int8)
    up.forward = lambda rows: torch._weight_int8pack_mm(rows.flatten(0, -2), codes, scales).view(*rows.shape[:-1], -1)
    assert_lowered(model)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_strict_raises_while_a_cache_is_expanded(family):
    model = with_torchao(lambda q: q.Int8DynamicActivationInt8WeightConfig(), "kv_b_proj", family)
    with pytest.raises(Exception, match="DeclinedError"):
        step_logits(model, torch.compile(model, backend="latentc", options={"strict": True}))


@pytest.mark.filterwarnings("error::latentc.DeclinedWarning")
@pytest.mark.slow
def test_compressed_tensors_modules_get_a_warning(tmp_path, inductor_settings):
    publish(tmp_path, "INT4", num_hidden_layers=1, first_k_dense_replace=0)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with pytest.raises(Exception, match=r"DeclinedWarning.*compressed-tensors.*latentc.from_pretrained"):
        step_logits(model, torch.compile(model, backend="latentc"))
    assert_lowered(latentc.from_pretrained(tmp_path, dtype=torch.float32))


@torch.library.custom_op("hub::fp8_product", mutates_args=())
def hub_product(rows: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return F.linear(rows, codes.to(rows.dtype))


hub_product.register_fake(lambda rows, codes: rows.new_empty(*rows.shape[:-1], len(codes)))


@pytest.mark.parametrize("name", ["kv_b_proj", "o_proj"])
@pytest.mark.quick("kv_b_proj")
def test_transformers_fp8_modules_get_a_warning(tmp_path, monkeypatch, inductor_settings, name):
    """Its kernel comes from the hub and needs a GPU, so an opaque op stands in."""
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", lambda rows, codes, *_, **__: hub_product(rows, codes))
    model = publish(tmp_path, **ONE_LAYER)
    attention = model.model.layers[0].self_attn
    plain = getattr(attention, name)
    setattr(attention, name, finegrained_fp8.FP8Linear(plain.in_features, plain.out_features, (128, 128)))
    getattr(attention, name).weight.copy_(plain.weight)
    with pytest.warns(latentc.DeclinedWarning, match="latentc.from_pretrained"):
        step_logits(model, torch.compile(model, backend="latentc"))
    assert_lowered(latentc.from_pretrained(tmp_path, dtype=torch.float32))
