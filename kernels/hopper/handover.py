"""How two computing warpgroups and the warps that copy for them hand things over, by named barriers.

Each warp arrives by itself and goes on, whereas Triton joins a warpgroup before and after it arrives at an mbarrier.
Of the 16, Triton takes the first few. Turns take the last two, and below them lie six stages, or four and two seats.
A kernel without turns has the last four for its rescales.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def named_barrier(ACTION: gl.constexpr, number: gl.tensor, THREADS: gl.constexpr) -> None:
    CODE: gl.constexpr = "bar." + ACTION + " $1, $2; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(CODE, "=r,r,r", [gl.to_tensor(number), gl.to_tensor(THREADS)], gl.int32, False, 1)


@gluon.jit
def wait_for_turn(SIDE: gl.constexpr) -> None:
    """The sides take turns to start their products, so that the other work of each runs under those of the other."""
    named_barrier("sync", 14 + SIDE, 256)


@gluon.jit
def give_turn(SIDE: gl.constexpr) -> None:
    named_barrier("arrive", 15 - SIDE, 256)


@gluon.jit
def begin_turns(SIDE: gl.constexpr) -> None:
    if SIDE == 1:
        give_turn(SIDE)


@gluon.jit
def end_turns(SIDE: gl.constexpr) -> None:
    if SIDE == 0:
        wait_for_turn(SIDE)


@gluon.jit
def release_stage(stage: gl.tensor) -> None:
    named_barrier("arrive", 13 - stage, 288)


@gluon.jit
def await_release(stage: gl.tensor) -> None:
    named_barrier("sync", 13 - stage, 288)


@gluon.jit
def release_seat(SIDE: gl.constexpr) -> None:
    named_barrier("arrive", 8 + SIDE, 160)


@gluon.jit
def await_seat(side: gl.tensor) -> None:
    named_barrier("sync", 8 + side, 160)


@gluon.jit
def offer_rescales(step: gl.tensor) -> None:
    """From the warpgroup that scores to both that accumulate. It is never more than two steps ahead of them."""
    for side in gl.static_range(2):
        named_barrier("arrive", 12 + 2 * side + (step & 1), 256)


@gluon.jit
def take_rescales(step: gl.tensor, SIDE: gl.constexpr) -> None:
    named_barrier("sync", 12 + 2 * SIDE + (step & 1), 256)
