"""Draws speed against the peers: python -m benchmarks.chart ops.json calls.json chart.svg"""

import argparse
import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .published import CALLS

AHEAD, BEHIND = "#2a6fb0", "#c8762b"
KERNELS = {
    "D1": "decode, 16 heads",
    "D2": "decode, one sequence",
    "D3": "decode, uneven lengths",
    "D4": "decode, 64 heads",
    "D5": "decode, 128 heads",
    "D6": "decode, 128 heads, 2 tokens",
    "S1": "sparse 8-bit decode",
    "S2": "sparse 8-bit decode, 8 queries",
    "S3": "sparse prefill",
    "I1": "indexer decode",
    "I2": "indexer prefill",
    "I3": "indexer decode, 4 sequences",
    "P1": "causal prefill",
    "P2": "short causal prefill",
}


def draw(axes: Axes, title: str, speeds: dict[str, float]) -> None:
    bars = axes.barh(list(speeds), list(speeds.values()), color=[AHEAD if s >= 1 else BEHIND for s in speeds.values()])
    axes.bar_label(bars, fmt="%.2fx", padding=3, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5})
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(title=title, xlabel="speed, as a multiple of the peer's", xlim=(0, 1.2 * max([1, *speeds.values()])))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("ops", "calls", "chart"):
        parser.add_argument(name, type=Path)
    paths = parser.parse_args()
    ops, calls = (json.loads(path.read_text()) for path in (paths.ops, paths.calls))
    ours, theirs = (calls["results"][way]["calls"] for way in ("optimize", "vllm"))
    whole = {
        f"{CALLS[name].batch} x {CALLS[name].prompt:,} tokens": theirs[name]["whole_ms"] / times["whole_ms"]
        for name, times in ours.items()
    }
    kernels = {
        KERNELS[name]: result["peer_us"] / result["us"]
        for name, result in ops["results"].items()
        if name in KERNELS and "peer_us" in result
    }
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw(left, "generate on DeepSeek-V2-Lite, against vLLM", whole)
    draw(right, "Kernels, against the fastest peer", kernels)
    figure.suptitle(calls["machine"], fontsize=9)
    figure.savefig(paths.chart, metadata={"Date": None} if paths.chart.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
