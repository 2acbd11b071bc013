"""Times candidate tiles of the kernels on packed weights, for `lowering/packed_schedules.py`.

python -m benchmarks.packed_tiles [moe] [project] [prefill]. The sizes are DeepSeek-V3's. A tile is rows, channels,
depth, parts, warps and stages.
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton

from latentc.ir import Moe, Project
from latentc.kernels.launchers import CardLauncher, CrossCompiler, Launcher, TooLarge
from latentc.kernels.targets import Target
from latentc.lowering import packed_moe, packed_project
from latentc.lowering.packed_schedules import Tile

from . import packed_weights, timing
from .moe_tiles import KeepingLauncher

FEW = [
    Tile(8, 16, 128, 4, 4, 4), Tile(8, 32, 128, 4, 4, 3), Tile(8, 32, 128, 4, 4, 4), Tile(8, 32, 64, 4, 4, 5),
    Tile(8, 64, 64, 4, 4, 4), Tile(8, 64, 128, 4, 4, 3), Tile(8, 64, 128, 2, 2, 4), Tile(8, 32, 128, 2, 2, 5),
    Tile(8, 32, 256, 2, 2, 3), Tile(8, 32, 128, 8, 8, 3), Tile(16, 64, 128, 1, 4, 5), Tile(16, 64, 128, 4, 4, 3),
]  # fmt: skip
SOME = [Tile(32, 64, 128, 1, 4, 4), Tile(32, 128, 128, 1, 8, 4), Tile(32, 64, 64, 4, 4, 3), Tile(32, 32, 128, 4, 4, 3)]
MANY = [
    Tile(128, 128, 64, 1, 8, 4),
    Tile(128, 128, 128, 1, 8, 3),
    Tile(256, 128, 64, 1, 8, 4),
    Tile(128, 64, 64, 1, 4, 4),
]
FP8 = [
    Tile(128, 128, 128, 1, 8, 4),
    Tile(64, 128, 128, 1, 4, 4),
    Tile(64, 128, 128, 1, 4, 3),
    Tile(128, 64, 128, 1, 4, 4),
]
DECODE_SHAPES = [(7168, (1536, 576, 128)), (1536, (24576, 8192)), (16384, (7168,)), (7168, (18432, 18432))]


class Trial(NamedTuple):
    weight_format: str
    tokens: int
    shape: tuple[int, tuple[int, ...]] | None  # of a projection; None for the experts
    tiles: list[Tile]
    products: str = "wide"

    def op(self) -> Moe | Project:
        if self.shape is None:
            return dataclasses.replace(
                _layer(self.weight_format), **packed_weights.routing(self.tokens), products=self.products
            )
        return dataclasses.replace(
            packed_weights.projection(self.weight_format, self.tokens, *self.shape), products=self.products
        )


TRIALS = {
    "moe": [
        Trial(name, tokens, None, tiles)
        for name in ("fp8_block", "int4", "mxfp4")
        for tokens, tiles in ((4, FEW), (512, SOME if name != "mxfp4" else []))
    ],
    "project": [
        *(Trial("fp8_block", 4, shape, FEW) for shape in DECODE_SHAPES),
        *(Trial("fp8_block", 32, shape, SOME) for shape in DECODE_SHAPES[2:3]),
    ],
    "prefill": [
        Trial("fp8_block", 8192, DECODE_SHAPES[2], FP8, "fp8"),
        Trial("fp8_block", 8192, DECODE_SHAPES[2], MANY),
        Trial("fp8_block", 8192, None, FP8, "fp8"),
        Trial("int4", 8192, None, MANY),
    ],
}


@functools.lru_cache(1)
def _layer(weight_format: str) -> Moe:
    return packed_weights.layer(weight_format, 1)


def run(op: Moe | Project, tile: Tile, launcher: Launcher) -> Any:
    out = op.empty_outputs()
    if isinstance(op, Moe):
        packed_moe.run_plan(op, packed_moe.plan_for(op)._replace(up=tile, down=tile), out, launcher)
    else:
        packed_project.run_tiles(op, tile, out, launcher)
    return out


def build(trial: Trial, tile: Tile, target: Target) -> None:
    with torch.device("meta"), contextlib.suppress(TooLarge):
        run(trial.op(), tile, CrossCompiler(target))


def microseconds(call: Any) -> float:
    return 1e3 * triton.testing.do_bench(timing.capture(call).replay, warmup=2, rep=10, return_mode="median")


def times(trial: Trial) -> Iterator[tuple[str, Any, float]]:
    """Each kernel's name, tile and time."""
    op, launcher = trial.op(), KeepingLauncher()
    if isinstance(op, Project):
        # A graph runs over copies of the weights that together exceed the L2 cache.
        copies = [trial.op() for _ in range(1 if trial.tokens > 32 else 2 + 2**28 // sum(w.nbytes for w in op.weights))]
        for tile in trial.tiles:
            yield (
                "project",
                tuple(tile),
                microseconds(lambda t=tile: [run(c, t, launcher) for c in copies]) / len(copies),
            )
        yield "project", "as lowered", microseconds(lambda: [c.overload(**vars(c)) for c in copies]) / len(copies)
        return
    for tile in trial.tiles:
        launcher.kept.clear()
        run(op, tile, launcher)
        for launch in launcher.kept:
            if launch[0].spec.name.startswith("packed_") or tile == trial.tiles[0]:
                yield (
                    launch[0].spec.name,
                    tuple(tile),
                    microseconds(functools.partial(CardLauncher.run, launcher, *launch)),
                )


def main() -> None:
    trials = [trial for name in sys.argv[1:] or TRIALS for trial in TRIALS[name]]
    target = CardLauncher(torch.device("cuda", 0)).target
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.starmap(build, [(trial, tile, target) for trial in trials for tile in trial.tiles], 1)
    print(timing.machine())
    with torch.device("cuda"):
        for trial in trials:
            tables = defaultdict(list)
            for name, tile, time in times(trial):
                tables[name].append((round(time, 1), str(tile).replace(" ", "")))
            for name, table in tables.items():
                results = "; ".join(f"{tile} {time}" for time, tile in sorted(table))
                case = f"{trial.weight_format} {trial.tokens} tokens {trial.shape or ''} {trial.products}"
                print(f"{name} {case}: {results}", flush=True)


if __name__ == "__main__":
    main()
