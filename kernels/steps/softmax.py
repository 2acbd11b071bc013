"""The online softmax that every attention kernel runs on its tiles of scores, and the storing of its result.

Scores are in base 2 unless they are biased. Multiplied by log2(e), a huge bias would overflow, or would round the
scores otherwise than it does in eager mode. So biased scores stay natural until their maximum is taken off.
"""

import triton
import triton.language as tl

from .arguments import Bounds, Results
from .plan import Tiles
from .queries import QueryRows, Visible, address_of, apply_mask

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit
def exp_of(spec: tl.constexpr, difference: tl.tensor) -> tl.tensor:
    return tl.exp2(difference * LOG2E if spec.biased else difference)


@triton.jit
def find_interior(spec: tl.constexpr, bounds: Bounds, rows: QueryRows, visible: Visible, tiles: Tiles) -> tuple:
    """The first and the count of the tiles that every row sees whole, which need no masking."""
    first = tl.maximum(tiles.first, tl.cdiv(tl.max(visible.start, 0), spec.keys))
    last = tl.minimum(tiles.last, tl.min(tl.where(rows.is_query, visible.end, bounds.key_limit), 0) // spec.keys)
    count = tl.maximum(last.to(tl.int32) - first, 0)
    return first, count if bounds.mask.base is None else tl.where(visible.any_holes, 0, count)


@triton.jit
def hide_keys(
    spec: tl.constexpr, bounds: Bounds, rows: QueryRows, visible: Visible, score: tl.tensor, key: tl.tensor,
    stored: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    seen = key[None, :] < visible.end[:, None]
    if bounds.key_start.base is not None:
        seen &= key[None, :] >= visible.start[:, None]
    if stored is not None:
        seen &= stored[None, :]
    # Triton 3.6 crashes if the result of an fp32 product changes inside a branch. The load is masked anyway.
    if bounds.mask.base is not None and (spec.element == tl.float32 or visible.any_holes):
        addresses = address_of(bounds.mask, rows)[:, None] + key[None, :] * bounds.mask.by_column
        seen, score = apply_mask(spec, addresses, visible.has_holes[:, None], seen, score)
    return tl.where(seen, score, -float("inf"))


@triton.jit
def load_selection(spec: tl.constexpr, bounds: Bounds, rows: QueryRows, first_key: tl.tensor) -> tuple:
    """The words that hold a tile's bits."""
    words = ()
    for number in tl.static_range(0 if bounds.bits.base is None else (spec.keys + 31) // 32):
        address = address_of(bounds.bits, rows) + first_key // 32 + number
        words += (tl.load(address, mask=rows.is_query, other=0)[:, None],)
    return words


@triton.jit
def hide_unselected(score: tl.tensor, words: tl.tuple, first_key: tl.tensor, lane: tl.tensor) -> tl.tensor:
    word = words[0]
    for number in tl.static_range(1, len(words)):
        word = tl.where(lane[None, :] >= 32 * number, words[number], word)
    bit = (lane if lane.shape[0] >= 32 else (first_key + lane).to(tl.int32)) % 32
    return tl.where((word & (1 << bit)[None, :]) != 0, score, -float("inf"))


@triton.jit
def advance_softmax(
    spec: tl.constexpr, score: tl.tensor, scale: tl.tensor, row_max: tl.tensor, SLACK: tl.constexpr = 0
) -> tuple:
    """The tile's unnormalised probabilities, the factor that rescales all that came before, and the new maximum.

    With `SLACK`, that moves only for a score 2^SLACK times as likely, so that the factor is nearly always 1.
    """
    # With nothing between the product and the softmax, the scale rides on the exponent's multiply-add.
    new_max = tl.max(score, 1) * scale if spec.late_scale else tl.max(score, 1)
    if SLACK:
        new_max = tl.where(new_max > row_max + (SLACK * LN2 if spec.biased else SLACK), new_max, row_max)
    else:
        new_max = tl.maximum(row_max, new_max)
    pivot = tl.where(new_max == -float("inf"), 0.0, new_max)
    rescale = exp_of(spec, row_max - pivot)
    return exp_of(spec, (score * scale if spec.late_scale else score) - pivot[:, None]), rescale, new_max


@triton.jit
def log_sum_exp(spec: tl.constexpr, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """In the scores' own base."""
    return row_max + (tl.log2(row_sum) * LN2 if spec.biased else tl.log2(row_sum))


@triton.jit
def sink_odds(
    spec: tl.constexpr, results: Results, rows: QueryRows, row_max: tl.tensor, lse: tl.tensor, factor: tl.tensor
) -> tl.tensor:
    """The sink's probability over that of all keys. `factor` is 1 over their sum."""
    sink = tl.load(results.sinks.base + rows.head * results.sinks.by_head).to(tl.float32)
    return exp_of(spec, sink - row_max) * factor if spec.biased else tl.exp2(sink * LOG2E - lse)


@triton.jit
def parts_of(spec: tl.constexpr, results: Results, rows: QueryRows, tiles: Tiles) -> tl.tensor:
    """The numbers of the rows' partial results."""
    return tiles.first_part + rows.number % spec.rows * results.part_stride


@triton.jit
def finish_softmax(
    spec: tl.constexpr, results: Results, rows: QueryRows, tiles: Tiles, row_max: tl.tensor, row_sum: tl.tensor
) -> tl.tensor:
    """Stores the log-sum-exp. Returns the factor that normalises each row: 0 for one that saw nothing."""
    lse = log_sum_exp(spec, row_max, tl.where(row_sum == 0, 1.0, row_sum))
    factor = tl.where(row_sum == 0, 0.0, 1 / row_sum)
    part = parts_of(spec, results, rows, tiles)
    if results.maximum.base is not None:
        natural = row_max if spec.biased else row_max * LN2
        tl.atomic_max(address_of(results.maximum, rows), natural, mask=rows.is_query, sem="relaxed")
    if tiles.whole:
        if results.sinks.base is not None:
            factor = tl.where(row_sum == 0, 0.0, factor / (1 + sink_odds(spec, results, rows, row_max, lse, factor)))
        tl.store(address_of(results.lse, rows), lse if spec.biased else lse * LN2, mask=rows.is_query)
    elif spec.biased:
        # Added to a huge maximum, the sum's logarithm is rounded away. So the merge gets the two apart.
        tl.store(results.partial_lse + 2 * part, row_max, mask=rows.is_query)
        tl.store(results.partial_lse + 2 * part + 1, row_sum, mask=rows.is_query)
    else:
        tl.store(results.partial_lse + part, lse, mask=rows.is_query)
    return factor


@triton.jit
def store_peaks(
    spec: tl.constexpr, results: Results, rows: QueryRows, tiles: Tiles, largest: tl.tensor, factor: tl.tensor,
    FIRST_HALF: tl.constexpr = 0, LAST_HALF: tl.constexpr = 1,
) -> tl.tensor:  # fmt: skip
    """Under 16-bit queries a partial result is kept in fp16, as a fraction of the peak of its half of the row.

    That halves the merge's traffic, and suits values of any size. Returns the factor that scales the accumulator so.
    """
    peak = tl.maximum(largest, 1e-30)
    for half in tl.static_range(FIRST_HALF, LAST_HALF + 1):
        address = results.partial_peaks + 2 * parts_of(spec, results, rows, tiles) + half
        tl.store(address, tl.where(factor == 0, 0.0, peak * factor), mask=rows.is_query)
    return 1 / peak
