"""The exact top-k of a row, by one program that reads it once. This is code for single threads.

A sample gives a score that somewhat more than k keys reach. These are listed in shared memory, in order, and
histograms of their ranks' digits find the k-th best. If the list keeps overflowing or falling short, the same search
runs on the whole row, so the sample decides only the time. A short row is listed whole.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..steps.arguments import Bounds, Matrices
from ..steps.queries import QueryRows, Visible, find_queries, load_visible
from ..steps.selection import apply_bounds
from .common import UNSWIZZLED, sync_warps
from .threads import (
    await_fetches,
    await_run,
    count_in_shared,
    count_ones,
    fetch_four,
    fetch_run,
    lanes_where,
    open_barrier,
    pure_ptx,
    read_four,
    read_shared,
    read_shared_four,
    running_total,
    shared_start,
    sync_lanes,
    thread_number,
    warp_total,
    write_shared,
    write_shared_four,
    write_word,
)

DIGIT_BITS = gl.constexpr(11)
BINS = gl.constexpr(2048)
TRIES = gl.constexpr(3)
# Offsets in shared memory, which starts with three sets of a count for each warp. A spare bin follows the others.
VERDICT_AT = gl.constexpr(384)
BINS_AT = gl.constexpr(512)
BARRIERS_AT = gl.constexpr(768 + 4 * 2048)
LIST_AT = gl.constexpr(1024 + 4 * 2048)
# Just below the rank of minus infinity. A hidden key's is 0.
BELOW_ALL = gl.constexpr(0x007FFFFE)


class ScoreRow(NamedTuple):
    scores: gl.tensor
    bounds: Bounds
    query: QueryRows
    visible: Visible


@gluon.jit
def listed_rank(place: gl.tensor) -> gl.tensor:
    """The address of an entry's rank, which is first its score."""
    return shared_start() + LIST_AT + 4 * place


@gluon.jit
def listed_key(spec: gl.constexpr, place: gl.tensor) -> gl.tensor:
    return listed_rank(place + spec.keys)


