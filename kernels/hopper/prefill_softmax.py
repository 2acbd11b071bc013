"""A prefill's softmax, in as few instructions as it can be. Under a running product, each takes about four cycles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..steps.arguments import Bounds
from ..steps.queries import QueryRows, Visible, address_of, apply_mask
from ..steps.softmax import exp_of
from .common import across, product_layout
from .pairs import round_to_pairs


class Sums(NamedTuple):
    row_max: gl.tensor
    row_sums: gl.tensor  # one for each of the four threads that share a row
    rescale: gl.tensor  # which the accumulator needs before it takes the last tile's values


@gluon.jit
def no_sums(spec: gl.constexpr) -> Sums:
    LAYOUT: gl.constexpr = product_layout(spec.keys)
    row_max = gl.full([64], -float("inf"), gl.float32, gl.SliceLayout(1, LAYOUT))
    row_sums = gl.zeros_like(sum_in_threads(gl.zeros([64, spec.keys], gl.float32, LAYOUT)))
    return Sums(row_max, row_sums, gl.full_like(row_max, 1))


@gluon.jit
def by_thread(tile: gl.tensor) -> gl.tensor:
    """Axis 2 counts the threads of a row."""
    return tile.reshape(64, tile.shape[1] // 8, 4, 2)


@gluon.jit
def sum_in_threads(tile: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(by_thread(tile), 3), 1)


@gluon.jit
def hide_scores(
    spec: gl.constexpr, bounds: Bounds, rows: QueryRows, visible: Visible, score: gl.tensor, tile: gl.tensor,
    is_edge: gl.tensor, words: gl.tuple,
) -> gl.tensor:  # fmt: skip
    """Counted from a thread's own first key, each of its keys is a constant, which takes no register."""
    lane = across(spec.keys, product_layout(spec.keys))
    own = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [lane & 6], gl.int32, True, 1)[None, :]
    own_key, constant = tile * spec.keys + own, lane & ~6
    if is_edge:
        seen = keys_before(visible.end[:, None] - own_key)
        if bounds.key_start.base is not None:
            seen &= ~keys_before(visible.start[:, None] - own_key)
        score = keep_by_bits(score, seen, constant >> 2 | constant & 1)
        if bounds.mask.base is not None and visible.any_holes:
            step = bounds.mask.by_column.to(spec.index_type)
            addresses = address_of(bounds.mask, rows)[:, None] + own_key * step + constant[None, :] * step
            wanted = visible.has_holes[:, None] & (score != -float("inf"))
            kept, score = apply_mask(spec, addresses, wanted, True, score)
            score = gl.where(kept, score, -float("inf"))
    if bounds.bits.base is not None:
        # A thread has two bits of each byte, so those of four words fit into one.
        selected = gl.zeros_like(own)
        for number in gl.static_range(len(words)):
            selected |= (words[number] >> own & 0x03030303) << 2 * number
        score = keep_by_bits(score, selected, constant % 32 + constant // 32 * 2)
    return score


@gluon.jit
def keep_by_bits(score: gl.tensor, word: gl.tensor, place: gl.tensor) -> gl.tensor:
    """Of a `where`, LLVM would pack the conditions into vectors and take them apart again."""
    TEST: gl.constexpr = "{ .reg .pred kept; .reg .b32 bit; and.b32 bit, $2, $3; setp.ne.u32 kept, bit, 0;"
    CODE: gl.constexpr = TEST + " selp.f32 $0, $1, 0fFF800000, kept; }"
    return gl.inline_asm_elementwise(CODE, "=f,f,r,r", [score, word, (1 << place)[None, :]], gl.float32, True, 1)


@gluon.jit
def keys_before(distance: gl.tensor) -> gl.tensor:
    """A bit for each of a thread's keys that lies less than `distance` after its first. It has two of every eight."""
    count = gl.maximum(2 * (distance >> 3) + gl.minimum(distance & 7, 2), 0)
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, True, 1)


@gluon.jit
def raise_maximum(spec: gl.constexpr, score: gl.tensor, scale: gl.tensor, sums: Sums, is_first: gl.tensor) -> Sums:
    """The first half of `advance_softmax`. If the tile `is_first`, the `sums` are those of another block."""
    earlier_max = gl.where(is_first, -float("inf"), sums.row_max)
    largest = gl.convert_layout(gl.max(max_in_threads(score, earlier_max), 1), earlier_max.type.layout)
    row_max = gl.maximum(earlier_max, largest * scale if spec.late_scale else largest)
    rescale = gl.where(is_first, 1.0, exp_of(spec, earlier_max - pivot_of(row_max)))
    kept = gl.convert_layout(rescale, gl.SliceLayout(1, sums.row_sums.type.layout))[:, None]
    return Sums(row_max, gl.where(is_first, 0.0, sums.row_sums) * kept, rescale)


