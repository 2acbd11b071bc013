"""Lets assembly reach shared memory, for what Gluon can say only with a barrier before every store."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..steps.plan import Tiles
from .common import BY_THREAD, UNSWIZZLED, reinterpret, sync_warps

WRITE_OWN_ADDRESS = gl.constexpr("""{ .reg .u32 size; .reg .pred inside;
    mov.u32 size, %dynamic_smem_size; setp.lt.u32 inside, $1, size;
    mov.u32 $0, global_smem; add.u32 $0, $0, $1; @inside st.shared.u32 [$0], $0;
}""")


@gluon.jit
def find_rings(rings: gl.tuple) -> tuple:
    """Gluon does not tell where a buffer lies. So each KiB gets its own address, and a ring's first word is read.

    Shared memory must hold nothing of value yet.
    """
    sync_warps()
    gl.inline_asm_elementwise(WRITE_OWN_ADDRESS, "=r,r", [1024 * gl.arange(0, 256, BY_THREAD)], gl.int32, False, 1)
    sync_warps()
    found = ()
    for number in gl.static_range(len(rings)):
        words = reinterpret(rings[number], gl.int32, [rings[number].shape[0], 32 * rings[number].shape[2]], UNSWIZZLED)
        found += (gl.sum(words.index(0).slice(0, 1).load(BY_THREAD), 0),)
    sync_warps()
    return found


@gluon.constexpr_function
def clearing_code(width: int) -> str:
    """If $2, zeroes 16 bytes of a row in every block of 64 columns."""
    stores = (f"@unused st.shared.v4.b32 [$1+{128 * column}], {{$0, $0, $0, $0}};" for column in range(0, width, 64))
    return " ".join(["{ .reg .pred unused; setp.ne.u32 unused, $2, 0; mov.b32 $0, 0;", *stores, "}"])


@gluon.jit
def has_unused_rows(tiles: Tiles, tile: gl.tensor) -> gl.tensor:
    return (tile * 64 < tiles.low) | (tile * 64 + 64 > tiles.high)


@gluon.jit
def clear_unused_rows(
    ring_address: gl.tensor, stage: gl.tensor, tiles: Tiles, tile: gl.tensor, WIDTH: gl.constexpr
) -> None:
    """A bulk copy brings unused rows too, and a probability of 0 would not silence a NaN in them."""
    for first in range(0, 64, 16):
        piece = 8 * first + gl.arange(0, 128, BY_THREAD)
        key = tile * 64 + piece // 8
        given = ring_address + 128 * WIDTH * stage + 16 * piece, ((key < tiles.low) | (key >= tiles.high)).to(gl.int32)
        gl.inline_asm_elementwise(clearing_code(WIDTH), "=&r,r,r", given, gl.int32, False, 1)
