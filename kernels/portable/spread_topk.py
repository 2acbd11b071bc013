"""The exact top-k of a few long rows, spread over the card in chunks. Scores are compared by their `rank_of`.

A sample brackets the k-th best. One pass counts the scores above that band and lists those within it. The last finds
the k-th best in the short list, and writes each chunk's winners in order. If the bracket has missed, it searches the
whole row instead, so the sample decides only the time.
"""

import triton
import triton.language as tl

from ..steps.arguments import Bounds, Matrices
from ..steps.queries import QueryRows, Visible, find_queries, load_visible
from ..steps.selection import apply_bounds, find_threshold, load_padded, rank_of, score_of

HIDDEN_RANK = tl.constexpr(-(1 << 31))
# Of minus infinity, and of NaN.
WORST_RANK = tl.constexpr(-0x7F800000)
BEST_RANK = tl.constexpr(0x7F800001)
# A row's tally holds the two ends of its band, the band's length, the visible keys and the row's end. After these
# come each chunk's keys above the band.
TALLY_FIELDS = tl.constexpr(8)
BAND_ROOM = tl.constexpr(16384)


@triton.jit
def open_row(spec: tl.constexpr, bounds: Bounds) -> tuple:
    block, query = find_queries(bounds, tl.program_id(0).to(spec.index_type), 0, 1)
    start, end, has_holes, _ = load_visible(bounds, block, query)
    return query, Visible(start, end, has_holes, has_holes), query.batch * bounds.tokens + query.token


@triton.jit
def visible_ranks(
    spec: tl.constexpr, bounds: Bounds, query: QueryRows, visible: Visible, score: tl.tensor, key: tl.tensor
) -> tl.tensor:
    seen, score = apply_bounds(spec, bounds, query, visible, None, score, key)
    return tl.where(seen, tl.where(score != score, BEST_RANK, rank_of(score)), HIDDEN_RANK)


