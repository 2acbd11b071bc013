"""`latentc explain`, on real sizes and on configs that are wrong."""

import json
import re

import pytest
import torch
import transformers

import latentc
from latentc import Declined
from latentc.__main__ import main
from latentc.driver.options import Options
from latentc.integrations import alike_layers
from latentc.integrations.weightless import load_config
from latentc.kernels import triton_internals
from latentc.testing import Rewritten
from tests import families
from tests.checkpoints.published import publish, step_logits, tensor_bytes

V3 = {"model_type": "deepseek_v3", "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def same_verbosity(monkeypatch):
    monkeypatch.setattr(transformers.logging, "set_verbosity", lambda level: None)


@pytest.fixture
def explain(tmp_path, capsys):
    def run(config, *flags):
        (tmp_path / "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        main(["explain", str(tmp_path), *flags])
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in flags else out

    return run


def kernels(layer, op):
    return " ".join(kernel for match in layer["matched"] if match["op"] == op for kernel in match["kernels"])


@pytest.mark.models
@pytest.mark.slow
def test_each_layer_of_v32_at_its_real_sizes(explain):
    found = explain({"model_type": "deepseek_v32", "num_hidden_layers": 2, "first_k_dense_replace": 1}, "--json")
    assert found["ops"] == {"kv_update": 4, "indexer_topk": 2, "sparse_attention": 2, "moe": 1}
    first, second = found["layers"]
    assert (first["module"], second["module"]) == ("model.layers.0", "model.layers.1")
    assert "select_topk" in kernels(first, "indexer_topk")
    assert not kernels(first, "moe") and "experts" in kernels(second, "moe")
    # 5.17 stores keys and values for each of 128 heads.
    row = 128 * (192 + 128) if transformers.__version__.startswith("5.17.") else 512 + 64
    assert first["cache_bytes_per_token"] == 2 * (row + 128) == found["cache_bytes_per_token"] / 2


@pytest.mark.slow
def test_layers_that_are_alike_are_printed_once(explain):
    text = explain(V3 | {"num_hidden_layers": 2}, "--queries", "512", "--batch", "3", "--dtype", "float32")
    assert "model.layers.0-1: 2,304 cache bytes a token" in text
    assert text.count("mla_attention, expanded form, from modeling_deepseek_v3.py:") == 1
    assert "q f32[3, 512, 128, 128]" in text


@pytest.mark.parametrize(
    ("card", "lacks", "note"),
    [("H200", {}, None), ("a100", {}, "this card is sm_80"), ("h100", {"mbarrier": None}, "Gluon.*has no mbarrier")],
)
@pytest.mark.quick("h100")
def test_the_hopper_schedules_give_way_and_the_report_says_so(card, lacks, note, explain, monkeypatch):
    spellings = triton_internals._gluon_spellings() | lacks
    monkeypatch.setattr(triton_internals, "_gluon_spellings", lambda: spellings)
    found = explain(V3, "--json", "--card", card)
    assert ("hopper" in kernels(found["layers"][0], "mla_attention")) == (note is None)
    assert [bool(re.search(f"portable schedules.*{note}", text)) for text in found["notes"]] == [True] * bool(note)


def test_a_decline_is_shown_under_its_layer(explain, monkeypatch):
    def refuse(graph, context):
        (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.scaled_dot_product_attention.default)
        context.declined.append(Declined.at(node, "attention", "it is a test"))

    monkeypatch.setattr(Options, "parse", lambda: Options(passes=[refuse]))
    text = explain(V3)
    assert re.search(r"model.layers.0: .*\n  declined attention at modeling_deepseek_v3.py:\d+: it is a test", text)


@pytest.mark.slow
def test_a_sliding_window_adds_no_bytes_once_it_is_full(explain):
    found = explain(families.build("dots3_note").config.to_dict(), "--json", "--context", "64")
    assert [layer["cache_bytes_per_token"] for layer in found["layers"]] == [4 * (64 + 16 + 32), 0]


def test_a_model_without_latent_attention(explain):
    text = explain({"model_type": "llama", "num_hidden_layers": 1})
    assert "model.layers.0: 16,384 cache bytes a token\n  no latent attention" in text


def test_a_hub_name_is_fetched(tmp_path, monkeypatch):
    (tmp_path / "cached").write_text(json.dumps(V3))
    files = {("someone/model", "config.json"): tmp_path / "cached"}
    monkeypatch.setattr(transformers.utils, "cached_file", lambda *name: files[name])
    assert load_config("someone/model")[0].num_hidden_layers == 1
    with pytest.raises(ValueError, match=r"someone/other is no file or folder, and its config\.json could not be"):
        load_config("someone/other")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(encoding, tmp_path):
    (tmp_path / "v3.json").write_text(json.dumps(V3, indent=2), encoding, newline="\r\n")
    assert load_config(str(tmp_path / "v3.json"))[0].num_hidden_layers == 1


def test_a_checkpoint_with_its_own_type_code_and_quantisation(tmp_path):
    config = V3 | dict(model_type="own", architectures=["DeepseekV3ForCausalLM"], auto_map={"AutoConfig": "own.Own"})
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    (tmp_path / "own.py").write_text("raise SystemExit('the code of the checkpoint ran')")
    loaded, notes = load_config(str(tmp_path))
    assert type(loaded) is transformers.DeepseekV3Config and len(notes) == 2


HUB_KERNELS = {
    "attn_implementation": "kernels-community/flash-attn",
    "_attn_implementation": "flash_attention_2",
    "_attn_implementation_internal": "flash_attention_2",
    "experts_implementation": "sonicmoe",
    "_experts_implementation_internal": "sonicmoe",
    "configuration_files": ["config.4.0.0.json"],
}


@pytest.mark.models
@pytest.mark.once
def test_a_config_chooses_no_kernel(explain):
    config = V3 | {"first_k_dense_replace": 0, "return_dict": False} | HUB_KERNELS
    assert explain(config, "--json")["ops"] == {"kv_update": 1, "mla_attention": 1, "moe": 1}


@pytest.mark.models
def test_nor_does_a_sub_config_of_a_checkpoint(tmp_path):
    families.build("kimi_k25", num_hidden_layers=1).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= HUB_KERNELS | {name: config[name] | HUB_KERNELS for name in ("text_config", "vision_config")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = latentc.from_pretrained(tmp_path).config
    assert {part._attn_implementation for part in (loaded, loaded.text_config, loaded.vision_config)} == {"sdpa"}
    assert loaded.text_config._experts_implementation in ("auto", "grouped_mm")


def test_a_failure_in_any_later_step_is_one_line(explain, monkeypatch):
    def fail(*_):
        raise OverflowError("two\nlines")

    monkeypatch.setattr("latentc.integrations.weightless.cache_bytes", fail)
    with pytest.raises(SystemExit, match=r"\Alatentc: cannot explain .*: OverflowError: two lines\Z"):
        explain(V3)


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.mark.parametrize("scheme", ["block FP8", "MXFP4"])
@pytest.mark.slow
def test_a_quantised_config_is_explained_as_it_loads(scheme, tmp_path, capsys):
    publish(tmp_path, scheme)
    main(["explain", str(tmp_path), "--json", "--context", "16"])
    found, model = json.loads(capsys.readouterr().out), latentc.from_pretrained(tmp_path)
    compiled = Rewritten(model)
    step_logits(model, compiled)
    assert found["ops"] == compiled.ops and found["weight_formats"] == ["mxfp4" if scheme == "MXFP4" else "fp8_block"]
    assert found["weight_bytes"] == pytest.approx(tensor_bytes(model.state_dict().values()), rel=0.01)
    assert "packed_experts" in kernels(found["layers"][1], "moe") and "from_pretrained" in found["notes"][0]


def test_bytes_and_cards(explain):
    config = V3 | {"first_k_dense_replace": 0, "quantization_config": FP8}
    text = explain(config, "--card", "rtx5090", "--batch", "128", "--context", "163840")
    # 257 experts of 44M and an attention of 187M at a byte each, and 1,853M in 16 bits; 1,152 bytes a token.
    assert "The weights take 14.2 GiB, and the cache 22.5 GiB: at least 2 cards of 32.0 GiB." in text
    assert "with fp8_block weights" in text


def test_a_format_that_cannot_be_loaded_is_declined(explain):
    text = explain(V3 | {"quantization_config": {"quant_method": "awq"}})
    assert re.search("declined weights at config.json: .* by 'awq'", text) and "1 declined" in text
    assert "The weights take" not in text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (b"", "is empty"),
        (b'{"model_type": "deepseek_v3",\n}', "is not JSON: .*line 2 column 1"),
        (b'{"name": "caf\xe9"}', "is not JSON: byte 13 is not utf-8 text"),
        (b"[]", "holds a list"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="endless brackets"),
        pytest.param(b'{"a": ' + b"[" * 200 + b"]" * 200 + b"}", "nested too deeply", id="deep lists"),
        pytest.param(b'{"a": ' + b"9" * 5000 + b"}", "a number of thousands of digits", id="a long number"),
        ({"model_type": ["llama"]}, r"model_type \['llama'\], unknown"),
        ({"model_type": "own", "architectures": ["AutoVideoProcessor"]}, "(AutoVideoProcessor|'own', unknown)"),
        ({"model_type": "detr", "backbone": "someone/model"}, "backbone, which transformers would look up"),
        (V3 | {"num_hidden_layers": 10**9}, "num_hidden_layers 1000000000, and more than 1,024"),
        (V3 | {"num_hidden_layers": -1}, "negative"),
        (V3 | {"num_labels": 10**9}, "num_labels 1000000000"),
        (V3 | {"kv_lora_rank": 10**9}, "kv_lora_rank 1000000000"),
        (V3 | {"hidden_size": 10**30}, "cannot build a deepseek_v3"),
        (V3 | {"dtype": {"a": 1}}, "cannot build a deepseek_v3"),
        ({}, 'has no "model_type"'),
        ({"model_type": "deepseek_v9"}, "'deepseek_v9', unknown to transformers"),
        ({"model_type": "vit"}, "no model that generates text"),
        (V3 | {"kv_lora_rank": "wide"}, "not a valid deepseek_v3 config.*kv_lora_rank"),
        (V3 | {"kv_lora_rank": -1}, "cannot build a deepseek_v3.*negative"),
        (V3 | {"hidden_act": "SILU"}, "hidden_act is 'SILU', unknown"),
        (V3 | {"dtype": "int8"}, "int8"),
    ],
)
def test_a_bad_config_is_one_line(config, message, explain):
    with pytest.raises(SystemExit, match=rf"\Alatentc: [^\n]*{message}[^\n]*\Z"):
        explain(config)


@pytest.mark.parametrize(("name", "message"), [("", "has no config.json"), ("gone.json", "there is no file or folder")])
def test_a_missing_config_is_one_line(name, message, tmp_path):
    with pytest.raises(SystemExit, match=rf"\Alatentc: [^\n]*{message}[^\n]*\Z"):
        main(["explain", str(tmp_path / name)])


PATTERNS = {
    "dense, then experts": {"model_type": "deepseek_v3", "num_hidden_layers": 7, "first_k_dense_replace": 2},
    "shared indexers": {
        "model_type": "glm_moe_dsa", "num_hidden_layers": 9, "indexer_types": ["full", "shared"] * 4 + ["full"],
    },
    "linear attention between": {"model_type": "kimi_linear", "num_hidden_layers": 10},
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("config", PATTERNS.values(), ids=PATTERNS)
def test_tracing_one_layer_of_each_kind_tells_the_same_as_tracing_all(config, explain, monkeypatch):
    repeats_in, skipped = alike_layers.repeats_in, []
    monkeypatch.setattr(alike_layers, "repeats_in", lambda decoder: skipped.append(repeats_in(decoder)) or skipped[0])
    short = explain(config, "--json")
    monkeypatch.setattr(alike_layers, "repeats_in", lambda decoder: {})
    assert skipped[0] and short == explain(config, "--json")
