"""Draws speed against the peers: python -m benchmarks.chart ops.json models.json chart.svg"""

import argparse
import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

AHEAD, BEHIND = "#2a6fb0", "#c8762b"


def draw(axes: Axes, title: str, speeds: dict[str, float]) -> None:
    bars = axes.barh(list(speeds), list(speeds.values()), color=[AHEAD if s >= 1 else BEHIND for s in speeds.values()])
    axes.bar_label(bars, fmt="%.2fx", padding=3, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5})
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(title=title, xlabel="speed, as a multiple of the peer's", xlim=(0, 1.2 * max(speeds.values())))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("ops", "models", "chart"):
        parser.add_argument(name, type=Path)
    paths = parser.parse_args()
    ops, models = (json.loads(path.read_text()) for path in (paths.ops, paths.models))
    steps = {
        f"{name}, {peer}": result["ms"] / backends["latentc"]["ms"]
        for name, backends in models["results"].items()
        for peer, result in backends.items()
        if peer != "latentc" and "ms" in result and "ms" in backends["latentc"]
    }
    kernels = {f"{name}, {r['peer']}": r["peer_us"] / r["us"] for name, r in ops["results"].items() if "peer_us" in r}
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw(left, "Whole models", steps)
    draw(right, "Kernels", kernels)
    figure.suptitle(models["machine"], fontsize=9)
    figure.savefig(paths.chart, metadata={"Date": None} if paths.chart.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
