"""Which block of rows a program takes, and which of its tiles of keys. Programs come in teams.

With `plan.teams` at 0, team i takes split i of every block. Otherwise the work is balanced by the live lengths. A unit
is as many blocks of one sequence as a team has members; these read the same keys at the same time, so one read of
memory serves all. The units lie end to end on a line, each as long as its tiles plus an `overhead`, and every team
takes an equal stretch. The lengths only guide the cuts: any cuts give the right result.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Bounds, Results, Teams
from .queries import Block, Visible, describe_block, find_span, quotient, search_sequence

MOST_SPLITS = tl.constexpr(128)
# A split tells the merge its block's number of rows and first row, its own number, the number of splits that have
# keys, where their partial results start, and the number of all splits. Padding keeps these in one sector of memory.
SHARE_FIELDS = tl.constexpr(8)
# The most sequences, padding included, among which a kernel balances its work.
MOST_BALANCED = tl.constexpr(512)
# The most tiles that they may have in all. Times the number of teams or of sequences, this still fits 32 bits.
LONGEST_LINE = tl.constexpr((1 << 22) - 1)
# In a batch-invariant call, split i starts at key FIXED_SPLIT_KEYS * i * i.
FIXED_SPLIT_KEYS = tl.constexpr(128)


class Member(NamedTuple):
    program: tl.tensor
    team: tl.tensor
    number: tl.tensor


class Split(NamedTuple):
    number: tl.tensor
    splits: tl.tensor
    skipped: tl.tensor  # tiles
    taken: tl.tensor


class Tiles(NamedTuple):
    """A program's tiles [first, last) of the keys [low, high) that its block sees."""

    low: tl.tensor
    high: tl.tensor
    first: tl.tensor
    last: tl.tensor
    whole: tl.tensor  # whether they are all of the block's, so that no merge follows
    first_part: tl.tensor  # partial results start here, and those of one row's splits are neighbours


@triton.jit
def join_team(
    spec: tl.constexpr, plan: Teams, results: Results, OPAQUE: tl.constexpr = False, CLEARS: tl.constexpr = True
) -> Member:
    """Unless the team is `OPAQUE`, Triton works out a plan that needs no loads once more in every warpgroup."""
    program, team = tl.program_id(0).to(spec.index_type), quotient(tl.program_id(0), plan.team_size)
    if OPAQUE:
        team = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [team], tl.int32, False, 1)
    if CLEARS:
        clear_shares(spec, plan, results)
    return Member(program, team, program - team * plan.team_size)


@triton.jit
def clear_shares(spec: tl.constexpr, plan: Teams, results: Results) -> None:
    if spec.balances and plan.teams > 0:
        for empty in tl.static_range(2):
            tl.store(results.shares + (2 * tl.program_id(0) + empty) * SHARE_FIELDS, 0)


@triton.jit
def measure_line(spec: tl.constexpr, plan: Teams, bounds: Bounds, every: tl.tensor) -> tuple:
    """For `every` sequence, the length of one of its units and that of all of them."""
    attends = every < bounds.sequences
    if bounds.starts.base is not None:
        firsts = tl.load(bounds.starts.base + every * bounds.starts.by_row, every <= bounds.sequences, bounds.tokens)
        firsts = tl.minimum(tl.maximum(firsts, 0), bounds.tokens)
        lasts = tl.load(bounds.starts.base + (every + 1) * bounds.starts.by_row, attends, bounds.tokens)
        lasts = tl.minimum(lasts, bounds.tokens)
        counts = tl.where(lasts > firsts, lasts - firsts, 0).to(tl.int32)
        attends &= counts > 0
        last_ends = bounds.key_end.base + (lasts - 1) * bounds.key_end.by_token
    else:
        last_ends = (
            bounds.key_end.base + every * bounds.key_end.by_batch + (bounds.tokens - 1) * bounds.key_end.by_token
        )
    highs = tl.load(last_ends, mask=attends, other=0)
    costs = tl.cdiv(tl.minimum(tl.maximum(highs, 0), bounds.key_limit).to(tl.int32), spec.keys)
    if bounds.key_start.base is not None:
        first = every * bounds.key_start.by_batch if bounds.starts.base is None else firsts * bounds.key_start.by_token
        lows = tl.load(bounds.key_start.base + first, mask=attends, other=0)
        costs -= tl.minimum(tl.maximum(lows, 0), bounds.key_limit).to(tl.int32) // spec.keys
    costs = tl.maximum(costs, 1) + plan.overhead
    if bounds.starts.base is None:
        spans = tl.where(attends, costs, 0)
    else:
        spans = tl.minimum(tl.cdiv(counts * spec.heads, spec.rows * plan.team_size) * costs, LONGEST_LINE)
    return costs, spans


