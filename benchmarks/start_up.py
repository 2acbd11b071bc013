"""Times the first `generate` of an optimised model at two depths, from empty caches: python -m benchmarks.start_up

The model is a small DeepSeek-V3 with one dense layer and then experts. Each depth has a process of its own.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch
import transformers

import latentc

DEPTHS = (4, 32)
SIZES = dict(
    vocab_size=1024, hidden_size=256, intermediate_size=512, moe_intermediate_size=64, n_routed_experts=16, n_group=2,
    topk_group=1, first_k_dense_replace=1, num_attention_heads=4, num_key_value_heads=4, q_lora_rank=128,
)  # fmt: skip


def first_call(layers: int) -> None:
    config = transformers.DeepseekV3Config(num_hidden_layers=layers, **SIZES)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    start = time.perf_counter()
    with latentc.record() as reports:
        latentc.optimize(model).generate(torch.randint(3, 1024, (1, 32), device=device), max_new_tokens=4).cpu()
    print(f"{layers} layers on {device}: {time.perf_counter() - start:.1f} s, {len(reports)} graphs", flush=True)


def main() -> None:
    for layers in DEPTHS:
        with tempfile.TemporaryDirectory() as folder:
            caches = {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
            subprocess.run(
                [sys.executable, "-m", "benchmarks.start_up", str(layers)], env=os.environ | caches, check=True
            )


if __name__ == "__main__":
    first_call(int(sys.argv[1])) if sys.argv[1:] else main()
