"""Checks and times stock transformers models: python -m benchmarks.models [E1 E2 ...]

The layers have their real sizes, but there are fewer of them and the bf16 weights are random. Decode runs on a
filled cache under mode="reduce-overhead". E is the table's rows, B is shapes between them, L is a short text in
caches of two sizes, and V is DeepSeek-V4 at two lengths. Peers always get a StaticCache.
"""

import argparse
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import latentc
from latentc.integrations.hf import CACHE_KEYWORD
from latentc.passes import STAGES

from . import timing

DEVICE = "cuda"
V2_LITE = dict(
    hidden_size=2048, intermediate_size=10944, moe_intermediate_size=1408, num_attention_heads=16,
    num_key_value_heads=16, q_lora_rank=None, n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6,
    first_k_dense_replace=1, num_hidden_layers=4, vocab_size=102400,
)  # fmt: skip
TWO_DENSE_LAYERS = dict(num_hidden_layers=2, vocab_size=8192)
TWO_LITE_LAYERS = V2_LITE | dict(num_hidden_layers=2)
FORTY_HEADS = TWO_LITE_LAYERS | dict(num_attention_heads=40, num_key_value_heads=40, hidden_size=2560)
V4_LAYERS = dict(
    num_hidden_layers=3, vocab_size=8192, n_routed_experts=16, mlp_layer_types=["moe"] * 3,
    layer_types=["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
)  # fmt: skip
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
    page_size: int | None = None  # for a PagedCache

    @property
    def length(self) -> int:
        return self.live or self.context - HEADROOM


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
    "V1": Workload("DeepseekV4Config", V4_LAYERS, 4, 8192),
    "V2": Workload("DeepseekV4Config", V4_LAYERS, 4, 131072),
    "B1": Workload("DeepseekV32Config", TWO_DENSE_LAYERS, 3, 6000),
    "B2": Workload("DeepseekV2Config", TWO_LITE_LAYERS, 48, 2048),
    "B3": Workload("DeepseekV2Config", FORTY_HEADS, 8, 4096),
    "B4": Workload("DeepseekV2Config", TWO_LITE_LAYERS | dict(kv_lora_rank=256), 8, 4096),
    "B5": Workload("DeepseekV2Config", TWO_LITE_LAYERS, 3, 500),
    "B6": Workload("DeepseekV2Config", TWO_LITE_LAYERS, 1, 100000),
    "B7": Workload("DeepseekV2Config", TWO_LITE_LAYERS, 8, 4096, page_size=16),
}
PEERS = ("eager", "inductor")
# Other ways to compile with latentc, to show what a part of it gains.
VARIANTS: dict[str, dict[str, Any]] = {
    "unfused": {"disable": [rewrite.__name__ for rewrite in STAGES[-1].passes]},
    "trees": {"inductor": {"triton.cudagraphs": True}},
}


def build_model(workload: Workload) -> Any:
    torch.manual_seed(0)
    config = getattr(transformers, workload.config)(max_position_embeddings=131072, **workload.sizes)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(1000, (batch, length), device=DEVICE)


def _state(cache: Any) -> Iterator[Tensor]:
    for layer in cache.layers:
        for held in vars(layer).values():
            yield from (t for t in (held.values() if isinstance(held, dict) else [held]) if isinstance(t, Tensor))


def filled_cache(model: Any, workload: Workload) -> Any:
    """Rows of unit variance, like the normalised latents of a real prompt."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=workload.context)
    model(tokens(workload.batch, 1), **{CACHE_KEYWORD: cache})
    for rows in _state(cache):
        if rows.is_floating_point():
            rows.normal_()
    torch.cuda.empty_cache()
    return cache


def paged_cache(model: Any, workload: Workload, static: Any = None) -> Any:
    """It holds a StaticCache's rows, or else random ones. No request's pages are adjacent."""
    size, requests = workload.page_size or 64, range(workload.batch)
    cache = latentc.PagedCache(model, workload.batch * workload.context, workload.context, page_size=size)
    for request in requests:
        cache.add(request)
    counts = dict.fromkeys(requests, size)
    for _ in range(workload.length // size):
        description = cache.reserve(counts, 0, (workload.batch, size))
    table = description[:, 2 : 2 + workload.length // size]
    for pool in cache.buffers():
        pool.normal_()
    for number, layer in enumerate(() if static is None else static.layers):
        rows = [layer.keys[:, 0], layer.values[:, 0], *getattr(layer, "compressed_states", {}).values()]
        pools = [pool for group in cache.groups.values() for pool in group.caches(number)]
        for pool, field in zip(pools, rows, strict=True):
            pool[table] = field[:, : workload.length].unflatten(1, (-1, size))
    return cache


def rewind(cache: Any, workload: Workload) -> None:
    """Forgets the steps that have been timed."""
    if isinstance(cache, latentc.PagedCache):
        for request, length in cache.lengths.items():
            cache.rollback(request, length - workload.length)
        cache.select(range(workload.batch))
    elif cache is not None:
        for counter in _state(cache):
            if not counter.is_floating_point():
                counter.fill_(workload.length)
        # A window moves its rows on each step, so it gets the same ones anew.
        draw = torch.Generator(DEVICE).manual_seed(0)
        for layer in (layer for layer in cache.layers if layer.is_sliding):
            layer.cumulative_length_int = workload.length
            for rows in (layer.keys, *getattr(layer, "compression_tails", {}).values()):
                rows.copy_(torch.randn(rows.shape, generator=draw, dtype=torch.bfloat16, device=DEVICE))


def warm_up(step: Callable[[], Any]) -> Any:
    """The card has been idle while others compiled, and its clock takes a while to rise."""
    until = time.perf_counter() + 0.5
    while True:
        result = step()
        torch.cuda.synchronize()
        if time.perf_counter() > until:
            return result


def share_cores(jobs: int) -> None:
    """For the processes that start next. Each would otherwise start a compile worker for every core."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // jobs))


