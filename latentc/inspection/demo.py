"""Compiles a small stock DeepSeek-V3 with random weights, checks it and times it."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from ..integrations.hf import cache_argument
from .report import record

# Two layers with V3's head sizes.
SIZES = dict(
    vocab_size=1024, hidden_size=512, intermediate_size=1024, num_hidden_layers=2, first_k_dense_replace=2,
    num_attention_heads=32, num_key_value_heads=32, q_lora_rank=256, max_position_embeddings=8192,
)  # fmt: skip
CHUNK, STEPS = 250, 5


def step_milliseconds(step: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step().cpu()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


@torch.no_grad()
def run_demo() -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype, batch, cached = ("cuda", torch.bfloat16, 16, 8000) if on_gpu else ("cpu", torch.float32, 1, 2000)
    tolerance = 3e-2 if on_gpu else 1e-4
    torch.manual_seed(0)
    config = transformers.DeepseekV3Config(**SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
    ids = torch.randint(config.vocab_size, (batch, cached + 1), device=device)

    def decoder(forward: Callable[..., Any]) -> Callable[[], torch.Tensor]:
        cache = cache_argument(model, transformers.StaticCache(config=config, max_cache_len=cached + 8 * STEPS))
        for chunk in ids[:, :cached].split(CHUNK, 1):
            model(chunk, logits_to_keep=1, **cache)
        token = ids[:, cached:].contiguous()
        return lambda: forward(token, **cache).logits[:, -1].float()

    name = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"DeepSeek-V3, 2 small layers, {dtype}, on {name}: decoding {batch} x {cached} cached tokens. Compiling...\n")
    eager, compiled = decoder(model), decoder(torch.compile(model, backend="latentc", mode="reduce-overhead"))
    with record() as reports:
        errors = [float((compiled() - (right := eager())).norm() / right.norm()) for _ in range(3)]
    print(*reports, sep="\n")
    print(f"\nLogits differ from eager by {max(errors):.1e} (relative; limit {tolerance:.0e})")
    if not all(error <= tolerance for error in errors):
        sys.exit("The compiled model does not agree with eager.")
    slow, fast = step_milliseconds(eager), step_milliseconds(compiled)
    print(f"eager    {slow:8.2f} ms a step\nlatentc  {fast:8.2f} ms a step, {slow / fast:.1f}x as fast")


if __name__ == "__main__":
    run_demo()