@gluon.jit
def pivot_of(row_max: gl.tensor) -> gl.tensor:
    return gl.where(row_max == -float("inf"), 0.0, row_max)


@gluon.jit
def weigh_scores(spec: gl.constexpr, score: gl.tensor, scale: gl.tensor, sums: Sums) -> tuple:
    """The second half. The probabilities come as pairs."""
    probabilities = exp_of(spec, (score * scale if spec.late_scale else score) - pivot_of(sums.row_max)[:, None])
    row_sums = sums.row_sums + sum_in_threads(probabilities)
    return round_to_pairs(probabilities, spec.element), Sums(sums.row_max, row_sums, sums.rescale)


@gluon.constexpr_function
def of_row(count: int, row: int) -> list[int]:
    """Pairs of a thread's `count` values belong to its two rows in turn."""
    return [each for each in range(count) if each // 2 % 2 == row]


@gluon.constexpr_function
def maximum_code(count: int) -> str:
    """The operands are `count` results, scores and earlier maxima."""

    def chains(kind: str) -> list[str]:
        lines = []
        for row in range(2):
            first, *rest = (f"${count + each}" for each in of_row(count, row))
            lines += [f"max.{kind} top{row}, {first}, {'0' if kind == 's32' else first};"]
            lines += [f"max.{kind} top{row}, top{row}, {each};" for each in rest]
        return lines

    return "\n".join([
        "{ .reg .pred signless; .reg .b32 top<2>;",
        f"setp.ge.f32 signless, ${2 * count}, 0.0; setp.ge.and.f32 signless, ${2 * count + 2}, 0.0, signless;",
        "vote.sync.all.pred signless, signless, -1; @signless bra.uni integers;",
        *chains("f32"), "bra.uni found; integers:", *chains("s32"), "found:",
        *(f"mov.b32 ${each}, top{row};" for row in range(2) for each in of_row(count, row)), "}",
    ])  # fmt: skip


@gluon.constexpr_function
def maximum_operands(count: int) -> str:
    return ",".join(["=r"] * count + ["r"] * 2 * count)


@gluon.jit
def either(one: gl.tensor, other: gl.tensor) -> gl.tensor:
    return one


@gluon.jit
def max_in_threads(score: gl.tensor, earlier_max: gl.tensor) -> gl.tensor:
    """Once no maximum is negative, only positive scores matter. Those compare as integers, which go three at a time."""
    COUNT: gl.constexpr = score.shape[1] // 2
    given = [score, earlier_max[:, None]]
    copies = gl.inline_asm_elementwise(maximum_code(COUNT), maximum_operands(COUNT), given, gl.float32, False, COUNT)
    return gl.reduce(gl.reduce(by_thread(copies), 3, either), 1, either)


@gluon.constexpr_function
def rescaling_code(count: int) -> str:
    """The operands are `count` results, sums and factors."""
    lines = ["{ .reg .pred moved;"]
    for row in range(2):
        factor = f"${2 * count + 2 * row}"
        lines += [f"setp.neu.f32 moved, {factor}, 1.0; vote.sync.any.pred moved, moved, -1; @!moved bra.uni kept{row};"]
        lines += [*(f"mul.f32 ${each}, ${each}, {factor};" for each in of_row(count, row)), f"kept{row}:"]
    return "\n".join([*lines, "}"])


@gluon.constexpr_function
def rescaling_operands(count: int) -> str:
    return ",".join(["=f"] * count + [str(each) for each in range(count)] + ["f"] * count)


@gluon.jit
def rescale_moved_rows(acc: gl.tensor, rescale: gl.tensor) -> gl.tensor:
    """A warp skips eight rows whose maxima have not moved. A branch in Gluon would be that of all four warps."""
    COUNT: gl.constexpr = acc.shape[1] // 2
    given = [acc, gl.convert_layout(rescale, gl.SliceLayout(1, acc.type.layout))[:, None]]
    return gl.inline_asm_elementwise(rescaling_code(COUNT), rescaling_operands(COUNT), given, gl.float32, False, COUNT)
