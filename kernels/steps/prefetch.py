"""Starts weights on their way into the L2 cache, while the kernels before this one leave the memory idle."""

from typing import NamedTuple

import triton
import triton.language as tl

# The first programs share the runs out, since later ones may start too late.
PREFETCHING_PROGRAMS = tl.constexpr(128)
# A thread takes the run of its own number. The copy engine wants whole 16 bytes, and a hint may be rounded to them.
PREFETCH_RUN = tl.constexpr("""{
    .reg .pred wanted; .reg .u32 run; .reg .u64 address;
    mov.u32 run, %tid.x; mad.lo.u32 run, run, $2, $1; setp.lt.u32 wanted, run, $3;
    cvt.u64.u32 address, run; mad.lo.u64 address, address, $5, $4; and.b64 address, address, -16;
    @wanted cp.async.bulk.prefetch.L2.global [address], $6;
    mov.u32 $0, 0;
}""")


class Prefetched(NamedTuple):
    """The stride and the length are in bytes."""

    base: tl.tensor
    by_run: tl.tensor
    count: tl.tensor
    length: tl.tensor


@triton.jit
def prefetch(ahead: Prefetched) -> None:
    """It reads no value, so it may run before the wait for the last kernel."""
    programs = tl.minimum(tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2), PREFETCHING_PROGRAMS)
    program = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))
    if program < programs:
        for number in tl.static_range(len(ahead)):
            runs = ahead[number]
            given = [program, programs, runs.count, runs.base.to(tl.int64), runs.by_run.to(tl.int64), runs.length]
            tl.inline_asm_elementwise(PREFETCH_RUN, "=r,r,r,r,l,l,r", given, tl.int32, False, 1)