def distance(logits: Tensor, right: Tensor) -> float:
    return float(((logits - right).norm(dim=-1) / right.norm(dim=-1)).median())


def measure(name: str, backend: str, profile: bool) -> timing.Job:
    workload = WORKLOADS[name]
    model = build_model(workload)
    cache = filled_cache(model, workload) if workload.decode else None
    ids, ours = tokens(workload.batch, 1 if workload.decode else workload.context), backend not in PEERS
    timed_cache = paged_cache(model, workload, cache) if ours and workload.page_size else cache

    def arguments(cache: Any) -> dict[str, Any]:
        return {CACHE_KEYWORD: cache} if workload.decode else {"use_cache": False, "logits_to_keep": 1}

    def first_step(forward: Any, cache: Any = cache) -> Tensor:
        rewind(cache, workload)
        return forward(ids, **arguments(cache)).logits.float()

    mode, forward = "reduce-overhead" if workload.decode else None, model.forward
    if ours:
        forward = torch.compile(forward, backend="latentc", options={"mode": mode} | VARIANTS.get(backend, {}))
    elif backend != "eager":
        forward = torch.compile(forward, backend=backend, mode=mode)
    step = functools.partial(forward, ids, **arguments(timed_cache))
    result: dict[str, Any] = {}
    torch.cuda.empty_cache()
    resident = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    if backend != "eager":
        start = time.perf_counter()
        with latentc.record() as reports:
            first_step(forward, timed_cache)
        result["first_call_s"] = time.perf_counter() - start
        if ours and (not reports[0].ops or reports[0].declined):
            raise AssertionError(str(reports[0]))
        if cache is not None and any(cache.is_sliding):
            step()  # A window counts in a Python integer, whose second value compiles again.
        torch.cuda.empty_cache()
    yield

    logits = warm_up(lambda: first_step(forward, timed_cache))
    repeats = 100 if workload.decode else 3 if workload.context <= 32768 else 1
    result["ms"] = timing.wall_milliseconds(step, repeats)
    result["extra_gib"] = (torch.cuda.max_memory_allocated() - resident) / 2**30
    if profile:
        result["launches"] = timing.launches(step)
    if not logits.isfinite().all():
        raise AssertionError("the logits are not finite")
    # Without a peer that can prefill it, eager runs out of memory.
    if backend != "eager" and (workload.decode or workload.peers):
        eager = first_step(model.forward)
        result["error_to_eager"] = distance(logits, eager)
        error, limit = result["error_to_eager"], ERROR_LIMIT
        if hasattr(model.config, "index_topk"):
            # Rounding flips top-k picks, which moves eager against itself too. So both are held against fp32.
            for tensor in (*model.parameters(), *(() if cache is None else _state(cache))):
                tensor.data = tensor.data.float() if tensor.is_floating_point() else tensor.data
            exact = first_step(model.forward)
            result["errors_to_fp32"] = distance(logits, exact), distance(eager, exact)
            error, limit = result["errors_to_fp32"][0], 1.5 * result["errors_to_fp32"][1]
        if ours and not error <= limit:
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


def one_layer(launches: list[tuple[str, float]], layers: int) -> str:
    """The launches from the last layer but one's cache write to the last layer's."""
    writes = [place for place, (name, _) in enumerate(launches) if name == "write_cache"]
    firsts = writes[:: max(1, len(writes) // layers)]
    layer = launches[firsts[-2] : firsts[-1]] if len(firsts) > 1 else launches
    lines = [f"  {microseconds:7.1f} us  {name[:100]}" for name, microseconds in layer]
    return "\n".join([f"  {len(launches)} launches a step, {len(layer)} in this layer:", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--profile", action="store_true", help="list one layer's launches; the JSON gets the step's")
    parser.add_argument("--also", nargs="+", default=[], choices=VARIANTS, help="time these variants of latentc too")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--jobs", type=int, default=4, help="how many models are on the card, compiling, at once")
    options = parser.parse_args()
    if not torch.cuda.is_available() or set(options.workloads) - set(WORKLOADS):
        parser.error(f"needs a CUDA device, and workloads among {', '.join(WORKLOADS)}")
    machine = f"{timing.machine()}, transformers {transformers.__version__}"
    print(machine)
    runs = [
        (name, backend, options.profile and backend not in PEERS)
        for name in options.workloads or WORKLOADS
        for backend in (*(() if options.no_peers else WORKLOADS[name].peers), *options.also, "latentc")
    ]
    results: dict[str, dict[str, Any]] = {}
    share_cores(min(options.jobs, len(runs)))
    for first in range(0, len(runs), options.jobs):
        together = runs[first : first + options.jobs]
        for (name, backend, _), result in zip(together, timing.in_turn(measure, together), strict=True):
            results.setdefault(name, {})[backend] = result
            print(describe(name, backend, results[name]), flush=True)
            if "launches" in result:
                print(one_layer(result["launches"], WORKLOADS[name].sizes["num_hidden_layers"]), flush=True)
            if options.json:
                options.json.write_text(json.dumps({"machine": machine, "results": results}, indent=1))
    sys.exit(any("error" in result for backends in results.values() for result in backends.values()))


if __name__ == "__main__":
    main()
