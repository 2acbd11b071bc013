"""Checks and times stock transformers models: python -m benchmarks.models [E1 E2 ...]

The layers have their real sizes, but there are fewer of them and the bf16 weights are random. Decode runs on a
filled StaticCache under mode="reduce-overhead".
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import latentc
from latentc.hf import CACHE_KEYWORD

from . import timing

V2_LITE = dict(
    hidden_size=2048, intermediate_size=10944, moe_intermediate_size=1408, num_attention_heads=16,
    num_key_value_heads=16, q_lora_rank=None, n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6,
    first_k_dense_replace=1, num_hidden_layers=4, vocab_size=102400,
)  # fmt: skip
TWO_DENSE_LAYERS = dict(num_hidden_layers=2, vocab_size=8192)
# The room that a filled cache keeps for the timed steps.
HEADROOM = 256
# Of a dense model's median row of logits against eager, both in bf16.
ERROR_LIMIT = 0.05


class Workload(NamedTuple):
    config: str
    sizes: dict[str, Any]
    batch: int
    context: int
    peers: tuple[str, ...] = ("inductor",)
    decode: bool = True
    live: int | None = None  # cached tokens, if the cache is not filled


WORKLOADS = {
    "E1": Workload("DeepseekV2Config", V2_LITE, 32, 4096),
    "E2": Workload("DeepseekV2Config", V2_LITE, 1, 32768),
    "E3": Workload("DeepseekV3Config", TWO_DENSE_LAYERS, 8, 8192),
    "E4": Workload("DeepseekV32Config", TWO_DENSE_LAYERS, 4, 16384),
    "E5": Workload("DeepseekV32Config", TWO_DENSE_LAYERS, 1, 8192, ("eager",), decode=False),
    "E6": Workload("DeepseekV32Config", TWO_DENSE_LAYERS, 1, 32768, (), decode=False),
    "E7": Workload("DeepseekV32Config", TWO_DENSE_LAYERS, 1, 131072, (), decode=False),
    "L1": Workload("DeepseekV2Config", V2_LITE, 1, 1024, (), live=500),
    "L2": Workload("DeepseekV2Config", V2_LITE, 1, 131072, (), live=500),
}


def build_model(workload: Workload) -> Any:
    torch.manual_seed(0)
    config = getattr(transformers, workload.config)(max_position_embeddings=131072, **workload.sizes)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(1000, (batch, length), device="cuda")


def _state(cache: Any) -> Iterator[Tensor]:
    for layer in cache.layers:
        for held in vars(layer).values():
            yield from (t for t in (held.values() if isinstance(held, dict) else [held]) if isinstance(t, Tensor))


def set_length(cache: Any, length: int) -> None:
    for counter in _state(cache):
        if not counter.is_floating_point():
            counter.fill_(length)


def filled_cache(model: Any, workload: Workload) -> Any:
    """Rows of unit variance, like the normalised latents of a real prompt."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=workload.context)
    model(tokens(workload.batch, 1), **{CACHE_KEYWORD: cache})
    for rows in _state(cache):
        if rows.is_floating_point():
            rows.normal_()
    return cache


def _distance(logits: Tensor, right: Tensor) -> float:
    return float(((logits - right).norm(dim=-1) / right.norm(dim=-1)).median())


