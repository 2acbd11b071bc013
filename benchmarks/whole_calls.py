"""Times whole greedy calls through latentc and through vLLM: python -m benchmarks.whole_calls G1 G2 ...

The weights are drawn at random, unless --checkpoint names a folder. `benchmarks.checkpoint --keep` writes F1's.
Every call has new prompts. A step is the difference between a call for one token and a whole one, over the tokens
between them. Its floor is one read of the weights and cache that it uses.
"""

import argparse
import contextlib
import functools
import json
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from . import floor, ops, timing, vllm_engine
from .published import CALLS, NEW_TOKENS, Call

Generate = Callable[[torch.Tensor, int], Any]
VLLM_BACKENDS = {"vllm": None, "vllm+latentc": "CUSTOM"}
WAYS = ("optimize", "compile", *VLLM_BACKENDS)
REPEATS = 3


def load(folder: Path) -> Any:
    import transformers

    import latentc

    if any(folder.glob("*.safetensors")):
        return latentc.from_pretrained(folder, device_map="cuda")
    config = transformers.AutoConfig.from_pretrained(folder)
    if hasattr(config, "quantization_config"):
        raise ValueError("a quantised model needs --checkpoint")
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config).eval()


@contextlib.contextmanager
def generator(way: str, calls: Sequence[Call], folder: Path) -> Iterator[Generate]:
    if way in VLLM_BACKENDS:
        with vllm_engine.started(folder, vllm_engine.settings_for(calls, folder, VLLM_BACKENDS[way])) as engine:
            print(way, "runs on", *engine.collective_rpc("backends")[0], flush=True)
            yield lambda ids, tokens: vllm_engine.greedy(engine, ids.tolist(), tokens)
        return
    import latentc

    # A call that is left uncompiled would pass for a slow one.
    warnings.simplefilter("error", latentc.DeclinedWarning)
    model = load(folder)
    model.generation_config.eos_token_id = None
    if way == "optimize":
        latentc.optimize(model)
    else:
        model.compile(backend="latentc")

    def generate(ids: torch.Tensor, tokens: int) -> Any:
        ids = ids.to(model.device)
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False).cpu()

    yield generate


def seconds(generate: Generate, call: Call, tokens: int) -> float:
    ids = torch.randint(10000, (call.batch, call.prompt))
    start = time.perf_counter()
    generate(ids, tokens)
    return time.perf_counter() - start


def time_call(generate: Generate, call: Call) -> dict[str, float]:
    timed = functools.partial(seconds, generate, call)
    pairs = [(timed(1), timed(NEW_TOKENS)) for _ in range(REPEATS)]
    first, whole = (1e3 * statistics.median(times) for times in zip(*pairs, strict=True))
    return {"whole_ms": whole, "first_token_ms": first, "step_ms": (whole - first) / (NEW_TOKENS - 1)}


def measure(way: str, names: Sequence[str], folder: Path) -> timing.Job:
    start = time.perf_counter()
    with generator(way, [CALLS[name] for name in names], folder) as generate:
        for name in names:
            seconds(generate, CALLS[name], 4)
        ready = time.perf_counter() - start
        for name in names:
            seconds(generate, CALLS[name], 4)  # a short prompt is captured when it comes again
        yield
        return {"ready_s": ready, "calls": {name: time_call(generate, CALLS[name]) for name in names}}


def describe(way: str, results: dict[str, dict[str, Any]], floors_ms: dict[str, float]) -> str:
    result, peer = results[way], results.get("vllm", {}).get("calls", {})
    if "error" in result:
        return f"{way} FAILED: {result['error']}"
    lines = [f"{way}: ready after {result['ready_s']:.0f} s"]
    for name, times in result["calls"].items():
        line = "{whole_ms:7.1f} ms, first token {first_token_ms:6.1f} ms, step {step_ms:6.3f} ms".format(**times)
        line += f", {times['step_ms'] / floors_ms[name]:.2f}x its floor" if name in floors_ms else ""
        speed = f"; {peer[name]['whole_ms'] / times['whole_ms']:.2f}x vLLM" if name in peer and way != "vllm" else ""
        lines.append(f"  {name} {line}{speed}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calls", nargs="+", choices=CALLS, metavar="CALL", help=f"of {', '.join(CALLS)}, on one model")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["vllm", "optimize"])
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    config = CALLS[options.calls[0]].config
    if not torch.cuda.is_available() or any(CALLS[name].config is not config for name in options.calls):
        parser.error("needs a CUDA device, and calls on one model")
    rate = ops.ceilings()["bytes"]
    torch.cuda.empty_cache()
    floors_ms = {name: read / rate / 1e3 for name in options.calls if (read := floor.step_bytes(CALLS[name]))}
    results: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        for way in options.ways:
            (results[way],) = timing.in_turn(measure, [(way, options.calls, options.checkpoint or Path(folder))])
            print(describe(way, results, floors_ms), flush=True)
    print(timing.machine())
    if options.json:
        options.json.write_text(json.dumps({"machine": timing.machine(), "results": results}, indent=1))
    sys.exit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    main()
