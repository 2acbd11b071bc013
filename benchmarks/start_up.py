"""Times the compilation under `latentc.optimize`, with random weights: python -m benchmarks.start_up [depth | graphs]

depth    the first `generate` of a small DeepSeek-V3 at two depths, from empty caches
graphs   all graphs of DeepSeek-V2-Lite, from empty caches and then in a later process
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from typing import Any

import torch
import transformers

import latentc

from .published import V2_LITE

DEPTHS = (4, 32)
SMALL_V3 = dict(
    model_type="deepseek_v3", vocab_size=1024, hidden_size=256, intermediate_size=512, moe_intermediate_size=64,
    n_routed_experts=16, n_group=2, topk_group=1, first_k_dense_replace=1, num_attention_heads=4, num_key_value_heads=4,
    q_lora_rank=128,
)  # fmt: skip
# The model, and the batch of each call. One row and several rows have graphs of their own.
RUNS: dict[str, tuple[dict[str, Any], tuple[int, ...]]] = {"depth": (SMALL_V3, (1,)), "graphs": (V2_LITE, (1, 8))}


def first_calls(run: str, layers: int) -> None:
    settings, batches = RUNS[run]
    config = transformers.AutoConfig.for_model(**settings | {"num_hidden_layers": layers})
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    warnings.simplefilter("error", latentc.DeclinedWarning)
    start, start_on_cpu = time.perf_counter(), time.process_time()
    with latentc.record() as reports:
        latentc.optimize(model)
        for batch in batches:
            ids = torch.randint(3, 1024, (batch, 32), device=model.device)
            model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, eos_token_id=None).cpu()
            times = f"{time.perf_counter() - start:.1f} s, {time.process_time() - start_on_cpu:.1f} on a CPU"
            print(f"  {layers} layers on {model.device}: {len(reports)} graphs after {times}", flush=True)


def in_new_processes(run: str, layers: int, *titles: str) -> None:
    """They share their caches on disk, which are empty at first."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
        for title in titles:
            print(title, flush=True)
            command = f"from benchmarks.start_up import first_calls; first_calls({run!r}, {layers})"
            subprocess.run([sys.executable, "-c", command], env=os.environ | caches, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?", choices=RUNS, default="depth")
    parser.add_argument("--layers", type=int, default=V2_LITE["num_hidden_layers"], help="for graphs; 2 has both kinds")
    options = parser.parse_args()
    if options.run == "graphs":
        in_new_processes("graphs", options.layers, "cold", "warm")
    else:
        for layers in DEPTHS:
            in_new_processes("depth", layers, "cold")


if __name__ == "__main__":
    main()
