"""Compares vLLM's log-probabilities between backends: python -m benchmarks.vllm_agreement G5 CUSTOM FLASHMLA

Each backend answers the same mixed prompts, in chunks and with shared prefixes, on the model of the named call.
The default backend answers them again in other batches, and again uncompiled, to show how far it agrees with itself.
"""

import argparse
import json
import math
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

from . import timing, vllm_engine
from .published import CALLS

# For each prompt and each new token: the chosen token, and the likeliest ones with their log-probabilities.
Answers = list[list[tuple[int, dict[int, float]]]]
LENGTHS = (1, 7, 33, 64, 65, 200, 511, 1000, 2500, 3000)
TOKENS, LIKELIEST = 8, 20


def prompts() -> list[list[int]]:
    """The longest pass the 16,384 tokens of a step, when it also holds others."""
    draw = random.Random(0)
    texts = [draw.choices(range(10000), k=16000) for _ in range(8)]
    mixed = [text[:length] + draw.choices(range(10000), k=3) for text in texts for length in LENGTHS]
    return draw.sample([*mixed, *texts[:2]], len(mixed) + 2)


def answer(engine: Any, reverse: bool = False) -> Answers:
    engine.reset_prefix_cache()
    order = slice(None, None, -1 if reverse else 1)
    requests = vllm_engine.greedy(engine, prompts()[order], TOKENS, LIKELIEST)[order]
    if not any(request.num_cached_tokens for request in requests):
        raise AssertionError("no prefix came from the cache")
    return [
        [
            (token, {other: each.logprob for other, each in likeliest.items()})
            for token, likeliest in zip(request.outputs[0].token_ids, request.outputs[0].logprobs, strict=True)
        ]
        for request in requests
    ]


def distance(ours: Answers, theirs: Answers) -> str:
    """Over the tokens that both list, until the two choose differently."""
    gaps, steps = [], 0
    for pairs in map(zip, ours, theirs):
        for (token, likeliest), (their_token, their_likeliest) in pairs:
            gaps += [abs(likeliest[each] - their_likeliest[each]) for each in likeliest.keys() & their_likeliest.keys()]
            steps += 1
            if token != their_token:
                break
    if not all(map(math.isfinite, gaps)):
        raise AssertionError("a log-probability is not finite")
    return f"mean {statistics.mean(gaps):.4f}, median {statistics.median(gaps):.4f}, over {steps} steps"


def run(name: str, changes: dict[str, Any], folder: Path) -> timing.Job:
    settings = vllm_engine.settings_for([CALLS[name]], folder, None) | changes
    with vllm_engine.started(folder, settings) as engine:
        yield
        return {"answers": answer(engine), "in other batches": answer(engine, reverse=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("call", choices=["G5", "F1"])
    parser.add_argument("backends", nargs="+", metavar="BACKEND", help="to compare with the default one")
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CALLS[options.call].config))
        ways: dict[str, dict[str, Any]] = {"in other batches": {}, "uncompiled": {"enforce_eager": True}}
        default = None
        for way, changes in (ways | {name: {"attention_backend": name} for name in options.backends}).items():
            (result,) = timing.in_turn(run, [(options.call, changes, options.checkpoint or Path(folder))])
            if "error" in result:
                raise SystemExit(f"{way} FAILED: {result['error']}")
            default = default or result["answers"]
            print(f"{way}: {distance(result.get(way, result['answers']), default)}", flush=True)


if __name__ == "__main__":
    main()