@gluon.jit
def sum_bits(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    """Of a sum that the compiler cannot fold. If it is NaN, they are 0x7FFFFFFF."""
    return pure_ptx("add.f32 $0, $1, $2;", "=r,r,r", (first, second))


@gluon.jit
def rank_in_row(spec: gl.constexpr, row: ScoreRow, score: gl.tensor, key: gl.tensor) -> gl.tensor:
    """Sorts as the scores do, with both zeros equal and NaN the best."""
    seen, score = apply_bounds(spec, row.bounds, row.query, row.visible, None, score.to(gl.float32, bitcast=True), key)
    bits = sum_bits(score, 0.0)
    return gl.where(seen, bits ^ (bits >> 31 | -0x80000000), 0).to(gl.uint32)


@gluon.jit
def ranked_score(rank: gl.tensor) -> gl.tensor:
    bits = rank.to(gl.int32)
    return (bits ^ (~bits >> 31 | -0x80000000)).to(gl.float32, bitcast=True)


@gluon.jit
def four_ranks(spec: gl.constexpr, row: ScoreRow, place: gl.tensor, LISTED: gl.constexpr) -> gl.tuple:
    """From that place in the list, or else in the row."""
    four, ranks = read_shared_four(listed_rank(place)) if LISTED else read_four(row.scores + place), ()
    for number in gl.static_range(4):
        ranks += (four[number].to(gl.uint32) if LISTED else rank_in_row(spec, row, four[number], place + number),)
    return ranks


@gluon.jit
def total_before(own: gl.tensor, turn: gl.tensor) -> tuple:
    """Sums the count of each warp's last lane: over earlier warps, and over all. Calls in a row must take turns."""
    lane, warp, counts = thread_number() & 31, thread_number() >> 5, shared_start() + 128 * turn
    write_shared(counts + 4 * warp, own, lane == 31)
    sync_warps()
    count = read_shared(counts + 4 * lane)
    return warp_total(gl.where(lane < warp, count, 0)), warp_total(count)


@gluon.jit
def clear_bins(spec: gl.constexpr) -> None:
    EACH: gl.constexpr = max(4, BINS // spec.threads)
    if EACH * thread_number() < BINS:
        for number in gl.static_range(0, EACH, 4):
            write_shared_four(shared_start() + BINS_AT + 4 * (EACH * thread_number() + number), (0, 0, 0, 0))


@gluon.jit
def find_bin(spec: gl.constexpr, wanted: gl.tensor) -> tuple:
    """The bin that holds the `wanted`-th entry, the entries before it, and its own. It clears the histogram."""
    EACH: gl.constexpr = max(4, BINS // spec.threads)
    first, verdict, counts, own = EACH * thread_number() & BINS - 1, shared_start() + VERDICT_AT, (), 0
    sync_warps()
    for number in gl.static_range(0, EACH, 4):
        four = read_shared_four(shared_start() + BINS_AT + 4 * (first + number))
        counts += (four[0], four[1], four[2], four[3])
        own += four[0] + four[1] + four[2] + four[3]
    # Spare threads repeat the bins, but come after the wanted entry.
    reached = running_total(own)
    before = total_before(reached, 0)[0] + reached - own
    clear_bins(spec)
    if (before < wanted) & (before + own >= wanted):
        digit, within = first, counts[0]
        for number in gl.static_range(1, EACH):
            beyond = before + within < wanted
            digit, before = digit + beyond.to(gl.int32), gl.where(beyond, before + within, before)
            within = gl.where(beyond, counts[number], within)
        write_shared_four(verdict, (digit, before, within, 0))
    sync_warps()
    found = read_shared_four(verdict)
    return found[0], found[1], found[2]


@gluon.jit
def count_digit(rank: gl.tensor, high: gl.tensor, shift: gl.tensor) -> None:
    """The bins run down from `high`. A better rank wraps around to beyond those that are searched."""
    count_in_shared(shared_start() + BINS_AT + 4 * gl.minimum((high - rank) >> shift, BINS).to(gl.int32))


@gluon.jit
def find_rank(
    spec: gl.constexpr, row: ScoreRow, count: gl.tensor, wanted: gl.tensor, slack: gl.tensor, LISTED: gl.constexpr
) -> tuple:
    """Ranks [low, high] that hold the `wanted`-th best of `count` entries, how many of those within are wanted, and how
    many there are. The search ends at a single rank, or once at most `slack` are not wanted.
    """
    high, span = gl.to_tensor(-1).to(gl.uint32), gl.to_tensor(-1).to(gl.uint32)
    shift, within = gl.to_tensor(32 - DIGIT_BITS).to(gl.uint32), count
    while (within > wanted + slack) & (span != 0):
        for place in range(4 * thread_number(), count, 4 * spec.threads):
            ranks = four_ranks(spec, row, place, LISTED)
            for number in gl.static_range(4):
                count_digit(ranks[number], high, shift)
        digit, earlier, within = find_bin(spec, wanted)
        high, span, wanted = high - (digit.to(gl.uint32) << shift), ((1 << shift) - 1).to(gl.uint32), wanted - earlier
        shift = gl.maximum(shift, DIGIT_BITS) - DIGIT_BITS
    return gl.maximum(high - span, BELOW_ALL), gl.maximum(high, BELOW_ALL), wanted, within


@gluon.jit
def write_winners(
    spec: gl.constexpr, row: ScoreRow, count: gl.tensor, search: gl.tuple, best_scores: gl.tensor, best_keys: gl.tensor,
    LISTED: gl.constexpr, TIES: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Returns their count. Each warp takes a run of entries. Without `TIES`, all within the search's ranks win."""
    low, high, wanted_ties, _ = search
    lane, run = thread_number() & 31, gl.cdiv(count, spec.threads) * 32
    start = (thread_number() >> 5) * run
    stop, reaching, ties = gl.minimum(start + run, count), 0, 0
    for place in range(start + 4 * lane, stop, 128):
        ranks = four_ranks(spec, row, place, LISTED)
        for number in gl.static_range(4):
            reaching += (ranks[number] >= low).to(gl.int32)
            ties += ((ranks[number] >= low) & (ranks[number] <= high)).to(gl.int32)
    written, found = total_before(warp_total(reaching), 2)
    if TIES:
        ties, all_ties = total_before(warp_total(ties), 0)
        written, found = written - gl.maximum(ties - wanted_ties, 0), found - gl.maximum(all_ties - wanted_ties, 0)
    lanes_before = (1 << lane) - 1
    for first in range(start, stop, 32):
        key = first + lane
        if LISTED:
            rank, key = read_shared(listed_rank(key)).to(gl.uint32), read_shared(listed_key(spec, key))
        else:
            rank = rank_in_row(spec, row, gl.load(row.scores + key), key)
        wins = (rank >= low) & (first + lane < stop)
        if TIES:
            tied = lanes_where(wins & (rank <= high))
            wins &= (rank > high) | (ties + count_ones(tied & lanes_before) < wanted_ties)
            ties += count_ones(tied)
        winners = lanes_where(wins)
        place = written + count_ones(winners & lanes_before)
        write_word(best_scores + place, ranked_score(rank), wins)
        write_word(best_keys + place, key, wins)
        written += count_ones(winners)
    return found


@gluon.jit
def copy_list(spec: gl.constexpr, row: ScoreRow, best_scores: gl.tensor, best_keys: gl.tensor) -> gl.tensor:
    """Of a row whose keys all win. Returns their count."""
    start, end, _, _ = row.visible
    sync_warps()
    for place in range(thread_number(), end - start, spec.threads):
        write_word(best_scores + place, read_shared(listed_rank(place + (start & 3))))
        write_word(best_keys + place, start + place)
    return end - start


@gluon.jit
def list_four(spec: gl.constexpr, row: ScoreRow, place: gl.tensor, key: gl.tensor) -> None:
    fetch_four(listed_rank(place), row.scores + key)
    write_shared_four(listed_key(spec, place), (key, key + 1, key + 2, key + 3))


@gluon.jit
def rank_list(spec: gl.constexpr, row: ScoreRow, count: gl.tensor) -> None:
    """Turns the scores into ranks, and fills the last four with hidden ones. `find_rank` gives a thread the same."""
    for place in range(4 * thread_number(), count, 4 * spec.threads):
        scores, keys, ranks = read_shared_four(listed_rank(place)), read_shared_four(listed_key(spec, place)), ()
        for number in gl.static_range(4):
            key = gl.where(place + number < count, keys[number], row.visible.end)
            ranks += (rank_in_row(spec, row, scores[number], key),)
        write_shared_four(listed_rank(place), ranks)


@gluon.jit
def draw_sample(spec: gl.constexpr, row: ScoreRow, count: gl.tensor) -> None:
    """Runs of four at even distances."""
    length = row.visible.end - row.visible.start
    apart = (length - 4).to(gl.float32) / count.to(gl.float32)
    for place in range(4 * thread_number(), count, 4 * spec.threads):
        list_four(spec, row, place, row.visible.start + (place.to(gl.float32) * apart).to(gl.int32) & -4)


@gluon.jit
def own_slot(spec: gl.constexpr, turn: gl.tensor) -> tuple:
    """After the list, each warp has a ring of runs of 1,024 scores. The addresses of one, and of its barrier."""
    slot = (thread_number() >> 5) * spec.stages + (turn & spec.stages - 1)
    return listed_key(spec, spec.keys) + 4096 * slot, shared_start() + BARRIERS_AT + 8 * slot


@gluon.jit
def fetch_batch(spec: gl.constexpr, row: ScoreRow, first: gl.tensor, turn: gl.tensor) -> None:
    """A batch is a run for each warp."""
    if (first < row.visible.end) & (thread_number() & 31 == 0):
        key = first + 32 * thread_number()
        run, barrier = own_slot(spec, turn)
        fetch_run(run, row.scores + key, 4 * gl.minimum(gl.maximum((row.visible.end + 3 & -4) - key, 0), 1024), barrier)


@gluon.jit
def flag_keys(spec: gl.constexpr, row: ScoreRow, key: gl.tensor, scores: gl.tensor, floor: gl.tensor) -> gl.tensor:
    """Which of the 32 keys from `key` on reach the rank `floor`, as bits. Lanes start at different banks."""
    skew, lowered, short, own = 4 * thread_number(), 0.0 - ranked_score(floor), 0, ()
    for first in gl.static_range(0, 32, 4):
        four = read_shared_four(scores + 4 * (first + skew & 31))
        own += (four[0], four[1], four[2], four[3])
    for number in gl.static_range(31, -1, -1):
        # A difference's sign is shifted in. That of NaN, and of equal scores, is clear.
        short = pure_ptx("shf.l.clamp.b32 $0, $1, $2, 1;", "=r,r,r", (sum_bits(own[number], lowered), short))
    word = ~short
    if row.bounds.mask.base is not None and row.visible.has_holes:
        word = 0
        for number in gl.static_range(32):
            word |= (rank_in_row(spec, row, own[number], key + (number + skew & 31)) >= floor).to(gl.int32) << number
    word = pure_ptx("shf.l.wrap.b32 $0, $1, $1, $2;", "=r,r,r", (word, skew)) & bits_below(row.visible.end - key)
    return word if row.bounds.key_start.base is None else word & ~bits_below(row.visible.start - key)


@gluon.jit
def bits_below(count: gl.tensor) -> gl.tensor:
    return ~pure_ptx("shl.b32 $0, -1, $1;", "=r,r", (gl.maximum(count, 0),))


@gluon.jit
def list_candidates(spec: gl.constexpr, row: ScoreRow, k: gl.tensor) -> tuple:
    """Returns the list's length, and whether it fits and holds the best k. A miss tells the next try how to aim."""
    length = row.visible.end - row.visible.start
    drawn = gl.minimum(gl.maximum(length // 32 & -4, spec.least_sample), 4096)
    expected = k.to(gl.float32) * drawn.to(gl.float32) / length.to(gl.float32)
    spread = gl.sqrt(expected) + 0.5
    aim, tries, listed, holds, turn = expected + 4 * spread, 0, 0, False, 0
    while (tries < TRIES) & ~holds:
        draw_sample(spec, row, drawn)
        for stage in gl.static_range(spec.stages):
            fetch_batch(spec, row, (row.visible.start & -4) + stage * 32 * spec.threads, turn + stage)
        await_fetches()
        rank_list(spec, row, drawn)
        floor = find_rank(spec, row, drawn, aim.to(gl.int32) + 1, spread.to(gl.int32), True)[0]
        listed, turn = list_reaching(spec, row, floor, turn)
        sync_warps()
        holds = (listed <= spec.keys) & ((listed >= k) | (floor == BELOW_ALL))
        aim, tries = gl.minimum(aim * (0.75 * k + 0.25 * spec.keys) / (listed + 1), drawn), tries + 1
    return listed, holds


@gluon.jit
def list_reaching(spec: gl.constexpr, row: ScoreRow, floor: gl.tensor, turn: gl.tensor) -> tuple:
    """Counts the keys that reach the rank `floor`, and lists them while there is room. `turn` counts the batches."""
    BATCH: gl.constexpr = 32 * spec.threads
    listed = 0
    for first in range(row.visible.start & -4, row.visible.end, BATCH):
        run, barrier = own_slot(spec, turn)
        key, scores = first + 32 * thread_number(), run + 128 * (thread_number() & 31)
        await_run(barrier, turn // spec.stages & 1)
        word = flag_keys(spec, row, key, scores, floor)
        reached = running_total(count_ones(word))
        earlier, added = total_before(reached, 1 + (turn & 1))
        if listed + added <= spec.keys:
            place = listed + earlier + reached
            while word != 0:
                bit, place = pure_ptx("bfind.u32 $0, $1;", "=r,r", (word,)), place - 1
                write_shared(listed_rank(place), read_shared(scores + 4 * bit))
                write_shared(listed_key(spec, place), key + bit)
                word ^= 1 << bit
        sync_lanes()
        fetch_batch(spec, row, first + spec.stages * BATCH, turn)
        listed, turn = listed + added, turn + 1
    return listed, turn


@gluon.jit
def select_row(
    spec: gl.constexpr, scores: Matrices, bounds: Bounds, best_scores: Matrices, best_keys: gl.tensor, k: gl.tensor
) -> None:
    memory = gl.allocate_shared_memory(gl.int32, [(LIST_AT + spec.list_and_ring_bytes) // 512, 128], UNSWIZZLED)
    # Later rows are longer, so they start first.
    block, query = find_queries(bounds, (gl.num_programs(0) - 1 - gl.program_id(0)).to(spec.index_type), 0, 1)
    start, end, has_holes, _ = load_visible(bounds, block, query)
    memory.index(0).store(gl.zeros([128], gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))
    clear_bins(spec)
    open_barrier(shared_start() + BARRIERS_AT + 8 * thread_number(), thread_number() < 32)
    sync_warps()
    # Only the scores come from the kernel before this one, and that has waited for all earlier ones.
    if spec.overlaps_launch:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if query.is_query:
        number = query.batch * bounds.tokens + query.token
        row = ScoreRow(scores.base + number * scores.by_row, bounds, query, Visible(start, end, has_holes, has_holes))
        own_scores, own_keys = best_scores.base + number * best_scores.by_row, best_keys + number * best_scores.by_row
        count, holds = end - (start & -4), True
        if count > spec.keys:
            count, holds = list_candidates(spec, row, k)
        else:
            for place in range(4 * thread_number(), count, 4 * spec.threads):
                list_four(spec, row, place, (start & -4) + place)
            await_fetches()
        hides_none = True if bounds.mask.base is None else ~has_holes
        if hides_none & (end - start <= k):
            found = copy_list(spec, row, own_scores, own_keys)
        elif holds:
            rank_list(spec, row, count)
            search = find_rank(spec, row, count, k, 0, True)
            sync_warps()
            if search[3] > search[2]:
                found = write_winners(spec, row, count, search, own_scores, own_keys, True, True)
            else:
                found = write_winners(spec, row, count, search, own_scores, own_keys, True, False)
        else:
            found = write_winners(
                spec, row, end, find_rank(spec, row, end, k, 0, False), own_scores, own_keys, False, True
            )
        for place in range(found + thread_number(), k, spec.threads):
            write_word(own_scores + place, -float("inf"))
            write_word(own_keys + place, -1)
    memory._keep_alive()
