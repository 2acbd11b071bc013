"""Times the `moe` op against transformers' expert forms under Inductor: python -m benchmarks.moe

One MoE layer of DeepSeek-V2-Lite in bf16 with random weights: routed and shared experts, given the router's choice.
Each contender is replayed as a CUDA graph with the L2 cache flushed.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Moe

import latentc

from . import timing
from .models import V2_LITE

TOKENS = (1, 32, 4096)
# Name: transformers' form, the backend, and Inductor's mode.
CONTENDERS = {
    "latentc": ("grouped_mm", "latentc", None),
    "grouped_mm": ("grouped_mm", "inductor", None),
    "batched_mm": ("batched_mm", "inductor", None),
    "batched_mm, tuned": ("batched_mm", "inductor", {"coordinate_descent_tuning": True}),
}
# batched_mm copies 104 MB of weights a token, so it cannot take a long batch.
MOST_BATCHED_TOKENS = 32
ERROR_LIMIT = 0.012


def build_layer(form: str) -> Any:
    torch.manual_seed(0)
    config = transformers.DeepseekV2Config(**V2_LITE, experts_implementation=form)
    with torch.device("cuda"):
        layer = DeepseekV2Moe(config).bfloat16()
    for weight in layer.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    return layer


def experts_of(layer: Any) -> Callable[..., Tensor]:
    return lambda hidden, ids, weights: layer.experts(hidden, ids, weights) + layer.shared_experts(hidden)


def job(name: str, tokens: int) -> timing.Job:
    form, backend, options = CONTENDERS[name]
    layer = build_layer(form)
    hidden = torch.randn(tokens, layer.config.hidden_size, device="cuda").bfloat16()
    _, weights, ids = layer.gate(hidden)
    compiled = torch.compile(experts_of(layer), backend=backend, dynamic=False, options=options)
    with latentc.record() as reports:
        out = compiled(hidden, ids, weights)
    if backend == "latentc" and reports[0].ops != {"moe": 1}:
        raise AssertionError(str(reports[0]))
    want = experts_of(layer)(hidden, ids, weights).float()
    error = float((out - want).norm() / want.norm())
    if not error < ERROR_LIMIT:
        raise AssertionError(f"the result differs from eager by {error}")
    graph = timing.capture(lambda: compiled(hidden, ids, weights))
    yield
    microseconds = timing.replay_microseconds(graph)
    return {"microseconds": microseconds, "relative_error": error, "launches": timing.launches(graph.replay)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--json", type=Path, help="also write the results, with each launch, to this file")
    parser.add_argument("--launches", action="store_true", help="also print each launch, with a warm L2 cache")
    given = parser.parse_args()
    jobs = [
        (name, tokens)
        for tokens in given.tokens
        for name, (form, *_) in CONTENDERS.items()
        if form != "batched_mm" or tokens <= MOST_BATCHED_TOKENS
    ]
    results = dict(zip(jobs, timing.in_turn(job, jobs), strict=True))
    print(f"{timing.machine()}, transformers {transformers.__version__}")
    for (name, tokens), result in results.items():
        if "error" in result:
            print(f"{tokens:5} tokens  {name:18} failed: {result['error']}")
            continue
        ratio = result["microseconds"] / results["latentc", tokens].get("microseconds", torch.nan)
        figures = f"{result['microseconds']:8.1f} us  {ratio:5.2f}x latentc's time  {len(result['launches'])} launches"
        print(f"{tokens:5} tokens  {name:18} {figures}")
        if given.launches:
            print("      " + "; ".join(f"{kernel[:30]} {time:.1f}" for kernel, time in result["launches"]))
    if given.json:
        given.json.write_text(json.dumps([{"name": n, "tokens": t} | r for (n, t), r in results.items()], indent=1))
    if any("error" in result for result in results.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
