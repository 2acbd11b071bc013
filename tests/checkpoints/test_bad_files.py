"""A checkpoint that cannot be read as its publisher meant is refused, with the tensor or the file at fault."""

import pytest
import torch

import latentc
from tests.checkpoints.published import SCHEMES, publish

pytestmark = pytest.mark.models
UP = "model.layers.0.self_attn.kv_b_proj.weight"
EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"


def without(*names):
    return lambda stored: [stored.pop(name) for name in names]


def changed(name, change):
    return lambda stored: stored.update({name: change(stored.get(name)).contiguous()})


FAULTS = {
    "no scales": ("block FP8", without(f"{UP}_scale_inv"), f"{UP} in model-.* has no scales"),
    "an expert without scales": ("INT4", without(f"{EXPERT}_scale"), f"{EXPERT}_packed in .* has no scales"),
    "transposed scales": (
        "block FP8", changed(f"{UP}_scale_inv", torch.t),
        rf"{UP}_scale_inv in .* has shape \[1, 4\]; expected \[4, 1\]",
    ),
    "an expert with too few scales": ("MXFP4", changed(f"{EXPERT}_scale", lambda s: s[:, :4]), f"{EXPERT}_scale in"),
    "integer scales": ("block FP8", changed(f"{UP}_scale_inv", torch.Tensor.int), "holds I32 values, which are no"),
    "floats with scales": ("block FP8", changed(UP, torch.Tensor.bfloat16), f"{UP} in .* holds BF16 values"),
    "another FP8": ("block FP8", changed(UP, lambda w: w.to(torch.float8_e5m2)), f"{UP} in .* holds F8_E5M2"),
    "too few codes": ("block FP8", changed(UP, lambda w: w[:256]), rf"{UP} in .* has shape \[256, 128\]"),
    "no expert": ("block FP8", without(EXPERT, f"{EXPERT}_scale_inv"), f"lacks {EXPERT}"),
    "no weight": ("block FP8", without(UP, f"{UP}_scale_inv"), f"lacks {UP}"),
    "no factor": ("NVFP4", without(f"{EXPERT}_global_scale"), f"{EXPERT}_packed in .* has no factor"),
    "reordered columns": ("INT4", changed(f"{EXPERT}_g_idx", lambda _: torch.zeros(256)), f"{EXPERT}_g_idx in"),
}  # fmt: skip


@pytest.mark.once
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_tensor_is_named(tmp_path, fault):
    scheme, edit, message = FAULTS[fault]
    publish(tmp_path, scheme, edit=edit)
    with pytest.raises(latentc.ModelError, match=message) as error:
        latentc.from_pretrained(tmp_path)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("quantised", [True, False])
@pytest.mark.parametrize("keep", [0, 40, -100])
def test_a_truncated_shard_is_named(tmp_path, keep, quantised):
    publish(tmp_path)
    shard = tmp_path / ("model-00002-of-00003.safetensors" if quantised else "plain/model.safetensors")
    shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(latentc.ModelError, match=f"{shard.name} is cut short"):
        latentc.from_pretrained(shard.parent)


def test_a_missing_shard_is_named(tmp_path):
    publish(tmp_path)
    (tmp_path / "model-00003-of-00003.safetensors").unlink()
    with pytest.raises(latentc.ModelError, match="model-00003-of-00003"):
        latentc.from_pretrained(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved_is_named(tmp_path, encoding):
    publish(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text(), encoding)
    with pytest.raises(latentc.ModelError, match=r"index\.json of .* is not JSON in UTF-8"):
        latentc.from_pretrained(tmp_path)


def int4_with(**changes):
    config = SCHEMES["INT4"]().config
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


@pytest.mark.parametrize(
    ("quantisation", "message"),
    [
        (lambda: {"quant_method": "awq", "bits": 4}, "quantised by 'awq'"),
        (lambda: {"quant_method": "fp8", "fmt": "e5m2"}, "FP8 weights in e5m2"),
        (lambda: {"quant_method": "fp8", "weight_block_size": [128]}, "not a valid one for fp8"),
        (lambda: {"quant_method": "fp8", "weight_block_size": [64, 64]}, "weight_scale_inv in .* expected"),
        (lambda: int4_with(symmetric=False), "asymmetric 4-bit int"),
        (lambda: int4_with(actorder="group"), "reordered"),
        (lambda: "fp8", "is a str"),
        (lambda: None, "has scales such as .* no quantization_config"),
    ],
)
def test_a_config_that_does_not_describe_the_files(tmp_path, quantisation, message):
    publish(tmp_path, config={"quantization_config": quantisation()})
    with pytest.raises(latentc.ModelError, match=message):
        latentc.from_pretrained(tmp_path)
