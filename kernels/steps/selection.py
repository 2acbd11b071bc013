"""The search for a row's k-th best score, and the winners as one bit a key. NaN is the best score of all."""

import triton
import triton.language as tl

from .arguments import Bounds
from .queries import QueryRows, Visible, address_of, apply_mask


@triton.jit
def rank_of(score: tl.tensor) -> tl.tensor:
    """An integer that sorts as the floats do, with both zeros equal."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def score_of(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | -2147483648, rank).to(tl.float32, bitcast=True)


@triton.jit
def log_odds(count: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Roughly, and times 2^23: a float's bits are nearly its logarithm."""
    part, rest = count.to(tl.float32) + 0.5, (total - count).to(tl.float32) + 0.5
    return part.to(tl.int32, bitcast=True) - rest.to(tl.int32, bitcast=True)


@triton.jit
def count_reaching(tiles: tl.tuple, length: tl.tensor, pivot: tl.tensor) -> tl.tensor:
    """Of the tiles that hold the first `length` scores."""
    # Floats add at twice the rate of integers, and next to 2^23 a float's low bits are its count.
    counts = tl.full(tiles[0].shape, 8388608.0, tl.float32)
    for number in tl.static_range(len(tiles)):
        if number * tiles[0].numel < length:
            counts += tl.where(tiles[number] < pivot, 0.0, 1.0)
    return tl.sum(counts.to(tl.int32, bitcast=True) & 0x7FFFFF)


@triton.jit
def find_threshold(
    tiles: tl.tuple, length: tl.tensor, least: tl.tensor, most: tl.tensor, candidates: tl.tensor, k: tl.tensor,
    slack: tl.tensor = 0,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A score that k to k + `slack` candidates reach, or else the k-th best, and how many do. Other scores are -inf."""
    # The k-th best lies in [low, high]. `surplus` and `deficit` say how far the counts at those ends are from k.
    low, high, reached = rank_of(least), rank_of(most), candidates
    wanted = log_odds(k, candidates)
    surplus = (log_odds(reached, candidates) - wanted).to(tl.float32)
    deficit = (wanted - log_odds(reached * 0, candidates)).to(tl.float32)
    step, was_enough = low * 0, low < low
    while (reached > k + slack) & (low < high):
        # For bell-shaped scores the log-odds of the count is nearly linear. Bisection bounds the steps on any input.
        guess = score_of(low) + surplus / (surplus + deficit) * (score_of(high) - score_of(low))
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        pivot = tl.where((step < 20) & (guess == guess), tl.minimum(tl.maximum(rank_of(guess), low + 1), high), middle)
        count = count_reaching(tiles, length, score_of(pivot))
        enough, distance = count >= k, (log_odds(count, candidates) - wanted).to(tl.float32)
        # When one end keeps moving, lean towards the other.
        lean = tl.where((enough == was_enough) & (step > 0), 0.65, 1.0)
        low, high = tl.where(enough, pivot, low), tl.where(enough, high, pivot - 1)
        surplus, deficit = tl.where(enough, distance, surplus * lean), tl.where(enough, deficit * lean, -distance)
        reached, step, was_enough = tl.where(enough, count, reached), step + 1, enough
    return score_of(low), reached


@triton.jit
def with_flags(words: tl.tensor, flags: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Makes a tile of `flags`, 32 to a row, the bits of that `number`'s stretch of `words`."""
    own = tl.sum(tl.where(flags, 1 << tl.arange(0, 32)[None, :], 0), 1).to(tl.uint32)
    word = tl.arange(0, words.shape[0])
    return tl.where(word // flags.shape[0] == number, tl.gather(own, word % flags.shape[0], 0), words)


@triton.jit
def count_bits(word: tl.tensor) -> tl.tensor:
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return (((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def nth_set_bit(words: tl.tensor, n: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Among 2^`LEVELS` words. The last bit of all, if too few are set."""
    counts = count_bits(words)
    before = tl.cumsum(counts, 0) - counts
    word = tl.zeros_like(n)
    for level in tl.static_range(LEVELS - 1, -1, -1):
        word += tl.where(tl.gather(before, word + (1 << level), 0) <= n, 1 << level, 0)
    n -= tl.gather(before, word, 0)
    bits = tl.gather(words, word, 0)
    bit = tl.zeros_like(n)
    for level in tl.static_range(4, -1, -1):
        lower = count_bits((bits >> bit.to(tl.uint32)) & ((1 << (1 << level)) - 1))
        bit += tl.where(lower <= n, 1 << level, 0)
        n -= tl.where(lower <= n, lower, 0)
    return word * 32 + bit


@triton.jit
def break_ties(reaching: tl.tensor, better: tl.tensor, k: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """The bits of the scores that are better than the k-th, and of the first that equal it."""
    # Only NaN can be better k times, and then it is what ties.
    crowded = tl.sum(count_bits(better)) >= k
    ties = tl.where(crowded, better, reaching ^ better)
    better = tl.where(crowded, 0, better)
    last_tie = tl.max(nth_set_bit(ties, tl.zeros([1], tl.int32) + (k - 1 - tl.sum(count_bits(better))), LEVELS))
    word_start = 32 * tl.arange(0, ties.shape[0])
    dropped = 31 - tl.minimum(tl.maximum(last_tie - word_start, 0), 31).to(tl.uint32)
    return better | tl.where(last_tie < word_start, 0, ties << dropped >> dropped)


@triton.jit
def load_padded(row: tl.tensor, column: tl.tensor, end: tl.tensor) -> tl.tensor:
    # Rows are padded, and a bound that is a multiple of 4 keeps the load vectorised.
    return tl.load(row + column, mask=column < tl.cdiv(end, 4) * 4, other=0)


@triton.jit
def apply_bounds(
    spec: tl.constexpr, bounds: Bounds, query: QueryRows, visible: Visible, source_row: tl.tensor, score: tl.tensor,
    column: tl.tensor,
) -> tuple:  # fmt: skip
    seen = column < visible.end if bounds.key_start.base is None else (column >= visible.start) & (column < visible.end)
    if source_row is not None:
        seen &= load_padded(source_row, column, visible.end) >= 0
    if bounds.mask.base is not None and visible.has_holes:
        address = address_of(bounds.mask, query) + column * bounds.mask.by_column
        seen, score = apply_mask(spec, address, visible.has_holes, seen, score)
    return seen, score
