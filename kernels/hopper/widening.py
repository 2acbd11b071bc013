"""Widens a half tile of 8-bit rows to 16 bits, in place, in shared memory.

A thread takes one group of one row: 128 codes and their scale. The values fill two blocks of 64 columns, and the codes
land in the second. Taken in order, each 16 are read before their place is written, so no thread waits for another.
This is in assembly because Gluon cannot see that, and would put a barrier before every store.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .common import across, copy_layout, copy_rows, down, reinterpret, sync_warps

CODES = gl.constexpr(copy_layout(128, 16))
# Thread t takes group t // 64 of row t % 64. The swizzle puts neighbouring rows into different banks.
BY_GROUP = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [2, 2], [1, 0]))


@gluon.jit
def copy_codes(
    spec: gl.constexpr, ring: gl.shared_memory_descriptor, stage: gl.tensor, row: gl.tensor, stored: gl.tensor,
    SIDE: gl.constexpr,
) -> None:  # fmt: skip
    blocks = reinterpret(ring, gl.uint8, [4 * spec.stages, 64, 128], gl.NVMMASharedLayout(128, 8, rank=2))
    for group in gl.static_range(2):
        column = 128 * (2 * SIDE + group) + across(128, CODES)
        copy_rows(blocks.index(4 * stage + 2 * group + 1), row + column[None, :], mask=stored)
    column = spec.content.width + across(16, CODES)
    copy_rows(scales_in(ring, stage, gl.uint8, 16), row + column[None, :], mask=stored)


@gluon.jit
def scales_in(
    ring: gl.shared_memory_descriptor, stage: gl.tensor, TYPE: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The scales land in the first rows of the first block."""
    rows = reinterpret(ring, TYPE, [32 * ring.shape[0], 64, WIDTH], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    return rows.index(32 * stage)


@gluon.jit
def widen_in_place(
    spec: gl.constexpr, ring: gl.shared_memory_descriptor, ring_address: gl.tensor, stage: gl.tensor, SIDE: gl.constexpr
) -> None:
    """Each thread's own copies must have landed."""
    sync_warps()
    scale = scales_in(ring, stage, gl.float32, 4).slice(2 * SIDE, 2, 1).permute((1, 0)).load(BY_GROUP)
    sync_warps()
    group, row = down(2, BY_GROUP)[:, None], across(64, BY_GROUP)[None, :]
    first = ring_address + 32768 * stage.to(gl.int32) + (16384 * group + 128 * row + 16 * (row % 8))
    CODE: gl.constexpr = widening_code("bf16" if spec.element == gl.bfloat16 else "f16")
    gl.inline_asm_elementwise(CODE, "=r,r,r", [first, scale], gl.int32, False, 1)


@gluon.constexpr_function
def widening_code(element: str) -> str:
    """$1 is the address of the group's first values, and $2 its scale. The swizzle makes an offset an exclusive or.

    A turn takes 32 codes, and loads 16 ahead. Unrolled further, this would spill the accumulator's registers.
    """

    def load(first_word: int, offset: str) -> str:
        words = ", ".join(f"code{first_word + n}" for n in range(4))
        return f"xor.b32 at, $1, {offset}; ld.shared.v4.b32 {{{words}}}, [at+8192];"

    def widen_eight(number: int) -> str:
        pairs = (
            f"mov.b32 {{half0, half1}}, code{2 * number + n // 2}; cvt.rn.f16x2.e4m3x2 left, half{n % 2};"
            " mov.b32 {half0, half1}, left; cvt.f32.f16 left, half0; cvt.f32.f16 right, half1;"
            f" mul.f32 left, left, $2; mul.f32 right, right, $2; cvt.rn.{element}x2.f32 pair{n}, right, left;\n"
            for n in range(4)
        )
        store = f"xor.b32 at, target, {16 * number}; st.shared.v4.b32 [at], {{pair0, pair1, pair2, pair3}};"
        return "".join(pairs) + store

    return "\n".join([
        "{ .reg .b32 code<8>, pair<4>, done, target, at, left, right; .reg .b16 half<2>; .reg .pred more;",
        "mov.u32 done, 0;", load(0, "0"),
        'TURN: .pragma "nounroll"; xor.b32 at, done, 16;', load(4, "at"),
        "and.b32 at, done, 64; mad.lo.u32 target, at, 128, $1; and.b32 at, done, 32; shl.b32 at, at, 1;",
        "xor.b32 target, target, at;", widen_eight(0), widen_eight(1),
        "add.u32 done, done, 32; and.b32 at, done, 127;", load(0, "at"), widen_eight(2), widen_eight(3),
        "setp.lt.u32 more, done, 128; @more bra.uni TURN; mov.u32 $0, 0; }",
    ])  # fmt: skip
