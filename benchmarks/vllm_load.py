"""Loads `vllm serve` on latentc with 500 streamed requests: python -m benchmarks.vllm_load

The model is DeepSeek-V2-Lite with drawn weights. Lengths are mixed, some clients hang up, and the cache is so small
that requests are preempted. It fails on an error, a short answer or a log-probability that is not finite.
"""

import asyncio
import contextlib
import json
import math
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openai
import tokenizers
import transformers

from . import vllm_engine
from .published import V2_LITE, Call

REQUESTS, LENGTHS, NEW_TOKENS = 500, (1, 9, 60, 300, 1200, 4000), (1, 20, 200)
CACHE = Call(V2_LITE, 4, max(LENGTHS))


def write_model(folder: Path, config: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(config))
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(config["vocab_size"])}, "w0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)


@contextlib.contextmanager
def server(folder: Path, settings: dict[str, Any]) -> Iterator[str]:
    """Its address, once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    settings = settings | {"host": host, "port": port, "served_model_name": "model", "uvicorn_log_level": "warning"}
    flags = [f"--{name}={json.dumps(value) if isinstance(value, dict) else value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *flags]
    with subprocess.Popen(command, env=os.environ | vllm_engine.ENVIRONMENT) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{host}:{port}/health"):
                    break
                time.sleep(1)
            else:
                raise RuntimeError("the server did not start")
            yield f"http://{host}:{port}"
        finally:
            process.terminate()


async def complete(client: openai.AsyncOpenAI, number: int) -> bool:
    """Whether the client waited for the whole answer."""
    draw = random.Random(number)
    prompt = random.Random(number % 40).choices(range(10000), k=draw.choice(LENGTHS))
    wanted, hangs_up, logprobs = draw.choice(NEW_TOKENS), draw.random() < 0.15, []
    stream = await client.completions.create(
        model="model", prompt=prompt, max_tokens=wanted, temperature=0, logprobs=0, stream=True,
        extra_body={"ignore_eos": True},
    )  # fmt: skip
    async with stream:
        async for chunk in stream:
            logprobs += chunk.choices[0].logprobs.token_logprobs
            if hangs_up and len(logprobs) < wanted:
                break
        else:
            if len(logprobs) != wanted:
                raise AssertionError(f"request {number} got {len(logprobs)} of {wanted} tokens")
    # The server gives -9999 for minus infinity.
    if not all(each is not None and math.isfinite(each) and each > -9999 for each in logprobs):
        raise AssertionError(f"request {number} got {logprobs}")
    return len(logprobs) == wanted


async def load(address: str) -> str:
    async with openai.AsyncOpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0) as client:
        whole = sum(await asyncio.gather(*(complete(client, number) for number in range(REQUESTS))))
    with urllib.request.urlopen(f"{address}/metrics") as page:
        preemptions = sum(map(float, re.findall(r"^vllm:num_preemptions_total\S* (\S+)", page.read().decode(), re.M)))
    if not preemptions or whole == REQUESTS:
        raise AssertionError("nothing was preempted, or nothing cancelled")
    return f"{whole} requests ended and {REQUESTS - whole} were cancelled, with {preemptions:.0f} preemptions"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_model(folder := Path(name), CACHE.config)
        settings = vllm_engine.settings_for([CACHE], folder, "CUSTOM")
        settings |= {"max_num_seqs": 64, "compilation_config": {"cudagraph_capture_sizes": [1, 4, 16, 64]}}
        del settings["skip_tokenizer_init"]
        with server(folder, settings) as address:
            print(asyncio.run(load(address)), flush=True)


if __name__ == "__main__":
    main()
