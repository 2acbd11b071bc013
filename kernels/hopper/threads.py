"""Code for single threads. Triton keeps a scalar in a register of every thread, so with these each can have its own.

Such scalars are loaded and branched on as usual. Triton stores a scalar from one thread only, so stores are here too.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def ptx(TEXT: gl.constexpr, REGISTERS: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    return gl.inline_asm_elementwise(TEXT, REGISTERS, operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def pure_ptx(TEXT: gl.constexpr, REGISTERS: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    return gl.inline_asm_elementwise(TEXT, REGISTERS, operands, gl.int32, is_pure=True, pack=1)


@gluon.jit
def thread_number() -> gl.tensor:
    return pure_ptx("mov.u32 $0, %tid.x;", "=r", ())


@gluon.jit
def from_lane(value: gl.tensor, lane: gl.tensor) -> gl.tensor:
    return ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", (value, lane))


@gluon.jit
def warp_total(value: gl.tensor) -> gl.tensor:
    return ptx("redux.sync.add.s32 $0, $1, -1;", "=r,r", (value,))


@gluon.jit
def running_total(value: gl.tensor) -> gl.tensor:
    """Of this lane and those before it."""
    for level in gl.static_range(5):
        value = ptx(
            "{ .reg .pred p; .reg .b32 t; shfl.sync.up.b32 t|p, $1, $2, 0, -1; mov.b32 $0, $1; @p add.s32 $0, $0, t; }",
            "=r,r,r", (value, 1 << level),
        )  # fmt: skip
    return value


@gluon.jit
def lanes_where(flag: gl.tensor) -> gl.tensor:
    return ptx("vote.sync.ballot.b32 $0, $1, -1;", "=r,b", (flag,))


@gluon.jit
def count_ones(word: gl.tensor) -> gl.tensor:
    return pure_ptx("popc.b32 $0, $1;", "=r,r", (word,))


@gluon.jit
def shared_start() -> gl.tensor:
    """The address of a kernel's shared memory, which is that of its allocation if it has only one."""
    return pure_ptx("mov.u32 $0, global_smem;", "=r", ())


@gluon.jit
def read_shared(address: gl.tensor) -> gl.tensor:
    return ptx("ld.shared.b32 $0, [$1];", "=r,r", (address,))


@gluon.jit
def four_from(TEXT: gl.constexpr, REGISTERS: gl.constexpr, operands: gl.tuple) -> gl.tuple:
    return gl.inline_asm_elementwise(TEXT, REGISTERS, operands, (gl.int32, gl.int32, gl.int32, gl.int32), False, 1)


@gluon.jit
def read_shared_four(address: gl.tensor) -> gl.tuple:
    return four_from("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "=r,=r,=r,=r,r", (address,))


@gluon.jit
def write_shared(address: gl.tensor, value: gl.tensor, wanted: gl.tensor = True) -> None:
    ptx("@$3 st.shared.b32 [$1], $2;", "=r,r,r,b", (address, value, wanted))


@gluon.jit
def write_shared_four(address: gl.tensor, four: gl.tuple) -> None:
    ptx("st.shared.v4.b32 [$1], {$2, $3, $4, $5};", "=r,r,r,r,r,r", (address, four[0], four[1], four[2], four[3]))


@gluon.jit
def count_in_shared(address: gl.tensor) -> None:
    ptx("red.shared.add.u32 [$1], 1;", "=r,r", (address,))


@gluon.jit
def fetch_four(address: gl.tensor, source: gl.tensor) -> None:
    """Into shared memory, by the time of `await_fetches`."""
    ptx("cp.async.cg.shared.global [$1], [$2], 16;", "=r,r,l", (address, source.to(gl.int64)))


@gluon.jit
def fetch_once(address: gl.tensor, source: gl.tensor, exists: gl.tensor, BYTES: gl.constexpr) -> None:
    """16 or 4 bytes that the L2 cache need not keep, or zeros if their source does not exist."""
    policy = gl.inline_asm_elementwise("createpolicy.fractional.L2::evict_first.b64 $0;", "=l", (), gl.int64, True, 1)
    # With a cache hint, ptxas 12.8 makes an illegal instruction of an address that it can see is a sum.
    address = pure_ptx("max.u32 $0, $1, $2;", "=r,r,r", (address, thread_number()))
    operands = address, source.to(gl.int64), gl.where(exists, BYTES, 0), policy
    if BYTES == 16:
        ptx("cp.async.cg.shared.global.L2::cache_hint [$1], [$2], 16, $3, $4;", "=r,r,l,r,l", operands)
    else:
        ptx("cp.async.ca.shared.global.L2::cache_hint [$1], [$2], 4, $3, $4;", "=r,r,l,r,l", operands)


@gluon.jit
def close_fetches() -> None:
    ptx("cp.async.commit_group;", "=r", ())


@gluon.jit
def await_fetches_but(GROUPS: gl.constexpr) -> None:
    ptx("cp.async.wait_group $1;", "=r,n", (GROUPS,))


@gluon.jit
def await_fetches() -> None:
    ptx("cp.async.wait_all;", "=r", ())


@gluon.jit
def sync_lanes() -> None:
    ptx("bar.warp.sync -1;", "=r", ())


@gluon.jit
def open_barrier(address: gl.tensor, wanted: gl.tensor) -> None:
    """For `fetch_run`."""
    ptx("@$2 mbarrier.init.shared.b64 [$1], 1; fence.mbarrier_init.release.cluster;", "=r,r,b", (address, wanted))


@gluon.jit
def fetch_run(address: gl.tensor, source: gl.tensor, length: gl.tensor, barrier: gl.tensor) -> None:
    """One thread has the TMA unit copy `length` bytes, a multiple of 16. That ends a phase of the barrier."""
    ptx("mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2;", "=r,r,r", (barrier, length))
    ptx(
        "@$5 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2], $3, [$4];",
        "=r,r,l,r,r,b",
        (address, source.to(gl.int64), length, barrier, length > 0),
    )


@gluon.jit
def await_run(barrier: gl.tensor, phase: gl.tensor) -> None:
    WAIT: gl.constexpr = "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra again; }"
    ptx(WAIT, "=r,r,r", (barrier, phase))


@gluon.jit
def read_four(address: gl.tensor) -> gl.tuple:
    return four_from("ld.global.v4.b32 {$0, $1, $2, $3}, [$4];", "=r,=r,=r,=r,l", (address.to(gl.int64),))


@gluon.jit
def write_word(address: gl.tensor, value: gl.tensor, wanted: gl.tensor = True) -> None:
    ptx("@$3 st.global.b32 [$1], $2;", "=r,l,r,b", (address.to(gl.int64), value, wanted))
