"""Writes a block-FP8 DeepSeek-V3.2 as it is published, loads it and checks `generate`: python -m benchmarks.checkpoint

It has the real layers' sizes and four of them, the last with all 256 experts. The weights are random. It needs 18 GB
of disk and about 70 GiB of GPU memory. `benchmarks.whole_calls` can time the files that `--keep` leaves.
"""

import argparse
import copy
import gc
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

import latentc
from latentc.integrations.hf import CACHE_KEYWORD

from . import timing
from .generate import Watch
from .published import CALLS

CONFIG, BATCH, PROMPT = CALLS["F1"]
BLOCK, FP8, FP8_MAX = 128, torch.float8_e4m3fn, 448
UNQUANTISED = re.compile(r"embed_tokens|lm_head|mlp\.gate\.|weights_proj")
SHARD_BYTES, CHECKED_STEPS, REFERENCE_CHUNK = 4 << 30, 32, 512


def published_tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Views of the model's own, with each expert's matrices apart."""
    for name, tensor in model.state_dict().items():
        prefix, _, stacked = name.rpartition("experts.")
        if tensor.ndim < 3:
            yield name, tensor
            continue
        parts = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else [stacked]
        for number, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{prefix}experts.{number}.{part}.weight", matrix


def quantise_(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns codes and power-of-two scales, and leaves their values in `weight`, which holds them exactly."""
    rows, columns = weight.shape
    tiles = F.pad(weight.float(), (0, 0, 0, -rows % BLOCK)).view(-1, BLOCK, columns // BLOCK, BLOCK)
    scales = (tiles.abs().amax((1, 3), keepdim=True) / FP8_MAX).log2().ceil().exp2()
    codes = (tiles / scales).to(FP8)
    weight.copy_((codes.float() * scales).view(-1, columns)[:rows])
    return codes.view(-1, columns)[:rows], scales[:, 0, :, 0]


def draw() -> Any:
    """Every call gives the same weights."""
    torch.manual_seed(0)
    config = transformers.DeepseekV32Config(**copy.deepcopy(CONFIG))
    del config.quantization_config
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


def is_quantised(name: str, tensor: Tensor) -> bool:
    return tensor.ndim == 2 and not UNQUANTISED.search(name)


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    shards: list[dict[str, Tensor]] = [{}]
    for name, tensor in published_tensors(draw()):
        if sum(stored.nbytes for stored in shards[-1].values()) > SHARD_BYTES:
            shards.append({})
        if is_quantised(name, tensor):
            tensor, scales = quantise_(tensor)
            shards[-1][f"{name}_scale_inv"] = scales.cpu()
        shards[-1][name] = tensor.cpu()
    files = {}
    for number, shard in enumerate(shards, 1):
        files |= dict.fromkeys(shard, file := f"model-{number:05}-of-{len(shards):06}.safetensors")
        save_file({name: tensor.contiguous() for name, tensor in shard.items()}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


class Linears(torch.overrides.TorchFunctionMode):
    """Weights take their rows' type. For a product with one of `rounding`, each 128 values are scaled into e4m3."""

    def __init__(self, rounding: set[int]) -> None:
        super().__init__()
        self.rounding = rounding

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear:
            rows, weight, *bias = args
            if weight.untyped_storage().data_ptr() in self.rounding:
                groups = rows.float().unflatten(-1, (-1, BLOCK))
                scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / FP8_MAX
                rows = ((groups / scales).to(FP8).float() * scales).flatten(-2).to(rows.dtype)
            wide = torch.promote_types(rows.dtype, weight.dtype)
            args = rows.to(wide), weight.to(wide), *bias
        if function is F.layer_norm:
            kwargs = {name: each.to(args[0].dtype) if torch.is_tensor(each) else each for name, each in kwargs.items()}
        return function(*args, **kwargs or {})


def eager_logits(model: Any, ids: Tensor, dtype: torch.dtype, rounding: set[int]) -> Tensor:
    """Of the last `CHECKED_STEPS` tokens of one sequence."""
    cache = {CACHE_KEYWORD: transformers.DynamicCache(config=model.config)}
    rows = model.get_input_embeddings()(ids[None]).to(dtype)
    with Linears(rounding):
        for chunk in (*rows[:, :-CHECKED_STEPS].split(REFERENCE_CHUNK, 1), rows[:, -CHECKED_STEPS:]):
            logits = model(inputs_embeds=chunk, logits_to_keep=CHECKED_STEPS, **cache).logits
    return logits[0].float()


def run(folder: Path) -> None:
    write(folder)
    gc.collect()
    torch.cuda.empty_cache()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    model = latentc.from_pretrained(folder, device_map="cuda")
    held, stored = torch.cuda.memory_allocated() - before, sum(f.stat().st_size for f in folder.glob("*.safetensors"))
    print(
        f"loaded in {time.perf_counter() - start:.0f} s; {held / 1e9:.2f} GB, {held / stored:.3f}x the files",
        flush=True,
    )

    model.generation_config.eos_token_id = None
    ids = torch.randint(10000, (BATCH, PROMPT), device="cuda")
    with latentc.record() as reports:
        tokens = latentc.optimize(model).generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=CHECKED_STEPS + 1, do_sample=False,
            logits_processor=[checked := Watch(CHECKED_STEPS)],
        )  # fmt: skip
    if not reports or any(report.declined or report.ops["sparse_attention"] != 1 for report in reports):
        sys.exit("FAILED: not all lowered\n" + "\n".join(map(str, reports)))
    # The references need the card's memory.
    latentc.optimize(model).to("meta")
    torch.cuda.empty_cache()
    check(tokens[0, :-1], torch.stack(checked.logits[1:])[:, 0])


def check(ids: Tensor, ours: Tensor) -> None:
    plain, quantised = draw(), set()
    for name, tensor in published_tensors(plain):
        if is_quantised(name, tensor):
            quantise_(tensor)
            quantised.add(tensor.untyped_storage().data_ptr())
    right = eager_logits(plain, ids, torch.float32, set())
    others = [eager_logits(plain, ids, plain.dtype, rounding) for rounding in (quantised, set())]
    errors = [float((logits - right).norm() / right.norm()) for logits in (ours, *others)]
    print("error to the dequantised model in fp32: {:.3f}; 8-bit activations {:.3f}; bf16 {:.3f}".format(*errors))
    if not errors[0] <= errors[1]:
        sys.exit("FAILED: wrong logits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write the checkpoint here")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("needs a CUDA device")
    print(f"{timing.machine()}, transformers {transformers.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        run(options.keep or Path(folder))


if __name__ == "__main__":
    main()
