"""Times candidate tiles of the expert kernels, for `lowering/moe_schedules.py`: python -m benchmarks.moe_tiles

The sizes are DeepSeek-V2-Lite's, in bf16, with uniform routing. A tile is rows, columns, depth, warps and stages.
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import triton

from latentc.ir import Moe
from latentc.kernels.launchers import Arguments, CardLauncher, Grid, Relaunch
from latentc.kernels.source import Kernel
from latentc.lowering import moe_schedules
from latentc.lowering.moe import run_plan
from latentc.lowering.moe_schedules import Plan, plan_for, tiling

from . import timing

EXPERTS, TOP_K, SIZE, WIDTH = 64, 6, 2048, 1408
Tile = tuple[int, int, int, int, int]
# By number of tokens. The down projection has one matrix where gate and up are two, so it tries twice the columns.
CANDIDATES: dict[int, list[Tile]] = {
    1: [
        (16, 16, 128, 2, 6), (16, 16, 256, 2, 4), (16, 16, 128, 4, 6), (16, 16, 256, 4, 3), (16, 32, 128, 4, 4),
        (16, 32, 256, 4, 3), (16, 32, 64, 4, 7), (16, 64, 128, 4, 4), (16, 8, 256, 2, 4), (16, 8, 128, 4, 5),
    ],
    32: [
        (16, 32, 128, 4, 3), (16, 32, 128, 4, 4), (16, 32, 256, 4, 3), (16, 64, 128, 4, 3), (16, 64, 64, 4, 4),
        (16, 64, 128, 8, 4), (16, 16, 256, 2, 3), (16, 16, 128, 2, 4), (32, 64, 128, 4, 3), (16, 128, 64, 4, 4),
    ],
    256: [(64, 64, 64, 4, 4), (64, 64, 128, 4, 3), (64, 32, 128, 4, 3), (32, 64, 128, 4, 3), (64, 128, 64, 4, 4)],
    4096: [
        (128, 128, 64, 8, 4), (128, 128, 64, 8, 3), (128, 64, 64, 4, 3), (128, 64, 64, 8, 3), (64, 128, 64, 4, 4),
        (128, 128, 32, 8, 6), (128, 64, 64, 4, 4), (64, 128, 32, 4, 5), (256, 64, 64, 8, 4), (128, 64, 64, 8, 5),
    ],
}  # fmt: skip
TILES_A_PROCESS = 3


class KeepingLauncher(CardLauncher):
    """Also keeps each launch, to be repeated alone."""

    def __init__(self) -> None:
        super().__init__(torch.device("cuda", 0))
        self.kept: list[tuple[Kernel, Grid, Arguments]] = []

    def run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> Relaunch:
        relaunch = super().run(kernel, grid, arguments)
        self.kept.append((kernel, grid, arguments))
        return relaunch


def layer(tokens: int) -> Moe:
    def drawn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)

    torch.manual_seed(0)
    weights, ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
    gate, up = drawn(EXPERTS, 2 * WIDTH, SIZE).chunk(2, 1)
    return Moe(
        hidden=drawn(tokens, SIZE) * SIZE**0.5, expert_ids=ids, expert_weights=weights, gate_weight=gate, up_weight=up,
        down_weight=drawn(EXPERTS, SIZE, WIDTH), shared_gate_weight=drawn(2 * WIDTH, SIZE),
        shared_up_weight=drawn(2 * WIDTH, SIZE), shared_down_weight=drawn(SIZE, 2 * WIDTH),
    )  # fmt: skip


def job(tokens: int, tiles: list[Tile]) -> timing.Job:
    op, launcher = layer(tokens), KeepingLauncher()
    for rows, columns, *rest in tiles:
        up, down = tiling(rows, max(16, columns), *rest), tiling(rows, 2 * columns, *rest)
        run_plan(op, Plan(plan_for(tokens * TOP_K, EXPERTS).scanned, up, down), op.empty_outputs(), launcher)
    graphs = {
        kernel: timing.capture(lambda launch=(kernel, *rest): CardLauncher.run(launcher, *launch))  # type: ignore[misc]
        for kernel, *rest in launcher.kept
    }
    yield
    times = {}
    for kernel, graph in graphs.items():
        spec, schedule = kernel.spec, kernel.spec.schedule
        tile = schedule.rows, schedule.keys, getattr(spec, "depth", 0), schedule.warps, schedule.stages
        times[spec.name, tile] = 1e3 * triton.testing.do_bench(graph.replay, warmup=3, rep=15, return_mode="median")
    return {"times": times}


def write_plan(tokens: int, up: Tile, down: Tile) -> None:
    plan, source = plan_for(tokens * TOP_K, EXPERTS), Path(moe_schedules.__file__)
    name = next(name for name, value in vars(moe_schedules).items() if value is plan)
    line = f"{name} = Plan({plan.scanned}, tiling{up}, tiling{down})"
    source.write_text(re.sub(rf"(?m)^{name} = .*", line, source.read_text()))
    print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--write", action="store_true", help="put the best tiles into the table's source")
    given = parser.parse_args()
    jobs = [
        (tokens, CANDIDATES[tokens][first : first + TILES_A_PROCESS])
        for tokens in given.tokens
        for first in range(0, len(CANDIDATES[tokens]), TILES_A_PROCESS)
    ]
    tables: dict[Any, dict[Tile, float]] = defaultdict(dict)
    for (tokens, tiles), result in zip(jobs, timing.in_turn(job, jobs), strict=True):
        if "error" in result:
            print(f"{tiles} failed: {result['error']}")
        for (name, tile), microseconds in result.get("times", {}).items():
            tables[tokens, name][tile] = microseconds
    print(timing.machine())
    for (tokens, name), table in tables.items():
        print(
            f"{name}, {tokens} tokens:",
            "; ".join(f"{t} {table[t]:.1f} us" for t in sorted(table, key=table.__getitem__)),
        )
    for tokens in given.tokens if given.write else ():
        up, down = (tables[tokens, name] for name in ("experts_up", "experts_down"))
        if up and down:
            write_plan(tokens, min(up, key=up.__getitem__), min(down, key=down.__getitem__))


if __name__ == "__main__":
    main()
