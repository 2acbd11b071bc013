"""Tile shapes, by table and rule. Nothing is tuned at run time, so no launch depends on a live cache."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from ..kernels.launchers import Arguments, TooLarge
from ..kernels.specs import AttentionSpec, Schedule, padded
from ..kernels.targets import Target

T = TypeVar("T")

# Best first on an H200, in bf16 at DeepSeek's widths. `shrinking` adapts them to other cards, dtypes and widths.
DECODE = {
    16: Schedule(rows=16, keys=64, warps=4, stages=3, interior_loop=True),
    32: Schedule(rows=32, keys=64, warps=8, stages=3),
    64: Schedule(rows=64, keys=64, warps=8, stages=2),
}
PREFILL = Schedule(rows=128, keys=64, warps=8, stages=3, interior_loop=True)
GATHER_PER_HEAD = Schedule(rows=16, keys=64, warps=4, stages=3)
PROJECT_HEADS = Schedule(rows=32, keys=64, warps=4, stages=3)
# The limit on registers lets four programs share a multiprocessor.
MERGE = Schedule(rows=1, keys=1, warps=4, registers=128)
WRITE = Schedule(rows=4, keys=1, warps=4)
SLOTS = Schedule(rows=256, keys=1, warps=4)
RESOLVE = Schedule(rows=1, keys=2048, warps=8)

# An accumulator larger than this, in values a thread, leaves too few registers for the rest.
_ACCUMULATOR_LIMIT = 128


class Variant(NamedTuple):
    """One attention kernel, and the arguments that only it takes."""

    spec: Callable[..., AttentionSpec]
    arguments: Arguments


PORTABLE = Variant(AttentionSpec, {})


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def shrinking(best: Schedule, fits: Callable[[Schedule], bool], least_rows: int = 16) -> Iterator[Schedule]:
    """`best` and ever smaller variants, from the first that is expected to fit."""
    schedule = best
    while True:
        if schedule.keys > 32:
            smaller = dataclasses.replace(schedule, keys=schedule.keys // 2)
        elif schedule.stages > 2:
            smaller = dataclasses.replace(schedule, stages=2)
        elif schedule.rows > least_rows:
            smaller = dataclasses.replace(schedule, rows=schedule.rows // 2)
        elif schedule.keys > 16:
            smaller = dataclasses.replace(schedule, keys=16)
        elif schedule.stages > 1:
            smaller = dataclasses.replace(schedule, stages=1)
        else:
            yield schedule
            return
        if fits(schedule):
            yield schedule
        schedule = smaller


@functools.cache
def for_attention(
    best: Schedule, target: Target, key_width: int, row_width: int, value_width: int, itemsize: int
) -> tuple[Schedule, ...]:
    """`key_width` counts what a query meets, and `row_width` all that is loaded for one key."""
    if itemsize == 4:
        # fp32 products are unrolled into scalar instructions, and large tiles take minutes to compile.
        best = dataclasses.replace(best, rows=min(best.rows, 32), keys=16, stages=2, warps=8)
    while best.rows > 16 and best.rows * padded(value_width) > _ACCUMULATOR_LIMIT * 32 * best.warps:
        best = dataclasses.replace(best, rows=best.rows // 2)

    def fits(schedule: Schedule) -> bool:
        # Hopper's asynchronous products hold one more tile in flight than the older ones do.
        asynchronous = target.arch in (90, 100) and schedule.rows >= 64
        buffers = max(1, schedule.stages - (not asynchronous))
        return (schedule.rows * key_width + buffers * schedule.keys * row_width) * itemsize <= target.shared_bytes

    return tuple(shrinking(best, fits))


def decode_for(rows: int) -> Schedule:
    return DECODE[min(64, padded(rows))]


def for_few_head_rows(rows: int, inputs: int) -> tuple[Schedule, int]:
    """And the depth of a step. A tile is 16 KiB of a head's matrix, in one step if it can be."""
    depth = min(padded(inputs), 512)
    return Schedule(rows=padded(rows), keys=min(8192 // depth, 64), warps=4), depth


def first_that_fits(schedules: Iterable[T], launch: Callable[[T], None]) -> None:
    for schedule in schedules:
        try:
            return launch(schedule)
        except TooLarge:
            continue
    raise TooLarge('even the smallest tiles exceed this card\'s shared memory at these widths; use kernels="reference"')
