"""Times tiles of the `project` kernel against cuBLAS, for `lowering/project.py`: python -m benchmarks.projections

A graph runs over copies of the weights that together exceed the L2 cache. Times are microseconds for one copy.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from latentc.ir import Project
from latentc.kernels.launchers import CardLauncher, TooLarge
from latentc.lowering.project import ProjectTile, run_tiles

from . import timing

# Tokens, input width, output widths.
SHAPES = [
    (1, 2048, (3072, 576)), (32, 2048, (3072, 576)), (1, 2048, (2048,)), (1, 2048, (10944, 10944)),
    (32, 2048, (10944, 10944)), (1, 10944, (2048,)), (1, 2048, (102400,)), (8, 7168, (1536, 576)),
    (4, 1536, (24576, 8192)), (8, 16384, (7168,)), (8, 7168, (18432, 18432)), (8, 18432, (7168,)),
]  # fmt: skip
TILES = [
    ProjectTile(*tile) for tile in [
        (16, 4, 128, 4, 4), (16, 4, 64, 4, 6), (16, 8, 64, 8, 5), (16, 1, 256, 2, 5), (32, 4, 64, 4, 5),
        (32, 1, 256, 4, 4), (64, 1, 128, 4, 5), (64, 1, 256, 4, 4), (64, 1, 128, 4, 3),
    ]
]  # fmt: skip


def microseconds(run: Callable[[Project], object], copies: list[Project]) -> float:
    return timing.replay_microseconds(timing.capture(lambda: [run(op) for op in copies])) / len(copies)


def main() -> None:
    print(timing.machine(), *(f"{number}: {tile}" for number, tile in enumerate(TILES)), sep="\n")
    launcher = CardLauncher(torch.device("cuda", 0))

    def drawn(tokens: int, width: int, outputs: tuple[int, ...]) -> Project:
        rows, *weights = (torch.randn(n, width, device="cuda", dtype=torch.bfloat16) for n in (tokens, *outputs))
        return Project(rows=rows, weights=weights)

    def run(tile: ProjectTile, op: Project) -> list[torch.Tensor]:
        outs = op.empty_outputs()
        run_tiles(op, tile, outs, launcher)
        return outs

    ops = [drawn(*shape) for shape in SHAPES]

    def check(tile: ProjectTile) -> list[bool]:
        fits = []
        for op in ops:
            try:
                torch.testing.assert_close(run(tile, op), op.reference(), rtol=0.02, atol=2)
                fits.append(True)
            except TooLarge:
                fits.append(False)
        return fits

    with ThreadPoolExecutor(len(TILES)) as compilers:
        fitting = dict(zip(TILES, compilers.map(check, TILES), strict=True))
    for number, shape in enumerate(SHAPES):
        copies = [drawn(*shape) for _ in range(max(3, 2**27 // (shape[1] * sum(shape[2]))))]
        times = [
            f"{microseconds(functools.partial(run, tile), copies):.1f}" if fitting[tile][number] else "-"
            for tile in TILES
        ]
        print(f"{shape}: cuBLAS {microseconds(Project.reference, copies):.1f}; tiles {' '.join(times)}", flush=True)


if __name__ == "__main__":
    main()