@triton.jit
def follow_line(
    spec: tl.constexpr, plan: Teams, bounds: Bounds, member: Member, position: tl.tensor, every: tl.tensor
) -> tuple:
    costs, spans = measure_line(spec, plan, bounds, every)
    stops = tl.cumsum(spans, 0)
    line = tl.minimum(tl.maximum(tl.sum(spans, 0), 1), LONGEST_LINE)
    used = tl.minimum(plan.teams, line)
    stretch_end = tl.minimum(quotient((member.team + 1) * line, used), line)
    position = tl.maximum(position, tl.minimum(quotient(member.team * line, used), line))
    passed = stops <= position
    last_sequence = bounds.sequences - 1 if bounds.starts.base is None else bounds.sequences
    sequence = tl.minimum(tl.sum(passed.to(tl.int32), 0), last_sequence)
    cost = tl.sum(tl.where(every == sequence, costs, 0), 0)
    unit_start = tl.max(tl.where(passed, stops, 0), 0)
    unit = 0 if bounds.starts.base is None else quotient(position - unit_start, cost)
    unit_start += unit * cost
    unit_end = tl.minimum(unit_start + cost, line)
    unit_start += plan.overhead
    first_team = quotient((unit_start + 1) * used - 1, line)
    splits = quotient(unit_end * used - 1, line) - first_team + 1
    skipped = tl.maximum(position - unit_start, 0)
    split = Split(member.team - first_team, splits, skipped, stretch_end - unit_start - skipped)
    number = (unit * plan.team_size + member.number).to(spec.index_type)
    return sequence.to(spec.index_type), number, split, unit_end, unit_end + plan.overhead < stretch_end


@triton.jit
def block_and_head(plan: Teams, number: tl.tensor) -> tuple:
    """Where keys are per head, a few heads go through their blocks side by side.

    They are counted from the end, so that a smaller group comes first. At the end its long blocks would start too late.
    """
    number = plan.team_size - 1 - number
    first_head = number // (plan.heads_abreast * plan.blocks) * plan.heads_abreast
    abreast = tl.minimum(plan.heads_abreast, plan.team_size // plan.blocks - first_head)
    within = number - first_head * plan.blocks
    return plan.blocks - 1 - within // abreast, first_head + within % abreast


@triton.jit
def take_block(
    spec: tl.constexpr, plan: Teams, bounds: Bounds, member: Member, position: tl.tensor, every: tl.tensor
) -> tuple:
    """The block at `position` of the team's stretch, its split, the next position, and whether there is more.

    `every` counts to MOST_BALANCED, in a layout of the caller's choice.
    """
    if spec.balances and plan.teams > 0:
        sequence, number, split, position, more = follow_line(spec, plan, bounds, member, position, every)
    else:
        # The last blocks of a causal prefill are the longest, so they start first.
        block = member.number if spec.value is None else block_and_head(plan, member.number)[0]
        sequence, number = search_sequence(bounds, plan.blocks - 1 - block, spec.heads, spec.rows)
        zero = member.team * 0
        split, more = Split(member.team, plan.grid_splits, zero, zero + 1), zero != 0
    head = 0 if spec.value is None else block_and_head(plan, member.number)[1]
    return describe_block(bounds, sequence, number, head, split.taken > 0), split, position, more


@triton.jit
def take_tiles(
    spec: tl.constexpr, plan: Teams, bounds: Bounds, results: Results, member: Member, block: Block, split: Split,
    visible: Visible,
) -> Tiles:  # fmt: skip
    """If the merge is to finish the block, this also leaves it a share that describes the block."""
    low, high = find_span(bounds, visible)
    first, last = (low // spec.keys).to(tl.int32), tl.cdiv(high, spec.keys).to(tl.int32)
    skipped, taken, splits = split.skipped, split.taken, split.splits
    if spec.invariant:
        # Splits lie at fixed keys, so nothing but a row's own keys shapes its sum.
        first = tl.maximum(first, split.number * split.number * (FIXED_SPLIT_KEYS // spec.keys))
        stop = (split.number + 1) * (split.number + 1) * (FIXED_SPLIT_KEYS // spec.keys)
    else:
        if not spec.balances or plan.teams == 0:
            taken = tl.maximum(quotient(tl.maximum(last - first, 0) + split.splits - 1, split.splits), 1)
            skipped = split.number * taken
            if spec.value is None:
                splits = tl.maximum(quotient(tl.maximum(last - first, 0) + taken - 1, taken), 1)
        first += skipped
        stop = first + taken
    last = tl.where(split.number == split.splits - 1, last, tl.minimum(last, stop))
    whole = splits == (0 if spec.invariant else 1)
    # A team starts at most one split block, and continues at most one.
    starts_block = ((split.number == 0) & (plan.teams > 0)).to(tl.int32) if spec.balances else 0
    own_part = member.number * results.part_rows * results.part_stride + member.team
    first_part = own_part + starts_block * tl.num_programs(0) * results.part_rows
    row_count = tl.minimum(tl.maximum(block.query_count * spec.heads - block.number * spec.rows, 0), spec.rows)
    if (split.splits != (0 if spec.invariant else 1)) & (taken > 0):
        place = tl.where(plan.teams > 0, 2, 1) * member.program + starts_block if spec.balances else member.program
        share = results.shares + place * SHARE_FIELDS
        tl.store(share, tl.where(whole, 0, row_count).to(tl.int32))
        within = (
            block.number * spec.rows if spec.value is None else block.number * spec.rows * results.heads + block.head
        )
        tl.store(share + 1, (block.batch * bounds.tokens + block.first_token) * results.heads + within)
        tl.store(share + 2, split.number)
        tl.store(share + 3, splits)
        tl.store(share + 4, own_part - split.number)
        tl.store(share + 5, split.splits)
    return Tiles(low, high, first, last, whole & (split.number == 0), first_part)
