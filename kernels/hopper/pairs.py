"""Two 16-bit values share a register. Across a branch or a loop, Triton takes them apart and has to join them again.

So a tile crosses as 32-bit words. It keeps its shape: each pair's word is in the pair's first place, and the assembler
drops the second.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def round_to_pairs(tile: gl.tensor, ELEMENT: gl.constexpr) -> gl.tensor:
    KIND: gl.constexpr = "bf16x2" if gl.bfloat16 == ELEMENT else "f16x2"
    CODE: gl.constexpr = "cvt.rn." + KIND + ".f32 $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(CODE, "=r,=r,f,f", [tile], gl.int32, True, 2)


@gluon.jit
def join_pairs(tile: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $2; mov.b32 $1, 0;", "=r,=r,r", [tile], gl.int32, True, 2)


@gluon.jit
def open_pairs(pairs: gl.tensor, ELEMENT: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], gl.int16, True, 2).to(ELEMENT, bitcast=True)
