"""Cuts prompts of uneven length into calls of bounded size that compute next to no padding."""

from collections.abc import Iterator, Sequence

# A call's activations grow with this, and beyond it the products gain nothing.
MOST_TOKENS = 16384
# Another call reads all the weights again, which takes about as long as computing this many tokens.
_MOST_PADDING = 256


def pieces(counts: Sequence[int]) -> Iterator[dict[int, range]]:
    """For each call, which of its tokens each row runs. A row's tokens come in order."""
    left = {row: range(count) for row, count in enumerate(counts) if count}
    while left:
        rows = sorted(left, key=lambda row: -len(left[row]))
        width, padding, piece = min(len(left[rows[0]]), MOST_TOKENS), 0, {}
        for row in rows[: MOST_TOKENS // width]:
            padding += max(width - len(left[row]), 0)
            if padding > _MOST_PADDING:
                break
            piece[row], left[row] = left[row][:width], left[row][width:]
        left = {row: tokens for row, tokens in left.items() if tokens}
        yield piece
