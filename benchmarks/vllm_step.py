"""Times the vLLM engine on what `benchmarks.checkpoint --keep FOLDER` wrote: python -m benchmarks.vllm_step FOLDER

vLLM reports no step's time, so a step is the difference between a long and a short call, over the tokens between them.
"""

import argparse
import os
import random
import statistics
import time

from .v32 import BATCH, PROMPT, STEPS

SETTINGS = {
    # It would report its use, and look for the network to learn its own address.
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
    # Greedy decoding needs no sampler kernel, and the first call builds the products that are used.
    "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_DEEP_GEMM_WARMUP": "skip",
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--latentc", action="store_true", help="with latentc as its attention backend")
    options = parser.parse_args()
    os.environ.update(SETTINGS)
    import vllm

    engine = vllm.LLM(
        options.folder, skip_tokenizer_init=True, enable_prefix_caching=False, max_model_len=PROMPT + 2 * STEPS,
        max_num_seqs=BATCH, gpu_memory_utilization=0.3, kv_cache_memory_bytes=2 << 30,
        compilation_config={"cudagraph_capture_sizes": [1, BATCH]},
        attention_backend="CUSTOM" if options.latentc else None,
    )  # fmt: skip
    prompts = [{"prompt_token_ids": random.Random(row).choices(range(10000), k=PROMPT)} for row in range(BATCH)]

    def milliseconds(tokens: int) -> float:
        greedy = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        engine.generate(prompts, greedy, use_tqdm=False)
        return 1e3 * (time.perf_counter() - start)

    _, *pairs = [(milliseconds(1), milliseconds(1 + STEPS)) for _ in range(6)]
    first, whole = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"vLLM {vllm.__version__}: first token {first:.0f} ms; step {(whole - first) / STEPS:.3f} ms", flush=True)
    engine.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
