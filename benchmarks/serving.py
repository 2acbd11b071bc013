"""Checks and times the serving runtime: python -m benchmarks.serving [E3 E4 depth write]

E3, E4   A decode step on a StaticCache, on a PagedCache, and through Replay; and the step's peak temporary memory,
         also at four times the context. All hold the same rows, and the logits are compared. Needs transformers 5.27.
depth    The host's time for a replayed step, at 4 and at 60 layers.
write    A prefill's cache write, against a copy of the same bytes.
"""

import argparse
import statistics
import sys
import time
from typing import Any

import numpy as np
import torch
import transformers

import latentc
from latentc.integrations.hf import CACHE_KEYWORD
from latentc.runtime import AttentionBuilder, Batch, Replay

from . import models, timing

REPEATS = 150
NARROW = dict(
    vocab_size=1024, hidden_size=256, intermediate_size=512, num_attention_heads=4, num_key_value_heads=4,
    q_lora_rank=128, index_n_heads=4, index_topk=64, first_k_dense_replace=60,
)  # fmt: skip


def decode(name: str, way: str, stretch: int) -> timing.Job:
    workload = models.WORKLOADS[name]
    workload = workload._replace(context=stretch * workload.context)
    model, batch = models.build_model(workload), workload.batch
    ids = models.tokens(batch, 1)
    # Filling a StaticCache takes one eager step, which would expand all of the longer context.
    cache = models.filled_cache(model, workload) if stretch == 1 else None
    cache = cache if way == "static" else models.paged_cache(model, workload, cache)

    def first_step() -> torch.Tensor:
        models.rewind(cache, workload)
        return step().float()

    arguments, counts = {CACHE_KEYWORD: cache}, dict.fromkeys(range(batch), 1)
    with latentc.record() as reports:
        if way == "replay":
            replay = Replay(cache, lambda step, ids: model(ids, **step.inputs()).logits, [(batch, 1)])
        else:
            forward = torch.compile(model.forward, backend="latentc", mode="reduce-overhead")

        def step() -> torch.Tensor:
            return replay(counts, ids) if way == "replay" else forward(ids, **arguments).logits

        first_step()
    if len(reports) != 1 or not reports[0].ops or reports[0].declined:
        raise AssertionError("\n".join(map(str, reports)))
    yield

    resident = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    logits = models.warm_up(first_step)
    # The graph is recorded in the second call, so that call's allocations are the step's.
    result: dict[str, Any] = (
        {} if way == "replay" else {"temporary MiB": (torch.cuda.max_memory_allocated() - resident) / 2**20}
    )
    result["ms"] = timing.wall_milliseconds(step, REPEATS)
    result["logits"] = logits.cpu().numpy()
    return result


def depth() -> timing.Job:
    """The models are captured uncompiled, which gives the graphs more launches than compiling would."""
    batch, replays = 8, {}
    ids, counts = models.tokens(batch, 1), dict.fromkeys(range(batch), 1)
    for layers in (4, 60):
        model = models.build_model(models.Workload("DeepseekV32Config", NARROW | {"num_hidden_layers": layers}, 0, 0))
        cache = latentc.PagedCache(model, batch * 1024, 1024)
        for request in counts:
            cache.add(request)
        cache.prepare(dict.fromkeys(counts, 512))
        replays[layers] = Replay(
            cache, lambda step, ids, model=model: model(ids, **step.inputs()).logits, [(batch, 1)], backend=None
        )
    yield

    times: dict[int, list[float]] = {layers: [] for layers in replays}
    for _ in range(REPEATS):
        for layers, replay in replays.items():
            torch.cuda.synchronize()
            # Equal spells of work, because a core that has waited longer for the device comes back slower.
            resume = time.perf_counter() + 0.001
            while time.perf_counter() < resume:
                pass
            start = time.perf_counter()
            replay(counts, ids)
            times[layers].append(1e6 * (time.perf_counter() - start))
    few, many = map(statistics.median, times.values())
    return {"host us at 4 layers": few, "host us at 60 layers": many, "ratio": many / few}


def write() -> timing.Job:
    graphs = {}
    for tokens in (8192, 131072):
        lengths = torch.tensor([tokens], device="cuda")
        batch = Batch.ragged(lengths, lengths, torch.randperm(tokens // 64, device="cuda")[None], 64, tokens)
        slots = AttentionBuilder(64).slots(batch)
        rows = [torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16) for width in (512, 64)]
        caches = [torch.empty_like(part).view(-1, 64, part.shape[1]) for part in rows]
        source = torch.cat(rows, 1)
        target = torch.empty_like(source)
        held = *caches, *rows, slots
        graphs[tokens] = (
            timing.capture(lambda held=held: latentc.ops.kv_update(*held)),
            timing.capture(lambda target=target, source=source: target.copy_(source)),
            (held, source, target),
        )
        if not torch.equal(torch.cat(caches, 2).flatten(0, 1)[slots], source):
            raise AssertionError("the cache does not hold the rows")
    yield

    result = {}
    for tokens, (ours, copy, _) in graphs.items():
        written, copied = timing.replay_microseconds(ours), timing.replay_microseconds(copy)
        result |= {f"{tokens} tokens us": written, f"{tokens} share of copy bandwidth": copied / written}
    return result


def measure(name: str, *arguments: Any) -> timing.Job:
    return {"depth": depth, "write": write}[name]() if name in ("depth", "write") else decode(name, *arguments)


def main() -> None:
    ways = [("static", 1), ("paged", 1), ("replay", 1), ("paged", 4)]
    jobs = {name: [(name, *way) for way in ways] for name in ("E3", "E4")} | {n: [(n,)] for n in ("depth", "write")}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(jobs)}; default: all")
    names = parser.parse_args().names or list(jobs)
    if not torch.cuda.is_available() or set(names) - set(jobs):
        parser.error(f"needs a CUDA device, and names among {', '.join(jobs)}")
    print(f"{timing.machine()}, transformers {transformers.__version__}", flush=True)
    runs, static, failed = [job for name in names for job in jobs[name]], {}, False
    models.share_cores(len(runs))
    for run, result in zip(runs, timing.in_turn(measure, runs), strict=True):
        label = run[0] if len(run) == 1 else f"{run[0]} {run[1]}" + (f", {run[2]} x context" if run[2] > 1 else "")
        if "error" in result:
            failed = True
            print(f"{label} FAILED: {result['error']}", flush=True)
            continue
        logits = result.pop("logits", None)
        if run[1:] == ("static", 1):
            static[run[0]] = result["ms"], logits
        elif run[0] in static and run[2] == 1:
            milliseconds, right = static[run[0]]
            error = np.median(np.linalg.norm(logits - right, axis=-1) / np.linalg.norm(right, axis=-1))
            result |= {"times static": result["ms"] / milliseconds, "error to static": error}
            if not error <= models.ERROR_LIMIT:
                failed, label = True, f"{label} FAILED with wrong logits"
        print(f"{label}: " + ", ".join(f"{key} {number:.4g}" for key, number in result.items()), flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
