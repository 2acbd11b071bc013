"""Tile shapes of the expert kernels, by how many rows an expert gets."""

import dataclasses
import functools
from typing import NamedTuple

from ..kernels.specs import Schedule, padded
from ..kernels.targets import Target


class Tiling(NamedTuple):
    schedule: Schedule
    depth: int


class Plan(NamedTuple):
    scanned: int  # the most pairs for which the sort is skipped; 0 to sort
    up: Tiling
    down: Tiling


def tiling(rows: int, columns: int, depth: int, warps: int, stages: int) -> Tiling:
    return Tiling(Schedule(rows=rows, keys=columns, warps=warps, stages=stages), depth)


# For Hopper, in bf16 at DeepSeek-V2-Lite's sizes. `benchmarks/moe_tiles.py` times the alternatives.
FEW_PAIRS = Plan(32, tiling(16, 32, 128, 4, 4), tiling(16, 32, 128, 4, 5))
SCANNED = Plan(256, tiling(16, 32, 128, 4, 4), tiling(16, 64, 128, 4, 4))
SHORT_RUNS = Plan(0, tiling(64, 64, 64, 4, 4), tiling(64, 128, 64, 4, 4))
LONG_RUNS = Plan(0, tiling(128, 128, 64, 8, 4), tiling(128, 256, 64, 8, 4))
SORT = Schedule(rows=1, keys=4096, warps=8)
SUM = Schedule(rows=1, keys=1024, warps=4)


def plan_for(pairs: int, experts: int) -> Plan:
    if pairs <= SCANNED.scanned:
        return FEW_PAIRS if pairs <= FEW_PAIRS.scanned else SCANNED
    return SHORT_RUNS if pairs <= SHORT_RUNS.up.schedule.rows * experts else LONG_RUNS


@functools.cache
def fitting(best: Tiling, target: Target, columns: int, inputs: int, matrices: int, itemsize: int) -> list[Tiling]:
    """`best`, adapted to these widths and this card, and then smaller tilings in case it still does not fit."""
    schedule, depth = best
    if itemsize == 4:
        # fp32 products are unrolled into scalar instructions, and large tiles take minutes to compile.
        schedule, depth = Schedule(rows=min(schedule.rows, 32), keys=min(schedule.keys, 64), stages=2), 32
    schedule = dataclasses.replace(schedule, keys=min(schedule.keys, padded(columns)))
    tilings = [Tiling(schedule, min(depth, padded(inputs)))]
    while True:
        schedule, depth = tilings[-1]
        if schedule.stages > 3 or (schedule.stages > 1 and depth == 16):
            tilings.append(Tiling(dataclasses.replace(schedule, stages=schedule.stages - 1), depth))
        elif depth > 16:
            tilings.append(Tiling(schedule, depth // 2))
        else:
            break

    def shared_bytes(schedule: Schedule, depth: int) -> int:
        return max(1, schedule.stages - 1) * (schedule.rows + matrices * schedule.keys) * depth * itemsize

    return [candidate for candidate in tilings if shared_bytes(*candidate) <= target.shared_bytes]
