"""Writes tiny checkpoints as publishers lay them out, each beside a plain model that holds the same values."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests import families

FP8 = torch.float8_e4m3fn
# The latent and the rope part make 192 rows, so that one projection ends in a partial block.
SIZES = dict(
    hidden_size=256, intermediate_size=256, moe_intermediate_size=128, q_lora_rank=128, kv_lora_rank=128,
    qk_nope_head_dim=64, qk_rope_head_dim=64, v_head_dim=64,
)  # fmt: skip
LINEARS = r"^(?!.*(embed_tokens|lm_head|mlp\.gate\.|router|weights_proj|vision|projector))"
ROUTED = r"\.experts\."
NOT_ROUTED = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]


class Scheme(NamedTuple):
    config: dict
    which: str  # matches the names of the tensors that are quantised
    pack: Callable  # from a matrix to its tensors by name, and the values that they stand for


def block_fp8(powers_of_two=False):
    def pack(weight):
        rows, columns = (torch.arange(size) // 128 for size in weight.shape)
        scales = torch.tensor([[tile.abs().max() for tile in band.split(128, 1)] for band in weight.split(128)]) / 448
        # Blocks of a random matrix would all have nearly the same scale, and a mix-up would not show.
        scales *= 1 + 3 * torch.rand(scales.shape)
        scales = scales.log2().ceil().exp2() if powers_of_two else scales
        each = scales[rows[:, None], columns]
        codes = (weight / each).to(FP8)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each

    config = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])
    return Scheme(config | ({"scale_fmt": "ue8m0"} if powers_of_two else {}), LINEARS, pack)


def compressed(preset, layout, which=ROUTED, **changes):
    """Written and read back by compressed-tensors itself."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"]).model_copy(deep=True)
    scheme.format, scheme.weights = layout, scheme.weights.model_copy(update=changes)
    compressor, arguments = BaseCompressor.get_value_from_registry(layout), scheme.weights

    def pack(weight):
        groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
        low, high, state = groups.amin(-1), groups.amax(-1), {"weight": weight}
        if arguments.strategy == "tensor":
            low, high = low.min(), high.max()
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scales, _ = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
        stored = compressor.compress(state | {"weight_scale": scales}, scheme)
        return stored, compressor.decompress(dict(stored), scheme)["weight"].float()

    config = dict(
        quant_method="compressed-tensors", format=layout, quantization_status="compressed",
        config_groups={"group_0": scheme.model_dump(mode="json")},
        ignore=NOT_ROUTED if which == ROUTED else ["lm_head"],
    )  # fmt: skip
    return Scheme(config, which, pack)


def model_optimizer_nvfp4():
    inner = compressed("NVFP4A16", "nvfp4-pack-quantized")

    def pack(weight):
        stored, values = inner.pack(weight)
        factor = stored["weight_global_scale"].reciprocal().reshape(())
        named = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"], "weight_scale_2": factor}
        return named | {"input_scale": torch.ones(())}, values

    ignore = ["lm_head", "*self_attn*", "*shared_experts*", "model.layers.0.mlp*"]
    return Scheme(dict(quant_method="modelopt", quant_algo="NVFP4", ignore=ignore), ROUTED, pack)


SCHEMES = {
    "block FP8": block_fp8,
    "block FP8, powers of two": lambda: block_fp8(powers_of_two=True),
    "FP8 by channel": lambda: compressed("FP8_DYNAMIC", "float-quantized", LINEARS),
    "FP8 by tensor": lambda: compressed("FP8", "float-quantized", LINEARS),
    "INT4": lambda: compressed("W4A16", "pack-quantized", group_size=32),
    "INT4 everywhere": lambda: compressed("W4A16", "pack-quantized", LINEARS, group_size=32),
    "MXFP4": lambda: compressed("MXFP4A16", "mxfp4-pack-quantized"),
    "NVFP4": lambda: compressed("NVFP4A16", "nvfp4-pack-quantized", LINEARS),
    "NVFP4 of Model Optimizer": model_optimizer_nvfp4,
}


def _as_published(state, family):
    """Most publishers store each expert's matrices apart."""
    names = ("w1", "w3", "w2") if family == "kimi_linear" else ("gate_proj", "up_proj", "down_proj")
    for name in [name for name in state if name.endswith("experts.gate_up_proj") and family != "mistral4"]:
        prefix = name.removesuffix("gate_up_proj")
        if len(state[name]) != len(state[f"{prefix}down_proj"]):
            pytest.skip("this transformers gives weights to experts that no checkpoint has")
        for number, (gate_up, down) in enumerate(zip(state.pop(name), state.pop(f"{prefix}down_proj"), strict=True)):
            matrices = zip(names, (*gate_up.chunk(2), down), strict=True)
            state |= {f"{prefix}{number}.{part}.weight": matrix.clone() for part, matrix in matrices}
    return state


def _packed(scheme, tensor):
    """Tensors by what follows the weight's name, and the values."""
    if tensor.ndim == 2:
        parts, values = scheme.pack(tensor)
        return {leaf.removeprefix("weight") if "weight" in leaf else f".{leaf}": parts[leaf] for leaf in parts}, values
    parts, values = zip(*(_packed(scheme, matrix) for matrix in tensor), strict=True)
    return {suffix: torch.stack([each[suffix] for each in parts]) for suffix in parts[0]}, torch.stack(values)


def publish(folder, scheme="block FP8", family="deepseek_v3", edit=None, config=None, **sizes):
    """Fills `folder` with three shards, and returns the plain model. `edit` may change the tensors first."""
    torch.manual_seed(0)
    scheme, model, plain = SCHEMES[scheme](), families.build(family, **SIZES | sizes), folder / "plain"
    plain.mkdir()
    model.config.architectures = [type(model).__name__]
    model.config.to_json_file(plain / "config.json")
    values, stored = _as_published(model.state_dict(), family), {}
    for name, tensor in values.items():
        parts = {"": tensor}
        if tensor.ndim == 2 + name.endswith("proj") and re.search(scheme.which, name):
            parts, values[name] = _packed(scheme, tensor)
        for suffix, part in parts.items():
            stored[(name.removesuffix(".weight") if suffix.startswith(".") else name) + suffix] = part.contiguous()
    save_file(values, plain / "model.safetensors", {"format": "pt"})
    if edit:
        edit(stored)
    # Codes and their scales end up in different shards, as they do at a real shard's end.
    files = {name: f"model-{number % 3 + 1:05}-of-00003.safetensors" for number, name in enumerate(stored)}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    settings = json.loads((plain / "config.json").read_text()) | {"quantization_config": scheme.config}
    (folder / "config.json").write_text(json.dumps(settings | (config or {})))
    return type(model).from_pretrained(plain, dtype=torch.float32)


def step_logits(model, forward=None, steps=1):
    """Of the last of `steps` decode steps through `forward`, after an eager prefill."""
    ids, _ = families.prompt(4, 11 + steps, device=model.device)
    cache = families.cache_argument(model, transformers.StaticCache(config=model.config, max_cache_len=16))
    model(ids[:, :11], **cache)
    for token in ids[:, 11:].split(1, 1):
        logits = (model if forward is None else forward)(token.contiguous(), **cache).logits
    return logits[:, -1].float().cpu()


def relative_error(got, want):
    """Of the median row, since rounding may turn a router's choice in one."""
    return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).median())


def tensor_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)
