"""Starts vLLM's engine for some calls, without a network."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .published import NEW_TOKENS, Call

ENVIRONMENT = {
    # It would report its use, and look for the network to learn its own address.
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
    # Greedy decoding needs no sampler kernel, and the first call builds the products that are used.
    "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_DEEP_GEMM_WARMUP": "skip",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}  # fmt: skip
# Of a token in a layer: the latent, the rope part and an indexer's key.
_MOST_ROW_BYTES = 2 * (512 + 64) + 132
_MOST_CAPTURED_TOKENS = 512


def settings_for(calls: Sequence[Call], folder: Path, backend: str | None) -> dict[str, Any]:
    """vLLM's defaults, but for sizes that let several engines share a card, and graphs for these calls alone."""
    tokens = max(call.batch * (call.prompt + 2 * NEW_TOKENS) for call in calls)
    sizes = {1, *(size for call in calls for size in (call.batch, call.batch * call.prompt))}
    return {
        "attention_backend": backend,
        "load_format": "auto" if any(folder.glob("*.safetensors")) else "drawn",
        "worker_extension_cls": "benchmarks.vllm_worker.Extension",
        "skip_tokenizer_init": True,
        "max_model_len": max(call.prompt for call in calls) + 2 * NEW_TOKENS,
        "max_num_seqs": max(32, *(call.batch for call in calls)),
        "gpu_memory_utilization": 0.02,
        "kv_cache_memory_bytes": tokens * calls[0].config["num_hidden_layers"] * _MOST_ROW_BYTES,
        "compilation_config": {"cudagraph_capture_sizes": sorted(n for n in sizes if n <= _MOST_CAPTURED_TOKENS)},
    }


@contextlib.contextmanager
def started(folder: Path, settings: dict[str, Any]) -> Iterator[Any]:
    os.environ.update(ENVIRONMENT)
    import vllm

    engine = vllm.LLM(str(folder), **settings)
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()


def greedy(engine: Any, prompts: list[list[int]], tokens: int, logprobs: int | None = None) -> list[Any]:
    import vllm

    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=tokens, logprobs=logprobs, ignore_eos=True, detokenize=False
    )
    return engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
