"""Brings weights into the L2 cache at a set pace. All at once, they would hold up the reads of the running kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

PACED_BYTES = tl.constexpr(8192)
PREFETCH_PIECE = tl.constexpr("""{
    .reg .pred first; .reg .u32 thread; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
    @first cp.async.bulk.prefetch.L2.global [$1], $2;
    mov.u32 $0, 0;
}""")


class PacedRun(NamedTuple):
    base: tl.tensor
    length: tl.tensor  # in bytes


@triton.jit
def read_clock() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.int32, False, 1)


@triton.jit
def paced_prefetch(spec: tl.constexpr, run: PacedRun, period: tl.tensor) -> None:
    """Each program sends for one piece in every `period` cycles."""
    due = read_clock()
    for number in tl.static_range(len(run)):
        start, length = run[number].base.to(tl.int64), run[number].length
        for first in tl.range(tl.program_id(0) * PACED_BYTES, length, tl.num_programs(0) * PACED_BYTES):
            given = [start + first, tl.minimum(length - first, PACED_BYTES)]
            tl.inline_asm_elementwise(PREFETCH_PIECE, "=r,l,r", given, tl.int32, False, 1)
            due += period
            while read_clock() - due < 0:
                pass