@triton.jit
def pivots_between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    span = (high - low + 1).to(tl.uint32)
    return low + tl.minimum((tl.arange(0, 8) + 1).to(tl.uint32) * (span // 9 + 1), span).to(tl.int32)


@triton.jit
def count_at_pivots(ranks: tl.tensor, pivots: tl.tensor) -> tl.tensor:
    return tl.sum((ranks[None, :] >= pivots[:, None]).to(tl.int32), 1)


@triton.jit
def narrow_search(
    low: tl.tensor, high: tl.tensor, reached: tl.tensor, pivots: tl.tensor, counts: tl.tensor, wanted: tl.tensor
) -> tuple:
    """The `wanted`-th best stays in [low, high], and `reached` counts the ranks from `low` up."""
    enough = counts >= wanted
    low, high = tl.max(tl.where(enough, pivots, low)), tl.min(tl.where(enough, high, pivots - 1))
    return low, high, tl.min(tl.where(enough, counts, reached))


@triton.jit
def flag_pairs(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """One sum counts both, since a tile is too short for one count to carry into the other."""
    return first.to(tl.int32) + (second.to(tl.int32) << 16)


@triton.jit
def two_counts(pairs: tl.tensor) -> tuple:
    return pairs & 0xFFFF, pairs >> 16


@triton.jit
def bracket_topk(spec: tl.constexpr, scores: Matrices, bounds: Bounds, tallies: Matrices, k: tl.tensor) -> None:
    """One program for each end of a row's band."""
    query, visible, row = open_row(spec, bounds)
    if query.is_query:
        length, lane, side = visible.end - visible.start, tl.arange(0, spec.keys), tl.program_id(1)
        key = visible.start + (lane.to(tl.int64) * tl.maximum(length, spec.keys) // spec.keys).to(tl.int32)
        score = tl.load(scores.base + row * scores.by_row + key, mask=key < visible.end, other=0.0)
        seen, score = apply_bounds(spec, bounds, query, visible, None, score, key)
        score, drawn = tl.where(seen, score, -float("inf")), tl.sum(seen.to(tl.int32))
        expected = k * tl.minimum(spec.keys / tl.maximum(length, 1).to(tl.float32), 1.0)
        # Four standard deviations on either side, and a fifth that ends the search early.
        spread = tl.sqrt(expected).to(tl.int32) + 1
        wanted = expected.to(tl.int32) + tl.where(side == 0, 4, -5) * spread
        edge = tl.where(wanted > 0, WORST_RANK, BEST_RANK)
        if (wanted > 0) & (drawn > wanted + spread):
            least = tl.min(tl.where(seen & (score == score), score, float("inf")))
            most = tl.max(tl.where(score == score, score, -float("inf")))
            edge = rank_of(find_threshold((score,), drawn, least, most, drawn, wanted, spread)[0])
        tally = tallies.base + row * tallies.by_row
        tl.store(tally + side, edge)
        tl.store(tally + 2 + side, 0)
        tl.store(tally + 4, visible.end)


@triton.jit
def list_band(spec: tl.constexpr, scores: Matrices, bounds: Bounds, tallies: Matrices, bands: tl.tensor) -> None:
    """It also turns the scores into ranks, in place. A band lists ranks and then keys, in no fixed order."""
    query, visible, row = open_row(spec, bounds)
    first = tl.program_id(1) * spec.keys
    if query.is_query & (first < visible.end):
        # Each thread numbers its own keys, since a running sum over all of them would cost far more.
        key, score_row = first + tl.arange(0, spec.threads), scores.base + row * scores.by_row
        tally, band = tallies.base + row * tallies.by_row, bands + row * (2 * BAND_ROOM)
        low, high, loaded, ranks = tl.load(tally), tl.load(tally + 1), (), ()
        for step in tl.static_range(0, spec.keys, spec.threads):
            loaded += (tl.load(score_row + key + step, mask=key + step < visible.end, other=0.0),)
        own, others = tl.zeros_like(key), tl.zeros_like(key)
        for step in tl.static_range(0, spec.keys, spec.threads):
            rank = visible_ranks(spec, bounds, query, visible, loaded[step // spec.threads], key + step)
            tl.store(score_row + key + step, rank.to(tl.float32, bitcast=True), mask=key + step < visible.end)
            own += ((rank >= low) & (rank <= high)).to(tl.int32)
            others += flag_pairs(rank > high, rank != HIDDEN_RANK)
            ranks += (rank,)
        place = tl.atomic_add(tally + 2, tl.sum(own), sem="relaxed") + tl.cumsum(own, 0) - own
        for number in tl.static_range(len(ranks)):
            is_listed = (ranks[number] >= low) & (ranks[number] <= high) & (place < BAND_ROOM)
            tl.store(band + place, ranks[number], mask=is_listed)
            tl.store(band + BAND_ROOM + place, key + number * spec.threads, mask=is_listed)
            place += is_listed.to(tl.int32)
        above, seen = two_counts(tl.sum(others))
        tl.store(tally + TALLY_FIELDS + tl.program_id(1), above)
        tl.atomic_add(tally + 3, seen, sem="relaxed")


@triton.jit
def write_topk(
    spec: tl.constexpr, scores: Matrices, tallies: Matrices, bands: tl.tensor, best_scores: Matrices,
    best_keys: tl.tensor, k: tl.tensor,
) -> None:  # fmt: skip
    """Each program of a row repeats the search, and then writes its own run of chunks."""
    row, lane = tl.program_id(0).to(spec.index_type), tl.arange(0, spec.keys)
    tally, band = tallies.base + row * tallies.by_row, bands + row * (2 * BAND_ROOM)
    rank_row = (scores.base + row * scores.by_row).to(tl.pointer_type(tl.int32))
    low, high, listed = tl.load(tally), tl.load(tally + 1), tl.load(tally + 2)
    candidates, end, out = tl.load(tally + 3), tl.load(tally + 4), row * best_scores.by_row
    run = tl.cdiv(tl.cdiv(end, spec.keys), tl.num_programs(1))
    chunk = tl.program_id(1) * run
    first = chunk * spec.keys
    if first < end:
        above, place = 0, 0
        for first_chunk in tl.range(0, tl.cdiv(end, spec.keys), 32):
            other = first_chunk + tl.arange(0, 32)
            counts = tl.load(tally + TALLY_FIELDS + other, mask=other < tl.cdiv(end, spec.keys), other=0)
            above, place = above + tl.sum(counts), place + tl.sum(tl.where(other < chunk, counts, 0))
        holds = (above < k) & (above + listed >= tl.minimum(k, candidates)) & (listed <= BAND_ROOM)
        source, reached, wanted = band, listed, k - above
        if not holds:
            source, listed, reached, wanted, place = rank_row, end, candidates, k, 0
            low, high = WORST_RANK, BEST_RANK
        while (reached > wanted) & (low < high):
            pivots, reaching = pivots_between(low, high), tl.zeros([8], tl.int32)
            for start in tl.range(0, listed, spec.keys):
                reaching += count_at_pivots(tl.load(source + start + lane, start + lane < listed, HIDDEN_RANK), pivots)
            low, high, reached = narrow_search(low, high, reached, pivots, reaching, wanted)

        ties_before = 0
        for start in tl.range(0, listed, spec.keys):
            ranks = tl.load(source + start + lane, start + lane < listed, HIDDEN_RANK)
            listed_key = tl.load(band + BAND_ROOM + start + lane, holds & (start + lane < listed), 0)
            is_before = tl.where(holds, listed_key, start + lane) < first
            better, better_before = two_counts(tl.sum(flag_pairs(ranks > low, (ranks > low) & is_before)))
            wanted, place = wanted - better, place + better_before
            ties_before += tl.sum(((ranks == low) & is_before).to(tl.int32))
        # What is still wanted goes to the first ties.
        for start in tl.range(first, tl.minimum(first + run * spec.keys, end), spec.keys):
            place, ties_before = write_chunk(
                spec, rank_row, start, end, low, wanted, place, ties_before, best_scores.base + out, best_keys + out
            )
    if tl.program_id(1) == 0:
        for start in tl.range(candidates, k, spec.keys):
            tl.store(best_scores.base + out + start + lane, -float("inf"), mask=start + lane < k)
            tl.store(best_keys + out + start + lane, -1, mask=start + lane < k)


@triton.jit
def write_chunk(
    spec: tl.constexpr, rank_row: tl.tensor, start: tl.tensor, end: tl.tensor, threshold: tl.tensor,
    wanted_ties: tl.tensor, better: tl.tensor, ties: tl.tensor, best_scores: tl.tensor, best_keys: tl.tensor,
) -> tuple:  # fmt: skip
    """`better` and `ties` count the keys before the chunk, and are returned with its own. A thread takes a run."""
    first_key, ranks = start + spec.keys // spec.threads * tl.arange(0, spec.threads), ()
    for number in tl.static_range(0, spec.keys // spec.threads, 4):
        key = first_key[:, None] + number + tl.arange(0, 4)[None, :]
        even, odd = (
            tl.where(key < end, load_padded(rank_row, key, end), HIDDEN_RANK).reshape(spec.threads, 2, 2).split()
        )
        ranks += (even.split()[0], odd.split()[0], even.split()[1], odd.split()[1])
    own = tl.zeros_like(first_key)
    for number in tl.static_range(len(ranks)):
        own += flag_pairs(ranks[number] > threshold, ranks[number] == threshold)
    so_far = tl.cumsum(own, 0) - own
    for number in tl.static_range(len(ranks)):
        rank, earlier = ranks[number], two_counts(so_far)
        wins = (rank > threshold) | ((rank == threshold) & (ties + earlier[1] < wanted_ties))
        place = better + earlier[0] + tl.minimum(ties + earlier[1], wanted_ties)
        tl.store(best_scores + place, score_of(rank), mask=wins)
        tl.store(best_keys + place, first_key + number, mask=wins)
        so_far += flag_pairs(rank > threshold, rank == threshold)
    counts = two_counts(tl.sum(own))
    return better + counts[0], ties + counts[1]
