"""Emits what an attention does to its scores between the product and the mask."""

import functools
import math

from ..kernels.specs import Hook

# The quick tanh moves scores by 2^-22 of the cap. Up to this cap, that is far less than 16-bit weights are rounded by.
_LARGEST_QUICK_CAP = 128


@functools.lru_cache(256)
def score_change(cap: float | None, late_scale: bool, biased: bool, itemsize: int) -> Hook:
    """Unless the scores are `biased`, `scale` holds a factor of log2(e), and so does the result."""
    log2e = math.log2(math.e)
    lines = ["return score" if late_scale else "return score * scale"]
    if cap is not None:
        tanh = f"(1 - 2 / (1 + tl.exp2(score * ({2 * log2e if biased else 2} * scale / softcap))))"
        capped = f"{tanh} * softcap" if biased else f"{tanh} * (softcap * {log2e})"
        lines = [f"return {capped}"]
        if cap > _LARGEST_QUICK_CAP or itemsize > 2:
            # Near 0 the exponential's error, which the cap multiplies, is too large. There the series takes over.
            lines = [
                f"square = score * (scale / softcap{'' if biased else f' * {math.log(2)}'})",
                "square *= square",
                f"series = score * scale * (1 + square * ({-1 / 3} + square * ({2 / 15} - square * {17 / 315})))",
                f"return tl.where(square < 0.0625, series, {capped})",
            ]
    return Hook("change_scores", "score, scale, softcap", tuple(lines))
