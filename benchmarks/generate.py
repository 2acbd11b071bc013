"""Times the whole DeepSeek-V2-Lite through `generate`: python -m benchmarks.generate

The bf16 weights are random. Decode is compiled, on a StaticCache; transformers runs the prefill in eager mode.
latentc and Inductor compile side by side from empty caches, beside a shallow model that counts kernels and is then
compiled again in a second process. It needs about 70 GiB of GPU memory.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch._dynamo.utils import counters

import latentc
from latentc.integrations.hf import CACHE_KEYWORD

from . import models, timing

LAYERS, SHALLOW_LAYERS = 27, 7


class Watch(transformers.LogitsProcessor):
    """Notes when the prefill ends, and its logits and those of the first `steps` decode steps."""

    def __init__(self, steps: int = 1) -> None:
        self.steps = steps
        self.logits: list[Tensor] = []
        self.start = 0.0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self.logits:
            torch.cuda.synchronize()
            self.start = time.perf_counter()
        if len(self.logits) <= self.steps:
            self.logits.append(scores.clone())
        return scores


def _binaries(folder: Path) -> tuple[int, int]:
    """How many kernels latentc and Inductor have compiled. Inductor names each, and may build it in several sizes."""
    names = [path.stem for path in folder.rglob("*.cubin")]
    return sum(not name.startswith("triton_") for name in names), len({n for n in names if n.startswith("triton_")})


def run(backend: str, layers: int, folder: Path, options: argparse.Namespace, again: bool = False) -> timing.Job:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"), TRITON_CACHE_DIR=str(folder / "triton"))
    sizes = models.V2_LITE | {"num_hidden_layers": layers}
    model = models.build_model(models.Workload("DeepseekV2Config", sizes, options.batch, options.prompt))
    model.generation_config.eos_token_id = None
    ids = models.tokens(options.batch, options.prompt)
    cache = transformers.StaticCache(config=model.config, max_cache_len=options.prompt + options.tokens + 1)
    compiled = {"compile_config": transformers.CompileConfig(backend=backend)}

    def decode(steps: int, settings: dict[str, Any]) -> tuple[float, Tensor]:
        watch = Watch()
        cache.reset()
        model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=steps + 1, do_sample=False,
            logits_processor=[watch], **{CACHE_KEYWORD: cache}, **settings,
        )  # fmt: skip
        torch.cuda.synchronize()
        return time.perf_counter() - watch.start, watch.logits[1]

    before = _binaries(folder)
    with latentc.record() as reports:
        seconds, _ = decode(3, compiled)
    if backend == "latentc" and [(r.ops["mla_attention"], r.ops["moe"]) for r in reports] != [(layers, layers - 1)]:
        raise AssertionError("\n".join(map(str, reports)))
    ours, inductors = (now - then for now, then in zip(_binaries(folder), before, strict=True))
    hits = counters["inductor"]["fxgraph_cache_hit"]
    print(
        f"{backend}, {layers} layers, {'second process' if again else 'cold'}: compiled in {seconds:.1f} s; "
        f"{ours} new kernels of latentc's, {inductors} of Inductor's; {hits} graphs from Inductor's cache",
        flush=True,
    )
    result: dict[str, Any] = {"compile_s": seconds}
    if again and (ours or inductors or not hits):
        result["error"] = "the second process missed the caches"
    if layers != LAYERS:
        model = cache = None
        torch.cuda.empty_cache()
        result = result if again else next(timing.in_turn(run, [(backend, layers, folder, options, True)]))
        yield
        return result
    torch.cuda.empty_cache()
    yield

    decode(options.tokens // 4, compiled)
    seconds, logits = decode(options.tokens, compiled)
    error = models.distance(logits, decode(1, {"disable_compile": True})[1])
    return result | {"tokens_per_s": options.batch * options.tokens / seconds, "error_to_eager": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--prompt", type=int, default=4096, help="tokens of each prompt")
    parser.add_argument("--tokens", type=int, default=128, help="timed decode steps")
    parser.add_argument("--shallow", action="store_true", help="only count kernels, and check the second process")
    options = parser.parse_args()
    if not torch.cuda.is_available() or min(options.batch, options.prompt) < 1 or options.tokens < 4:
        parser.error("needs a CUDA device, a batch, a prompt and at least 4 tokens")
    print(f"{timing.machine()}, transformers {transformers.__version__}, {vars(options)}", flush=True)
    jobs = [("inductor", LAYERS), ("latentc", LAYERS), ("latentc", SHALLOW_LAYERS)]
    jobs = jobs[2:] if options.shallow else jobs
    models.share_cores(len(jobs))
    results = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        runs = [(*job, Path(folder, str(number)), options) for number, job in enumerate(jobs)]
        for (backend, layers), result in zip(jobs, timing.in_turn(run, runs), strict=True):
            results.append(result)
            if "error" in result:
                print(f"{backend}, {layers} layers FAILED: {result['error']}", flush=True)
            elif layers == LAYERS:
                print(
                    "{}: {tokens_per_s:.0f} tokens/s, error {error_to_eager:.1e}".format(backend, **result), flush=True
                )
    if (failed := any("error" in result for result in results)) or options.shallow:
        sys.exit(failed)
    peer, ours, _ = results
    speed, compiling = (ours[name] / peer[name] for name in ("tokens_per_s", "compile_s"))
    print(f"latentc: {speed:.2f}x Inductor's tokens a second, in {compiling:.2f}x its compile time")
    # In a deep model bf16 rounding flips routers' choices, under any compiler.
    if not ours["error_to_eager"] <= max(models.ERROR_LIMIT, 1.5 * peer["error_to_eager"]):
        sys.exit("FAILED: wrong logits")


if __name__ == "__main__":
    main()
