"""A published checkpoint stays packed from its files to the kernels, and computes what its values say."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import latentc
from latentc.driver.plain_steps import plain_step
from latentc.ir import Moe, Project
from latentc.testing import Rewritten
from tests import families
from tests.checkpoints.published import SCHEMES, publish, relative_error, step_logits, tensor_bytes

pytestmark = pytest.mark.models
V32 = dict(scheme="block FP8, powers of two", family="deepseek_v32", index_head_dim=128)


def tolerance(scheme):
    """compressed-tensors rounds the values of 4-bit floats to bf16."""
    return 0.02 if "NVFP4" in scheme else 1e-4


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_format_loads_packed(tmp_path, scheme):
    plain = publish(tmp_path, scheme)
    model, info = latentc.from_pretrained(tmp_path, dtype=torch.float32, output_loading_info=True)
    assert type(model) is type(plain) and not any(info.values())
    assert relative_error(step_logits(model), step_logits(plain)) < tolerance(scheme)
    on_disk = [tensor for path in tmp_path.glob("*.safetensors") for tensor in load_file(path).values()]
    assert tensor_bytes(model.state_dict().values()) <= tensor_bytes(on_disk)


@pytest.mark.parametrize("how", [V32, *({"scheme": s} for s in ("block FP8", "INT4", "MXFP4", "NVFP4"))], ids=str)
@pytest.mark.slow
def test_a_decode_step_never_unpacks_a_weight(tmp_path, how):
    plain = publish(tmp_path, **how)
    model = latentc.from_pretrained(tmp_path, dtype=torch.float32)
    compiled = Rewritten(model)
    assert relative_error(step_logits(model, compiled), step_logits(plain)) < tolerance(how["scheme"])
    ops = compiled.ops
    assert len(compiled.graphs) == 1 and not compiled.declined and not ops["dequantise"]
    assert ops["mla_attention"] + ops["sparse_attention"] == 2 and ops["moe"] == 1
    assert compiled.calls(Moe)[0]["shared_gate_weight"] is not None
    assert plain_step(compiled.graphs[0]) is not None
    # The two projections that start an attention, like an MLP's first two, are one launch.
    joined = sum(len(call["weights"]) > 1 for call in compiled.calls(Project))
    assert joined == 0 if how["scheme"] in ("INT4", "MXFP4") else joined >= 3


@pytest.mark.smoke
@pytest.mark.slow
def test_generate_with_inductor_and_dynamic_sizes(tmp_path):
    plain = publish(tmp_path, num_hidden_layers=1, first_k_dense_replace=0)
    model, (ids, _) = latentc.from_pretrained(tmp_path, dtype=torch.float32), families.prompt()
    model.compile(backend="latentc", dynamic=True, fullgraph=True)
    with latentc.record() as reports:
        got = model.generate(ids, max_new_tokens=3)
    assert torch.equal(got, plain.generate(ids, max_new_tokens=3))
    assert all(r.ops["mla_attention"] == r.ops["moe"] == 1 and not r.ops["dequantise"] for r in reports) and reports


@pytest.mark.once
@pytest.mark.parametrize("family", ["glm_moe_dsa", "kimi_k25", "longcat_flash", "mistral4", "kimi_linear"])
@pytest.mark.quick("kimi_k25", "longcat")
def test_other_families(tmp_path, family):
    sizes = {"glm_moe_dsa": {"index_head_dim": 128}, "longcat_flash": {"head_dim": 64}}.get(family, {})
    plain, (ids, _) = publish(tmp_path, family=family, **sizes), families.prompt()
    model = latentc.from_pretrained(tmp_path, dtype=torch.float32)
    assert relative_error(model(ids).logits, plain(ids).logits) < 1e-4


def test_a_kimi_k2_config_gets_the_native_class_and_its_code_does_not_run(tmp_path):
    remote = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    plain = publish(tmp_path, config={"model_type": "kimi_k2", "auto_map": remote})
    (tmp_path / "remote.py").write_text("raise SystemExit('remote code ran')")
    model = latentc.from_pretrained(tmp_path, dtype=torch.float32, trust_remote_code=True)
    assert type(model) is transformers.DeepseekV3ForCausalLM
    assert relative_error(step_logits(model), step_logits(plain)) < 1e-4


def test_a_layer_for_drafting_that_the_model_lacks_is_left_out(tmp_path):
    def add_layer(stored):
        stored |= {
            name.replace("layers.1.", "layers.2."): stored[name].clone() for name in stored if "layers.1." in name
        }

    plain = publish(tmp_path, edit=add_layer)
    model = latentc.from_pretrained(tmp_path, dtype=torch.float32, device_map="auto")
    assert relative_error(step_logits(model), step_logits(plain)) < 1e-4


def test_an_unquantised_checkpoint_passes_through(tmp_path):
    plain = families.build("deepseek_v3")
    plain.save_pretrained(tmp_path)
    model = latentc.from_pretrained(str(tmp_path), dtype=torch.float32, attn_implementation="eager", use_cache=False)
    assert [type(module) for module in model.modules()] == [type(module) for module in plain.modules()]
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert model.config._attn_implementation == "eager" and not model.config.use_cache


@pytest.mark.parametrize("scheme", ["block FP8", "NVFP4"])
def test_a_dtype_applies_to_activations_and_leaves_codes_and_scales(tmp_path, scheme):
    plain = publish(tmp_path, scheme)
    wide = latentc.from_pretrained(tmp_path, dtype=torch.float32)
    stored = {name: tensor.clone() for name, tensor in wide.model.layers[1].mlp.experts.state_dict().items()}
    for model in (latentc.from_pretrained(tmp_path, dtype=torch.bfloat16), wide.to(torch.bfloat16)):
        for name, tensor in model.model.layers[1].mlp.experts.state_dict().items():
            assert tensor.dtype == stored[name].dtype and torch.equal(tensor.float(), stored[name].float())
        assert model.dtype == torch.bfloat16 and relative_error(step_logits(model), step_logits(plain)) < 0.05


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_device_map(tmp_path, place):
    pytest.importorskip("accelerate")
    plain, (ids, _) = publish(tmp_path), families.prompt()
    places = {f"model.{name}": "cpu" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    places |= {"lm_head": "cpu", "model.layers.1": place}
    model = latentc.from_pretrained(tmp_path, dtype=torch.float32, device_map=places, offload_folder=tmp_path / "off")
    assert relative_error(model(ids).logits, plain(ids).logits) < 1e-4


@pytest.mark.slow
def test_an_adapter_on_packed_weights(tmp_path):
    peft = pytest.importorskip("peft")
    models = [publish(tmp_path), latentc.from_pretrained(tmp_path, dtype=torch.float32)]
    for model in models:
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=4, target_modules=["kv_b_proj", "o_proj"], init_lora_weights=False)
        peft.inject_adapter_in_model(settings, model)
    plain, model = models
    model.load_state_dict({name: value for name, value in plain.state_dict().items() if "lora" in name}, strict=False)
    compiled = Rewritten(model)
    assert relative_error(step_logits(model, compiled), step_logits(plain)) < 1e-4
    assert compiled.ops["mla_attention"] == 2 and not compiled.ops["dequantise"]


def test_packed_weights_refuse_gradients_and_the_remedy_works(tmp_path):
    publish(tmp_path)
    model, rows = latentc.from_pretrained(tmp_path, dtype=torch.float32), torch.randn(1, 3, 256, requires_grad=True)
    with torch.enable_grad(), pytest.raises(RuntimeError, match=r"torch\.no_grad"):
        model(inputs_embeds=rows)
    assert model(inputs_embeds=rows).logits.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("how", [V32, *({"scheme": s} for s in ("block FP8", "INT4", "MXFP4", "NVFP4"))], ids=str)
def test_on_a_gpu_with_cuda_graphs(tmp_path, how):
    plain = publish(tmp_path, **how)
    model = latentc.from_pretrained(tmp_path, dtype=torch.bfloat16, device_map="cuda")
    with latentc.record() as reports:
        got = step_logits(model, torch.compile(model, backend="latentc", mode="reduce-overhead"), steps=4)
    want = step_logits(plain, steps=4)
    assert relative_error(got, want) < 2 * relative_error(step_logits(plain.bfloat16(), steps=4), want)
    assert {op.runs_on for op in reports[0].rewrites} == {"triton"} and not reports[0].declined