def measure(name: str, backend: str, profile: bool) -> timing.Job:
    workload = WORKLOADS[name]
    model = build_model(workload)
    cache = filled_cache(model, workload) if workload.decode else None
    if cache is None:
        arguments = dict(input_ids=tokens(workload.batch, workload.context), use_cache=False, logits_to_keep=1)
    else:
        arguments = {"input_ids": tokens(workload.batch, 1), CACHE_KEYWORD: cache}

    def first_step(forward: Any) -> Tensor:
        if cache is not None:
            set_length(cache, workload.live or workload.context - HEADROOM)
        return forward(**arguments).logits.float()

    mode = "reduce-overhead" if workload.decode else None
    forward = model.forward if backend == "eager" else torch.compile(model.forward, backend=backend, mode=mode)
    result: dict[str, Any] = {}
    torch.cuda.empty_cache()
    resident = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    if backend != "eager":
        start = time.perf_counter()
        with latentc.record() as reports:
            first_step(forward)
        result["first_call_s"] = time.perf_counter() - start
        if backend == "latentc" and (not reports[0].ops or reports[0].declined):
            raise AssertionError(str(reports[0]))
        torch.cuda.empty_cache()
    yield

    # The card has been idle while others compiled, and its clock takes a while to rise.
    warm_until = time.perf_counter() + 0.5
    while time.perf_counter() < warm_until:
        logits = first_step(forward)
        torch.cuda.synchronize()
    repeats = 100 if workload.decode else 3 if workload.context <= 32768 else 1
    result["ms"] = timing.wall_milliseconds(lambda: forward(**arguments), repeats)
    result["extra_gib"] = (torch.cuda.max_memory_allocated() - resident) / 2**30
    if profile:
        result["launches"] = timing.launches(lambda: forward(**arguments))
    if not logits.isfinite().all():
        raise AssertionError("the logits are not finite")
    # Without a peer that can prefill it, eager runs out of memory.
    if backend != "eager" and (workload.decode or workload.peers):
        eager = first_step(model.forward)
        result["error_to_eager"] = _distance(logits, eager)
        error, limit = result["error_to_eager"], ERROR_LIMIT
        if hasattr(model.config, "index_topk"):
            # Rounding flips top-k picks, which moves eager against itself too. So both are held against fp32.
            for tensor in (*model.parameters(), *(() if cache is None else _state(cache))):
                tensor.data = tensor.data.float() if tensor.is_floating_point() else tensor.data
            exact = first_step(model.forward)
            result["errors_to_fp32"] = _distance(logits, exact), _distance(eager, exact)
            error, limit = result["errors_to_fp32"][0], 1.5 * result["errors_to_fp32"][1]
        if backend == "latentc" and not error <= limit:
            result["error"] = f"wrong logits: error {error:.3f}, limit {limit:.3f}, at {result['ms']:.3f} ms"
    return result


def describe(name: str, backend: str, results: dict[str, dict[str, Any]]) -> str:
    result = results[backend]
    if "error" in result:
        return f"{name} {backend} FAILED: {result['error']}"
    line = f"{name} {backend:8} {result['ms']:8.3f} ms, +{result['extra_gib']:.2f} GiB"
    line += f", first call {result['first_call_s']:.0f} s" if "first_call_s" in result else ""
    line += f", error {result['error_to_eager']:.1e}" if "error_to_eager" in result else ""
    line += ", to fp32 {:.1e} (eager {:.1e})".format(*result["errors_to_fp32"]) if "errors_to_fp32" in result else ""
    peers = {peer: other["ms"] for peer, other in results.items() if backend == "latentc" != peer and "ms" in other}
    return line + "".join(f"; {ms / result['ms']:.2f}x {peer}" for peer, ms in peers.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--profile", action="store_true", help="add each latentc step's launches to the JSON")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--jobs", type=int, default=4, help="how many models are on the card, compiling, at once")
    options = parser.parse_args()
    if not torch.cuda.is_available() or set(options.workloads) - set(WORKLOADS):
        parser.error(f"needs a CUDA device, and workloads among {', '.join(WORKLOADS)}")
    machine = f"{timing.machine()}, transformers {transformers.__version__}"
    print(machine)
    runs = [
        (name, backend, options.profile and backend == "latentc")
        for name in options.workloads or WORKLOADS
        for backend in (*(() if options.no_peers else WORKLOADS[name].peers), "latentc")
    ]
    results: dict[str, dict[str, Any]] = {}
    for first in range(0, len(runs), options.jobs):
        together = runs[first : first + options.jobs]
        for (name, backend, _), result in zip(together, timing.in_turn(measure, together), strict=True):
            results.setdefault(name, {})[backend] = result
            print(describe(name, backend, results[name]), flush=True)
            if options.json:
                options.json.write_text(json.dumps({"machine": machine, "results": results}, indent=1))
    sys.exit(any("error" in result for backends in results.values() for result in backends.values()))


if __name__ == "__main__":
    main()
