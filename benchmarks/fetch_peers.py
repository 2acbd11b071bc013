"""Installs vLLM, which holds every peer, apart from the environment: python -m benchmarks.fetch_peers [folder]

It brings FlashMLA, FlashAttention-3, DeepGEMM, and the torch 2.11 and Triton 3.6 that they were built for. Put the
folder, `.peers` by default, on PYTHONPATH.
"""

import subprocess
import sys


def main() -> None:
    folder = sys.argv[1] if len(sys.argv) > 1 else ".peers"
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, "vllm==0.24.0"], check=True)
    print(f"run the benchmarks with PYTHONPATH={folder}")


if __name__ == "__main__":
    main()
