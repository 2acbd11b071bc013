"""Takes FlashMLA, DeepGEMM and a Triton decode out of vLLM's wheel: python -m benchmarks.fetch_peers [folder]

That build needs torch 2.11, CUDA 13 and Python 3.12. Put the folder, `.peers` by default, on PYTHONPATH.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

WHEEL = [
    "vllm==0.24.0",
    "--python-version=3.12",
    "--platform=manylinux_2_28_x86_64",
    "--only-binary=:all:",
    "--no-deps",
]
PARTS = (
    "vllm/_flashmla_C.",
    "vllm/third_party/flashmla/",
    "vllm/third_party/deep_gemm/",
    "vllm/v1/attention/ops/triton_decode_attention.py",
)
# The rest of vLLM is not there. These stand in for the little that the parts import from it.
STAND_INS = {
    "__init__.py": "",
    "triton_utils.py": "import triton\nfrom triton import language as tl\n",
    "platforms.py": "from types import SimpleNamespace\n\ncurrent_platform = SimpleNamespace(is_rocm=lambda: False)\n",
}


def main() -> None:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".peers")
    with tempfile.TemporaryDirectory() as downloads:
        subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", "--dest", downloads, *WHEEL], check=True)
        (path,) = Path(downloads).glob("*.whl")
        with zipfile.ZipFile(path) as wheel:
            names = [name for name in wheel.namelist() if name.startswith(PARTS)]
            wheel.extractall(folder, [name for name in names if ".cpython-" not in name or ".cpython-312" in name])
    for name, source in STAND_INS.items():
        (folder / "vllm" / name).write_text(source)
    print(f"run the benchmarks with PYTHONPATH={folder}")


if __name__ == "__main__":
    main()
